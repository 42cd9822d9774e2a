"""Reverse mode through the sweeps, as automatic differentiation would do it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradmethods.arrays import TINY, Floats, require_count
from gradmethods.backend.truncated.tape import NO_RECORD, Recurrence
from gradmethods.backend.vectors import norm
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference.base import Solution
from gradmethods.inference.driver import Driver, Iteration, default_patience
from gradmethods.inference.progress import Verdict
from gradmethods.inference.truncated import has_sweeps, recurrence, sweep_with_tape
from gradmethods.methods.accuracy import Accuracy
from gradmethods.methods.base import Gradient, GradientMethod, Work
from gradmethods.model.conditioning import levelled

_PATIENCE = 4  # times that of inference, which has Newton's method to turn to
_BRANCH_MARGIN = 100  # times the errors of both: a gap that they cannot explain
_LOOSEST_SETTLING = 1e-6  # so that the marginals are well within the gap between two branches
_TIGHTEST_SETTLING = 1e-12  # the changes of slow sweeps are mostly rounding below this
_GROWTH = 1.5  # of the depth: all the earlier tries cost twice as much as the last
_SMALLEST_GAP = 1e-8  # 1 − rate: inference itself cannot resolve a slower mode in float64
_REMEDY = "raise max_iterations, or use Auto where sweeps from cold are unstable or too slow"


@dataclass(frozen=True)
class Unrolled(GradientMethod):
    """Reverse mode through the sweeps of inference, which is what automatic differentiation does.

    On a solution of `Truncated` it is the exact gradient of those sweeps, whatever `tol` is.

    On a converged solution of `Bethe`, `TreeReweighted`, `Counting` or `MeanField`, it sweeps from
    a cold start, further and further until the gradient meets `tol`. `gradient` raises
    `NotApplicableError` if those sweeps end at another fixed point, and `ConvergenceError` if they
    do not settle. `BackBP` needs no tape there, and is faster.

    Args:
        tol: The relative 2-norm error wanted in the gradient.
        max_iterations: The most sweeps to unroll for a converged solution.

    Raises:
        ValueError: An option is out of its range.
    """

    needs_tables = False

    max_iterations: int = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_iterations", self.max_iterations)

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        if solution.has_tape:
            work = Work(sweeps=solution.iterations)
            return Gradient(solution.pull_back(g), 0.0, work, algorithm="tape")
        if not has_sweeps(solution.inference):
            raise self._declined(solution, "sweeps to reverse")
        return _ColdRun(self, solution, g).gradient()


class _UntapedSweeps(Iteration):
    def __init__(self, updates: Recurrence) -> None:
        self._updates = updates
        self._state = updates.start()
        self.beliefs = np.exp(updates.log_beliefs(self._state))

    def sweep(self, damping: float) -> float:
        previous = self.beliefs
        self._updates.sweep(self._state, NO_RECORD)
        self.beliefs = np.exp(self._updates.log_beliefs(self._state))
        return float(np.abs(self.beliefs - previous).max(initial=0.0))


class _Truncation(NamedTuple):
    depth: int
    values: Floats  # dL/dθ
    on_start: float  # the norm of ∂L/∂(cold state), which is 0 at a stable fixed point


def _remaining_error(earlier: _Truncation, latest: _Truncation, known_rate: float) -> float:
    """Each further sweep adds about `on_start` to the gradient, and that falls geometrically.

    Its rate shows a mode that the marginals hide, as those of a symmetric model do.
    """
    sweeps = latest.depth - earlier.depth
    seen_rate = (latest.on_start / max(earlier.on_start, TINY)) ** (1 / sweeps)
    rate = min(max(seen_rate, known_rate), 1 - _SMALLEST_GAP)
    moved = norm(latest.values - earlier.values)
    return float(max(moved / (1 - rate**sweeps), latest.on_start / (1 - rate)))


class _ColdRun:
    """The gradient at a fixed point, as the limit of ever deeper truncations."""

    def __init__(self, method: Unrolled, solution: Solution, g: Floats) -> None:
        self._method = method
        self._solution = solution
        self._g = g
        self._accuracy = Accuracy.of(method.tol, solution, norm(solution.marginals * g))
        self._work = Work()
        self._rate = solution.fixed_point.sweep_rate if solution.fixed_point else 0.0

    def gradient(self) -> Gradient:
        limit = self._method.max_iterations
        latest = self._unroll(self._settling_depth())
        error = norm(latest.values)
        was_within = False
        while latest.depth < limit:
            earlier = latest
            latest = self._unroll(min(math.ceil(_GROWTH * latest.depth) + 1, limit))
            error = _remaining_error(earlier, latest, self._rate)
            size = norm(latest.values)
            is_within = self._accuracy.allows(error, size)

            # A slow mode may have emerged only in these last sweeps. The next ones will show it.
            has_forgotten = self._accuracy.allows(latest.on_start / _SMALLEST_GAP, size)
            if is_within and (was_within or has_forgotten):
                estimate = self._accuracy.estimate(error, size)
                return Gradient(latest.values, estimate, self._work, algorithm="sweeps from cold")
            was_within = is_within
        raise self._accuracy.failure(self._method, error, norm(latest.values), _REMEDY)

    def _settling_depth(self) -> int:
        """How many sweeps the variables' marginals take to settle on those of the solution."""
        solution = self._solution
        model, _ = levelled(solution.model)
        sweeps = _UntapedSweeps(recurrence(solution.inference, model))
        patience = _PATIENCE * default_patience(model.graph)
        driver = Driver(sweeps, self._method.max_iterations, patience=patience)
        verdict = driver.run(min(max(self._method.tol, _TIGHTEST_SETTLING), _LOOSEST_SETTLING))
        progress = driver.progress
        if verdict in (Verdict.RUNNING, Verdict.STALLED):
            raise ConvergenceError(
                f"{self._method!r} left the marginals moving by {progress.change:.1e} after "
                f"{progress.iterations} sweeps: {_REMEDY}",
                progress.residual,
            )
        self._work = Work(sweeps=progress.iterations)
        if progress.lasting_rate < 1:
            self._rate = max(self._rate, progress.lasting_rate)
        self._require_same_branch(sweeps.beliefs, progress.residual)
        return progress.iterations

    def _unroll(self, depth: int) -> _Truncation:
        inference = self._solution.inference
        truncated = sweep_with_tape(inference, self._solution.model, depth, inference)
        self._work += Work(inference_runs=1, sweeps=2 * depth)
        return _Truncation(depth, *truncated.pull_back_to_start(self._g))

    def _require_same_branch(self, beliefs: Floats, error: float) -> None:
        solution = self._solution
        gap = np.abs(beliefs - solution.marginals[: len(beliefs)]).max(initial=0.0)
        if gap > _BRANCH_MARGIN * (error + solution.error + _TIGHTEST_SETTLING):
            raise NotApplicableError(
                f"Unrolled does not apply to this solution: sweeps from a cold start end on "
                f"another branch, where a marginal differs by {gap:.2g}. Use Auto"
            )
