"""What the Hessian says of a stationary point: whether it is a maximum, and how soft it is."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.log_sums import NEGLIGIBLE
from gradmethods.backend.moments import covariance_with
from gradmethods.inference.confirmation import nudge_pattern
from gradmethods.lagrangian.structure import analysis
from gradmethods.lagrangian.tied import STIFFENING, TiedSystem
from gradmethods.linalg.factorisers import choose_factoriser
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.graph import FactorGraph

Correct: TypeAlias = Callable[[Floats, Floats | None], tuple[Floats, Floats]]
"""`ReducedSystem.correct`: from two residuals to the steps in the log-beliefs and the cavities."""

VANISHING = 1e-10
"""Rarer states may be on their way to 0, and can make M indefinite at a maximum on the boundary."""

_NUDGE = 1e-13  # a force above rounding, and below any field that should choose the side
_ESCAPE = 0.1  # in a log-belief: far enough from a saddle to feel its slope
_GROWN = 1e-7  # a move that is smaller has not been amplified, and is left out of the step
_ALIGNMENTS = 3  # solves to line a field up with the soft modes
_SIGMA_FACTOR = 4  # σ ends within this factor of the most negative eigenvalue
_MAX_AMPLIFICATIONS = 120  # each by at least 4/3, which takes the nudge to the escape


class Curvature:
    """The negative Hessian M at given marginals, with ties loosened until float64 resolves them.

    Fields and σ are in units of ĉ_i, so a field of size 1 by itself moves a log-belief by 1.
    """

    def __init__(self, graph: FactorGraph, marginals: Floats, counting: CountingNumbers) -> None:
        self._graph = graph
        self._marginals = marginals
        self._counting = counting

    def solver(self, sigma: float) -> Correct | None:
        """Solves with M + σ. None where that is indefinite, as on a saddle."""
        masses = self._marginals[: self._graph.node_size]
        is_vanishing = (masses > NEGLIGIBLE) & (masses <= VANISHING)
        correct = self._solver(sigma, NEGLIGIBLE)
        if correct is None and is_vanishing.any():
            return self._solver(sigma, VANISHING)
        return correct

    def log_response(self) -> Floats | None:
        """How far each log-belief moves under a field of size 1. None on a saddle."""
        correct = self.solver(0.0)
        if correct is None:
            return None

        def respond(field: Floats) -> Floats:
            beliefs, _ = correct(self._force(field), None)
            return beliefs

        _, log_response = worst_response(self._graph, respond)
        return log_response

    def step_off_saddle(self, slope: Floats, mismatch: Floats) -> tuple[Floats, Floats] | None:
        """Steps in the log-beliefs and cavities that leave a saddle, along `slope` if there is one.

        Proximal steps d ← (M + σ)⁻¹(slope + σd) on the quadratic model amplify the unstable modes.
        The result is None where no mode grows.
        """
        sigma = STIFFENING
        correct = self._solver(sigma, VANISHING)
        counting = self._counting
        concave_sigma = (counting.factor_sums / counting.totals).max()  # so that c_i + σ ĉ_i > 0
        while correct is None:
            sigma *= _SIGMA_FACTOR
            if sigma > _SIGMA_FACTOR * concave_sigma:
                return None  # rounding is at fault
            correct = self._solver(sigma, VANISHING)

        slope = slope / counting.state_totals + _NUDGE * nudge_pattern(self._graph)
        beliefs = np.zeros(len(slope))
        for _ in range(_MAX_AMPLIFICATIONS):
            beliefs, cavities = correct(self._force(slope + sigma * beliefs), mismatch)
            size = np.abs(beliefs).max()
            if size > _ESCAPE:
                scale = _ESCAPE / size
                return _grown_part(scale * beliefs), _grown_part(scale * cavities)
        return None

    def _force(self, field: Floats) -> Floats:
        potentials = frozen(field * self._counting.state_totals)
        return covariance_with(self._graph, self._marginals, potentials)[0]

    def _solver(self, sigma: float, floor: float) -> Correct | None:
        system = TiedSystem(self._graph, self._marginals, self._counting, floor, sigma)
        solve = analysis(self._graph, choose_factoriser("auto")).factorise(system.hessian())
        return None if solve is None else functools.partial(system.correct, solve)


def _grown_part(step: Floats) -> Floats:
    return np.where(np.abs(step) > _GROWN, step, 0.0)


def worst_response(
    graph: FactorGraph, respond: Callable[[Floats], Floats]
) -> tuple[Floats, Floats]:
    """A field of size 1 that pushes every soft mode, and the size of each log-belief's response.

    A random field can all but miss a mode, but the signs of its response do not (Hager, 1984).
    """
    field = nudge_pattern(graph)
    largest = np.zeros(graph.node_size)
    for _ in range(_ALIGNMENTS):
        response = respond(field)
        largest = np.maximum(largest, np.abs(response))
        field = frozen(np.sign(response) / 2)
    return field, largest
