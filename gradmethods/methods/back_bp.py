"""Back belief propagation: the adjoint of the message updates, iterated until it converges."""

import math
from dataclasses import dataclass

from gradmethods.arrays import Floats, require_count
from gradmethods.backend.moments import covariance_with
from gradmethods.backend.structure import contraction_norm
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Solution, needs_tables
from gradmethods.inference.driver import (
    RESCUE_DAMPING,
    Driver,
    default_patience,
    with_damping_rescue,
)
from gradmethods.inference.fixed_point import Stage
from gradmethods.inference.progress import Verdict
from gradmethods.methods.accuracy import Accuracy
from gradmethods.methods.base import Gradient, GradientMethod, Work
from gradmethods.methods.loss_gradient import support_of

_PATIENCE = 4  # times that of inference, which has Newton's method to turn to


@dataclass(frozen=True)
class BackBP(GradientMethod):
    """Back belief propagation: message passing in reverse mode (Eaton and Ghahramani, 2009).

    It applies to solutions of `Bethe`, `TreeReweighted` and `Counting`, and is usually the fastest
    method. It converges as fast as message passing does. So `gradient` raises `ConvergenceError`
    where that is unstable or too slow: there, use `Cholesky` or `Symmlq`.

    Args:
        tol: The relative 2-norm error wanted in the gradient.
        max_iterations: The most sweeps.

    Raises:
        ValueError: An option is out of its range.
    """

    max_iterations: int = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_iterations", self.max_iterations)

    def _needs_tables_of(self, solution: Solution) -> bool:
        return solution.has_adjoint and needs_tables(solution.inference)

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        if not solution.has_adjoint:
            raise self._declined(solution, "message updates to reverse")
        run = _Run(self, solution, g)
        point = solution.fixed_point
        was_damped = point is not None and point.stage is Stage.DAMPED_SWEEPS
        gradient = with_damping_rescue(run.attempt, RESCUE_DAMPING if was_damped else 0.0)
        if gradient is None:
            raise run.failure(Verdict.STALLED)
        return gradient


class _Run:
    """One loss gradient. Its attempts share one budget of sweeps."""

    def __init__(self, method: BackBP, solution: Solution, g: Floats) -> None:
        self._method = method
        self._solution = solution
        graph = solution.model.graph
        self._seeds, scale = covariance_with(graph, solution.marginals, support_of(solution, g))
        self._accuracy = Accuracy.of(method.tol, solution, scale)
        # The errors in a statistic's entries may add up where the entries themselves cancel.
        self._gain = contraction_norm(graph)
        self._sweeps = 0
        self._residual = math.inf
        self._seed_size = 1.0

    def attempt(self, damping: float) -> Gradient | None:
        """None where the sweeps stall."""
        accuracy = self._accuracy
        adjoint = self._solution.adjoint(self._seeds)
        point = self._solution.fixed_point
        driver = Driver(
            adjoint,
            max_sweeps=self._method.max_iterations - self._sweeps,
            damping=damping,
            patience=_PATIENCE * default_patience(self._solution.model.graph),
            known_rate=point.sweep_rate if point else None,
        )
        # The gradient's norm is not known until the end. So aim by that of the seeds, and go on if
        # it turns out to be smaller.
        size = adjoint.unit
        verdict = Verdict.CONVERGED
        while verdict is Verdict.CONVERGED and math.isfinite(size):
            verdict = driver.run(accuracy.target(size) / self._gain / adjoint.unit)
            if not driver.is_in_double:
                break
            values, size, terms = adjoint.gradient()
            error = driver.progress.error * adjoint.unit * self._gain
            if accuracy.allows(error, size):
                return Gradient(
                    values,
                    error_estimate=accuracy.estimate(error, size),
                    work=Work(sweeps=self._sweeps + driver.progress.iterations),
                    algorithm=Stage.of_sweeps(damping).value,
                    sensitivity=accuracy.relative(terms * self._gain, size),
                )

        self._sweeps += driver.progress.iterations
        self._seed_size = adjoint.unit
        self._residual = driver.progress.residual * adjoint.unit
        if verdict is not Verdict.STALLED:
            raise self.failure(verdict)
        return None

    def failure(self, verdict: Verdict) -> ConvergenceError:
        if verdict is Verdict.RUNNING:
            remedy = "raise max_iterations"
        else:
            remedy = (
                "message passing is unstable or too slow at this solution, or it is no maximum; "
                "use Cholesky"
            )
        return self._accuracy.failure(self._method, self._residual, self._seed_size, remedy)
