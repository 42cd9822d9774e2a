"""The ways in which this package compiles a function."""

import functools
import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Fused multiply-adds are the one liberty taken with IEEE arithmetic: kernels rely on infinities.
_ARITHMETIC = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
_INTERNAL = {"no_cpython_wrapper": True, "_nrt": False}


@functools.cache
def _source_digest() -> str:
    """Of every file that holds compiled code."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("*/*.py")))
    return hashlib.sha256(b"".join(code for code in sources if b"numba" in code or b"compiled.jit" in code)).hexdigest()


class _Cache(FunctionCache):  # type: ignore[misc]
    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        """Numba checks only a kernel's own file, so after an update it would run stale code inlined from others."""
        return signature, codegen.magic_tuple(), _source_digest()

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Numba numbers its files, so of two processes that compile at once, one could overwrite the other's code."""
        self._cache_file._data_name_pattern = f"{self._impl.filename_base}.{uuid.uuid4().hex[:12]}.{{number}}.nbc"
        super().save_overload(signature, compiled)


def kernel(function: _Function) -> _Function:
    """A function that Python calls. It is cached on disk and releases the interpreter lock."""
    dispatcher = numba.njit(nogil=True, **_ARITHMETIC)(function)
    dispatcher._cache = _Cache(function)
    return cast(_Function, dispatcher)


def helper(function: _Function, forceinline: bool = False) -> _Function:
    """A function that only kernels call. It cannot allocate, and so counts no references in hot loops."""
    dispatcher = numba.njit(forceinline=forceinline, **_INTERNAL, **_ARITHMETIC)(function)
    # Numba would compile it again for each constant that it is called with.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda kinds, named: template(tuple(map(numba.types.unliteral, kinds)), named)
    return cast(_Function, dispatcher)


def inline(function: _Function) -> _Function:
    """A helper that is small enough to copy into each caller."""
    return helper(function, forceinline=True)
