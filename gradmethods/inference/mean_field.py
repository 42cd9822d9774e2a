"""Naive mean field: coordinate ascent on the evidence lower bound, over product distributions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, frozen, require_count
from gradmethods.backend.layout import incidence
from gradmethods.backend.softmax import exponentials, normalise
from gradmethods.backend.sweeps.expectations import factors_of, product_marginals
from gradmethods.backend.sweeps.mean_field import sweep_mean_field
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.confirmation import NEAR_EXACT, UnconfirmedError, confirm
from gradmethods.inference.driver import Driver, Iteration
from gradmethods.inference.expansion import dense_model
from gradmethods.inference.fixed_point import FixedPoint, Stage
from gradmethods.inference.progress import Verdict
from gradmethods.inference.shortfall import rounding_error, shortfall
from gradmethods.inference.slow_modes import has_tied_neighbours
from gradmethods.memo import memoised
from gradmethods.model.conditioning import UNDERFLOW_DEPTH, levelled
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.support import finite_tables, pruned_unaries

if TYPE_CHECKING:
    from gradmethods.lagrangian.protocol import DefiniteSystem


@dataclass(frozen=True)
class MeanField:
    """The best fully factorised distribution near its start. Its log Z is a lower bound.

    `Perturbation`, `Cholesky` and `Symmlq` apply to its solutions.

    Args:
        max_iterations: The most sweeps over the variables.

    Raises:
        ValueError: `max_iterations` is not a positive integer.
    """

    has_symmetric_jacobian: ClassVar[bool] = True
    needs_tables: ClassVar[bool] = False

    max_iterations: int = 100_000

    def __post_init__(self) -> None:
        require_count("max_iterations", self.max_iterations)

    def solve(self, model: Model, tol: float, start: Solution | None = None) -> Solution:
        """Find a local maximum of the bound. Call `infer`, which checks the arguments first.

        Args:
            model: The model to solve.
            tol: The largest error allowed in a marginal.
            start: A solution on the same graph. If it is one of mean field, it is the start.

        Returns:
            A solution in which the variables are independent, so each table is the product of its
            variables' marginals.

        Raises:
            NotApplicableError: There is a hard zero between possible states, which makes the
                bound −inf almost everywhere.
            InvalidModelError: The hard zeros and the evidence contradict each other.
            ConvergenceError: The tolerance cannot be met, as very near a critical coupling.
        """
        level, offset = levelled(model)
        solver = _MeanFieldSolver(self, level, tol)
        origin = None
        rate = None
        if start and start.fixed_point and start.fixed_point.stage is Stage.COORDINATE_ASCENT:
            origin = start.fixed_point.logs
            rate = start.fixed_point.sweep_rate
        try:
            # No check carries over from the start: these marginals do not show that the couplings
            # have grown.
            point = confirm(solver, solver.solve(origin, tol, rate), tol, origin, None)
        except UnconfirmedError:
            raise ConvergenceError(
                f"{self!r} could not confirm its answer, because the model is critical: some mode "
                "of it barely converges. Change the couplings slightly, or use Bethe()"
            ) from None
        error = max(point.error, rounding_error(self, model, point.marginals, tol))
        bound = offset + solver.bound(point)
        return _MeanFieldSolution(model, self, point, bound, error, solver.iterations)


class _MeanFieldSolution(Solution):
    has_hessian = True

    def __init__(
        self,
        model: Model,
        inference: Inference,
        point: FixedPoint,
        bound: float,
        error: float,
        iterations: int,
    ) -> None:
        super().__init__(
            model,
            inference,
            point.marginals,
            bound,
            error=error,
            iterations=iterations,
            algorithms=(point.stage.value,),
            state=point.state,
        )
        self.fixed_point = point
        self.rate = point.rate
        self.susceptibility = point.susceptibility

    def _own(self, marginals: ArrayLike) -> Floats:
        return frozen(np.asarray(marginals))  # fresh from the solver, so nobody else holds it

    def dense(self) -> Solution:
        return self._with_tables() if self.model.graph.structure else self

    @memoised
    def _with_tables(self) -> Solution:
        model = dense_model(self.model, f"the dense form of a solution of {self.inference!r}")
        marginals = product_marginals(model.graph, self.marginals[: model.graph.node_size])
        assert self.fixed_point is not None
        point = replace(self.fixed_point, marginals=marginals)
        return _MeanFieldSolution(
            model, self.inference, point, self.log_partition, self.error, self.iterations
        )

    def hessians(self, shifts: tuple[float, ...]) -> Iterator["DefiniteSystem"]:
        from gradmethods.lagrangian.mean_field import MeanFieldSystem  # SciPy is slow to import

        if self.model.graph.structure:
            raise self._lacks("has a Hessian only with a table for each factor: call dense() first")
        yield MeanFieldSystem(self.model, self.marginals)


class _CoordinateAscent(Iteration):
    """Its state is the variables' log-beliefs. Every update raises the bound, so none is damped."""

    def __init__(
        self, graph: FactorGraph, theta: Floats, unaries: Floats, start: Floats | None
    ) -> None:
        self._fixed = factors_of(graph, theta), incidence(graph), unaries
        if start is None:
            self.logs = unaries.copy()
        else:
            # A state that was impossible at the start may be possible now.
            self.logs = np.where(
                unaries > -math.inf, np.maximum(start, -UNDERFLOW_DEPTH), -math.inf
            )
        normalise(graph, self.logs)
        self.beliefs = exponentials(self.logs)

    def sweep(self, damping: float) -> float:
        return sweep_mean_field(*self._fixed, self.logs, self.beliefs)


