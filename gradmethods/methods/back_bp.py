"""Back belief propagation: the adjoint of the message updates, iterated until it converges."""

import math
from dataclasses import dataclass

from gradmethods.arrays import Floats, require_count
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Solution
from gradmethods.inference.progress import Progress, Verdict
from gradmethods.inference.reweighted import ReweightedSolution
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
        seeds, scale = covariance_with(solution.model.graph, solution.marginals, support_of(solution, g))
        run = _Run(solution, seeds, Accuracy.of(self.tol, solution, scale), self.max_iterations)
        was_damped = solution.algorithms[-1] == "damped sweeps"
        for damping in (RESCUE_DAMPING,) if was_damped else (0.0, RESCUE_DAMPING):
            if gradient := run.iterate(damping):
                return gradient
            if run.verdict is not Verdict.STALLED:
                break
        raise run.failure(self)


class _Run:
    def __init__(self, solution: ReweightedSolution, seeds: Floats, accuracy: Accuracy, max_sweeps: int) -> None:
        self._solution, self._seeds, self._accuracy, self._max_sweeps = solution, seeds, accuracy, max_sweeps
        self._unit = norm(seeds) or 1.0
        self._sweeps = 0

    def iterate(self, damping: float) -> Gradient | None:
        """The gradient's norm is not known until the end, so aim by that of the seeds, and go on if it is smaller."""
        solution, accuracy, unit = self._solution, self._accuracy, self._unit
        adjoint, size = Adjoint(solution, self._seeds), unit
        progress = self._progress = Progress(4 * default_patience(solution.model.graph), solution.rate)
        while True:
            self.verdict = Verdict.RUNNING
            while self.verdict is Verdict.RUNNING and self._sweeps < self._max_sweeps:
                self.verdict = progress.record(adjoint.sweep(damping) / unit, accuracy.target(size) / unit)
                self._sweeps += 1
            values, size, terms = adjoint.gradient()
            if accuracy.allows(error := progress.error * unit, size):
                work, algorithm = Work(sweeps=self._sweeps), "damped sweeps" if damping else "sweeps"
                return Gradient(values, accuracy.relative(error, size), work, algorithm, accuracy.relative(terms, size))
            if self.verdict is not Verdict.CONVERGED or not size < math.inf:
                return None

    def failure(self, method: BackBP) -> ConvergenceError:
        unstable = "message passing is unstable or too slow at this solution, or it is no maximum; use Cholesky"
        remedy = "raise max_iterations" if self.verdict is Verdict.RUNNING else unstable
        return self._accuracy.failure(method, self._progress.residual * self._unit, self._unit, remedy)
