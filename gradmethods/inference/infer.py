"""The checked entry point to any inference."""

from gradmethods.arrays import require_tolerance
from gradmethods.inference.base import DEFAULT_TOLERANCE, Inference, Solution
from gradmethods.inference.reweighted import Bethe
from gradmethods.model.model import Model


def infer(
    model: Model,
    inference: Inference | None = None,
    tol: float = DEFAULT_TOLERANCE,
    start: Solution | None = None,
) -> Solution:
    """The marginals of `model` under `inference` (by default `Bethe()`), each within `tol` of its fixed point.

    `start` is a solution on the same graph to begin from. Raises `ConvergenceError` rather than return
    marginals that have not converged.
    """
    inference = Bethe() if inference is None else inference
    if not isinstance(model, Model):
        raise TypeError(f"infer needs a Model, not {type(model).__name__}")
    if isinstance(inference, type) or not hasattr(inference, "solve"):
        raise TypeError(f"infer needs an inference such as Bethe(), not {inference!r}")
    require_tolerance(tol)
    if start is not None and not start.model.graph.same_structure(model.graph):
        raise ValueError("start is a solution on another graph")
    return inference.solve(model, tol, start)
