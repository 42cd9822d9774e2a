"""Slow, plain ways to the right gradient of a small model. They share no solver with any method."""

import itertools

import numpy as np
import scipy.linalg
import scipy.special

from gradmethods.arrays import Floats
from gradmethods.inference.base import Solution
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

_RANK_TOLERANCE = 1e-10
"""A relative singular value below this is rounding, and comes from a redundant constraint."""


def enumerate_model(model: Model) -> tuple[float, Floats, Floats]:
    """log Z, the marginals and the statistics' covariance, by summing over every configuration."""
    graph = model.graph
    configurations = list(itertools.product(*map(range, graph.cardinalities)))
    statistics = np.zeros((len(configurations), graph.size))
    for row, states in zip(statistics, configurations, strict=True):
        for variable, state in enumerate(states):
            graph.variable_view(row, variable)[state] = 1
        for factor, scope in enumerate(graph.scopes):
            graph.factor_view(row, factor)[tuple(states[variable] for variable in scope)] = 1
    scores = np.where(statistics > 0, model.theta, 0.0).sum(axis=1)
    log_partition = float(scipy.special.logsumexp(scores))
    probabilities = scipy.special.softmax(scores)
    marginals = probabilities @ statistics
    centred = statistics - marginals
    covariance = centred.T @ (probabilities[:, None] * centred)
    return log_partition, marginals, covariance


def local_constraints(graph: FactorGraph) -> Floats:
    """The matrix B of the local polytope, with its redundant rows.

    Each marginal sums to 1, and each factor's table sums to the marginal of each of its variables.
    """
    rows = []

    def new_row() -> Floats:
        rows.append(np.zeros(graph.size))
        return rows[-1]

    for variable in range(graph.n_variables):
        graph.variable_view(new_row(), variable)[:] = 1
    for factor, scope in enumerate(graph.scopes):
        graph.factor_view(new_row(), factor)[...] = 1
        for axis, variable in enumerate(scope):
            for state in range(graph.cardinalities[variable]):
                row = new_row()
                np.moveaxis(graph.factor_view(row, factor), axis, 0)[state] = 1
                graph.variable_view(row, variable)[state] = -1
    return np.array(rows)


def dense_jacobian(solution: Solution) -> Floats:
    """dμ/dθ = N (Nᵀ diag(c/μ) N)⁻¹ Nᵀ, for a basis N of B's null space over the possible entries.

    Where D⁻¹ exists, this is the published D⁻¹Bᵀ(BD⁻¹Bᵀ)⁻¹BD⁻¹ − D⁻¹. The solution must have
    counting numbers c, as those of `Bethe`, `TreeReweighted` and `Counting` do.
    """
    counting = solution.counting
    if counting is None:
        raise ValueError(f"a solution of {solution.inference!r} has no counting numbers")
    graph = solution.model.graph
    possible = solution.marginals > 0
    block_sizes = np.append(graph.cardinalities, np.diff(graph.layout.table_start))
    block_counts = np.append(counting.variables, counting.factors)
    counts = np.repeat(block_counts, block_sizes)[possible]

    # With N = diag(√μ) Q for an orthonormal Q, the matrix to invert is Qᵀ diag(c) Q, free of 1/μ.
    roots = np.sqrt(solution.marginals[possible])
    scaled_constraints = local_constraints(graph)[:, possible] * roots
    orthonormal = scipy.linalg.null_space(scaled_constraints, rcond=_RANK_TOLERANCE)
    basis = roots[:, None] * orthonormal
    curvature = orthonormal.T @ (counts[:, None] * orthonormal)

    jacobian = np.zeros((graph.size, graph.size))
    jacobian[np.ix_(possible, possible)] = basis @ np.linalg.solve(curvature, basis.T)
    return jacobian
