"""dμ/dθ is symmetric, so dL/dθ is the derivative of the marginals along g (Domke, NIPS 2010)."""

import math
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import TINY, Floats, require_choice
from gradmethods.backend.moments import covariance_with
from gradmethods.backend.vectors import combine, norm
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference.base import Solution
from gradmethods.methods.accuracy import Accuracy
from gradmethods.methods.base import Gradient, GradientMethod
from gradmethods.methods.differences.extrapolation import extrapolate
from gradmethods.methods.differences.quotients import (
    STENCILS,
    TIGHTEST,
    Differences,
    Quotient,
    independent_sum,
    rounding_of,
)
from gradmethods.methods.differences.rare_entries import RareEntries, largest_log_slope
from gradmethods.methods.differences.symmetry import not_symmetric, require_symmetry
from gradmethods.methods.loss_gradient import support_of

_LONGEST_STEP = 0.03  # in an exponent: a longer step has less noise, but is less linear
_HOPELESS_TOL = TIGHTEST / 10  # a step that needs tighter reruns than this is lost in rounding
_FAST_RATE = 0.5  # messages that contract faster have no mode soft enough to bend the marginals
_GAIN_PER_RESPONSE = 3  # empirical: a larger value checks more steps, and a smaller trusts more
_RARE = 1e3  # entries of g this many times the largest seed are differentiated apart


