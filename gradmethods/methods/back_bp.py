"""Back belief propagation: the adjoint of the message updates, iterated until it converges."""

import math
from dataclasses import dataclass

from gradmethods.arrays import Floats, require_count
from gradmethods.inference.base import Solution
from gradmethods.inference.progress import Progress, Verdict
from gradmethods.inference.sweeps import RESCUE_DAMPING, default_patience
from gradmethods.linalg.vectors import norm
from gradmethods.methods.adjoint import Adjoint
from gradmethods.methods.base import Accuracy, Gradient, GradientMethod, Work, require_messages, support_of
from gradmethods.model.moments import covariance_with


@dataclass(frozen=True)
class BackBP(GradientMethod):
    """The adjoint of message passing (Eaton and Ghahramani, 2009), under Bethe or tree-reweighted entropies.

    Usually the fastest method. It converges as fast as message passing does, so it raises `ConvergenceError`
    where that is unstable or too slow: there, use `Cholesky` or `Symmlq`.
    """

    max_iterations: int = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_iterations", self.max_iterations)

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        solution = require_messages(self, solution)
        graph = solution.model.graph
        seeds, scale = covariance_with(graph, solution.marginals, support_of(solution, g))
        accuracy, sweeps = Accuracy.of(self.tol, solution, scale), 0
        for damping in (RESCUE_DAMPING,) if solution.algorithms[-1] == "damped sweeps" else (0.0, RESCUE_DAMPING):
            adjoint, progress = Adjoint(solution, seeds), Progress(4 * default_patience(graph), solution.rate)
            # The gradient's norm is not known until the end: start from the seeds', and check.
            size = unit = norm(seeds) or 1.0
            while True:
                verdict = Verdict.RUNNING
                while verdict is Verdict.RUNNING and sweeps < self.max_iterations:
                    verdict = progress.record(adjoint.sweep(damping) / unit, accuracy.target(size) / unit)
                    sweeps += 1
                values, size, terms = adjoint.gradient()
                error = progress.error * unit
                if accuracy.allows(error, size):
                    algorithm = "damped sweeps" if damping else "sweeps"
                    estimate, sensitivity = accuracy.relative(error, size), accuracy.relative(terms, size)
                    return Gradient(values, estimate, Work(sweeps=sweeps), algorithm, sensitivity)
                if verdict is not Verdict.CONVERGED or not size < math.inf:
                    break
            if verdict is not Verdict.STALLED:
                break
        remedy = (
            "raise max_iterations"
            if verdict is Verdict.RUNNING
            else ("message passing is unstable or too slow at this solution, or it is no maximum; use Cholesky")
        )
        raise accuracy.failure(self, progress.residual * unit, min(unit, size), remedy)
