"""Picks a method from what the solution offers, and from how its inference converged."""

import dataclasses
from dataclasses import dataclass

from gradmethods.arrays import Floats
from gradmethods.errors import ConvergenceError, NotAMaximumError, NotApplicableError
from gradmethods.inference.base import Solution
from gradmethods.inference.fixed_point import Stage
from gradmethods.methods.back_bp import BackBP
from gradmethods.methods.base import Gradient, GradientMethod
from gradmethods.methods.cholesky import Cholesky
from gradmethods.methods.perturbation import Perturbation
from gradmethods.methods.sampling import SampleCovariance
from gradmethods.methods.symmlq import Symmlq
from gradmethods.methods.unrolled import Unrolled

# Both limits are where the times cross on grids and random graphs. Neither is sharp.
_SLOW_RATE = 0.98  # sweeps that contract more slowly lose to a linear solver
_SMALL_MODEL = 100_000  # entries: up to this, a factorisation is as quick as a slow Krylov solve


@dataclass(frozen=True)
class Auto(GradientMethod):
    """Runs the method that should be fastest, and the next one if that fails.

    `Gradient.algorithm` names the one that ran. This is the only method that calls others.

    Args:
        tol: The relative 2-norm error wanted in the gradient.

    Raises:
        ValueError: `tol` is not between 0 and 1.
    """

    needs_tables = False

    def ranking(self, solution: Solution) -> list[GradientMethod]:
        """Choose the methods for a solution, without running any.

        Args:
            solution: What `infer` returned.

        Returns:
            The methods that apply, in the order in which they are tried.
        """
        if solution.is_sampled:
            return [SampleCovariance(self.tol)]
        if solution.has_tape:
            return [Unrolled(self.tol)]
        is_fast = solution.rate < _SLOW_RATE
        kinds: list[type[GradientMethod]] = []
        if solution.has_adjoint and is_fast:
            kinds.append(BackBP)
        if solution.has_hessian:
            should_factorise = not is_fast and _is_cheap_to_factorise(solution)
            kinds += [Cholesky, Symmlq] if should_factorise else [Symmlq, Cholesky]
        if solution.has_adjoint and not is_fast:
            kinds.append(BackBP)
        kinds.append(Perturbation)
        return [kind(self.tol) for kind in kinds]

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        failures: list[ConvergenceError | NotApplicableError] = []
        for method in self.ranking(solution):
            try:
                gradient = method._compute_any_kind(solution, g)
            except NotAMaximumError:
                raise  # there is no derivative, whatever a weaker method would say
            except (ConvergenceError, NotApplicableError) as error:
                failures.append(error)
            else:
                algorithm = f"{type(method).__name__}: {gradient.algorithm}"
                return dataclasses.replace(gradient, algorithm=algorithm)

        reasons = ". ".join(map(str, failures))
        residuals = [each.residual for each in failures if isinstance(each, ConvergenceError)]
        if not residuals:
            raise NotApplicableError(f"no method applies: {reasons}")
        raise ConvergenceError(f"no method met the tolerance. {reasons}", min(residuals))


def _is_cheap_to_factorise(solution: Solution) -> bool:
    """Newton's method has factorised the same pattern many times, so once more adds little."""
    point = solution.fixed_point
    if point and point.stage is Stage.NEWTON:
        return True
    return solution.model.graph.size <= _SMALL_MODEL
