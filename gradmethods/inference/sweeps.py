"""Runs sweeps until they converge or stop making progress."""

import contextlib
import math

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.inference import pairwise_sweeps
from gradmethods.inference.general_sweeps import GeneralSweeps
from gradmethods.inference.pairwise_sweeps import OutOfRangeError, PairwiseSweeps
from gradmethods.inference.progress import Progress, Verdict
from gradmethods.memo import memoised
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.schedule import schedule

RESCUE_DAMPING = 0.5
_HIGH_DEGREE = 8


@memoised
def symmetry_breaker(graph: FactorGraph) -> tuple[Floats, Floats]:
    """Fixed weights near 1 on the variables' states, and their inverses.

    From uniform messages, a model with a symmetry stays on a symmetric stationary point even where that is a
    saddle. One sweep under these weights is enough to fall off it.
    """
    weights = np.exp(np.random.default_rng(0).uniform(-0.01, 0.01, graph.node_size))
    return frozen(weights), frozen(1 / weights)


def may_have_saddles(graph: FactorGraph, counting: CountingNumbers) -> bool:
    """Whether the weights are more than any mixture of forests could put on the loopy core."""
    plan = schedule(graph)
    return not counting.is_concave and counting.largest * plan.core_links > plan.core_variables


def default_patience(graph: FactorGraph) -> float:
    """Sweeps to wait for the change to halve. On a larger graph transients last longer, and Newton costs more."""
    return 50 + math.sqrt(graph.n_variables)


@memoised
def _highest_degree(graph: FactorGraph) -> int:
    return int(np.bincount(graph.layout.slot_variable).max(initial=0))


class Sweeper:
    """Message passing from given log-messages, on the tuned path for as long as that is safe.

    `rate` is how fast the sweeps that gave those messages converged.
    """

    def __init__(
        self, model: Model, counting: CountingNumbers, messages: Floats | None, rate: float | None = None
    ) -> None:
        self._start, self._rate = (model, counting, messages), rate
        self._begin(tuned=pairwise_sweeps.suits(model, counting))

    def _begin(self, tuned: bool) -> None:
        model, counting, messages = self._start
        path: PairwiseSweeps | GeneralSweeps | None = None
        if tuned:
            with contextlib.suppress(OutOfRangeError):
                path = PairwiseSweeps(*self._start)
        self.path = path or GeneralSweeps(*self._start)
        self._is_symmetric = messages is None and may_have_saddles(model.graph, counting)

    def _sweep(self, damping: float) -> float:
        graph, path = self._start[0].graph, self.path
        if self._is_symmetric:
            self._is_symmetric = False
            weights, inverses = symmetry_breaker(graph)
            path.tilt(weights)
            change = path.sweep(damping)
            path.tilt(inverses)
            return max(change, 0.01)
        # A marginal moves by at most half the sum of the changes in its messages' logs, and a table's by a bit more.
        degree = _highest_degree(graph)
        gain = max(1.0, 0.6 * min(degree, _HIGH_DEGREE) * self._start[1].largest)
        if degree <= _HIGH_DEGREE:
            return gain * path.sweep(damping)
        before = path.beliefs()  # at a hub that bound is far too wide, so look at the beliefs themselves
        return max(gain * path.sweep(damping), 2 * float(np.abs(path.beliefs() - before).max()) / (1 - damping))

    def run(self, tol: float, damping: float, max_sweeps: int, patience: float) -> tuple[Verdict, Progress]:
        progress, verdict = Progress(patience, self._rate), Verdict.RUNNING
        while verdict is Verdict.RUNNING and progress.iterations < max_sweeps:
            try:
                verdict = progress.record(self._sweep(damping), tol)
            except OutOfRangeError:
                self._begin(tuned=False)
                progress = Progress(patience, self._rate)
        return verdict, progress
