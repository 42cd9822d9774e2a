"""One model's loss and dL/dθ, with inference kept warm from one call to the next."""

import math
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, Integers
from gradmethods.errors import ConvergenceError, ImpossibleLabelError
from gradmethods.inference.base import DEFAULT_TOLERANCE, Inference, Solution
from gradmethods.inference.infer import infer
from gradmethods.learning.losses import MISSING, Loss, Surrogate, checked_labels
from gradmethods.learning.outcomes import true_entries
from gradmethods.memo import forget
from gradmethods.methods.accuracy import inference_tolerance
from gradmethods.methods.auto import Auto
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

_Role: TypeAlias = Literal["free", "clamped"]
"""Which model is solved: the plain one, or the one with the known labels clamped."""

_NEARBY = 0.2
"""The largest change in an entry of θ over which inference starts warm.

A warm start from further off saves little, and may carry over a maximum that a cold start would
not find.
"""


class Objective:
    """The loss of `labels` as a function of θ. Call it with θ for the value and the gradient."""

    def __init__(
        self,
        graph: FactorGraph,
        labels: ArrayLike,
        loss: Loss,
        inference: Inference | None = None,
        method: GradientMethod | None = None,
        tol: float = DEFAULT_TOLERANCE,
    ) -> None:
        self.graph = graph
        self.labels = checked_labels(graph, labels)
        self._loss = loss
        self._inference = inference
        self._method = method or Auto()
        self._tol = tol
        if not isinstance(loss, Surrogate):
            self._tol = min(tol, inference_tolerance(graph, self._method.tol))
        self._warm: dict[_Role, Solution] = {}
        self._posterior: tuple[Floats, float] | None = None
        """The result of `_clamped` at the latest E-step, if there has been one."""

    def __call__(self, theta: ArrayLike) -> tuple[float, Floats]:
        model = Model(self.graph, theta)
        solution = self._infer("free", model)
        if isinstance(self._loss, Surrogate):
            slopes, intercept = self._posterior or self._clamped(model)
            value = solution.log_partition - _score(model, slopes) - intercept
            return value, solution.log_partition_gradient() - slopes
        value, loss_gradient = self._loss(self.graph, solution.marginals, self.labels)
        if not math.isfinite(value):
            raise ImpossibleLabelError(f"the loss is {value} at these marginals")
        gradient = self._method.gradient(solution, loss_gradient).values
        forget(solution)  # it is kept as a warm start, and its factorisation is of no more use
        return float(value), gradient

    def expect(self, theta: ArrayLike) -> None:
        """The E-step of variational EM: fix the missing labels' marginals at those under this θ."""
        self._posterior = self._clamped(Model(self.graph, theta))

    def _clamped(self, model: Model) -> tuple[Floats, float]:
        """The tangent of the log Z that is clamped to the known labels: its slopes and intercept.

        At a fixed point those are the marginals given the labels, and their entropy. After
        truncated sweeps they are not, and the tangent is no lower bound.
        """
        graph = self.graph
        is_known = self.labels != MISSING
        truths = true_entries(graph, self.labels, "univariate")[is_known]
        if is_known.all():
            of_factors = true_entries(graph, self.labels, "clique")
            truths = np.append(truths, of_factors[of_factors != MISSING])
            _require_possible(model, truths)
            return np.bincount(truths, minlength=graph.size).astype(float), 0.0

        _require_possible(model, truths)
        theta = model.theta.copy()
        theta[: graph.node_size][np.repeat(is_known, graph.cardinalities)] = -math.inf
        theta[truths] = model.theta[truths]
        solution = self._infer("clamped", Model(graph, theta))
        slopes = solution.log_partition_gradient()
        return slopes, solution.log_partition - _score(model, slopes)

    def _infer(self, role: _Role, model: Model) -> Solution:
        start = self._warm.get(role)
        if start and _distance(start.model, model) > _NEARBY:
            start = None
        try:
            solution = infer(model, self._inference, self._tol, start)
        except ConvergenceError:
            self._warm.pop(role, None)
            raise
        # A solution that had to turn to a slower algorithm, as at the far end of a line search,
        # would pass that algorithm on to the next one. Truncated sweeps always start cold, so
        # their tape would only take up memory.
        if len(solution.algorithms) <= 1 and not solution.has_tape:
            self._warm[role] = solution
        return solution


def _require_possible(model: Model, truths: Integers) -> None:
    is_impossible = model.theta[truths] == -math.inf
    if is_impossible.any():
        label = model.graph.describe_entry(truths[np.argmax(is_impossible)])
        raise ImpossibleLabelError(f"the true label, {label}, is impossible")


def _distance(first: Model, second: Model) -> float:
    """The largest difference between two entries of θ."""
    # Where both are −inf the difference is NaN, which fmax passes over.
    with np.errstate(invalid="ignore"):
        differences = np.abs(first.theta - second.theta)
        return float(np.fmax.reduce(differences, initial=0.0))


def _score(model: Model, slopes: Floats) -> float:
    """θ·slopes, in which an entry with θ = −inf and no slope counts as 0."""
    terms = np.zeros(len(slopes))
    np.multiply(model.theta, slopes, out=terms, where=slopes != 0)
    return float(terms.sum())
