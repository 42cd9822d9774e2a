"""What `Cholesky` and `Symmlq` share: iterative refinement of a Lagrangian system, judged by its true residual."""

import abc
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias, get_args

import numpy as np

from gradmethods.arrays import EPSILON, Floats, require_choice
from gradmethods.errors import NotAMaximumError
from gradmethods.inference.base import Solution
from gradmethods.inference.mean_field import MeanFieldSolution
from gradmethods.linalg.vectors import combine, norm
from gradmethods.methods.base import Accuracy, Gradient, GradientMethod, Work, require_messages, support_of, tighten
from gradmethods.model.moments import covariance_with

if TYPE_CHECKING:
    from gradmethods.lagrangian.full import FullSystem
    from gradmethods.lagrangian.protocol import DefiniteSystem, LagrangianSystem

System: TypeAlias = Literal["reduced", "full"]

_MAX_REFINEMENTS = 50
_FLOORS = (1e-20, 1e-150, 1e-13)
"""States below the floor leave the system. A log loss may need the second, and a maximum on the boundary the
third, because states that are still on their way to 0 make M indefinite."""


@dataclass(frozen=True)
class Answer:
    """One solve with the matrix."""

    x: Floats
    magnification: float = 3.0
    """Roughly how much larger than its residual the error is."""
    iterations: int = 0
    is_indefinite: bool = False
    is_capped: bool = False


@dataclass(frozen=True)
class Solver:
    solve: Callable[[Floats, float], Answer]
    """From a right-hand side and the relative tolerance that is enough."""
    algorithm: str
    factorisations: int = 0


