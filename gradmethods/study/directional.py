"""Checks a gradient against finite differences of the loss, with no gradient method at all.

For a direction v with standard normal entries, the slope of the loss along v differs from
gradient·v by error·v, whose mean square is ‖error‖². So a few directions estimate the whole error.
"""

import math
from collections.abc import Iterator

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.vectors import dot
from gradmethods.inference.base import Solution
from gradmethods.model.conditioning import levelled

_DIRECTIONS = 4
"""With four, one wrong gradient in 5,000 shows less than a tenth of its error."""

_STREAM = 2
"""Seeds the directions apart from the random numbers of any model or loss."""

_STEPS = (1e-3, 1e-4, 1e-5, 1e-6)
"""The first balances rounding and truncation at weak couplings. Sharper models need the others."""

_RERUN_TOLERANCE = 1e-13
"""Asks for all that float64 gives, with room for the rounding of a long sum."""


def error_estimates(solution: Solution, g: Floats, gradient: Floats) -> Iterator[float]:
    """Estimates of the gradient's 2-norm error, from ever shorter steps.

    The differences have errors of their own, which add to it. So the smallest is the best.
    """
    for step in _STEPS:
        rng = np.random.default_rng([0, _STREAM])
        misses = []
        for _ in range(_DIRECTIONS):
            direction = rng.normal(size=len(g))
            misses.append(_slope(solution, g, direction, step) - dot(gradient, direction))
        yield math.hypot(*misses) / math.sqrt(_DIRECTIONS)


def _slope(solution: Solution, g: Floats, direction: Floats, step: float) -> float:
    """The derivative of g·μ along the direction, by central differences of the fourth order."""
    model, _ = levelled(solution.model)  # a large offset in θ would swallow the step
    tol = max(solution.error, _RERUN_TOLERANCE)

    def rise(distance: float) -> float:
        ahead = solution.resolve(model.theta + distance * direction, tol)
        behind = solution.resolve(model.theta - distance * direction, tol)
        return float(dot(g, ahead.marginals - behind.marginals))

    return (8 * rise(step) - rise(2 * step)) / (12 * step)
