"""Inference under the Bethe and tree-reweighted entropies."""

import abc
import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, float_vector, frozen, require_choice, require_count
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference import messages as message_algebra
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.progress import Verdict
from gradmethods.inference.sweeps import RESCUE_DAMPING, Sweeper, default_patience, may_have_saddles
from gradmethods.model.counting import CountingNumbers, spanning_forest_counting, uniform_counting
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

Algorithm: TypeAlias = Literal["auto", "sweeps", "newton"]

_FAR = 1e-4


@dataclass(frozen=True)
class Run:
    """What a solver ends with."""

    marginals: Floats
    messages: Floats
    messages_are_logs: bool
    error: float
    rate: float


class ReweightedSolution(Solution):
    """A fixed point of message passing. It adds what `BackBP`, `Cholesky` and `Symmlq` build on."""

    counting: CountingNumbers

    def __init__(
        self,
        model: Model,
        inference: Inference,
        counting: CountingNumbers,
        run: Run,
        iterations: int,
        algorithms: tuple[str, ...],
    ) -> None:
        super().__init__(
            model, inference, run.marginals, math.nan, error=run.error, iterations=iterations, algorithms=algorithms
        )
        self.counting, self.rate = counting, run.rate
        self._messages = run.messages, run.messages_are_logs

    def _own(self, marginals: ArrayLike) -> Floats:
        return frozen(np.asarray(marginals))  # fresh from a solver: nobody else holds it

    @property
    def messages(self) -> Floats:
        """The log-messages from factors to variables: for each factor, for each of its variables, by state."""
        values, are_logs = self._messages
        if not are_logs:
            values = np.log(values)
            self._messages = values, True
        return frozen(values)

    @property
    def log_partition(self) -> float:
        if math.isnan(self._log_partition):
            arguments = self.model, self.counting.factors, self.messages, self.marginals
            self._log_partition = message_algebra.log_partition(*arguments)
        return self._log_partition


@dataclass(frozen=True, kw_only=True, repr=False)
class _Reweighted(abc.ABC):
    algorithm: Algorithm = "auto"
    damping: float = 0.0
    max_iterations: int = 20_000

    def __post_init__(self) -> None:
        require_choice("algorithm", self.algorithm, get_args(Algorithm))
        require_count("max_iterations", self.max_iterations)
        if not (isinstance(self.damping, numbers.Real) and 0 <= self.damping < 1):
            raise ValueError(f"damping must be at least 0 and below 1, not {self.damping!r}")

    def __repr__(self) -> str:
        changed = (f for f in dataclasses.fields(self) if not np.array_equal(getattr(self, f.name), f.default))  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"

    @abc.abstractmethod
    def counting(self, graph: FactorGraph) -> CountingNumbers:
        """The weights of this entropy on `graph`."""

    def solve(self, model: Model, tol: float, start: Solution | None = None) -> ReweightedSolution:
        escalation = _Escalation(self, model, tol)
        if not isinstance(start, ReweightedSolution):
            return escalation.from_sweeps(None, self.damping)
        # What the start needed, a nearby model needs too; and sweeps that failed there could leave its branch.
        if self.algorithm == "auto" and start.algorithms[-1] == "newton":
            return escalation.by_newton(start.messages)
        was_damped = self.algorithm == "auto" and start.algorithms[-1] == "damped sweeps"
        return escalation.from_sweeps(start.messages, self.damping or RESCUE_DAMPING * was_damped, start.rate)


