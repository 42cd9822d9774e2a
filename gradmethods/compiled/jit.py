"""The ways in which this package compiles a function."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Fused multiply-adds are the one liberty taken with IEEE arithmetic: kernels rely on infinities.
_ARITHMETIC = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
_INTERNAL = {"no_cpython_wrapper": True, "_nrt": False}


def kernel(function: _Function) -> _Function:
    """A function that Python calls. It is cached on disk and releases the interpreter lock."""
    return cast(_Function, numba.njit(cache=True, nogil=True, **_ARITHMETIC)(function))


def helper(function: _Function) -> _Function:
    """A function that only kernels call. It cannot allocate, and so counts no references in hot loops."""
    return cast(_Function, numba.njit(**_INTERNAL, **_ARITHMETIC)(function))


def inline(function: _Function) -> _Function:
    """A helper that is small enough to copy into each caller."""
    return cast(_Function, numba.njit(forceinline=True, **_INTERNAL, **_ARITHMETIC)(function))
