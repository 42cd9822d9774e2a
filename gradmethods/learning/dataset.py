"""The terms of a training set's total loss, and their evaluation on local threads."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from gradmethods.arrays import Floats
from gradmethods.backend.runtime.threads import thread_map
from gradmethods.errors import GradMethodsError
from gradmethods.learning.examples import Features, Weights
from gradmethods.learning.objective import Objective
from gradmethods.model.graph import FactorGraph


@contextlib.contextmanager
def naming_example(index: int) -> Iterator[None]:
    """Put the example's index in front of the message of an error that the block raises."""
    try:
        yield
    except (ValueError, GradMethodsError) as error:
        error.args = (f"example {index}: {error}",)
        raise


class Term:
    """One example's share of the loss. It holds the example's warm messages.

    The weights give θ on `graph`. The objective is on that graph, or on its dense form.
    """

    def __init__(
        self, index: int, features: Features, graph: FactorGraph, objective: Objective
    ) -> None:
        self.index = index
        self.features = features
        self.objective = objective
        self._graph = graph
        self._is_expanded = objective.graph is not graph

    def evaluate(self, weights: Weights) -> tuple[float, Floats]:
        """The example's loss, and its gradient in the flat weights."""
        with naming_example(self.index):
            value, gradient = self.objective(self._theta(weights))
        if self._is_expanded:
            gradient = self._graph.contract(gradient)
        return value, self.features.pull_back(self._graph, gradient)

    def expect(self, weights: Weights) -> None:
        """The example's E-step."""
        with naming_example(self.index):
            self.objective.expect(self._theta(weights))

    def _theta(self, weights: Weights) -> Floats:
        theta = self.features.theta(self._graph, weights)
        return self._graph.expand(theta) if self._is_expanded else theta


TermMethod: TypeAlias = Callable[[Term, Weights], Any]
Mapper: TypeAlias = Callable[[TermMethod, Weights, int], list[Any]]
"""Calls a method of `Term` with the same weights on every n-th term, and keeps their order."""


def thread_mapper(terms: Sequence[Term]) -> Mapper:
    def on_threads(call: TermMethod, weights: Weights, stride: int) -> list[Any]:
        return thread_map(lambda term: call(term, weights), terms[::stride])

    return on_threads
