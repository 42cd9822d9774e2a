"""What an iteration ends with, and how it got there."""

import enum
import functools
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.kinds.protocol import EdgeMarginals
from gradmethods.inference.progress import Progress

_UNKNOWN_RATE = 0.99  # sweeps that gave way to Newton's method were at least about this slow
_UNFELT = 1e-13  # a marginal that responds less to a field stays under the floor on gradients


class Stage(enum.Enum):
    """An algorithm that a solve can run. The value is its name in `Solution.algorithms`."""

    SWEEPS = "sweeps"
    DAMPED_SWEEPS = "damped sweeps"
    NEWTON = "newton"
    COORDINATE_ASCENT = "coordinate ascent"

    @classmethod
    def of_sweeps(cls, damping: float) -> "Stage":
        return cls.DAMPED_SWEEPS if damping else cls.SWEEPS


@dataclass(frozen=True)
class FixedPoint:
    stage: Stage
    """The algorithm that reached it."""
    marginals: Floats
    state: Floats
    """What the iteration updates: the messages, or mean field's beliefs."""
    is_in_logs: bool
    error: float
    """An estimate of the largest error in a marginal."""
    rate: float
    """The factor by which a sweep shrinks the slowest mode seen, or 1 after Newton's method."""
    change: float
    """How far the last iteration moved."""
    susceptibility: float
    """How much the slowest mode magnifies a residual."""
    leeway: float = 0.0
    """How far the log-marginals may move before the search for hidden modes must be made again."""
    log_response: Floats | None = None
    """After Newton's method: how far each log-belief moves under a field of size 1."""
    edges: EdgeMarginals | None = None
    """After message passing on `Shared` or `Banded` edges: each edge's own marginals."""

    @classmethod
    def of_sweeps(
        cls,
        stage: Stage,
        progress: Progress,
        marginals: Floats,
        state: Floats,
        is_in_logs: bool,
        edges: EdgeMarginals | None = None,
    ) -> "FixedPoint":
        # An iteration that ended on rounding noise, or landed on the answer, has shown no rate.
        rate = progress.lasting_rate if progress.lasting_rate < 1 else 0.0
        return cls(
            stage,
            marginals,
            state,
            is_in_logs,
            error=progress.residual,
            rate=rate,
            change=progress.change,
            susceptibility=1 / (1 - rate),
            edges=edges,
        )

    @classmethod
    def of_newton(
        cls, marginals: Floats, messages: Floats, error: float, log_response: Floats
    ) -> "FixedPoint":
        sizes = np.abs(log_response)
        is_felt = marginals[: len(sizes)] * sizes > _UNFELT
        return cls(
            Stage.NEWTON,
            marginals,
            messages,
            is_in_logs=True,
            error=error,
            rate=1.0,
            change=error,
            susceptibility=float(sizes.max(where=is_felt, initial=1.0)),
            log_response=sizes,
        )

    @property
    def sweep_rate(self) -> float:
        """The rate to expect of sweeps near here, forward or adjoint, whose start may hide it."""
        if self.rate < 1:
            return self.rate
        return max(_UNKNOWN_RATE, 1 - 1 / self.susceptibility)

    @functools.cached_property
    def logs(self) -> Floats:
        return self.passing_logs()

    def passing_logs(self) -> Floats:
        """`logs` for a single use, so that the point does not keep another message vector."""
        return frozen(self.state if self.is_in_logs else np.log(self.state))
