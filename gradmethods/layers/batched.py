"""Inference and its backward pass, on NumPy arrays that have a row for each example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.runtime import buffers
from gradmethods.backend.runtime.threads import thread_map
from gradmethods.backend.vectors import copy
from gradmethods.errors import InvalidModelError
from gradmethods.inference.base import Inference
from gradmethods.inference.infer import infer
from gradmethods.inference.reweighted import Bethe
from gradmethods.layers.evaluation import Array, Evaluation, of_log_partition, of_marginals
from gradmethods.layers.logs.log_marginals import LogMarginals
from gradmethods.methods.accuracy import inference_tolerance
from gradmethods.methods.auto import Auto
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

SECOND_DERIVATIVE = (
    "gradmethods has no second derivatives: its backward pass cannot itself be differentiated"
)


@dataclass(frozen=True, eq=False)
class Layer:
    """A map from θ to the first `outputs` marginals, or to log Z where `outputs` is None.

    `outputs` counts the entries of the variables, or all entries. With `log` it gives their logs.
    """

    graph: FactorGraph
    outputs: int | None
    inference: Inference
    method: GradientMethod
    tol: float
    log: bool

    @classmethod
    def of(
        cls,
        graph: FactorGraph,
        outputs: int | None,
        inference: Inference | None,
        method: GradientMethod | None,
        tol: float | None,
        log: bool = False,
    ) -> "Layer":
        """By default inference is as tight as the method needs."""
        inference = Bethe() if inference is None else inference
        method = method or Auto()
        if tol is None:
            tol = inference_tolerance(graph, method.tol)
        return cls(graph, outputs, inference, method, tol, log)

    def output_shape(self, theta_shape: Sequence[int]) -> tuple[int, ...]:
        """Raises unless the last axis of θ fits the graph."""
        if not theta_shape or theta_shape[-1] != self.graph.size:
            raise InvalidModelError(
                f"theta has shape {tuple(theta_shape)}, but its last axis must be "
                f"{self.graph.size} long"
            )
        batch_shape = tuple(theta_shape[:-1])
        return batch_shape if self.outputs is None else (*batch_shape, self.outputs)

    def evaluate(self, theta: Array) -> Evaluation:
        """Run inference on one example."""
        model = Model(self.graph, theta)
        if self.log:
            with_factors = self.outputs != self.graph.node_size
            return LogMarginals(self.inference, self.method, self.tol, with_factors).evaluate(model)
        solution = infer(model, self.inference, self.tol)
        if self.outputs is None:
            return of_log_partition(solution)
        return of_marginals(solution, self.method, self.outputs)

    def forward(self, theta: Array) -> list[Evaluation]:
        """Run inference on a batch. Its examples run in parallel, each on one thread."""
        rows = theta.reshape(math.prod(theta.shape[:-1]), self.graph.size)
        return thread_map(self.evaluate, list(rows))

    def backward(self, evaluations: list[Evaluation], g: Array) -> list[Floats]:
        """Each example's dL/dθ, from the gradient `g` in the batch's outputs."""
        width = 1 if self.outputs is None else self.outputs
        rows = g.reshape(len(evaluations), width)
        return thread_map(lambda k: evaluations[k].pull_back(rows[k]), range(len(rows)))


def outputs_of(evaluations: list[Evaluation]) -> list[Floats]:
    return [evaluation.output for evaluation in evaluations]


def stack_into(out: Array, rows: list[Floats]) -> Array:
    """Fill the contiguous array `out` with the rows, on all threads."""
    if not rows:
        return out
    targets = out.reshape(len(rows), out.size // len(rows))

    def copy_row(k: int) -> None:
        copy(np.ascontiguousarray(rows[k], float), targets[k])

    thread_map(copy_row, range(len(rows)))
    return out


def stacked(
    rows: list[Floats], shape: Sequence[int], dtype: Any, is_immutable: bool = False
) -> Array:
    """The rows as one array, in float64 or float32.

    A single row is not copied if that is safe: if it is writable, or if its new owner treats it as
    immutable.
    """
    if len(rows) == 1 and rows[0].dtype == dtype and (is_immutable or rows[0].flags.writeable):
        return rows[0].reshape(shape)
    return stack_into(new_array(shape, dtype), rows)


def new_array(shape: Sequence[int], dtype: Any) -> Array:
    """An empty array in float64 or float32, on recycled memory."""
    size = math.prod(shape)
    flat = buffers.empty(size) if dtype == np.float64 else buffers.singles(size)
    return flat.reshape(shape)
