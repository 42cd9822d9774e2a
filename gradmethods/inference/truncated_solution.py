"""What a fixed number of sweeps leaves: marginals, and the tape that differentiates them."""

import math
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Booleans, Floats, float_vector, frozen
from gradmethods.backend.truncated.read_out import ReadOut
from gradmethods.backend.vectors import norm
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import DEFAULT_TOLERANCE, Inference, Solution, solve
from gradmethods.inference.expansion import dense_model
from gradmethods.memo import memoised
from gradmethods.model.model import Model


class Sweeps(Protocol):
    """The state after the last sweep, as a function of θ."""

    def pull_back(self, bars: Floats) -> Floats:
        """dL/dθ in the flat layout, from ∂L/∂state. It may overwrite `bars`."""


class TruncatedSolution(Solution):
    """What `Truncated` returns. `offset` is what levelling the model took off log Z."""

    has_tape = True

    def __init__(
        self,
        model: Model,
        inference: Inference,
        count: int,
        sweeps: Sweeps,
        read_out: ReadOut,
        offset: float,
    ) -> None:
        super().__init__(
            model,
            inference,
            read_out.marginals,
            offset + read_out.log_partition,
            iterations=count,
            algorithms=("truncated sweeps",),
        )
        self._sweeps = sweeps
        self._read_out = read_out

    @property
    def log_marginals(self) -> Floats:
        return self._read_out.log_marginals

    def pull_back(self, g: ArrayLike) -> Floats:
        gradient, _ = self.pull_back_to_start(g)
        return gradient

    def pull_back_to_start(self, g: ArrayLike) -> tuple[Floats, float]:
        """`pull_back`, and the norm of the bars that a `Tape` leaves on its cold start."""
        vector = self._support(g)
        masses = self.marginals[: len(vector)]
        bars = self._finite(vector, masses > 0) * masses
        gradient, state_bars = self._read_out.pull_back_logs(bars)
        return self._through_sweeps(gradient, state_bars), norm(state_bars)

    def pull_back_logs(self, g: ArrayLike) -> Floats:
        vector = self._support(g)
        bars = self._finite(vector, self._read_out.is_possible(len(vector)))
        return self._through_sweeps(*self._read_out.pull_back_logs(bars))

    def log_partition_gradient(self) -> Floats:
        return _log_partition_gradient(self)

    def dense(self) -> Solution:
        return _dense(self) if self.model.graph.structure else self

    def _support(self, g: ArrayLike) -> Floats:
        """g as a vector, cut short after the variables where it is zero on every factor."""
        graph = self.model.graph
        size = graph.node_size if np.shape(g) == (graph.node_size,) else graph.size
        vector = float_vector(g, size, "g")
        return vector if vector[graph.node_size :].any() else vector[: graph.node_size]

    def _finite(self, g: Floats, is_possible: Booleans) -> Floats:
        """g with 0 at the impossible entries, where it may have been anything."""
        masked = np.where(is_possible, g, 0.0)
        if not np.isfinite(masked).all():
            entry = int(np.argmin(np.isfinite(masked)))
            place = self.model.graph.describe_entry(entry)
            raise ValueError(f"g is {g[entry]} at {place}, which is possible")
        return masked

    def _through_sweeps(self, direct: Floats, state_bars: Floats) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            direct += self._sweeps.pull_back(state_bars)
        if not np.isfinite(direct).all():
            raise ConvergenceError(
                f"the gradient of {self.inference!r} overflows, because each sweep magnifies a "
                "change in θ, as at an unstable fixed point: make fewer sweeps",
                math.inf,
            )
        return direct


@memoised
def _log_partition_gradient(solution: TruncatedSolution) -> Floats:
    return frozen(solution._through_sweeps(*solution._read_out.pull_back_log_partition()))


@memoised
def _dense(solution: TruncatedSolution) -> Solution:
    model = dense_model(solution.model, f"the dense form of {solution.inference!r}")
    return solve(solution.inference, model, DEFAULT_TOLERANCE, None)
