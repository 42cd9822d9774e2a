"""Exact log-marginals at any depth, for one more run of inference each.

With the states of entry k observed, log μ_k is the change in log Z, and its gradient is the change
in the marginals.
"""

import contextlib
import math

import numpy as np

from gradmethods.arrays import Floats, Integers
from gradmethods.errors import ConvergenceError, InvalidModelError
from gradmethods.inference.base import Solution
from gradmethods.inference.infer import infer
from gradmethods.layers.evaluation import Array, Evaluation
from gradmethods.model.conditioning import levelled
from gradmethods.model.graph import FactorGraph

_RARE = 1e-3  # finite differences take a loss on the logs of likelier entries in one piece


def by_clamping(
    solution: Solution, others: Evaluation, entries: Integers, tol: float
) -> Evaluation:
    """`others`, completed at `entries`. Those are states, or entries of dense tables."""
    model, _ = levelled(solution.model)  # a huge constant in log Z would swallow its changes
    free = solution if model is solution.model else infer(model, solution.inference, tol)

    def clamped(entry: int) -> Solution:
        return infer(model.with_evidence(_states_of(model.graph, entry)), solution.inference, tol)

    logs = others.output.copy()
    logs[entries] = -math.inf
    for entry in entries:
        with contextlib.suppress(InvalidModelError):  # hard zeros rule the entry out
            logs[entry] = clamped(entry).log_partition - free.log_partition
    is_possible = logs > -math.inf

    def clamped_at(chosen: Integers, g: Array) -> Floats:
        elsewhere = g.astype(float)
        elsewhere[chosen] = 0.0
        gradient = others.pull_back(elsewhere).copy()
        for entry in chosen[is_possible[chosen] & (g[chosen] != 0)]:
            gradient += float(g[entry]) * (clamped(entry).marginals - free.marginals)
        return gradient

    def pull_back(g: Array) -> Floats:
        with contextlib.suppress(ConvergenceError):  # finite differences may fail on rare entries
            return clamped_at(entries, g)
        return clamped_at(np.flatnonzero(solution.marginals[: len(g)] < _RARE), g)

    return Evaluation(logs, pull_back)


def _states_of(graph: FactorGraph, entry: int) -> dict[int, int]:
    """The state of each variable that the entry speaks of."""
    is_node = entry < graph.node_size
    starts = graph.layout.variable_start if is_node else graph.layout.table_start
    owner = int(np.searchsorted(starts, entry, side="right")) - 1
    scope = [owner] if is_node else list(graph.scope(owner))
    states = np.unravel_index(entry - starts[owner], graph.cardinalities[scope])
    return dict(zip(scope, map(int, states), strict=True))
