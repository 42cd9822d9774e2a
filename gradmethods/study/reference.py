"""A gradient that two independent computations agree on."""

import contextlib
import math
from dataclasses import dataclass

from gradmethods.arrays import Floats
from gradmethods.backend.vectors import combine, norm
from gradmethods.errors import ConvergenceError, GradMethodsError
from gradmethods.inference.base import Solution
from gradmethods.methods.accuracy import SLACK, Accuracy
from gradmethods.methods.registry import make_method
from gradmethods.study.directional import error_estimates

_TIGHTENING = 1000
"""A reference is asked for this much more accuracy than the methods that it checks."""

_TIGHTEST = 1e-11
"""No method is asked for less than this, which is near what rounding allows."""

_ENOUGH_AGREEMENT = 30
"""The search ends once two methods agree this much better than `tol`. More would run more."""

# The methods in the order in which they are tried, each with the principle that it rests on. Two
# with the same principle could share a mistake, so they do not confirm each other.
_METHODS = {
    "backbp": "adjoint",
    "symmlq": "linear system",
    "cholesky": "linear system",
    "perturbation[sides=4]": "differences",
}


@dataclass(frozen=True)
class Reference:
    """A gradient, the two computations that agree on it, and how far apart they are."""

    values: Floats
    methods: str
    disagreement: float


def relative_error(
    values: Floats, truth: Floats, solution: Solution, g: Floats, tol: float
) -> float:
    """The 2-norm error over ‖truth‖, or over the rounding floor where the truth is all but zero."""
    return _accuracy(solution, g, tol).relative(norm(combine(1, values, -1, truth)), norm(truth))


def find_reference(solution: Solution, g: Floats, tol: float) -> Reference | None:
    """A gradient with an independent confirmation, or None if there is no such pair."""
    if solution.has_symmetric_jacobian is False:
        return _confirmed_by_differences("unrolled", solution, g, tol)
    if not (solution.has_adjoint or solution.has_hessian):
        return _confirmed_by_differences("perturbation[sides=4]", solution, g, tol)
    return _closest_pair(solution, g, tol)


def _accuracy(solution: Solution, g: Floats, tol: float) -> Accuracy:
    return Accuracy.of(tol, solution, norm(solution.marginals * g))


def _is_close_enough(disagreement: float, tol: float) -> bool:
    return disagreement <= max(tol / _ENOUGH_AGREEMENT, SLACK * _TIGHTEST)


def _confirmed_by_differences(
    spec: str, solution: Solution, g: Floats, tol: float
) -> Reference | None:
    """For a solution to which no method of another principle applies."""
    values = _tightest_gradient(spec, solution, g, tol)
    if values is None:
        return None
    accuracy = _accuracy(solution, g, tol)
    disagreements = []
    with contextlib.suppress(GradMethodsError):
        for error in error_estimates(solution, g, values):
            disagreements.append(accuracy.relative(error, norm(values)))
            if _is_close_enough(disagreements[-1], tol):
                break
    if not disagreements:
        return None
    return Reference(values, f"{spec} and directional differences", min(disagreements))


def _closest_pair(solution: Solution, g: Floats, tol: float) -> Reference | None:
    gradients: dict[str, Floats] = {}
    best = None
    least_disagreement = math.inf
    for spec in _METHODS:
        values = _tightest_gradient(spec, solution, g, tol)
        if values is None:
            continue
        for earlier, earlier_values in gradients.items():
            if _METHODS[earlier] == _METHODS[spec]:
                continue
            disagreement = relative_error(values, earlier_values, solution, g, tol)
            if disagreement < least_disagreement:
                least_disagreement = disagreement
                best = Reference(earlier_values, f"{earlier} and {spec}", disagreement)
        if _is_close_enough(least_disagreement, tol):
            break
        gradients[spec] = values
    return best


def _tightest_gradient(spec: str, solution: Solution, g: Floats, tol: float) -> Floats | None:
    """The method's gradient, well within `tol` or as near to that as it comes; None if it fails."""
    wanted = max(tol / _TIGHTENING, _TIGHTEST)
    with contextlib.suppress(GradMethodsError):
        try:
            return make_method(spec, wanted).gradient(solution, g).values
        except ConvergenceError as error:
            if error.residual < tol:
                reachable = max(error.residual, SLACK * wanted)
                return make_method(spec, reachable).gradient(solution, g).values
    return None
