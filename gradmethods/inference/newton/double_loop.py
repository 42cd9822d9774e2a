"""Newton's method on the free energy, as a double loop.

The outer loop climbs the envelope G(y), and the inner loop finds its value at each y. A cold start
follows the solution down from a high temperature. `steps` has the steps of both loops, and
`stopping` says when they end.
"""

import math

import numpy as np

from gradmethods.arrays import EPSILON, Floats
from gradmethods.backend.layout import node_entries
from gradmethods.backend.softmax import normalise
from gradmethods.inference.messages import belief_sums
from gradmethods.inference.newton.curvature import Curvature
from gradmethods.inference.newton.envelope import Envelope, Point
from gradmethods.inference.newton.steps import RARE, Stepper
from gradmethods.inference.newton.stopping import LOOSEST_TOLERANCE, OuterRule
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model

_STAGE_TOLERANCE = 1e-2  # a stage of annealing only has to give the next one its start
_ROUNDING_PER_LOG = 4 * EPSILON  # a marginal is off by a few roundings of the largest log in it
_LEAST_ROUNDING = 1e-14  # what the solves leave in a marginal, however small the logs
_RESTORED_MASS = 1e-9  # one that the linear system sees, and that moves no other marginal
_DEEPEST_CAVITY = 40.0  # a restored cavity is no further out than such a mass needs


class Newton:
    """One solve: call `run`, and then `finish` for the answer."""

    _envelope: Envelope
    _point: Point

    def __init__(self, model: Model, counting: CountingNumbers, max_iterations: int) -> None:
        self._model = model
        self._graph = model.graph
        self._counting = counting
        tables = model.theta[model.graph.node_size :]
        largest_potential = np.abs(tables).max(where=tables > -math.inf, initial=counting.heaviest)
        self._largest_log = float(largest_potential) / counting.lightest
        self._rounding = max(_ROUNDING_PER_LOG * self._largest_log, _LEAST_ROUNDING)
        self._stepper = Stepper(model, counting, self._rounding, max_iterations)
        self.error = math.inf
        """An estimate of the largest error in a marginal."""
        self.log_response: Floats | None = None
        """How far each log-belief moves under a field of size 1, once a maximum is found."""

    @property
    def iterations(self) -> int:
        """Linear systems solved, inner and outer."""
        return self._stepper.solves

    def run(self, tol: float, messages: Floats | None) -> bool:
        """Solve from the given log-messages, or from cold. Returns whether `tol` was met."""
        if messages is None:
            beliefs, cavities = self._anneal()
        else:
            beliefs = belief_sums(self._model, self._counting, messages)
            normalise(self._graph, beliefs)
            cavities = beliefs.take(node_entries(self._graph)) - messages
        self._envelope = Envelope(self._model, self._counting)
        tol = min(tol, LOOSEST_TOLERANCE)
        converged = self._find_maximum(self._envelope.relax(beliefs, cavities), tol)
        has_hard_zeros = self._model.coupling == math.inf
        if converged and messages is None and has_hard_zeros:
            self._restore_vanished_states(tol)
        return converged

    def finish(self) -> tuple[Floats, Floats]:
        """The marginals and the log-messages."""
        point = self._point
        entries = node_entries(self._graph)
        is_possible = self._envelope.possible.take(entries)
        messages = np.zeros(len(entries))
        np.subtract(point.reference.take(entries), point.cavities, out=messages, where=is_possible)
        return point.marginals, messages

    def _anneal(self) -> tuple[Floats, Floats]:
        """Solve loosely at θ/2ᵏ, ..., θ/2, and predict the log-beliefs and cavities at θ."""
        stages = math.ceil(math.log2(self._largest_log))
        beliefs = belief_sums(self._model, self._counting, None) / 2**stages
        cavities = beliefs.take(node_entries(self._graph))
        earlier = None
        for stage in range(stages, 0, -1):
            heated = Model(self._graph, self._model.theta / 2**stage)
            self._envelope = Envelope(heated, self._counting)
            start = self._envelope.relax(beliefs, cavities)
            self._find_maximum(start, _STAGE_TOLERANCE, is_stage=True)
            latest = self._point
            if earlier is None:
                earlier = latest
            beliefs = _extrapolate(earlier.beliefs, latest.beliefs)
            cavities = _extrapolate(earlier.cavities, latest.cavities)
            earlier = latest
        return beliefs, cavities

    def _restore_vanished_states(self, tol: float) -> None:
        """Give vanished states a little mass and climb again, for as long as that gains.

        Annealing can drive a state so near 0 that nothing shows when it should come back.
        """
        while (self._envelope.possible & (self._point.beliefs < math.log(RARE))).any():
            point = self._point
            error = self.error
            log_response = self.log_response
            converged = self._find_maximum(self._with_restored_states(point), tol)
            least_gain = _RESTORED_MASS * len(point.beliefs) * self._counting.heaviest
            if not (converged and self._point.value > point.value + least_gain):
                self._point = point
                self.error = error
                self.log_response = log_response
                return

    def _with_restored_states(self, point: Point) -> Point:
        raised = np.maximum(point.beliefs, math.log(_RESTORED_MASS))
        clipped = point.cavities.clip(-_DEEPEST_CAVITY, _DEEPEST_CAVITY)
        reference = np.where(self._envelope.possible, raised, -math.inf)
        cavities = np.where(point.cavities > -math.inf, clipped, -math.inf)
        return self._envelope.relax(reference, cavities)

    def _find_maximum(self, point: Point, tol: float, is_stage: bool = False) -> bool:
        """Climb, and step off each saddle, where a symmetric model has no slope to follow."""
        self.log_response = None
        while self._climb(point, tol, is_stage):
            if is_stage and self._stepper.relative_sigma <= tol:
                return True  # M + στ was definite for so small a σ that no check is needed
            point = self._point
            curvature = Curvature(self._graph, point.marginals, self._counting)
            self.log_response = curvature.log_response()
            if self.log_response is not None:
                return True
            step = curvature.step_off_saddle(self._envelope.lag(point), point.mismatch)
            if step is None:
                return False
            in_beliefs, in_cavities = step
            point = self._envelope.relax(point.beliefs + in_beliefs, point.cavities + in_cavities)
        return False

    def _climb(self, start: Point, tol: float, is_stage: bool) -> bool:
        """The outer loop, at one temperature. Returns whether `self._point` is within `tol`."""
        envelope = self._envelope
        stepper = self._stepper
        masses = start.marginals[: self._graph.node_size]
        gap = float(np.abs(masses - np.exp(start.reference)).max(initial=0.0))
        self._point = stepper.settle(envelope, start, gap)
        self.error = max(gap, self._point.inconsistency)

        rule = OuterRule(tol, self._rounding, is_stage)
        while stepper.solves_left > 0:
            step = stepper.outer_step(envelope, self._point)
            self.error = step.error
            rule.record(self._point, step)
            if rule.has_converged(step):
                break
            if rule.has_stalled(step):
                self.error = rule.best_error
                break
            self._point = stepper.try_step(envelope, self._point, step)

        if rule.accepted is None:
            return False
        point, step = rule.accepted
        self._point = stepper.last_step(envelope, point, step)
        self.error = step.error
        return True


def _extrapolate(earlier: Floats, latest: Floats) -> Floats:
    """From θ/2 and θ to 2θ along a straight line, which logs follow more closely as θ grows."""
    return np.asarray(3 * latest - 2 * np.where(earlier > -math.inf, earlier, 0.0))
