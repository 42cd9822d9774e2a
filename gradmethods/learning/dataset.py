"""The training set's total loss, on local threads or on a Dask cluster. Both add up in the same order."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import threadpoolctl

from gradmethods.arrays import Floats
from gradmethods.compiled.threads import thread_map
from gradmethods.errors import GradMethodsError
from gradmethods.extras import dask_client
from gradmethods.learning.examples import Features, Weights
from gradmethods.learning.objective import Objective


@contextlib.contextmanager
def naming_example(index: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, GradMethodsError) as error:
        error.args = (f"example {index}: {error}",)
        raise


class Term:
    """One example's share of the loss. It holds the example's warm messages."""

    def __init__(self, index: int, features: Features, objective: Objective) -> None:
        self.index, self.features, self.objective = index, features, objective

    def evaluate(self, weights: Weights) -> tuple[float, Floats]:
        with naming_example(self.index):
            value, gradient = self.objective(self.features.theta(weights))
        return value, self.features.pull_back(gradient, weights.node.shape[1])

    def expect(self, weights: Weights) -> None:
        with naming_example(self.index):
            self.objective.expect(self.features.theta(weights))


Mapper: TypeAlias = Callable[[Callable[[Term, Weights], Any], Weights, int], list[Any]]
"""Calls a method of `Term` with the same weights on every n-th term."""


@contextlib.contextmanager
def distribute(terms: Sequence[Term], scheduler: str | None) -> Iterator[Mapper]:
    if scheduler is None:
        with threadpoolctl.threadpool_limits(1, "blas"):  # the cores go to the examples
            yield lambda call, weights, stride: thread_map(lambda term: call(term, weights), terms[::stride])
        return
    with dask_client(scheduler) as client:
        client.wait_for_workers(1)
        remote = client.scatter(list(terms), hash=False)
        homes = client.who_has(remote)

        def on_cluster(call: Callable[[Term, Weights], Any], weights: Weights, stride: int) -> list[Any]:
            # Each task is tied to the worker that holds its term, so that only weights and gradients travel.
            tasks = [
                client.submit(call, term, weights, workers=homes[term.key], pure=False) for term in remote[::stride]
            ]
            results: list[Any] = client.gather(tasks)
            return results

        yield on_cluster
