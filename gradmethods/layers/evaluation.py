"""What a layer makes of one example: its output, and the way back from the gradient in that."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gradmethods.arrays import Floats
from gradmethods.backend.runtime import buffers
from gradmethods.backend.vectors import scaled
from gradmethods.inference.base import Solution
from gradmethods.methods.auto import Auto
from gradmethods.methods.base import GradientMethod
from gradmethods.methods.unrolled import Unrolled

Array: TypeAlias = NDArray[Any]


class Evaluation(NamedTuple):
    """All that the backward pass needs lives as long as `pull_back` does."""

    output: Floats
    """Read-only if `pull_back` reads it, since a writable one may be handed to the caller."""
    pull_back: Callable[[Array], Floats]
    """From the gradient in the output to dL/dθ."""


def of_marginals(solution: Solution, method: GradientMethod, count: int) -> Evaluation:
    """The first `count` marginals."""

    def pull_back(g: Array) -> Floats:
        return method.gradient(solution, padded(g, solution.model.graph.size)).values

    return Evaluation(solution.marginals[:count], pull_back)


def of_log_partition(solution: Solution) -> Evaluation:
    def pull_back(g: Array) -> Floats:
        return scaled(g[0], solution.log_partition_gradient())

    return Evaluation(np.array([solution.log_partition]), pull_back)


def unrolls(method: GradientMethod) -> bool:
    """Whether the method is reverse mode on truncated sweeps. A subclass may be anything else."""
    return type(method) in (Auto, Unrolled)


def padded(g: Array, size: int) -> Array:
    if len(g) == size:
        return g
    whole = buffers.fill(buffers.empty(size), 0.0)
    whole[: len(g)] = g
    return whole
