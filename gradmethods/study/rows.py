"""The table of results, which has one row for each attempt and one for each side study."""

import enum
import math
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]


class Status(enum.StrEnum):
    OK = "ok"
    INACCURATE = "inaccurate"
    """It returned a gradient that is more than ten times its tolerance away from the reference."""
    UNVERIFIED = "unverified"
    """It returned a gradient, but no reference is confirmed well enough to check it."""
    DECLINED = "declined"
    UNCONVERGED = "unconverged"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out-of-memory"
    CRASHED = "crashed"
    ERROR = "error"


KEY = ("instance", "inference", "loss", "seed", "method", "tol")
"""The columns that identify an attempt."""

ENVIRONMENT = (
    "gradmethods",
    "commit",
    "python",
    "numpy",
    "scipy",
    "numba",
    "processor",
    "threads",
    "blas",
    "factoriser",
)
"""The columns that say where a row was measured."""

COLUMNS = (
    # What was run, and how it ended
    "instance",
    "inference",
    "method",
    "status",
    "seconds",
    "error",
    "tol",
    "loss",
    "seed",
    "reason",
    # What it cost, and what ran
    "inference_seconds",
    "setup_seconds",
    "solve_seconds",
    "repeat_seconds",
    "peak_bytes",
    "iterations",
    "error_estimate",
    "algorithm",
    "inference_algorithm",
    "inference_iterations",
    # What it was checked against
    "reference",
    "reference_error",
    "marginal_error",
    # The model
    "family",
    "size",
    "states",
    "strength",
    "variables",
    "entries",
    *ENVIRONMENT,
)
"""The columns of `results.csv`."""


def key_of(row: Row) -> tuple[Any, ...]:
    if "extra" in row:
        return (row["extra"],)
    return tuple(row[name] for name in KEY)


def failure(status: Status, reason: str) -> Row:
    """The columns of an attempt that did not end as `ok`."""
    return {"status": status, "reason": reason}


def is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
