"""What the linear methods ask of a system."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from gradmethods.arrays import Floats
from gradmethods.linalg.blocks import BlockMatrix
from gradmethods.linalg.factorisers import Solve


@dataclass(frozen=True)
class Estimate:
    """A gradient, and what it leaves of the equations. All norms are in the units of the gradient."""

    values: Floats
    size: float
    residual: float
    terms: float
    """The norm of the terms that the gradient is summed from. Where it is far above `size`, they cancel."""


class LagrangianSystem(Protocol):
    is_shifted: bool
    """Whether the matrix was moved off a singularity, so that an exact solve with it is only a step."""

    def refinements(self, seeds: Floats, solve: Solve) -> Iterator[Estimate]:
        """Ever better gradients for the seeds μ·(g − E[g]), with one call of `solve` for each."""
        ...


class DefiniteSystem(LagrangianSystem, Protocol):
    def hessian(self) -> BlockMatrix:
        """The negative Hessian of the objective, with a block for each variable."""
        ...
