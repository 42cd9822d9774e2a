"""L-BFGS on a loss that is costly, slightly noisy, and undefined at extreme weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.sparse

from gradmethods.arrays import Floats
from gradmethods.errors import ConvergenceError, ImpossibleLabelError, InvalidModelError
from gradmethods.learning.examples import Features

_NOISE_ALLOWANCE = 30  # a line search that fails this near to `tol` has met the noise of inference


@dataclass(frozen=True)
class Outcome:
    weights: Floats
    loss: float
    iterations: int
    converged: bool
    reason: str


def whitening(examples: Sequence[Features], labels: int) -> Floats:
    """T such that, with weights = T z, the features are centred and of unit variance.

    It changes the path that L-BFGS takes and not the objective, and makes the fit independent of units.
    """
    blocks = []
    for kind, width in (("nodes", labels), ("edges", labels**2)):
        arrays = [getattr(example, kind) for example in examples]
        count = max(1, sum(map(len, arrays)))
        mean = sum(array.sum(axis=0) for array in arrays) / count
        spread = np.sqrt(sum(((array - mean) ** 2).sum(axis=0) for array in arrays) / count)
        scale = 1 / np.where(spread > 1e-12 * np.abs(mean), spread, np.maximum(np.abs(mean), 1.0))
        block = scipy.sparse.lil_array((len(mean) + 1,) * 2)
        block.setdiag(np.append(scale, 1.0))
        block[-1, :-1] = -mean * scale
        blocks.append(scipy.sparse.kron(block, scipy.sparse.eye_array(width)))
    transform: Floats = scipy.sparse.block_diag(blocks, format="csr")
    return transform


def minimise(
    function: Callable[[Floats], tuple[float, Floats]],
    start: Floats,
    transform: Floats,
    tol: float,
    max_iterations: int,
    report: Callable[[Floats, float], None],
) -> Outcome:
    """Minimise over `start + transform @ z` until no entry of the gradient in z is above `tol`."""
    best: tuple[float, Floats, Floats] | None = None  # value, z, gradient

    def guarded(z: Floats) -> tuple[float, Floats]:
        nonlocal best
        try:
            value, gradient = function(start + transform @ z)
        except (ConvergenceError, ImpossibleLabelError, InvalidModelError):
            if best is None:
                raise
            # Too long a step. Report a parabola through the best point that sends the line search a fifth as far.
            step = z - best[1]
            descent = abs(best[2] @ step)
            return best[0] + 1.5 * descent, 4 * descent * step / (step @ step or 1.0)
        gradient = transform.T @ gradient
        if best is None or value < best[0]:
            best = value, z.copy(), gradient
        return value, gradient

    def on_iteration(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        report(start + transform @ intermediate_result.x, intermediate_result.fun)

    options = {"maxiter": max_iterations, "gtol": tol, "ftol": tol**2, "maxcor": 30, "maxls": 12}
    result = scipy.optimize.minimize(
        guarded, np.zeros(len(start)), jac=True, method="L-BFGS-B", callback=on_iteration, options=options
    )
    assert best is not None
    steepest = float(np.abs(best[2]).max())
    is_capped = result.nit >= max_iterations and steepest > tol
    stop = "the iteration limit was reached" if is_capped else "the line search made no progress"
    converged = not is_capped and steepest <= _NOISE_ALLOWANCE * tol
    return Outcome(
        start + transform @ best[1],
        best[0],
        result.nit,
        converged,
        f"{stop}, with a gradient of {steepest:.1e}",
    )
