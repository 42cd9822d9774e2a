"""A fixed point of message passing, with the adjoint and the Hessian that it offers."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, frozen
from gradmethods.inference.adjoint import AdjointIteration
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.fixed_point import FixedPoint
from gradmethods.inference.messages import log_partition
from gradmethods.memo import memoised
from gradmethods.model.conditioning import levelled
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model

if TYPE_CHECKING:
    from gradmethods.lagrangian.full import FullSystem
    from gradmethods.lagrangian.protocol import DefiniteSystem


class ReweightedSolution(Solution):
    """What `Bethe`, `TreeReweighted` and `Counting` return."""

    counting: CountingNumbers
    fixed_point: FixedPoint
    has_adjoint = True
    has_hessian = True

    def __init__(
        self,
        model: Model,
        inference: Inference,
        counting: CountingNumbers,
        point: FixedPoint,
        *,
        error: float,
        iterations: int,
        algorithms: tuple[str, ...],
    ) -> None:
        super().__init__(
            model,
            inference,
            point.marginals,
            log_partition=math.nan,  # computed when it is asked for
            error=error,
            iterations=iterations,
            algorithms=algorithms,
        )
        self.counting = counting
        self.fixed_point = point
        self.rate = point.rate
        self.susceptibility = point.susceptibility

    def _own(self, marginals: ArrayLike) -> Floats:
        return frozen(np.asarray(marginals))  # fresh from a solver, so nobody else holds it

    @property
    def messages(self) -> Floats:
        """The log-messages to the variables: for each factor, each of its variables, by state."""
        return self.fixed_point.logs

    @property
    def log_partition(self) -> float:
        return _log_partition(self)

    def adjoint(self, seeds: Floats) -> AdjointIteration:
        return AdjointIteration(self.model, self.counting, self.fixed_point, seeds)

    def hessians(self, shifts: tuple[float, ...]) -> Iterator["DefiniteSystem"]:
        from gradmethods.lagrangian.candidates import reduced_systems  # SciPy is slow to import

        softness = self.susceptibility, self.fixed_point.log_response
        return reduced_systems(self.model.graph, self.marginals, self.counting, shifts, *softness)

    def full_systems(self, shifts: tuple[float, ...]) -> Iterator["FullSystem"]:
        from gradmethods.lagrangian.candidates import full_systems

        return full_systems(self.model, self.marginals, self.counting, shifts)


@memoised
def _log_partition(solution: ReweightedSolution) -> float:
    model, offset = levelled(solution.model)
    return offset + log_partition(model, solution.counting, solution.messages, solution.marginals)
