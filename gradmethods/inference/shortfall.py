"""The errors of an inference that cannot meet its tolerance."""

from gradmethods.arrays import EPSILON, Floats
from gradmethods.errors import ConvergenceError
from gradmethods.model.conditioning import LARGE, felt_magnitude
from gradmethods.model.model import Model


def rounding_error(inference: object, model: Model, marginals: Floats, tol: float) -> float:
    """The error that huge log-potentials leave in the marginals. Raises if it is over `tol`."""
    if model.magnitude <= LARGE:
        return 0.0
    magnitude = felt_magnitude(model, marginals)
    if magnitude <= LARGE:
        return 0.0
    variance = float((marginals * (1 - marginals)).max(initial=0.0))
    error = EPSILON * magnitude * variance
    if error > tol:
        raise ConvergenceError(
            f"{inference!r} cannot get the marginals closer than {error:.1e}, because "
            f"log-potentials of size {magnitude:.1e} cancel each other, as masks do that "
            "contradict each other: ask for a larger tol, or make them smaller",
            error,
        )
    return error


def shortfall(
    inference: object, residual: float, tol: float, remedy: str, work: str = ""
) -> ConvergenceError:
    """The error of an iteration that stopped short, or that cannot vouch for its residual."""
    if residual > tol:
        outcome = f"reached a residual of {residual:.1e}, not {tol:.1e}"
    else:
        outcome = (
            f"could not confirm an error of {tol:.1e}: its steps were down to {residual:.1e}, "
            "but had not settled"
        )
    return ConvergenceError(f"{inference!r} {outcome}{work}: {remedy}", residual)
