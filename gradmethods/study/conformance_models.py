"""The small models of the conformance suite."""

import numpy as np

from gradmethods.model.generators import random_factor_graph, random_model
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Banded, FactorKind, Potts, Shared
from gradmethods.model.model import Model

_MASK = -1e9
"""What people write for an impossible entry where −inf would give NaN."""

_SIDE = 3
"""The smallest grid with a variable inside it. Its 12 edges are 6 across and then 6 down."""

_STATES = 5
"""With a band of radius 2 ruled out, each state still has two others to lie beside."""

CANCELLING = -40.0
"""A log-potential whose exponential is lost in a sum with 1."""

UNDERFLOWING = -1000.0
"""A log-potential whose exponential is 0 in float64."""

KINDS: dict[str, FactorKind] = {
    "one shared table": Shared(),
    "three shared tables": Shared(np.arange(2 * _SIDE * (_SIDE - 1)) % 3),
    "Banded(2)": Banded(2),
    "Potts": Potts(),
}


def tree() -> Model:
    graph = FactorGraph([2, 3, 4, 2, 3, 2, 3], [(0, 1), (2, 1), (1, 3, 4), (4, 5)])
    return random_model(graph, strength=2.0, seed=1)


def hard_zeros() -> Model:
    """Every kind of impossible entry, on a graph without leaves."""
    graph = FactorGraph([2, 3, 3, 3], [(0, 1), (1, 2), (2, 3), (3, 0), (1, 3)])
    theta = random_model(graph, seed=2).theta.copy()
    graph.factor_view(theta, 0)[0] = -np.inf  # an empty row
    graph.factor_view(theta, 1)[~np.eye(3, dtype=bool)] = -np.inf  # an equality constraint
    graph.factor_view(theta, 4)[[0, 1], [1, 0]] = -np.inf  # scattered zeros
    graph.variable_view(theta, 3)[2] = -np.inf  # an impossible state
    return Model(graph, theta)


def factor_graph(seed: int) -> Model:
    return random_model(random_factor_graph(7, 8, seed=seed), seed=seed)


def grid_of(kind: FactorKind) -> Model:
    return random_model(FactorGraph.grid(_SIDE, _SIDE, _STATES, kind), seed=3)


def ruled_out(kind: FactorKind) -> Model:
    """A hard zero and a mask among the statistics and among the states, and a state observed."""
    model = grid_of(kind)
    graph = model.graph
    theta = model.theta.copy()
    graph.factor_view(theta, 0).flat[0] = -np.inf
    graph.factor_view(theta, 7).flat[-1] = _MASK
    graph.variable_view(theta, 2)[3] = -np.inf
    graph.variable_view(theta, 4)[0] = _MASK
    return Model(graph, theta).with_evidence({1: 0})


def cancelling(kind: FactorKind) -> Model:
    """The first two variables want state 0 as strongly as their edge repels it.

    Their cavities lie all but wholly within the band. So a sum over all states, less the band's
    share, loses every digit of a message that matters.
    """
    model = _repulsive(kind, CANCELLING)
    theta = model.theta.copy()
    model.graph.variables_view(theta)[:2, 1:] += CANCELLING
    return Model(model.graph, theta)


def underflowing(kind: FactorKind) -> Model:
    """The repelled entries are possible, but their marginals are exactly 0."""
    return _repulsive(kind, UNDERFLOWING)


def _repulsive(kind: FactorKind, weight: float) -> Model:
    """Equal states have that weight, and on every other edge of a band so have all within it."""
    model = grid_of(kind)
    theta = model.theta.copy()
    blocks = model.graph.factors_view(theta)
    if isinstance(kind, Banded):
        blocks[:, 0] = weight
        blocks[::2] = weight
    else:
        blocks[:, np.eye(_STATES, dtype=bool)] = weight
    return Model(model.graph, theta)


def mixed_band() -> Model:
    """Edges with oblong tables, one of which lies wholly within the band."""
    pairs = [(0, 1), (1, 2), (3, 2), (3, 4), (4, 0), (1, 3)]
    return random_model(FactorGraph([2, 2, 5, 3, 4], pairs, Banded(2)), seed=4)
