"""Seeded random models."""

from typing import Literal, TypeAlias, get_args

import numpy as np

from gradmethods.arrays import Integers, require_choice, require_count, require_non_negative
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Banded
from gradmethods.model.model import Model

Couplings: TypeAlias = Literal["mixed", "attractive", "frustrated"]


def random_model(
    graph: FactorGraph, strength: float = 1.0, seed: int = 0, couplings: Couplings = "mixed"
) -> Model:
    """Draw random log-potentials on any graph. The variables' own terms come from U[−1, 1].

    Args:
        graph: The graph to draw them for.
        strength: The size of the tables' entries.
        seed: The same seed gives the same model.
        couplings: With `"mixed"`, each entry of a table comes from U[−strength, strength]. With
            `"attractive"`, an edge rewards equal states by w and penalises the others by w, where
            w comes from U[0, strength]. `"frustrated"` is the same with w = ±strength at random.

    Returns:
        The model.

    Raises:
        ValueError: An argument is out of its range, or `couplings` other than `"mixed"` are asked
            for on a graph that is not pairwise with one cardinality.
    """
    require_non_negative("strength", strength)
    require_choice("couplings", couplings, get_args(Couplings))
    rng = np.random.default_rng(seed)
    theta = rng.uniform(-1, 1, graph.size)
    if couplings == "mixed":
        theta[graph.node_size :] *= strength
    elif graph.n_factors:
        if graph.arity != 2 or graph.states is None:
            raise ValueError(
                f"{couplings} couplings need a pairwise graph with equal cardinalities"
            )
        draws = rng.uniform(size=len(graph.block_start) - 1)
        weights = strength * (draws if couplings == "attractive" else np.sign(draws - 0.5))
        blocks = graph.factors_view(theta)
        if isinstance(graph.factors, Banded):  # the same distribution, with 0 for unequal states
            blocks[:] = 2 * weights[:, None] * (np.arange(graph.factors.radius) == 0)
        else:
            blocks[:] = weights[:, None, None] * (2 * np.eye(graph.states) - 1)
    return Model(graph, theta)


def random_grid(
    size: int, states: int = 5, strength: float = 1.0, seed: int = 0, couplings: Couplings = "mixed"
) -> Model:
    """Draw a random model on a square grid, as `random_model` does.

    Args:
        size: The number of rows, and of columns.
        states: The cardinality of every variable.
        strength: The size of the tables' entries.
        seed: The same seed gives the same model.
        couplings: `"mixed"`, `"attractive"` or `"frustrated"`.

    Returns:
        The model.

    Raises:
        ValueError: An argument is out of its range.
    """
    return random_model(FactorGraph.grid(size, size, states), strength, seed, couplings)


def random_regular_graph(
    variables: int, states: int = 5, degree: int = 4, seed: int = 0
) -> FactorGraph:
    """Draw a pairwise graph in which every variable has the same number of distinct neighbours.

    Args:
        variables: The number of variables, at least twice `degree`.
        states: The cardinality of every variable.
        degree: The number of neighbours.
        seed: The same seed gives the same graph.

    Returns:
        The graph.

    Raises:
        ValueError: There are too few variables, or `variables` times `degree` is odd.
    """
    require_count("degree", degree)
    require_count("variables", variables, minimum=2 * degree)
    if variables * degree % 2:
        raise ValueError(
            f"no graph has {variables} variables of degree {degree}: their product must be even"
        )
    rng = np.random.default_rng(seed)
    edges = rng.permutation(np.repeat(np.arange(variables), degree)).reshape(-1, 2)
    # Pair up the edge ends at random, then reshuffle each loop or repeat with one other edge.
    while len(faulty := _loops_and_repeats(edges, variables)):
        redrawn = np.union1d(faulty, rng.integers(len(edges), size=len(faulty)))
        edges[redrawn] = rng.permutation(edges[redrawn].ravel()).reshape(-1, 2)
    return FactorGraph(np.full(variables, states), edges)


def _loops_and_repeats(edges: Integers, variables: int) -> Integers:
    _, first_seen = np.unique(edges.min(axis=1) * variables + edges.max(axis=1), return_index=True)
    faulty = np.ones(len(edges), bool)
    faulty[first_seen] = edges[first_seen, 0] == edges[first_seen, 1]
    return np.flatnonzero(faulty)


def random_factor_graph(
    variables: int, factors: int, max_states: int = 4, max_arity: int = 3, seed: int = 0
) -> FactorGraph:
    """Draw a graph with mixed cardinalities and arities, all uniformly.

    Args:
        variables: The number of variables, at least `max_arity`.
        factors: The number of factors.
        max_states: Cardinalities run from 2 to this.
        max_arity: Scopes have from 2 to this many variables.
        seed: The same seed gives the same graph.

    Returns:
        The graph.

    Raises:
        ValueError: An argument is out of its range.
    """
    require_count("max_states", max_states, minimum=2)
    require_count("max_arity", max_arity, minimum=2)
    require_count("variables", variables, minimum=max_arity)
    rng = np.random.default_rng(seed)
    arities = rng.integers(2, max_arity + 1, factors)
    # Steps that add up to less than a full turn reach distinct variables.
    steps = rng.integers(1, (variables - 1) // (max_arity - 1) + 1, (factors, max_arity))
    steps[:, 0] = rng.integers(variables, size=factors)
    members = rng.permutation(variables)[steps.cumsum(axis=1) % variables]
    in_scope = np.arange(max_arity) < arities[:, None]
    cardinalities = rng.integers(2, max_states + 1, variables)
    return FactorGraph.from_flat_scopes(cardinalities, arities, members[in_scope])
