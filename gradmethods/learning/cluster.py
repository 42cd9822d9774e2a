"""A training set that stays on the workers of a Dask cluster, and follows them as they change."""

import concurrent.futures
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmethods.errors import GradMethodsError
from gradmethods.extras import POLL_SECONDS, wait_for_a_worker
from gradmethods.learning.dataset import Term, TermMethod
from gradmethods.learning.examples import Weights

_MAX_ATTEMPTS = 5
"""At one pass. An example that exhausts a worker's memory would otherwise kill workers for ever."""


class ClusterMapper:
    """A `Mapper` that keeps a shard of the terms on each worker thread.

    A shard's tasks are tied to its worker. So only weights and gradients travel, and each term
    keeps one history of warm messages, as in a local fit.

    When the workers change, the terms are scattered afresh. They lose their warm messages, which
    costs time. Under EM they also lose their E-step, and until the next one they give the loss
    itself in place of its upper bound, which leads to the same optimum.
    """

    def __init__(self, client: Any, terms: Sequence[Term]) -> None:
        self._client = client
        self._terms = terms
        self._workers: dict[str, int] | None = None
        """The threads of each worker when the shards were scattered. None calls for new shards."""
        self._shards: list[Any] = []
        self._holders: dict[str, Sequence[str]] = {}
        """The workers that hold each shard, by its key."""

    def __call__(self, call: TermMethod, weights: Weights, stride: int) -> list[Any]:
        from distributed import KilledWorker

        for _ in range(_MAX_ATTEMPTS):
            try:
                if self._client.nthreads() != self._workers:
                    self._scatter()
                return self._run(call, weights, stride)
            except (_WorkerLostError, KilledWorker, concurrent.futures.CancelledError) as error:
                cause = error
                self._workers = None
        raise GradMethodsError(
            f"the Dask cluster lost a worker in each of {_MAX_ATTEMPTS} attempts at one pass over "
            "the examples: see the workers' logs, and give them more memory if they ran out"
        ) from cause

    def _scatter(self) -> None:
        self._shards = []  # lets the workers drop the old ones
        wait_for_a_worker(self._client)
        self._workers = self._client.nthreads()
        shards = _split(self._terms, sum(self._workers.values()))
        try:
            self._shards = self._client.scatter(shards, hash=False)
        except OSError as error:
            raise _WorkerLostError from error
        self._holders = self._client.who_has(self._shards)

    def _run(self, call: TermMethod, weights: Weights, stride: int) -> list[Any]:
        tasks = []
        for shard in self._shards:
            executor = self._client.get_executor(workers=self._holders[shard.key], pure=False)
            tasks.append(executor.submit(_Shard.map, shard, call, weights, stride))
        holders = {worker for workers in self._holders.values() for worker in workers}
        # Dask holds a task for ever when the worker that it is tied to has retired.
        while concurrent.futures.wait(tasks, POLL_SECONDS).not_done:
            if not holders.issubset(self._client.nthreads()):
                for task in tasks:
                    task.cancel()
                raise _WorkerLostError
        return [result for task in tasks for result in task.result()]


class _WorkerLostError(Exception):
    pass


class _Shard:
    """A run of consecutive terms, which Dask treats as one piece of data."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms

    def map(self, call: TermMethod, weights: Weights, stride: int) -> list[Any]:
        return [call(term, weights) for term in self._terms if term.index % stride == 0]


def _split(terms: Sequence[Term], count: int) -> list[_Shard]:
    """At most `count` shards, with about as many entries of beliefs and messages in each.

    The size of θ is no measure of the work, because it does not count the edges that share a table.
    """
    graphs = [term.objective.graph for term in terms]
    sizes = np.array([graph.node_size + graph.message_size for graph in graphs])
    midpoints = np.cumsum(sizes) - sizes / 2
    owners = np.floor(count * midpoints / sizes.sum())
    members = [np.flatnonzero(owners == owner).tolist() for owner in np.unique(owners)]
    return [_Shard([terms[index] for index in indices]) for indices in members]
