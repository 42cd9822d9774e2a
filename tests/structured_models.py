"""Small models with `Shared` and `Banded` factors, to be checked against their dense forms."""

import numpy as np

import gradmethods as gm

_MIXED = [3, 2, 5, 3, 1, 2]
_EDGES = [(0, 1), (2, 1), (2, 3), (3, 0), (4, 2), (3, 5), (0, 2)]

GRAPHS = {
    "potts": gm.FactorGraph.grid(2, 3, 3, gm.Potts()),
    "banded": gm.FactorGraph.grid(2, 3, 5, gm.Banded(3)),
    "band wider than the states": gm.FactorGraph.grid(2, 2, 2, gm.Banded(3)),
    "banded, mixed states": gm.FactorGraph(_MIXED, _EDGES, gm.Banded(3)),
    "shared": gm.FactorGraph.grid(2, 3, 3, gm.Shared()),
    "shared, mixed states, an empty group": gm.FactorGraph(
        _MIXED, _EDGES, gm.Shared([0, 1, 2, 4, 5, 0, 6])
    ),
    "banded, no edge": gm.FactorGraph([3, 2], [], gm.Banded(3)),
    "shared, no edge": gm.FactorGraph([3, 2], [], gm.Shared()),
}


def with_hard_zeros(graph, seed, on_states=0.3, on_statistics=0.3):
    """A random model with −inf at those fractions of its entries. It may be contradictory."""
    rng = np.random.default_rng(seed)
    theta = rng.uniform(-1, 1, graph.size)
    chances = np.where(np.arange(graph.size) < graph.node_size, on_states, on_statistics)
    theta[rng.random(graph.size) < chances] = -np.inf
    return gm.Model(graph, theta)


def outcome(function, *arguments):
    """What the call returns, or the class of the package's error that it raises."""
    try:
        return function(*arguments)
    except (gm.InvalidModelError, gm.NotApplicableError) as error:
        return type(error)