@dataclass(frozen=True)
class Perturbation(GradientMethod):
    """Finite differences of inference itself, on 1, 2 or 4 sides.

    By default the gradient is the central quotient::

        (μ(θ + r g) − μ(θ − r g)) / 2r

    The method only reruns inference, so it works on any inference whose Jacobian dμ/dθ is
    symmetric. It tests that symmetry where the inference has not declared it.

    The step r and the tolerance of the reruns follow from `tol`. Unless messages converge fast,
    half the step checks the first one. Where the two disagree, it extrapolates over several steps.

    `gradient` raises `NotApplicableError` for a sampled solution, or a Jacobian that is not
    symmetric. It raises `ConvergenceError` where a rerun fails, or rounding hides the differences.

    Args:
        tol: The relative 2-norm error to aim for. The error is at most 10 times this.
        sides: 1, 2 or 4: the order of the quotient. Four sides take twice as many reruns as two,
            but allow a longer step, and so reach a smaller error.

    Raises:
        ValueError: `tol` is not between 0 and 1, or `sides` is not one of the choices.
    """

    needs_tables = False

    sides: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("sides", self.sides, tuple(STENCILS))

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        """The method itself. Call `gradient`, which checks the arguments and the result.

        Args:
            solution: A solution that is within `tol`.
            g: ∂L/∂μ, as a finite vector in the flat layout.

        Returns:
            The gradient. Its `algorithm` is "one step" or "extrapolated".

        Raises:
            NotApplicableError: The solution is sampled, or its Jacobian is not symmetric.
            ConvergenceError: A rerun failed, or the differences cannot meet `tol`.
        """
        if solution.is_sampled:
            raise NotApplicableError(
                "finite differences cannot see through sampling noise: use SampleCovariance"
            )
        is_symmetric = solution.has_symmetric_jacobian
        if is_symmetric is not None and not is_symmetric:
            raise not_symmetric(solution, "as it declares")

        g = support_of(solution, g)
        seeds, weighted_norm = covariance_with(solution.model.graph, solution.marginals, g)
        seed_size = norm(seeds)
        if seed_size == 0:
            return Gradient(np.zeros(len(solution.marginals)), 0.0)
        direction = seeds / np.maximum(solution.marginals[: len(g)], TINY)  # g less its means
        accuracy = Accuracy.of(self.tol, solution, weighted_norm)
        differences = Differences()

        algorithm = "one step"
        result = self._one_step(differences, solution, direction, seed_size, accuracy)
        size = 0.0 if result is None else norm(result.values)
        if result is None or not accuracy.allows(result.error, size):
            algorithm = "extrapolated"
            result = self._extrapolated(differences, solution, direction, accuracy)
            size = norm(result.values)
        if not accuracy.allows(result.error, size):
            remedy = (
                "finite differences cannot resolve this gradient, or the solution is no strict "
                "maximum; ask for a larger tol, or use Cholesky"
            )
            raise accuracy.failure(self, result.error, size, remedy)

        if is_symmetric is None:
            require_symmetry(differences, solution, g, result, accuracy)
        error_estimate = accuracy.estimate(result.error, size)
        return Gradient(result.values, error_estimate, differences.work, algorithm)

    def _one_step(
        self,
        differences: Differences,
        solution: Solution,
        direction: Floats,
        seed_size: float,
        accuracy: Accuracy,
    ) -> Quotient | None:
        """The quotient at the step that `tol` calls for, or None where inference cannot give it.

        The step alone is trusted if messages contract fast and its predicted error is allowed.
        Otherwise the result is the quotient at half the step, and the two measure the truncation.
        """
        # With the largest change h in an exponent, truncation grows as h^sides and the error of
        # the reruns as 1/h. Give each of them `tol`.
        reach = min(self.tol ** (1 / self.sides), _longest_reach(solution))
        step = reach / _steepness(solution, direction)
        expected_size = seed_size / (solution.counting.largest_total if solution.counting else 1.0)
        rerun_tol = self.tol * expected_size * step / norm(solution.marginals)
        if rerun_tol < _HOPELESS_TOL:
            return None

        try:
            coarse = differences.quotient(solution, direction, step, self.sides, rerun_tol)
        except ConvergenceError:
            return None
        size = norm(coarse.values)
        truncation = size * self._predicted_truncation(solution, coarse.values, step, reach)
        error = coarse.error + truncation
        if differences.rate <= _FAST_RATE and accuracy.allows(error, size):
            return Quotient(coarse.values, error)

        try:
            fine = differences.quotient(solution, direction, step / 2, self.sides, rerun_tol / 2)
        except ConvergenceError:
            return None
        # Halving the step divides the truncation by 2^sides.
        truncation = norm(combine(1, coarse.values, -1, fine.values)) / (2**self.sides - 1)
        return Quotient(fine.values, truncation + fine.error)

    def _predicted_truncation(
        self, solution: Solution, slopes: Floats, step: float, reach: float
    ) -> float:
        """A step's relative truncation, if no mode is soft: the largest response then bounds it."""
        largest_slope = _largest_magnitude(slopes[: solution.model.graph.node_size])
        gain = max(1.0, _GAIN_PER_RESPONSE * largest_slope * step / reach)
        # An unlikely state responds little, but its log can move far where neighbours push it too.
        log_move = step * largest_log_slope(solution, slopes)
        return float(max(reach * gain**2, log_move) ** self.sides / 2)

    def _extrapolated(
        self, differences: Differences, solution: Solution, direction: Floats, accuracy: Accuracy
    ) -> Quotient:
        """The limit over shrinking steps. Very large entries of g get steps of their own."""
        seeds = np.abs(direction * solution.marginals[: len(direction)])
        typical_weight = accuracy.weighted_norm / math.sqrt(len(seeds))
        is_rare = np.abs(direction) > _RARE * max(seeds.max(), typical_weight)
        common_direction = np.where(is_rare, 0.0, direction)

        def quotient_at(step: float) -> Quotient:
            quotient = differences.quotient(solution, common_direction, step, self.sides, TIGHTEST)
            return Quotient(quotient.values, rounding_of(solution, common_direction) / step)

        if common_direction.any():
            first_step = _longest_reach(solution) / _steepness(solution, common_direction)
            common = extrapolate(quotient_at, first_step, self.sides, accuracy.target)
        else:
            common = Quotient(np.zeros(len(solution.marginals)), 0.0)
        if not is_rare.any():
            return common

        # The rare part gets half of the target. Its seeds stand in for its size, not yet known.
        expected_size = max(norm(common.values), norm(seeds * is_rare))
        allowance = accuracy.target(expected_size) / 2
        rare_entries = RareEntries(differences, solution, direction, allowance)
        return independent_sum(common, rare_entries.gradient(np.flatnonzero(is_rare)))


def _longest_reach(solution: Solution) -> float:
    """The largest change in an exponent to try. A soft mode leaves its linear range sooner."""
    return _LONGEST_STEP / solution.susceptibility


def _steepness(solution: Solution, direction: Floats) -> float:
    """The largest change in an exponent for a unit step.

    A table's exponent is θ/ρ. A belief's is θ/ĉ, for its own θ and for what its tables pass on.
    """
    node_size = solution.model.graph.node_size
    in_variables = _largest_magnitude(direction[:node_size])
    in_tables = _largest_magnitude(direction[node_size:])
    if solution.counting:
        in_variables /= solution.counting.smallest_total
        in_tables /= solution.counting.lightest
    return max(in_variables, in_tables)


def _largest_magnitude(vector: Floats) -> float:
    """`abs(vector).max()`, without a temporary array."""
    return float(max(vector.max(initial=0.0), -vector.min(initial=0.0)))
