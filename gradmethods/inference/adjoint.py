"""The adjoint of message passing as an `Iteration`."""

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.sweeps.adjoint import Adjoint, AdjointUpdate
from gradmethods.backend.vectors import norm
from gradmethods.inference.driver import Iteration
from gradmethods.inference.fixed_point import FixedPoint
from gradmethods.inference.sweeps import fits_in_single
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model

_SINGLE_NOISE = 1e-7  # one rounding, relative to the seeds
_SINGLE_RANGE = 1e10  # of the seeds' norm, so that the squares of the changes fit in float32


class AdjointIteration(Iteration):
    """Its changes, and so its tolerances, are in units of the seeds' norm over the largest ĉ."""

    def __init__(
        self, model: Model, counting: CountingNumbers, point: FixedPoint, seeds: Floats
    ) -> None:
        seed_size = norm(seeds) or 1.0
        self.unit = seed_size / counting.largest_total
        # A change in a cotangent reaches the gradient divided by ĉ_i or by ρ_α.
        divisor = counting.lightest if counting.is_general else 1.0
        self.scale = 1 / (self.unit * divisor)
        self.single_noise = _SINGLE_NOISE * counting.largest_total / divisor
        marginals = frozen(point.marginals)
        is_consistent = not point.is_in_logs  # only sweeps on probabilities wait for every state
        self._adjoint = Adjoint(
            model.graph, marginals, counting.weights, seeds, is_consistent, counting.inverse_totals
        )
        seeds_fit = all(1 / _SINGLE_RANGE < size < _SINGLE_RANGE for size in (seed_size, self.unit))
        self._fits_in_single = seeds_fit and fits_in_single(model, counting)

    def sweep(self, damping: float) -> float:
        return self._adjoint.sweep(damping)

    def single_copy(self) -> AdjointUpdate | None:
        return self._adjoint.single_copy() if self._fits_in_single else None

    def adopt(self, single: AdjointUpdate) -> None:
        self._adjoint.adopt(single)

    def gradient(self) -> tuple[Floats, float, float]:
        """dL/dθ so far, its norm, and the norm of the terms that it was summed from."""
        return self._adjoint.gradient()
