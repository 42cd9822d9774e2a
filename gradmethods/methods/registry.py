"""The methods by name: the one list behind the tests, the benchmarks and the command line."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from gradmethods.methods.auto import Auto
from gradmethods.methods.back_bp import BackBP
from gradmethods.methods.base import GradientMethod
from gradmethods.methods.cholesky import Cholesky
from gradmethods.methods.perturbation import Perturbation
from gradmethods.methods.symmlq import Symmlq
from gradmethods.methods.unrolled import Unrolled
from gradmethods.specs import build, look_up, parse_spec

ENTRY_POINT_GROUP = "gradmethods.methods"

BUILT_IN: dict[str, type[GradientMethod]] = {
    "perturbation": Perturbation,
    "backbp": BackBP,
    "cholesky": Cholesky,
    "symmlq": Symmlq,
    "unrolled": Unrolled,
    "auto": Auto,
}

CONTENDERS = (
    "perturbation",
    "backbp",
    "cholesky",
    "symmlq",
    "cholesky[system=full]",
    "symmlq[system=full]",
)
"""What a comparison runs unless it is told otherwise."""

_NAME_DIGITS = 12  # of a path's hash: enough to give each user's file a module name of its own


def installed_methods() -> dict[str, importlib.metadata.EntryPoint]:
    """The methods that other packages offer. They are not imported until they are asked for."""
    points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {point.name.lower(): point for point in points}


def source_file(spec: str) -> Path | None:
    """The file of a method written `path.py:Class`, or None for any other method."""
    name, _ = parse_spec(spec)
    path, _, _ = name.rpartition(":")
    return Path(path).expanduser() if path.endswith(".py") else None


def method_class(name: str) -> type[GradientMethod]:
    """The class of a built-in method, an installed one, or one written `path.py:Class`.

    Raises:
        ValueError: There is no such method, or it cannot be loaded.
    """
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    path = source_file(name)
    if path is None:
        found = _load_installed(name)
    else:
        _, _, class_name = name.rpartition(":")
        found = getattr(_load_file(path.resolve()), class_name, None)
    if not (isinstance(found, type) and issubclass(found, GradientMethod)):
        raise ValueError(f"{name} does not name a subclass of GradientMethod")
    return found


def make_method(spec: str, tol: float | None = None) -> GradientMethod:
    """A method from text such as `cholesky[system=full]` or `mine.py:Method[sweeps=3]`.

    Args:
        spec: The method's name, and its options in brackets.
        tol: The tolerance to use if `spec` has none of its own.

    Raises:
        ValueError: The text cannot be read, or names no method, or gives it a bad option.
    """
    name, options = parse_spec(spec)
    if tol is not None:
        options = {"tol": tol} | options
    return build(method_class(name), options)


def _load_installed(name: str) -> object:
    # The built-in names are there so that a misspelt one gets its hint.
    point: Any = look_up("method", name, BUILT_IN | installed_methods())
    try:
        return point.load()
    except Exception as error:
        raise ValueError(
            f"cannot load the method {name}: {type(error).__name__}: {error}"
        ) from error


@functools.cache
def _load_file(path: Path) -> ModuleType:
    digest = hashlib.sha256(bytes(path)).hexdigest()[:_NAME_DIGITS]
    name = f"gradmethods_user_{digest}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ValueError(f"cannot load {path}: {type(error).__name__}: {error}") from error
    return module