@dataclass(frozen=True)
class LinearMethod(GradientMethod):
    """A method that solves the Lagrangian system. `system="full"` is the published D⁻¹/B form."""

    system: System = "reduced"

    shifts: ClassVar[tuple[float, ...]]
    """What singular blocks are raised to, in the order tried. A smaller one is more exact, but worse conditioned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("system", self.system, get_args(System))

    @abc.abstractmethod
    def definite_solver(self, solution: Solution, system: "DefiniteSystem") -> Solver | None:
        """A solver for M, or None where M is plainly not positive definite."""

    @abc.abstractmethod
    def full_solvers(self, system: "FullSystem") -> Iterator[Solver]:
        """Solvers for BD⁻¹Bᵀ, in the order in which to try them."""

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        seeds, scale = covariance_with(solution.model.graph, solution.marginals, support_of(solution, g))
        refinement = _Refinement(seeds, Accuracy.of(self.tol, solution, scale))
        key = dataclasses.replace(self, tol=0.5)  # the set-up serves every tolerance
        if key in solution.memo and (gradient := refinement.run(*solution.memo[key])):
            return gradient
        started = time.perf_counter()
        for system, solver in self._candidates(solution):
            factorisations = solver.factorisations if solver else 0
            refinement.work += Work(factorisations=factorisations, setup_seconds=time.perf_counter() - started)
            if solver and (gradient := refinement.run(system, solver)):
                solution.memo[key] = system, solver
                return gradient
            if refinement.is_capped:
                break
            started = time.perf_counter()
        # What is left may be the solution's own inconsistency, magnified by a loss whose terms cancel.
        if not refinement.is_capped and (tighter := tighten(solution, 0.0)).error < solution.error / 10:
            gradient = self.compute(tighter, g)
            return dataclasses.replace(gradient, work=refinement.work + gradient.work)
        raise refinement.failure(self)

    def _candidates(self, solution: Solution) -> Iterator[tuple["LagrangianSystem", Solver | None]]:
        # SciPy's sparse package is slow to import, and most programs never get here.
        from gradmethods.lagrangian.full import FullSystem
        from gradmethods.lagrangian.mean_field import MeanFieldSystem
        from gradmethods.lagrangian.reduced import ReducedSystem

        if isinstance(solution, MeanFieldSolution) and self.system == "reduced":
            hessian = MeanFieldSystem(solution.model, solution.marginals)
            yield hessian, self.definite_solver(solution, hessian)
            return
        graph, marginals = solution.model.graph, solution.marginals
        counting = require_messages(self, solution).counting
        for floor in _distinct_floors(marginals[: graph.node_size]):
            if self.system == "full":
                for shift in (0.0, *self.shifts) if solution.model.coupling < math.inf else self.shifts:
                    full = FullSystem(graph, marginals, counting, shift, floor)
                    yield from ((full, solver) for solver in self.full_solvers(full))
                continue
            for shift in self.shifts:
                reduced = ReducedSystem(graph, marginals, counting, shift, floor, consistent=True)
                yield reduced, self.definite_solver(solution, reduced)
                if not reduced.is_shifted:
                    break


def _distinct_floors(nodes: Floats) -> Iterator[float]:
    seen = set()
    for floor in _FLOORS:
        if (dropped := np.count_nonzero(nodes <= floor)) not in seen:
            seen.add(dropped)
            yield floor


class _Refinement:
    """One loss gradient, tried on one solver after another. Keeps the work done and the best error reached."""

    def __init__(self, seeds: Floats, accuracy: Accuracy) -> None:
        self._seeds, self._accuracy = seeds, accuracy
        self._best: tuple[float, float] | None = None
        self.work, self.is_capped = Work(), False

    def run(self, system: "LagrangianSystem", solver: Solver) -> Gradient | None:
        accuracy, seed_size = self._accuracy, norm(self._seeds)
        answers: list[Answer] = []
        enough = accuracy.tol

        def solve(right_side: Floats) -> Floats:
            answers.append(solver.solve(right_side, min(max(enough, 1e-13), 1e-4)))
            self.work += Work(krylov_iterations=answers[-1].iterations, refinements=1)
            return answers[-1].x

        previous, previous_error, result = None, math.inf, None
        with np.errstate(all="ignore"):  # a near-zero pivot overflows, and the residual then rejects it
            for estimate in itertools.islice(system.refinements(self._seeds, solve), _MAX_REFINEMENTS):
                self.is_capped = answers[-1].is_capped
                if answers[-1].is_indefinite:
                    return None
                size = estimate.size
                if previous is not None:
                    # The correction measures the error before it, which is at least the error that is left.
                    error = max(10 * estimate.residual, norm(combine(1, estimate.values, -1, previous.values)))
                elif system.is_shifted:
                    error = estimate.residual * 1e4
                else:
                    error = estimate.residual * answers[0].magnification * max(1.0, size / (2 * seed_size or 1))
                error += 4 * EPSILON * estimate.terms
                if not error < math.inf:
                    error = size = math.inf
                if self._best is None or error < self._best[0]:
                    self._best = error, min(size, 1e3 * seed_size)
                if accuracy.allows(error, size):
                    sensitivity = accuracy.relative(estimate.terms, size)
                    result = estimate.values, accuracy.relative(error, size), sensitivity
                    if previous is None or error <= accuracy.target(size):
                        break
                if self.is_capped or not error < 0.8 * previous_error:
                    break
                previous_error = math.inf if previous is None else error
                previous, enough = estimate, accuracy.target(size) / (10 * estimate.residual or 1)
                if len(answers) > 1:
                    enough = 0.0  # rare states, which dominate the solver's own norm, are hiding the rest
        return result and Gradient(result[0], result[1], self.work, solver.algorithm, result[2])

    def failure(self, method: LinearMethod) -> Exception:
        if self._best is None:
            return NotAMaximumError(
                f"{method!r} found the Hessian not negative definite: the solution is a stationary point but no "
                "strict maximum, so the marginals have no derivative there. Infer again without a warm start, or "
                "use TreeReweighted(), which has one maximum"
            )
        remedy = "the system is too ill-conditioned for float64: ask for a larger tol, or soften the couplings"
        return self._accuracy.failure(method, *self._best, "raise max_iterations" if self.is_capped else remedy)
