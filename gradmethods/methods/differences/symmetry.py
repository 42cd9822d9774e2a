"""Tests whether J = dμ/dθ is symmetric, for an inference that has not said so.

Perturbation finds Jg, and the gradient is Jᵀg. For a standard normal u, the gap u·(Jg) − g·(Ju) is
normal too, with the norm of Jg − Jᵀg as its deviation. So a few draws measure that very error.
"""

import math

import numpy as np

from gradmethods.arrays import EPSILON, Floats
from gradmethods.backend.vectors import dot, norm
from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import Solution
from gradmethods.methods.accuracy import Accuracy
from gradmethods.methods.differences.extrapolation import extrapolate
from gradmethods.methods.differences.quotients import TIGHTEST, Differences, Quotient

_DRAWS = 3  # an error 10 times the allowance then passes once in 25, and one of 100 once in 25,000
_FIRST_STEP = 0.003  # entries of u are up to about 4, so θ moves by about 0.01
_SIDES = 2  # the cheapest central quotient


def not_symmetric(solution: Solution, evidence: str) -> NotApplicableError:
    """The error that declines a solution whose Jacobian is not symmetric."""
    remedy = "use Unrolled" if solution.has_tape else "differentiate through its steps"
    return NotApplicableError(
        f"the Jacobian of {solution.inference!r} is not symmetric ({evidence}), so differences "
        "along g are not the gradient. Its marginals must be the gradient of its log_partition: "
        f"run it to convergence, or {remedy}"
    )


def require_symmetry(
    differences: Differences, solution: Solution, g: Floats, along_g: Quotient, accuracy: Accuracy
) -> None:
    """Declines where `along_g`, which is Jg, differs from Jᵀg by more than the contract allows."""
    size = norm(along_g.values)
    rng = np.random.default_rng(0)
    gaps = []
    noise = along_g.error
    for _ in range(_DRAWS):
        direction = rng.normal(size=len(along_g.values))
        slope = _slope_of_loss(differences, solution, g, direction, accuracy.target(size))
        gaps.append(dot(direction, along_g.values) - slope.values[0])
        noise = max(noise, slope.error)
    if not accuracy.allows(noise, size):
        remedy = (
            "the symmetry of the Jacobian cannot be tested so finely; "
            "ask for a larger tol, or declare it"
        )
        raise accuracy.failure(solution.inference, noise, size, remedy)

    asymmetry = math.hypot(*gaps) / math.sqrt(_DRAWS)
    beyond_noise = asymmetry - 2 * noise  # each of a gap's two terms has noise
    if not accuracy.allows(beyond_noise, size):
        relative = accuracy.estimate(asymmetry, size)
        raise not_symmetric(solution, f"the gradient would be off by {relative:.0e}")


def _slope_of_loss(
    differences: Differences, solution: Solution, g: Floats, direction: Floats, target: float
) -> Quotient:
    """g·(Ju), as a vector of one entry."""
    rounding = EPSILON * norm(solution.marginals[: len(g)] * g)

    def quotient_at(step: float) -> Quotient:
        slopes = differences.quotient(solution, direction, step, _SIDES, TIGHTEST).values
        return Quotient(np.array([dot(g, slopes[: len(g)])]), rounding / step)

    return extrapolate(quotient_at, _FIRST_STEP, _SIDES, lambda _: target)