class _MeanFieldSolver:
    """The `Solver` of mean field on one model. All its solves share one budget."""

    def __init__(self, options: MeanField, model: Model, tol: float) -> None:
        self.graph = model.graph
        self.iterations = 0
        self._options = options
        self._tol = tol
        self._unaries = pruned_unaries(model)
        self._theta = finite_tables(model)

    def solve(self, logs: Floats | None, tol: float, rate: float | None) -> FixedPoint:
        verdict, point = self._run(logs, tol, rate)
        if verdict is not Verdict.CONVERGED:
            raise shortfall(self._options, point.error, self._tol, "ask for a larger tol")
        return point

    def solve_to_rounding(self, logs: Floats | None) -> FixedPoint:
        _, point = self._run(logs, NEAR_EXACT, None)
        return point

    def nudged(self, logs: Floats, nudge: Floats) -> Floats:
        return logs + nudge

    def may_hide_slow_mode(self, point: FixedPoint) -> bool:
        return has_tied_neighbours(self.graph, point)

    def bound(self, point: FixedPoint) -> float:
        """θ·μ + H(μ)."""
        split = self.graph.node_size
        has_mass = point.marginals[:split] > 0
        masses = point.marginals[:split][has_mass]
        of_variables = np.sum(masses * (self._unaries[has_mass] - point.logs[has_mass]))
        of_factors = np.sum(point.marginals[split:] * self._theta[split:])
        return float(of_variables + of_factors)

    def _run(
        self, start: Floats | None, tol: float, rate: float | None
    ) -> tuple[Verdict, FixedPoint]:
        ascent = _CoordinateAscent(self.graph, self._theta, self._unaries, start)
        driver = Driver(ascent, self._options.max_iterations - self.iterations, known_rate=rate)
        verdict = driver.run(tol)
        progress = driver.progress
        self.iterations += progress.iterations
        if verdict is Verdict.RUNNING:
            raise shortfall(self._options, progress.residual, self._tol, "raise max_iterations")
        marginals = product_marginals(self.graph, ascent.beliefs)
        point = FixedPoint.of_sweeps(
            Stage.COORDINATE_ASCENT, progress, marginals, frozen(ascent.logs), is_in_logs=True
        )
        return verdict, point
