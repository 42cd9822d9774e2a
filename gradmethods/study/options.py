"""Turns a user's options, from flags, a TOML file or a preset, into a checked `Config`."""

import dataclasses
import itertools
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gradmethods.arrays import (
    require_choice,
    require_count,
    require_non_negative,
    require_tolerance,
)
from gradmethods.inference.offers import is_asymmetric, is_sampler
from gradmethods.inference.registry import make_inference
from gradmethods.methods.registry import make_method, source_file
from gradmethods.model.kinds import Dense
from gradmethods.model.scopes import require_grid_within_limit
from gradmethods.specs import look_up
from gradmethods.study.cases import FAMILIES, LOSS_NAMES
from gradmethods.study.config import NO_EVIDENCE, Config
from gradmethods.study.extras import EXTRAS

MAX_ATTEMPTS = 1_000_000
"""The runner holds every attempt in memory, and the report every row."""

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "sizes": [8, 32, 128, 512],
        "strengths": [0.5, 1, 2, 4],
        "time_limit": 60,
        "memory_limit": 12,
    },
    "accuracy": {
        "sizes": [8, 24, 64],
        "methods": ["perturbation", "backbp", "cholesky", "symmlq"],
        "strengths": [0.5, 1, 2, 4],
        "cross": True,
        "tolerances": [1e-2, 1e-4, 1e-6, 1e-8],
        "seeds": [0, 1, 2],
        "extras": list(EXTRAS),
    },
}


def make_config(options: Mapping[str, Any], preset: Mapping[str, Any] | None = None) -> Config:
    """Checks all that can be checked before a run. A single value stands for a list of one.

    The user's `options` override the `preset`.
    """
    fields = {field.name: field for field in dataclasses.fields(Config)}
    values = {}
    for key, value in {**(preset or {}), **options}.items():
        field = look_up("option", key.replace("-", "_"), fields)
        check = _CHECKS[field.name]
        if not isinstance(field.default, tuple):
            values[field.name] = check(field.name, value)
            continue
        items = value if isinstance(value, list | tuple) else [value]
        if not items and field.default:
            raise ValueError(f"{key} must not be empty")
        values[field.name] = tuple(dict.fromkeys(check(field.name, item) for item in items))
    config = Config(**values)
    if "methods" not in map(str.lower, options):
        config = _with_a_method_for_each_entropy(config)
    _check_together(config)
    return config


def read_toml(path: Path) -> dict[str, Any]:
    """The options in a file. Paths of models, evidence and methods are relative to that file."""
    try:
        options = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

    def located(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [located(key, item) for item in value]
        if isinstance(value, str) and _is_path(key, value):
            return str(path.parent / Path(value).expanduser())
        return value

    return {key.replace("-", "_"): located(key, value) for key, value in options.items()}


def _is_path(key: str, value: str) -> bool:
    if key == "evidence":
        return value != NO_EVIDENCE
    if key == "methods":
        return source_file(value) is not None
    return key == "models"


def _with_a_method_for_each_entropy(config: Config) -> Config:
    """All the usual contenders decline an inference whose Jacobian is not symmetric."""
    if not any(is_asymmetric(make_inference(spec)) for spec in config.entropies):
        return config
    return dataclasses.replace(config, methods=tuple(dict.fromkeys([*config.methods, "unrolled"])))


def _check_together(config: Config) -> None:
    """The checks that involve more than one option."""
    require_grid_within_limit(max(config.sizes), max(config.sizes), max(config.states), Dense())
    if config.evidence not in (None, NO_EVIDENCE) and len(config.models) != 1:
        raise ValueError("an evidence file goes with exactly one model")
    over_the_limit = itertools.islice(config.attempts(), MAX_ATTEMPTS, None)
    if next(over_the_limit, None) is not None:
        raise ValueError(
            f"the sweep has more than {MAX_ATTEMPTS:,} attempts: split it, and merge the reports"
        )


# Each check takes an option's name and one value, and returns the value in its usual form.


def _whole_number(minimum: int) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        require_count(name, value, minimum=minimum)
        return value

    return check


def _non_negative(name: str, value: Any) -> float:
    require_non_negative(name, value)
    return float(value)


def _positive(name: str, value: Any) -> float:
    number = _non_negative(name, value)
    if number == 0:
        raise ValueError(f"{name} must be above 0")
    return number


def _tolerance(name: str, value: Any) -> float:
    require_non_negative(name, value)
    require_tolerance(value)
    return float(value)


def _boolean(name: str, value: Any) -> Any:
    require_choice(name, value, (True, False))
    return value


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {value!r}")
    return value


def _one_of(choices: Iterable[str]) -> Callable[[str, Any], str]:
    known = {choice: choice for choice in choices}

    def check(name: str, value: Any) -> str:
        return look_up(f"choice of {name}", _text(name, value), known)

    return check


def _method(name: str, value: Any) -> str:
    spec = _text(name, value)
    make_method(spec)
    return spec


def _entropy(name: str, value: Any) -> str:
    spec = _text(name, value)
    if is_sampler(make_inference(spec)):
        raise ValueError("a sampler has no fixed point to compare methods at: see --extras bias")
    return spec


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "models": _text,
    "evidence": _text,
    "families": _one_of(FAMILIES),
    "sizes": _whole_number(minimum=2),
    "strengths": _non_negative,
    "cross": _boolean,
    "states": _whole_number(minimum=2),
    "entropies": _entropy,
    "losses": _one_of(LOSS_NAMES),
    "methods": _method,
    "tolerances": _tolerance,
    "seeds": _whole_number(minimum=0),
    "extras": _one_of(EXTRAS),
    "time_limit": _positive,
    "memory_limit": _positive,
}
