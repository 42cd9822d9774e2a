"""What `Cholesky` and `Symmlq` share: the systems to try, and the set-up that a solution keeps."""

import abc
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, TypeAlias, get_args

from gradmethods.arrays import Floats, require_choice
from gradmethods.backend.moments import covariance_with
from gradmethods.inference.base import Solution
from gradmethods.memo import cache_of
from gradmethods.methods.accuracy import Accuracy
from gradmethods.methods.base import Gradient, GradientMethod, Work
from gradmethods.methods.linear.refinement import Refinement, Solver
from gradmethods.methods.loss_gradient import support_of
from gradmethods.methods.tightening import tighten_if_possible

if TYPE_CHECKING:
    from gradmethods.lagrangian.full import FullSystem
    from gradmethods.lagrangian.protocol import DefiniteSystem, LagrangianSystem

System: TypeAlias = Literal["reduced", "full"]

_WORTHWHILE_TIGHTENING = 10  # a solution must gain this much to be worth a second round of solves


@dataclass(frozen=True)
class LinearMethod(GradientMethod):
    """A method that solves the Lagrangian system. `system="full"` is the published form."""

    system: System = "reduced"

    shifts: ClassVar[tuple[float, ...]]
    """What singular blocks are raised to, in turn. Less is more exact, but worse conditioned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("system", self.system, get_args(System))

    @abc.abstractmethod
    def _definite_solver(self, solution: Solution, system: "DefiniteSystem") -> Solver | None:
        """A solver for M, or None where M is plainly not positive definite."""

    @abc.abstractmethod
    def _full_solvers(self, system: "FullSystem") -> Iterator[Solver]:
        """Solvers for BD⁻¹Bᵀ, in the order in which to try them."""

    def _needs_tables_of(self, solution: Solution) -> bool:
        return solution.has_hessian  # or else it declines

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        if not solution.has_hessian:
            raise self._declined(solution, "Hessian")
        if self.system == "full" and solution.counting is None:
            raise self._declined(solution, "Bethe or tree-reweighted objective")
        graph = solution.model.graph
        seeds, scale = covariance_with(graph, solution.marginals, support_of(solution, g))
        accuracy = Accuracy.of(self.tol, solution, scale)
        refinement = Refinement(seeds, accuracy, solution.susceptibility)
        gradient = self._solve(solution, refinement)
        if gradient:
            return gradient

        # What is left may be the solution's own inconsistency, magnified by a loss that cancels.
        if not refinement.is_capped:
            tighter = tighten_if_possible(solution, 0.0)
            if tighter.error < solution.error / _WORTHWHILE_TIGHTENING:
                gradient = self.compute(tighter, g)
                return dataclasses.replace(gradient, work=refinement.work + gradient.work)
        raise refinement.failure(self)

    def _solve(self, solution: Solution, refinement: Refinement) -> Gradient | None:
        """Tries the set-up that served the last loss, and then each new one until one serves."""
        set_ups = cache_of(solution, LinearMethod)
        options = dataclasses.replace(self, tol=GradientMethod.tol)  # one set-up serves every tol
        if options in set_ups:
            gradient = refinement.run(*set_ups[options])
            if gradient:
                return gradient

        started = time.perf_counter()
        for system, solver in self._set_ups(solution):
            refinement.work += Work(
                factorisations=solver.factorisations if solver else 0,
                setup_seconds=time.perf_counter() - started,
            )
            gradient = refinement.run(system, solver) if solver else None
            if gradient:
                set_ups[options] = system, solver
                return gradient
            if refinement.is_capped:
                break
            started = time.perf_counter()
        return None

    def _set_ups(self, solution: Solution) -> Iterator[tuple["LagrangianSystem", Solver | None]]:
        if self.system == "reduced":
            for hessian in solution.hessians(self.shifts):
                yield hessian, self._definite_solver(solution, hessian)
        else:
            for full in solution.full_systems(self.shifts):
                for solver in self._full_solvers(full):
                    yield full, solver
