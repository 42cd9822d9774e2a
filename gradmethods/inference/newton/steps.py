"""The steps of the double loop, each from one solve with M + στ.

σ = 1 is the plain double loop, which always gains. σ = 0 is Newton's method. In between, σ acts as
a trust region. M + στ must be positive definite, so the iteration is drawn to maxima only.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from gradmethods.arrays import EPSILON, Floats
from gradmethods.backend.layout import node_entries
from gradmethods.backend.log_sums import NEGLIGIBLE, RISING
from gradmethods.backend.moments import covariance_with
from gradmethods.errors import InvalidModelError
from gradmethods.inference.newton.envelope import Envelope, Point
from gradmethods.inference.newton.stopping import SMALL_SIGMA, InnerRule, Step
from gradmethods.lagrangian.polytope import has_consistent_marginals
from gradmethods.lagrangian.reduced import ReducedSystem
from gradmethods.lagrangian.structure import analysis
from gradmethods.linalg.factorisers import choose_factoriser
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model

RARE = 1e-16
"""A rarer state moves no other marginal. It leaves the linear system, and takes plain updates."""

# The trust region. Larger factors adapt in fewer steps, and overshoot the best σ by more.
_SIGMA_FACTOR = 4
_VANISHING_SIGMA = SMALL_SIGMA / 10  # a step that succeeds with no more than this sets σ to 0

_MAX_LOG_RISE = 10.0  # in one step: an unlikely state's step in logs can be far beyond its range
_STEEP_RISE = 0.1  # in a log: a state that rises so fast is leaving a saddle, however small it is
_RARE_STEP = 0.5  # the share of its plain update that a rare state takes, against oscillation
_MAX_INCONSISTENCY = 1e-2  # beyond this, a point's value says too little about G to accept it
_MAX_EXCESS = 1e-2  # the most that a step may lose on the grounds that its start was unsettled
_VALUE_ROUNDING = 64 * EPSILON  # relative, with a margin for the many terms that a value sums

_MAX_INNER_STEPS = 40  # so that one hopeless outer step cannot use up the budget
_STEP_LENGTHS = 3.0 ** -np.arange(20)  # down to 1e-9, since a nearly flat dual gives huge steps

# The pivots of a singular R_α are raised to a shift. A small one keeps convergence fast, and a
# large one keeps the rounding of R_α⁻¹ from making M indefinite.
_SHIFT_MARGIN = 100  # below the residual, above rounding, and from a first try to the second
_LARGEST_FIRST_SHIFT = 1e-4
_SMALLEST_SECOND_SHIFT = 1e-9


class _Direction(NamedTuple):
    beliefs: Floats
    cavities: Floats


class Stepper:
    """Makes the steps of both loops. σ and the count of solves last through all the stages."""

    def __init__(
        self, model: Model, counting: CountingNumbers, rounding: float, max_solves: int
    ) -> None:
        self._model = model
        self._graph = model.graph
        self._counting = counting
        self._rounding = rounding
        self._max_solves = max_solves
        self._analysis = analysis(model.graph, choose_factoriser("auto"))
        self._tau = np.maximum(-counting.variables, 0.0)
        self.sigma = 0.0
        self.solves = 0

    @property
    def solves_left(self) -> int:
        return self._max_solves - self.solves

    @property
    def relative_sigma(self) -> float:
        """σ, counted for more where ĉ is small, since στ must be small beside M."""
        return self.sigma * self._counting.gain

    def outer_step(self, envelope: Envelope, point: Point) -> Step:
        """The step up G from `point`. It raises σ until M + στ is positive definite."""
        lag = envelope.lag(point)
        direction = self._outer_direction(point, lag)
        masses = point.marginals[: self._graph.node_size]
        rise = lag / self._counting.state_totals  # what a plain update adds to a log-belief
        move = np.where(masses > RARE, (1 - self.sigma) * direction.beliefs, _RARE_STEP * rise)
        ceiling = np.maximum(point.beliefs + _MAX_LOG_RISE, math.log(RARE))
        reference = np.clip(point.beliefs + move, envelope.floor, ceiling)

        marginal_move = float(np.abs(masses * direction.beliefs).max(initial=EPSILON))
        rise_outside_system = rise.max(where=masses <= RARE, initial=0.0)
        rise_inside_system = move.max(where=masses > RARE, initial=0.0)
        return Step(
            beliefs=direction.beliefs,
            cavities=direction.cavities,
            reference=np.where(envelope.possible, reference, -math.inf),
            sigma=self.relative_sigma,
            error=max(marginal_move, point.inconsistency),
            log_move=np.abs(move).max(where=masses > NEGLIGIBLE, initial=0.0),
            is_rising=rise_outside_system > RISING or rise_inside_system > _STEEP_RISE,
        )

    def try_step(self, envelope: Envelope, point: Point, step: Step) -> Point:
        """The point after the step if that does not lower G, and else the same point. Adapts σ."""
        is_plain = self.sigma == 1  # such a step always gains
        lowest_value = -math.inf if is_plain else self._lowest_acceptable_value(point, step)
        trial = envelope.relax(step.reference, point.cavities + step.cavities)
        trial = self.settle(envelope, trial, step.error, lowest_value)
        has_gained = trial.value >= lowest_value and trial.inconsistency < _MAX_INCONSISTENCY
        if is_plain or has_gained:
            self._widen_trust_region()
            return trial
        self._shrink_trust_region()
        return point

    def settle(
        self, envelope: Envelope, point: Point, outer_error: float, lowest_value: float = -math.inf
    ) -> Point:
        """The inner loop: lower the dual at a fixed y, which brings the tables into agreement."""
        rule = InnerRule(outer_error, self._rounding, lowest_value)
        no_lag = np.zeros(len(point.beliefs))
        for _ in range(min(_MAX_INNER_STEPS, self.solves_left)):
            rule.record(point)
            if rule.is_consistent(point) or rule.is_too_low(point) or rule.is_at_rounding():
                break
            direction = self._direction(point, 1.0, no_lag)
            if direction is not None:
                point = self._line_search(envelope, point, direction)
            point = envelope.relax(point.reference, point.cavities)
        if point.value >= lowest_value and point.inconsistency > _MAX_INCONSISTENCY:
            self._require_consistent_marginals(point)
        return point

    def last_step(self, envelope: Envelope, point: Point, step: Step) -> Point:
        """Take a step without relaxing it, so that it meets the stationarity equations exactly.

        The result's reference and cavities then differ by true log-messages.
        """
        beliefs = point.beliefs + step.beliefs
        trial = envelope.evaluate(beliefs, beliefs, point.cavities + step.cavities)
        last = trial if trial.inconsistency <= step.error else point
        # A state outside the linear system got no step, and only its reference meets the equations.
        is_outside = (point.marginals[: self._graph.node_size] <= RARE) & (envelope.tau > 0)
        lead = envelope.finite(point.beliefs) - envelope.finite(point.reference)
        return dataclasses.replace(last, reference=last.beliefs - np.where(is_outside, lead, 0.0))

    def _lowest_acceptable_value(self, point: Point, step: Step) -> float:
        # The point is not fully settled, so its value is too high by about mismatch · step.
        excess = float(np.abs(point.mismatch * step.cavities).sum())
        return (
            point.value
            - self._value_noise(point)
            - min(excess, _MAX_EXCESS * self._counting.heaviest)
        )

    def _value_noise(self, point: Point) -> float:
        return _VALUE_ROUNDING * (
            abs(point.value) + self._graph.n_factors * self._counting.heaviest
        )

    def _widen_trust_region(self) -> None:
        self.sigma = self.sigma / _SIGMA_FACTOR if self.relative_sigma > _VANISHING_SIGMA else 0.0

    def _shrink_trust_region(self) -> None:
        self.sigma = min(1.0, max(_SIGMA_FACTOR * self.sigma, SMALL_SIGMA / self._counting.gain))

    def _line_search(self, envelope: Envelope, point: Point, direction: _Direction) -> Point:
        """The longest step that does not raise the dual, or else the same point."""
        for length in _STEP_LENGTHS:
            beliefs = point.beliefs + length * direction.beliefs
            cavities = point.cavities + length * direction.cavities
            trial = envelope.evaluate(point.reference, beliefs, cavities)
            if trial.value <= point.value + self._value_noise(point):
                return trial
        return point

    def _outer_direction(self, point: Point, lag: Floats) -> _Direction:
        direction = self._direction(point, self.sigma, lag)
        while direction is None and self.sigma < 1:
            self._shrink_trust_region()
            direction = self._direction(point, self.sigma, lag)
        if direction is None:
            return _Direction(np.zeros(len(lag)), np.zeros(len(point.cavities)))
        return direction

    def _direction(self, point: Point, sigma: float, lag: Floats) -> _Direction | None:
        """One solve with M + στ, or None where that is not positive definite."""
        self.solves += 1
        for shift in self._shifts(point):
            system = ReducedSystem(self._graph, point.marginals, self._counting, shift, RARE)
            matrix = system.matrix(self._counting.variables + sigma * self._tau)
            solve = self._analysis.factorise(matrix)
            if solve is not None:
                stationarity = covariance_with(self._graph, point.marginals, lag)[0]
                return _Direction(*system.correct(solve, stationarity, point.mismatch))
            if not system.is_shifted:
                break  # the shift played no part in the failure
        return None

    def _shifts(self, point: Point) -> tuple[float, float]:
        """A shift that falls with the residual, and a larger one to try if that fails."""
        first = max(point.inconsistency / _SHIFT_MARGIN, _SHIFT_MARGIN * self._rounding)
        first = min(first, _LARGEST_FIRST_SHIFT)
        return first, max(_SHIFT_MARGIN * first, _SMALLEST_SECOND_SHIFT)

    def _require_consistent_marginals(self, point: Point) -> None:
        if not has_consistent_marginals(self._model):
            worst_entry = node_entries(self._graph)[np.argmax(point.mismatch)]
            raise InvalidModelError(
                "the model is contradictory: no marginals meet the hard zeros around "
                f"{self._graph.describe_entry(worst_entry)}"
            )
