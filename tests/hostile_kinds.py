"""Recasts a hostile model with `Shared` or `Banded` factors, keeping what makes it hostile."""

import numpy as np

import gradmethods as gm

_GROUPS = 3  # for each shape of table


def with_kind(rng, part, whole):
    """The new form of `whole`, in which the edges of `part` share no table with the others."""
    graph = whole.graph
    edges = [factor for factor, scope in enumerate(graph.scopes) if len(scope) >= 2]
    pairs = np.array([graph.scope(factor)[:2] for factor in edges], int).reshape(-1, 2)
    tables = [graph.factor_view(whole.theta, factor) for factor in edges]
    tables = [table.reshape(*table.shape[:2], -1).max(axis=-1) for table in tables]
    if rng.random() < 0.5:
        radius = int(rng.choice([1, 3]))
        kind = gm.Banded(radius)
        blocks = [_band(table, radius) for table in tables]
    else:
        is_in_part = np.array(edges) < part.graph.n_factors
        draws = rng.integers(rng.integers(1, _GROUPS + 1), size=len(edges))
        keys = np.column_stack([is_in_part, graph.cardinalities[pairs], draws])
        _, firsts, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        kind = gm.Shared(groups.ravel())
        blocks = [tables[first].ravel() for first in firsts]
    theta = np.concatenate([whole.theta[: graph.node_size], *blocks])
    return gm.Model(gm.FactorGraph(graph.cardinalities, pairs, kind), theta)


def _band(table, radius):
    """The first row, measured from its last ordinary entry."""
    ordinary = table[0][np.abs(table[0]) < 1e3]
    return np.resize(table[0], radius) - (ordinary[-1] if len(ordinary) else 0.0)


def leading_part(dense, n_variables):
    """The model on the first variables, which no edge joins to the others."""
    graph = dense.graph
    scopes = [scope for scope in graph.scopes if scope[0] < n_variables]
    part = gm.FactorGraph(graph.cardinalities[:n_variables], scopes)
    tables = dense.theta[graph.node_size :][: part.size - part.node_size]
    return gm.Model(part, np.append(dense.theta[: part.node_size], tables))
