"""Checks that the logs of a solution's marginals have converged, and not only the marginals.

Sweeps in logs do not wait for a negligible state, and Newton's method judges by the marginals. And
on a loop of variables that strong couplings lock together, messages can circulate and move only
the rare entries of the tables. No change in a sweep shows that, but a second start does.
"""

import copy
import dataclasses

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Solution, solve
from gradmethods.methods.accuracy import SLACK
from gradmethods.methods.tightening import down_to_rounding, tighten

SMALLEST = 1e-250
"""The smallest marginal to work with. A loss gradient over it still fits in float64."""

_NUDGE = 0.1  # of a log-message: it stands out from any tolerance, and seldom changes the branch
_LOCKING = 2.0  # of θ_α / c_α: weaker tables let every mode show in the changes of a sweep
_TIGHT = 1e-12  # asking for this much brings in Newton's method, which resolves slow modes
_ROUNDING = 1e-10  # of a log-marginal that is a sum of many log-potentials of up to 1e4
_RELATIVE_ROUNDING = 1e-13  # and of one that is larger still


def settled(solution: Solution, count: int, tol: float) -> Solution | None:
    """The solution, or a tighter one, with its first `count` log-marginals converged. Or None."""
    if not _is_suspect(solution, count, tol):
        return solution
    try:
        if _comes_back(solution, count, tol, tol):
            return solution
        tighter = tighten(solution, min(tol, _TIGHT))
        return tighter if _comes_back(tighter, count, tol, min(tol, _TIGHT)) else None
    except ConvergenceError:
        return None


def logs_agree(first: Floats, second: Floats, tol: float) -> bool:
    """Whether two vectors of log-marginals are within the slack on `tol`."""
    return np.allclose(first, second, _RELATIVE_ROUNDING, max(SLACK * tol, _ROUNDING))


def logs_of(marginals: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(marginals)


def message_nudge(size: int) -> Floats:
    """Fixed numbers to add to the log-messages."""
    return np.random.default_rng(0).uniform(-_NUDGE, _NUDGE, size)


def _is_suspect(solution: Solution, count: int, tol: float) -> bool:
    if solution.counting is None or solution.fixed_point is None:
        return False
    model = solution.model
    may_lock = model.coupling > _LOCKING * solution.counting.smallest
    if not (solution.fixed_point.is_in_logs or (may_lock and count > model.graph.node_size)):
        return False
    marginals = solution.marginals[:count]
    rarest = marginals.min(where=marginals > 0, initial=1.0)
    return bool(max(solution.error, _TIGHT) > SLACK * tol * rarest)


def _comes_back(solution: Solution, count: int, tol: float, rerun_tol: float) -> bool:
    """Whether inference from nudged messages ends at the same log-marginals."""
    point = solution.fixed_point
    assert point is not None
    messages = point.logs + message_nudge(len(point.logs))
    start = copy.copy(solution)
    start.fixed_point = dataclasses.replace(point, state=messages, is_in_logs=True)
    second, _ = down_to_rounding(
        lambda target: solve(solution.inference, solution.model, target, start), rerun_tol
    )
    logs = logs_of(solution.marginals[:count])
    return logs_agree(logs, logs_of(second.marginals[:count]), tol)
