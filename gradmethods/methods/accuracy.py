"""What `tol` means for a gradient, in absolute terms."""

import math
from dataclasses import dataclass
from typing import Self

from gradmethods.backend.structure import contraction_norm
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Solution
from gradmethods.model.conditioning import LARGE, felt_magnitude
from gradmethods.model.graph import FactorGraph

SLACK = 10.0
"""A gradient's relative error is at most `SLACK * tol`, or the call raises."""

ACCEPTED = 3.0
"""A method's own estimate may be this multiple of `tol`. The rest is for the solution's error."""

ROUNDING_FLOOR = 1e-11
"""A gradient that is all but zero may instead be off by this much of ‖μ·g‖, times the size of θ."""

LOOSEST_TOLERANCE = 0.5
"""A multiple of a tolerance could reach 1, which inference refuses."""

_AIM_BELOW_FLOOR = 1000  # iterations aim this far under the floor, which is as far as float64 goes
_SMALLEST_NORM = 1e-300  # keeps a ratio finite


def inference_tolerance(graph: FactorGraph, tol: float) -> float:
    """The loosest solution that a method with that `tol` usually takes as it is.

    The errors of all the entries that make up a statistic can add up in it.
    """
    return min(ACCEPTED * tol / contraction_norm(graph), LOOSEST_TOLERANCE)


@dataclass(frozen=True)
class Accuracy:
    """The contract for one loss gradient g at one solution."""

    tol: float
    weighted_norm: float
    """‖μ·g‖."""
    scale: float
    """The same times the size of θ, since marginals carry the rounding of their log-potentials."""

    @classmethod
    def of(cls, tol: float, solution: Solution, weighted_norm: float) -> Self:
        # Counting numbers above 1 divide both the exponents and the gradient.
        divisor = max(1.0, solution.counting.lightest) if solution.counting else 1.0
        magnitude = felt_magnitude(solution.model, solution.marginals) / divisor
        return cls(tol, weighted_norm, weighted_norm * min(max(magnitude, 1.0), LARGE) / divisor)

    @property
    def _floor(self) -> float:
        """The absolute error that takes the place of `tol` for a gradient that is all but zero."""
        return ROUNDING_FLOOR / SLACK * self.scale

    def target(self, norm: float) -> float:
        """The error to aim for in a gradient of that norm."""
        return max(self.tol * norm, ROUNDING_FLOOR / _AIM_BELOW_FLOOR * self.scale)

    def allows(self, error: float, norm: float) -> bool:
        """Whether a method may return a gradient of that norm, with that estimate of its error."""
        return error <= ACCEPTED * max(self.tol * norm, self._floor) < math.inf

    @staticmethod
    def estimate(error: float, norm: float) -> float:
        """`error` over the gradient's norm, also where the floor applies."""
        if error == 0:
            return 0.0
        return error / norm if norm else math.inf

    def relative(self, error: float, norm: float) -> float:
        """`error` over the gradient's norm, or over the norm at which the floor takes over."""
        if error == 0:
            return 0.0
        return error / max(norm, self._floor / self.tol, _SMALLEST_NORM)

    def failure(self, method: object, error: float, norm: float, remedy: str) -> ConvergenceError:
        residual = self.relative(error, norm)
        if math.isnan(residual):
            residual = math.inf
        message = f"{method!r} reached a residual of {residual:.1e}: {remedy}"
        return ConvergenceError(message, residual)