class _Escalation:
    """One solve: sweeps, then damped sweeps, then Newton's method, each only if the one before it stalls."""

    def __init__(self, options: _Reweighted, model: Model, tol: float) -> None:
        self._options, self._model, self._tol = options, model, tol
        self._counting = options.counting(model.graph)
        self._iterations = 0
        self._algorithms: tuple[str, ...] = ()

    @property
    def _budget(self) -> int:
        return self._options.max_iterations - self._iterations

    def from_sweeps(self, messages: Floats | None, damping: float, rate: float | None = None) -> ReweightedSolution:
        if self._options.algorithm == "newton":
            return self.by_newton(messages)
        sweeper = Sweeper(self._model, self._counting, messages, rate)
        if self._options.algorithm == "auto":
            for stage_damping in (damping,) if damping else (0.0, RESCUE_DAMPING):
                if solution := self._by_sweeps(sweeper, stage_damping, default_patience(self._model.graph)):
                    return solution
                sweeper = sweeper if stage_damping else Sweeper(self._model, self._counting, messages)
            try:
                return self.by_newton(messages)
            except NotApplicableError:
                damping = stage_damping  # its factorisation does not fit in memory, so sweeps must do
        solution = self._by_sweeps(sweeper, damping, math.inf)
        assert solution is not None
        return solution

    def _by_sweeps(self, sweeper: Sweeper, damping: float, patience: float) -> ReweightedSolution | None:
        verdict, progress = sweeper.run(self._tol, damping, self._budget, patience)
        self._iterations += progress.iterations
        self._algorithms += ("damped sweeps" if damping else "sweeps",)
        if verdict is Verdict.CONVERGED:
            return self._solution(Run(*sweeper.path.finish(), progress.error, progress.rate))
        if verdict is Verdict.STALLED and self._budget and patience < math.inf:
            return None
        raise self._failure(progress.residual, is_rounded=verdict is Verdict.ROUNDED)

    def by_newton(self, messages: Floats | None) -> ReweightedSolution:
        from gradmethods.inference.newton import Newton  # SciPy's sparse solvers are slow to import

        newton = Newton(self._model, self._counting, self._budget)
        converged = newton.run(self._tol, messages)
        self._iterations += newton.iterations
        self._algorithms += ("newton",)
        is_lost = not converged and newton.error > _FAR and messages is not None and self._budget > 0
        if is_lost and not may_have_saddles(self._model.graph, self._counting):
            return self.by_newton(None)  # the warm start was too far off, and there is no branch to lose
        if not converged:
            raise self._failure(newton.error, is_rounded=self._budget > 0)
        return self._solution(Run(*newton.finish(), True, newton.error, 1.0))

    def _solution(self, run: Run) -> ReweightedSolution:
        work = self._iterations, self._algorithms
        return ReweightedSolution(self._model, self._options, self._counting, run, *work)

    def _failure(self, residual: float, is_rounded: bool) -> ConvergenceError:
        remedy = "ask for a larger tol" if is_rounded else "raise max_iterations"
        if not is_rounded and self._options.algorithm != "auto":
            remedy += ", or use algorithm='auto'"
        return ConvergenceError(
            f"{self._options!r} reached a residual of {residual:.1e}, not {self._tol:.1e}, after "
            f"{self._iterations} iterations ({', '.join(self._algorithms)}): {remedy}",
            residual,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Bethe(_Reweighted):
    """Loopy belief propagation: exact on trees, usually accurate elsewhere, and may have several maxima.

    `algorithm="auto"` starts with sweeps and escalates to damping and Newton's method as needed; `"sweeps"` or
    `"newton"` pins one. `damping` is the share of the old message kept. `max_iterations` counts sweeps and
    Newton steps together.
    """

    def counting(self, graph: FactorGraph) -> CountingNumbers:
        return uniform_counting(graph, 1.0)


@dataclass(frozen=True, repr=False)
class TreeReweighted(_Reweighted):
    """Tree-reweighted belief propagation. With valid weights it has one maximum, an upper bound on log Z.

    `rho` is one weight in (0, 1] for all factors, or one each. Without it, the weights come from spanning
    forests and are valid on any graph. The other options are those of `Bethe`.
    """

    rho: float | ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rho is None:
            return
        weights = float_vector(np.ravel(self.rho), np.size(self.rho), "rho")
        if not ((weights > 0) & (weights <= 1)).all():
            raise ValueError(f"rho must be above 0 and at most 1, not {self.rho!r}")
        object.__setattr__(self, "rho", frozen(weights.copy()) if np.ndim(self.rho) else float(weights[0]))

    def counting(self, graph: FactorGraph) -> CountingNumbers:
        if self.rho is None:
            return spanning_forest_counting(graph)
        if isinstance(self.rho, float):
            return uniform_counting(graph, self.rho)
        return CountingNumbers(graph, float_vector(self.rho, graph.n_factors, "rho"))
