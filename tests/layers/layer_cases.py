"""A small batch, with the gradient that both frameworks' layers must give."""

import numpy as np
import pytest
from helpers import random_g

import gradmethods as gm

GRAPH = gm.FactorGraph([2, 3, 2], [(0, 1), (1, 2), (2, 0)])
THETA = np.stack([gm.random_model(GRAPH, seed=seed).theta for seed in range(3)])
G = random_g(gm.Model(GRAPH, THETA[0]))


def expected_gradient(theta):
    solution = gm.infer(gm.Model(GRAPH, theta))
    return gm.Cholesky(1e-9).gradient(solution, G).values


EXPECTED = np.stack([expected_gradient(row) for row in THETA])
INFERENCES = pytest.mark.parametrize(
    "inference",
    [gm.Bethe(), gm.TreeReweighted(), gm.MeanField(), gm.Exact(), gm.Truncated(gm.Bethe(), 1)],
    ids=repr,
)
KINDS = pytest.mark.parametrize("kind", [gm.Shared(), gm.Banded(2)], ids=repr)


def on_a_ring(kind):
    """A graph of that kind, and a batch of θ for it."""
    graph = gm.FactorGraph([3, 3, 3], GRAPH.scopes, kind)
    return graph, np.stack([gm.random_model(graph, seed=seed).theta for seed in range(2)])
