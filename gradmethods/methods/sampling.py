"""The gradient of a sampled solution."""

from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import TINY, Floats, frozen
from gradmethods.backend.moments import covariance_with
from gradmethods.backend.vectors import norm
from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import Solution
from gradmethods.methods.accuracy import Accuracy
from gradmethods.methods.base import Gradient, GradientMethod, Work


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledGradient(Gradient):
    """A gradient that was estimated from samples.

    Attributes:
        standard_errors: The standard error of each entry of `values`.
        r_hat: The largest split-R̂ of any entry's indicator. It is near 1 where the chains agree.
    """

    standard_errors: Floats
    r_hat: float


@dataclass(frozen=True)
class SampleCovariance(GradientMethod):
    """The exact gradient Cov(f, g·f), estimated from the chains of a `Gibbs` solution.

    The sampler's budget sets the accuracy. Read it from the result's `error_estimate` and
    `standard_errors`. `gradient` raises `NotApplicableError` for a solution without samples.

    Args:
        tol: Has no effect on the estimate. It is there because every method has one.

    Raises:
        ValueError: `tol` is not between 0 and 1.
    """

    needs_tables = False

    def compute(self, solution: Solution, g: Floats) -> SampledGradient:
        """The method itself. Call `gradient`, which checks the arguments and the result.

        Args:
            solution: A sampled solution.
            g: ∂L/∂μ, as a finite vector in the flat layout.

        Returns:
            The estimate, with the `standard_errors` of its entries and the chains' `r_hat`.

        Raises:
            NotApplicableError: The solution has no samples.
        """
        if not solution.is_sampled:
            raise NotApplicableError(
                f"SampleCovariance needs a solution of Gibbs, not of {solution.inference!r}"
            )
        # Taking out each block's mean changes no covariance, and keeps the sums small.
        seeds, _ = covariance_with(solution.model.graph, solution.marginals, g)
        centred = seeds / np.maximum(solution.marginals, TINY)
        sampled = solution.sampled_covariance(frozen(centred))
        return SampledGradient(
            sampled.values,
            error_estimate=Accuracy.estimate(norm(sampled.standard_errors), norm(sampled.values)),
            work=Work(sweeps=solution.iterations),
            algorithm="gibbs",
            sensitivity=0.0,
            standard_errors=sampled.standard_errors,
            r_hat=sampled.r_hat,
        )
