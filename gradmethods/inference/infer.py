"""The checked entry point to any inference."""

from gradmethods.arrays import require_tolerance
from gradmethods.inference.base import DEFAULT_TOLERANCE, Inference, Solution, solve
from gradmethods.inference.reweighted import Bethe
from gradmethods.model.model import Model


def infer(
    model: Model,
    inference: Inference | None = None,
    tol: float = DEFAULT_TOLERANCE,
    start: Solution | None = None,
) -> Solution:
    """Compute the marginals of a model.

    Args:
        model: The model to solve.
        inference: How to solve it. The default is `Bethe()`.
        tol: The largest error allowed in a marginal, counted from the inference's own exact answer.
        start: A solution on the same graph to begin from. That saves work on a nearby model, and
            keeps to the same maximum where there are several.

    Returns:
        The marginals and log Z, with a record of how they were found.

    Raises:
        ConvergenceError: The tolerance cannot be met. Unconverged marginals are never returned.
        InvalidModelError: The hard zeros and the evidence contradict each other.
        NotApplicableError: This inference declines the model.
        TypeError: `model` is not a `Model`, or `inference` has no `solve` method.
        ValueError: `tol` is not between 0 and 1, or `start` is on another graph.
    """
    inference = Bethe() if inference is None else inference
    if not isinstance(model, Model):
        raise TypeError(f"infer needs a Model, not {type(model).__name__}")
    if isinstance(inference, type) or not hasattr(inference, "solve"):
        raise TypeError(f"infer needs an inference such as Bethe(), not {inference!r}")
    require_tolerance(tol)
    if start is not None and not start.model.graph.same_structure(model.graph):
        raise ValueError("start is a solution on another graph")
    return solve(inference, model, tol, start)
