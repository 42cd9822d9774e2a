"""Inference and its backward pass on NumPy arrays with leading batch axes: all that the layers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradmethods.compiled.threads import thread_map
from gradmethods.errors import InvalidModelError
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.infer import infer
from gradmethods.linalg.vectors import copy
from gradmethods.methods.auto import Auto
from gradmethods.methods.base import ACCEPTED, GradientMethod
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

Array = NDArray[Any]

SECOND_DERIVATIVE = "gradmethods has no second derivatives: its backward pass cannot itself be differentiated"


@dataclass(frozen=True, eq=False)
class Layer:
    """Results have the dtype that is asked for; the work is in float64. A batch runs an example per thread."""

    graph: FactorGraph
    inference: Inference | None
    method: GradientMethod
    tol: float

    @classmethod
    def of(
        cls,
        graph: FactorGraph,
        shape: Sequence[int],
        inference: Inference | None,
        method: GradientMethod | None,
        tol: float | None,
    ) -> "Layer":
        """By default inference is as tight as the method needs."""
        if not shape or shape[-1] != graph.size:
            raise InvalidModelError(f"theta has shape {tuple(shape)}, but its last axis must be {graph.size} long")
        method = method or Auto()
        return cls(graph, inference, method, min(ACCEPTED * method.tol, 0.5) if tol is None else tol)

    def solve(self, theta: Array) -> list[Solution]:
        rows = theta.reshape(-1, self.graph.size)
        return thread_map(lambda row: infer(Model(self.graph, row), self.inference, self.tol), list(rows))

    def marginals(self, solutions: list[Solution], like: Array) -> Array:
        return _stack([solution.marginals for solution in solutions], like.shape, like.dtype)

    def log_partition(self, solutions: list[Solution], like: Array) -> Array:
        return np.array(thread_map(lambda each: each.log_partition, solutions), like.dtype).reshape(like.shape[:-1])

    def marginals_backward(self, solutions: list[Solution], g: Array) -> Array:
        pairs = list(zip(solutions, g.reshape(-1, self.graph.size), strict=True))
        gradients = thread_map(lambda pair: self.method.gradient(*pair).values, pairs)
        if len(gradients) == 1 and gradients[0].flags.writeable:  # it is ours, so it needs no copy
            return gradients[0].astype(g.dtype, copy=False).reshape(g.shape)
        return _stack(gradients, g.shape, g.dtype)

    def log_partition_backward(self, solutions: list[Solution], g: Array) -> Array:
        """d log Z / dθ is the marginals."""
        scaled = [float(weight) * each.marginals for each, weight in zip(solutions, g.ravel(), strict=True)]
        return _stack(scaled, (*g.shape, self.graph.size), g.dtype)


def _stack(rows: list[Array], shape: tuple[int, ...], dtype: Any) -> Array:
    if dtype == np.float64 and len(rows) == 1:
        return copy(rows[0]).reshape(shape)
    result = np.empty((len(rows), shape[-1]), dtype)
    thread_map(lambda k: np.copyto(result[k], rows[k]), range(len(rows)))
    return result.reshape(shape)
