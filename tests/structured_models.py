"""Small models with `Shared` and `Banded` factors, to be checked against their dense forms."""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax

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


def variants(graph):
    """A random model on the graph, and the same with evidence, a mask, and strong repulsion."""
    plain = gm.random_model(graph, strength=0.7, seed=1)
    first_statistic = slice(graph.node_size, graph.node_size + 1)
    masked = plain.theta.copy()
    masked[0] = -1e9
    masked[first_statistic] = -1e9
    repulsive = plain.theta.copy()
    repulsive[graph.block_start[:-1]] = -30.0
    return [plain, plain.with_evidence({0: 1}), gm.Model(graph, masked), gm.Model(graph, repulsive)]


def dense_gradient(model, inference, g, method):
    """dL/dθ by way of a table for each factor."""
    graph = model.graph
    solution = gm.infer(model.dense(), inference, tol=1e-12)
    return graph.contract(method.gradient(solution, graph.expand(g)).values)


def forbid_tables(monkeypatch):
    def fail(graph):
        assert not graph.structure, "the tables were expanded"
        return graph

    monkeypatch.setattr(gm.FactorGraph, "dense", fail)


def enumerated(model):
    """Each assignment's statistics and its score, straight from the definition of the kind."""
    graph = model.graph
    states = np.array(list(itertools.product(*map(range, graph.cardinalities))))
    rows = np.arange(len(states))
    entries = np.arange(graph.size)
    statistics = np.zeros((len(states), graph.size))
    for variable in range(graph.n_variables):
        statistics[rows, graph.variable_view(entries, variable)[states[:, variable]]] = 1
    for factor, (i, j) in enumerate(graph.scopes):
        block = graph.factor_view(entries, factor)
        if not isinstance(graph.factors, gm.Banded):
            statistics[rows, block[states[:, i], states[:, j]]] += 1
        else:
            distances = np.abs(states[:, i] - states[:, j])
            statistics[:, block] = distances[:, None] == np.arange(len(block))
    return statistics, statistics @ np.maximum(model.theta, -1e200)


def true_moments(model, g):
    statistics, scores = enumerated(model)
    probabilities = softmax(scores)
    marginals = probabilities @ statistics
    centred = statistics - marginals
    return marginals, (probabilities * (centred @ g)) @ centred, logsumexp(scores)


def assert_right_gradient(values, truth):
    """For a g of size 1. Strong repulsion can leave a gradient that is all but zero."""
    assert np.linalg.norm(values - truth) <= max(1e-5 * np.linalg.norm(truth), 1e-11)
