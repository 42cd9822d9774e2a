"""Brings a solution as close to its fixed point as a gradient needs."""

import math
from collections.abc import Callable

import numpy as np

from gradmethods.arrays import TINY, Floats
from gradmethods.backend.vectors import dot
from gradmethods.errors import ConvergenceError, NotAMaximumError
from gradmethods.inference.base import Solution
from gradmethods.inference.fixed_point import Stage

SOFTENING = 1.5
"""How fast the susceptibility χ raises the error, beyond the χ = 5/3 that the slack covers."""

_TIGHTEST_INFERENCE = 1e-14  # a few dozen roundings of a marginal
_ROUNDING_RESIDUAL = 1e-9  # inference that fails nearer than this has met rounding
_LEAST_LOOSENING = 3  # each new try asks for at least this much less
_BLIND_LOOSENING = 30  # and for this much less where the failure gave no residual
_LEAST_JUMP = 1e-2  # in a marginal: tightening that moves one further has changed branch
_JUMP_OVER_ERROR = 1e3  # unless the solution was itself nearly that loose
_LOCKED = 1e3  # a mode that is this many times slower than a sweep can hide


def down_to_rounding(solve: Callable[[float], Solution], tol: float) -> tuple[Solution, float]:
    """`solve(tol)`, or as near to that as rounding allows; and the tolerance that it met."""
    while True:
        try:
            return solve(tol), tol
        except ConvergenceError as error:
            if math.isfinite(error.residual):
                tol = max(2 * error.residual, _LEAST_LOOSENING * tol)
            else:
                tol *= _BLIND_LOOSENING
            if tol > _ROUNDING_RESIDUAL:
                raise


def tighten(solution: Solution, tol: float) -> Solution:
    """The solution within `tol`, or within rounding, on the same branch."""
    tighter, _ = down_to_rounding(solution.tightened, max(tol, _TIGHTEST_INFERENCE))
    nodes = slice(solution.model.graph.node_size)
    moved = np.abs(tighter.marginals[nodes] - solution.marginals[nodes]).max(initial=0.0)
    if moved > max(_JUMP_OVER_ERROR * solution.error, _LEAST_JUMP):
        raise NotAMaximumError(
            f"the solution is no stable maximum: tightening it moved a marginal by {moved:.2g}. "
            "Infer again with a smaller tol, and without a warm start"
        )
    return tighter


def tighten_if_possible(solution: Solution, tol: float) -> Solution:
    """The same, or the solution as it is where a soft mode keeps inference from coming nearer."""
    try:
        return tighten(solution, tol)
    except NotAMaximumError:
        raise
    except ConvergenceError:
        return solution


def softness(solution: Solution) -> float:
    """A bound on how much a soft mode magnifies the solution's error in the gradient.

    Near a critical point the susceptibility χ itself changes with the marginals, by up to χ times
    their error.
    """
    return max(1.0, SOFTENING * (solution.susceptibility - 1))


def magnification_of_rare_entries(solution: Solution, g: Floats) -> float:
    """A log loss magnifies the error of a rare entry by 1/μ, unless its log has settled too.

    Newton's method judges by the marginals alone. So do sweeps under any entropy but Bethe's on a
    locked table, whose rare entries settle only as fast as they are likely.
    """
    point = solution.fixed_point
    counting = solution.counting
    rho = counting.smallest if counting else 1.0
    is_reweighted = rho < 1 or (counting is not None and counting.is_general)
    if point and point.stage is Stage.NEWTON:
        unsettled = g
    elif is_reweighted and math.tanh(solution.model.coupling / rho) >= 1 - 1 / _LOCKED:
        unsettled = g[solution.model.graph.node_size :]
    else:
        return 1.0
    if not dot(unsettled, unsettled):
        return 1.0
    largest_seed = max(np.abs(g * solution.marginals).max(), TINY)
    ratio = float(np.abs(unsettled).max() / largest_seed)
    return ratio if ratio > _LOCKED else 1.0
