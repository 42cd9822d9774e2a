"""Finite differences of the marginals along a direction in θ. They need only `Solution.resolve`."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import EPSILON, Floats
from gradmethods.backend.vectors import combine, norm, scaled
from gradmethods.inference.base import Solution
from gradmethods.methods.base import Work
from gradmethods.methods.tightening import down_to_rounding
from gradmethods.model.conditioning import LARGE, levelled
from gradmethods.model.kinds import Banded


@dataclass(frozen=True)
class _Term:
    """The term weight · (μ(θ + ahead · h) − μ(θ + behind · h)) / h of a quotient with step h."""

    ahead: int
    behind: int
    weight: float


STENCILS = {
    1: (_Term(1, 0, 1.0),),
    2: (_Term(1, -1, 1 / 2),),
    4: (_Term(1, -1, 2 / 3), _Term(2, -2, -1 / 12)),
}
"""The terms of a quotient by its number of sides, which is also the order of its error."""

TIGHTEST = 2e-15
"""The smallest tolerance to ask of a rerun: about ten units of rounding in a marginal."""


@dataclass(frozen=True)
class Quotient:
    """An approximate derivative, and an estimate of the 2-norm of its error."""

    values: Floats
    error: float


def rounding_of(solution: Solution, direction: Floats) -> float:
    """The 2-norm of the noise that rounding leaves in the marginals of a step along `direction`."""
    of_marginals = EPSILON * solution.susceptibility * norm(solution.marginals)
    return of_marginals + _rounding_of_bands(solution, direction)


def _rounding_of_bands(solution: Solution, direction: Floats) -> float:
    """The same from θ itself. No shift makes a band's weights small, so a step may lose digits."""
    model = solution.model
    if model.magnitude <= LARGE or not isinstance(model.graph.factors, Banded):
        return 0.0
    node_size = model.graph.node_size
    is_felt = (direction[node_size:] != 0) & (solution.marginals[node_size : len(direction)] > 0)
    moved = node_size + np.flatnonzero(is_felt)
    masses = solution.marginals[moved]
    smallest_rho = solution.counting.smallest if solution.counting else 1.0
    responses = solution.susceptibility * masses * (1 - masses) / smallest_rho
    return EPSILON * norm(model.theta[moved] * responses)


class Differences:
    """Reruns inference near a solution, and counts the work.

    Attributes:
        work: What the reruns have cost so far.
        rate: The slowest rate of contraction among them.
    """

    def __init__(self) -> None:
        self.work = Work()
        self.rate = 0.0
        self._reachable_tol = TIGHTEST

    def rerun(self, start: Solution, theta: Floats, tol: float) -> Solution:
        """A solve within `tol`, or as near to that as rounding lets this inference come."""
        asked = max(tol, self._reachable_tol)
        solution, met = down_to_rounding(functools.partial(start.resolve, theta), asked)
        if met > asked:
            self._reachable_tol = met  # so that later reruns do not fail in the same way first
        self.work += Work(inference_runs=1, sweeps=solution.iterations)
        self.rate = max(self.rate, solution.rate)
        return solution

    def quotient(
        self, base: Solution, direction: Floats, step: float, sides: int, tol: float
    ) -> Quotient:
        """One difference quotient. Its error counts that of the reruns, but not truncation."""
        theta = levelled(base.model)[0].theta
        values = None
        noise = 0.0
        for term in STENCILS[sides]:
            ahead = self.rerun(base, combine(1, theta, term.ahead * step, direction), tol)
            behind = self.rerun(base, combine(1, theta, term.behind * step, direction), tol)
            change = combine(1, ahead.marginals, -1, behind.marginals)
            noise += abs(term.weight) * math.hypot(ahead.error, behind.error, EPSILON)
            if values is None:
                values = scaled(term.weight / step, change, out=change)
            else:
                combine(1, values, term.weight / step, change, out=values)
        assert values is not None
        error = noise * norm(base.marginals) + _rounding_of_bands(base, direction)
        return Quotient(values, error / step)


def independent_sum(first: Quotient, second: Quotient) -> Quotient:
    """The sum of two derivatives whose errors are independent."""
    return Quotient(first.values + second.values, math.hypot(first.error, second.error))


def more_accurate(first: Quotient, second: Quotient) -> Quotient:
    """The one with the smaller error, or `first` in a tie."""
    return second if second.error < first.error else first
