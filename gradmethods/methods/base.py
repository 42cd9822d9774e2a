"""The interface that every way of computing dL/dθ shares, and the contract that it enforces."""

import abc
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import TINY, Floats, frozen, require_tolerance
from gradmethods.backend.structure import contraction_norm
from gradmethods.backend.vectors import norm
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference.base import Solution
from gradmethods.methods.accuracy import ACCEPTED, LOOSEST_TOLERANCE, SLACK, Accuracy
from gradmethods.methods.loss_gradient import checked
from gradmethods.methods.tightening import (
    SOFTENING,
    magnification_of_rare_entries,
    softness,
    tighten,
    tighten_if_possible,
)
from gradmethods.model.conditioning import levelled

_PUSH = 1e3  # times the solution's error: a move that stands out from it, and is still linear


@dataclass(frozen=True)
class Work:
    """What a gradient cost. Counts that do not apply to a method are 0. Two of these add up.

    Args:
        inference_runs: How often inference was run again.
        sweeps: Passes over the factors, of inference or of its adjoint.
        krylov_iterations: Steps of SYMMLQ.
        factorisations: Sparse factorisations.
        refinements: Solves of the linear system, the first one included.
        setup_seconds: Time spent on analysis, assembly, factorisation or a preconditioner.
    """

    inference_runs: int = 0
    sweeps: int = 0
    krylov_iterations: int = 0
    factorisations: int = 0
    refinements: int = 0
    setup_seconds: float = 0.0

    @property
    def iterations(self) -> int:
        """The count that says most about the method that ran."""
        return self.krylov_iterations or self.sweeps or self.refinements

    def __add__(self, other: "Work") -> "Work":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Work(*(mine + theirs for mine, theirs in pairs))


@dataclass(frozen=True, eq=False)
class Gradient:
    """What a gradient method returns.

    Args:
        values: dL/dθ in the flat layout. It is exactly 0 where θ is −inf.
        error_estimate: The method's estimate of its 2-norm error, over the 2-norm of `values`.
        work: What it cost.
        algorithm: What ran, where a method has a choice: a factoriser, say.
        sensitivity: How much an error in the marginals is magnified in this gradient.
    """

    values: Floats
    error_estimate: float = math.nan
    work: Work = Work()
    algorithm: str = ""
    sensitivity: float = 1.0

    def scaled(self, factor: float) -> Self:
        """Scale the loss.

        Args:
            factor: What to multiply the loss by.

        Returns:
            A new gradient in which every array is multiplied by `factor`.
        """
        arrays: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                arrays[name] = value * factor
        return dataclasses.replace(self, **arrays)


