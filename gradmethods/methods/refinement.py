"""Iterative refinement of a Lagrangian system, judged by the residual of its true equations."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gradmethods.arrays import EPSILON, Floats
from gradmethods.errors import NotAMaximumError
from gradmethods.linalg.vectors import combine, norm
from gradmethods.methods.base import Accuracy, Gradient, Work

if TYPE_CHECKING:
    from gradmethods.lagrangian.protocol import Estimate, LagrangianSystem

_MAX_REFINEMENTS = 50
_TIGHTEST_SOLVE, _LOOSEST_SOLVE = 1e-13, 1e-4
_SHIFTED_MAGNIFICATION = 1e4  # unknown, so large enough to call for a second solve unless the first was exact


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


class Refinement:
    """One loss gradient, tried on one solver after another. Keeps the work done and the best error reached."""

    def __init__(self, seeds: Floats, accuracy: Accuracy) -> None:
        self._seeds, self._seed_size, self._accuracy = seeds, norm(seeds), accuracy
        self._best: tuple[float, float] | None = None
        self.work, self.is_capped = Work(), False

    def run(self, system: "LagrangianSystem", solver: Solver) -> Gradient | None:
        """Refines until the target is met or progress stops. None if what it reached is not good enough."""
        accuracy, enough = self._accuracy, self._accuracy.tol
        answers: list[Answer] = []

        def solve(right_side: Floats) -> Floats:
            answers.append(solver.solve(right_side, min(max(enough, _TIGHTEST_SOLVE), _LOOSEST_SOLVE)))
            self.work += Work(krylov_iterations=answers[-1].iterations, refinements=1)
            self.is_capped = answers[-1].is_capped
            return answers[-1].x

        previous, previous_error, gradient = None, math.inf, None
        with np.errstate(all="ignore"):  # a near-zero pivot overflows, and the residual then rejects it
            for estimate in itertools.islice(system.refinements(self._seeds, solve), _MAX_REFINEMENTS):
                if answers[-1].is_indefinite:
                    return None
                magnification = _SHIFTED_MAGNIFICATION if system.is_shifted else answers[0].magnification
                error, size = self._error(estimate, previous, magnification), estimate.size
                if accuracy.allows(error, size):
                    relative, sensitivity = accuracy.relative(error, size), accuracy.relative(estimate.terms, size)
                    gradient = Gradient(estimate.values, relative, self.work, solver.algorithm, sensitivity)
                    if previous is None or error <= accuracy.target(size):
                        break
                if self.is_capped or not error < 0.8 * previous_error:
                    break
                if previous is None:
                    enough = accuracy.target(size) / (10 * estimate.residual or 1)
                else:  # two solves fell short, so rare states dominate the solver's own norm and hide the rest
                    enough, previous_error = 0.0, error
                previous = estimate
        return gradient

    def _error(self, estimate: "Estimate", previous: "Estimate | None", magnification: float) -> float:
        if previous is None:
            # A gradient much larger than its seeds shows a soft mode, which magnifies the residual as well.
            error = estimate.residual * magnification * max(1.0, estimate.size / (2 * self._seed_size or 1))
        else:
            # The correction measures the error before it, which is at least the error that is left.
            error = max(10 * estimate.residual, norm(combine(1, estimate.values, -1, previous.values)))
        error += 4 * EPSILON * estimate.terms
        error = math.inf if math.isnan(error) else error
        if self._best is None or error < self._best[0]:
            self._best = error, min(1e3 * self._seed_size, estimate.size)
        return error

    def failure(self, method: object) -> Exception:
        if self._best is None:
            return NotAMaximumError(
                f"{method!r} found the Hessian not negative definite: the solution is a stationary point but no "
                "strict maximum, so the marginals have no derivative there. Infer again without a warm start, or "
                "use TreeReweighted(), which has one maximum"
            )
        remedy = "the system is too ill-conditioned for float64: ask for a larger tol, or soften the couplings"
        return self._accuracy.failure(method, *self._best, "raise max_iterations" if self.is_capped else remedy)
