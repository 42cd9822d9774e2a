"""Message passing as an `Iteration`: on probabilities where that is safe, and otherwise in logs."""

import contextlib
from typing import NamedTuple

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.sweeps.logs import LogSweeps
from gradmethods.backend.sweeps.probabilities import (
    MAX_EXPONENT,
    OutOfRangeError,
    ProbabilitySweeps,
)
from gradmethods.backend.sweeps.update import MessageUpdate
from gradmethods.inference.driver import Driver, Iteration
from gradmethods.inference.messages import message_floor
from gradmethods.inference.progress import Progress, Verdict
from gradmethods.memo import memoised
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.support import pruned_unaries

_MAX_SINGLE_EXPONENT = 30.0  # of θ_α / ρ_α: a message then spans e⁶⁰, and float32 reaches e⁸⁷
_SINGLE_NOISE = 7e-7  # in the log of a message: about six roundings

# A marginal moves by at most half the sum of the changes in its messages' logs, and a table's by
# a little more. At a hub that bound is far too large, so there the beliefs themselves are watched.
_GAIN_PER_MESSAGE = 0.6
_HUB_DEGREE = 8


def fits_in_single(model: Model, counting: CountingNumbers) -> bool:
    return model.coupling <= _MAX_SINGLE_EXPONENT * counting.smallest


def probability_sweeps(
    model: Model, counting: CountingNumbers, messages: Floats | None
) -> ProbabilitySweeps:
    """From log-messages, or from uniform ones. Raises `OutOfRangeError` at once or later."""
    if model.coupling > MAX_EXPONENT * counting.smallest:
        raise OutOfRangeError
    unaries = pruned_unaries(model)
    return ProbabilitySweeps(
        model.graph, model.theta, unaries, counting.weights, messages, counting.inverse_totals
    )


def log_sweeps(model: Model, counting: CountingNumbers, messages: Floats | None) -> LogSweeps:
    unaries = pruned_unaries(model)
    floor = message_floor(model, counting)
    inverses = counting.inverse_totals
    return LogSweeps(model.graph, model.theta, unaries, counting.weights, messages, floor, inverses)


class MessagePassing(Iteration):
    """Measures the sweeps' changes as errors in the marginals."""

    def __init__(
        self,
        model: Model,
        counting: CountingNumbers,
        sweeps: ProbabilitySweeps | LogSweeps,
        is_warm: bool,
    ) -> None:
        degree = _highest_degree(model.graph)
        self.sweeps = sweeps
        self.is_warm = is_warm
        self.scale = max(1.0, _GAIN_PER_MESSAGE * min(degree, _HUB_DEGREE) * counting.largest_power)
        self.single_noise = self.scale * _SINGLE_NOISE
        self._has_hub = degree > _HUB_DEGREE
        self._fits_in_single = fits_in_single(model, counting)

    def sweep(self, damping: float) -> float:
        if not self._has_hub:
            return self.sweeps.sweep(damping)
        before = self.sweeps.beliefs()
        change = self.sweeps.sweep(damping)
        moved = float(np.abs(self.sweeps.beliefs() - before).max())
        return max(change, 2 * moved / (1 - damping) / self.scale)  # a table may move twice as far

    def single_copy(self) -> MessageUpdate | None:
        return self.sweeps.single_copy() if self._fits_in_single else None

    def adopt(self, single: MessageUpdate) -> None:
        self.sweeps.adopt(single)


class Outcome(NamedTuple):
    verdict: Verdict
    progress: Progress
    sweeps: ProbabilitySweeps | LogSweeps


def pass_messages(
    model: Model,
    counting: CountingNumbers,
    messages: Floats | None,
    tol: float,
    *,
    max_sweeps: int,
    damping: float,
    patience: float,
    known_rate: float | None = None,
    allows_single: bool = True,
) -> Outcome:
    """Drive sweeps from these log-messages. If probabilities leave their range, start again."""

    def drive(sweeps: ProbabilitySweeps | LogSweeps) -> Outcome:
        iteration = MessagePassing(model, counting, sweeps, is_warm=messages is not None)
        driver = Driver(iteration, max_sweeps, damping, patience, known_rate, allows_single)
        verdict = driver.run(tol)
        return Outcome(verdict, driver.progress, sweeps)

    with contextlib.suppress(OutOfRangeError):
        return drive(probability_sweeps(model, counting, messages))
    return drive(log_sweeps(model, counting, messages))


@memoised
def _highest_degree(graph: FactorGraph) -> int:
    return int(np.bincount(graph.layout.slot_variable).max(initial=0))