@dataclass(frozen=True)
class GradientMethod(abc.ABC):
    """A way to compute dL/dθ from a solution and the loss gradient g = ∂L/∂μ.

    A method is a frozen dataclass of options. To write one, subclass this and implement `compute`.

    Args:
        tol: The relative 2-norm error wanted in the gradient. The error is at most 10 times this,
            or the call raises.

    Raises:
        ValueError: `tol` is not between 0 and 1.
    """

    needs_tables: ClassVar[bool] = True
    """Whether `compute` is given `solution.dense()` where the factors are `Shared` or `Banded`."""

    tol: float = 1e-6

    def __post_init__(self) -> None:
        require_tolerance(self.tol)

    def gradient(self, solution: Solution, loss_gradient: ArrayLike) -> Gradient:
        """Compute dL/dθ at the exact fixed point that a solution approximates.

        A solution that is too loose is tightened in a copy. Neither argument is changed.

        Args:
            solution: What `infer` returned.
            loss_gradient: ∂L/∂μ in the flat layout. It may be anything, NaN included, at entries
                whose marginal is 0.

        Returns:
            The gradient, within 10 × `tol` of the truth.

        Raises:
            ValueError: `loss_gradient` has the wrong shape, or is not finite at a possible entry.
            TypeError: `solution` is not a `Solution`.
            NotApplicableError: The solution does not offer what this method needs.
            NotAMaximumError: The solution is a saddle or a flat maximum, with no derivative.
            ConvergenceError: The tolerance cannot be met.
        """
        if not isinstance(solution, Solution):
            given = type(solution).__name__
            raise TypeError(f"gradient needs the Solution that infer returns, not {given}")
        g, scale = checked(solution, loss_gradient, self.tol)
        solution = self._tight_enough(solution, g)
        gradient = self._compute_any_kind(solution, g)

        # Only the result shows how much its terms cancel, which magnifies the solution's error.
        if solution.error * gradient.sensitivity > (SLACK - ACCEPTED) * self.tol:
            solution = tighten(solution, self.tol / gradient.sensitivity)
            again = self._compute_any_kind(solution, g)
            gradient = dataclasses.replace(again, work=gradient.work + again.work)

        if np.shape(gradient.values) != g.shape:
            raise ValueError(f"{self!r} returned shape {np.shape(gradient.values)}, not {g.shape}")
        self._require_within_slack(solution, g, gradient)
        return gradient if scale == 1 else gradient.scaled(scale)

    @abc.abstractmethod
    def compute(self, solution: Solution, g: Floats) -> Gradient:
        """The method itself. Call `gradient`, which checks and prepares the arguments.

        Args:
            solution: A solution that is as tight as `tol` needs.
            g: ∂L/∂μ as a finite, read-only float64 vector in the flat layout.

        Returns:
            dL/dθ, to the relative error `tol`.

        Raises:
            NotApplicableError: The solution does not offer what this method needs.
            ConvergenceError: The tolerance cannot be met.
        """

    def _needs_tables_of(self, solution: Solution) -> bool:
        return self.needs_tables

    def _compute_any_kind(self, solution: Solution, g: Floats) -> Gradient:
        """`compute`, through the dense form of the solution where the method needs that."""
        graph = solution.model.graph
        if not (graph.structure and self._needs_tables_of(solution)):
            return self.compute(solution, g)
        dense = solution.dense()
        dense_g = frozen(graph.expand(g))
        gradient = self.compute(dense, dense_g)
        values = graph.contract(gradient.values)

        # The errors in a statistic's entries may add up where the entries themselves cancel.
        accuracy = Accuracy.of(self.tol, solution, norm(solution.marginals * g))
        bound = contraction_norm(graph) * norm(gradient.values)
        gain = max(1.0, accuracy.relative(bound, norm(values)))
        if not gradient.error_estimate * gain <= ACCEPTED * self.tol:
            tighter = dataclasses.replace(self, tol=self.tol / gain).compute(dense, dense_g)
            gradient = dataclasses.replace(tighter, work=gradient.work + tighter.work)
            values = graph.contract(gradient.values)
        return dataclasses.replace(
            gradient,
            values=values,
            error_estimate=gradient.error_estimate * gain,
            sensitivity=gradient.sensitivity * gain,
        )

    def _declined(self, solution: Solution, lacking: str) -> NotApplicableError:
        remedy = "Unrolled" if solution.has_tape else "Perturbation"
        return NotApplicableError(
            f"{type(self).__name__} does not apply to a solution of {solution.inference!r}, which "
            f"has no {lacking}: use Auto, or {remedy}"
        )

    def _tight_enough(self, solution: Solution, g: Floats) -> Solution:
        if solution.error > ACCEPTED * self.tol:
            solution = tighten(solution, self.tol)
        magnification = max(softness(solution), magnification_of_rare_entries(solution, g))
        magnification = max(magnification, contraction_norm(solution.model.graph))
        if solution.error * magnification > ACCEPTED * self.tol:
            solution = tighten_if_possible(solution, self.tol / magnification)
        return solution

    def _require_within_slack(self, solution: Solution, g: Floats, gradient: Gradient) -> None:
        """Raises where the solution could not be tightened as far as this gradient needs."""
        error = solution.error * gradient.sensitivity
        if softness(solution) > 1 and solution.error * softness(solution) > SLACK * self.tol:
            error += self._error_from_soft_modes(solution, g, gradient)
        if error > SLACK * self.tol:
            raise ConvergenceError(
                f"{self!r} reached a residual of {error:.1e}, because inference cannot get the "
                f"marginals closer than {solution.error:.1e}: ask for a larger tol",
                error,
            )

    def _error_from_soft_modes(self, solution: Solution, g: Floats, gradient: Gradient) -> float:
        """Measures how far the solution's own error moves the gradient, by pushing it further.

        The bound in `softness` is reached at a critical point, but is far too large on a tied loop.
        """
        nodes = slice(solution.model.graph.node_size)
        field = gradient.values[nodes] / max(np.abs(gradient.values[nodes]).max(), TINY)
        if solution.counting:
            field *= solution.counting.state_totals  # a log-belief moves by its field over ĉ
        model, _ = levelled(solution.model)
        theta = model.theta.copy()
        theta[nodes] += _PUSH * solution.error / solution.susceptibility * field
        pushed = solution.resolve(theta, min(SLACK * solution.error, LOOSEST_TOLERANCE))

        moved = np.abs(pushed.marginals - solution.marginals).max()
        change = norm(self._compute_any_kind(pushed, g).values - gradient.values)
        accuracy = Accuracy.of(self.tol, solution, norm(solution.marginals * g))
        slope = accuracy.relative(change, norm(gradient.values)) / max(moved, solution.error)
        return float(SOFTENING * slope * solution.error)
