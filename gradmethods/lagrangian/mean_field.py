"""The Hessian of the mean-field bound, in the same statistics as the reduced system.

There M = I − K, where K's block for variables i and j is Σ_α E[φ_i θ_α φ_jᵀ] under the product of
the beliefs. A table's marginal is that product, so g acts on the beliefs through
h_i = E[φ_i (g_i + Σ_α g_α)], and with u_i = φ_i x_i,

    M x = h,        dL/dθ_i = μ_i u_i,        dL/dθ_α = μ_α Σ_i u_i.
"""

from collections.abc import Iterator

import numpy as np

from gradmethods.arrays import TINY, Floats, frozen
from gradmethods.backend.layout import node_entries
from gradmethods.backend.linear.assembly import cross_moments
from gradmethods.backend.linear.basis import Blocks, evaluate, make_basis, project
from gradmethods.backend.moments import (
    covariance_with,
    expand_onto_tables,
    marginalise,
    sum_onto_variables,
)
from gradmethods.backend.vectors import norm
from gradmethods.lagrangian.protocol import Estimate
from gradmethods.lagrangian.structure import structure
from gradmethods.linalg.blocks import BlockMatrix
from gradmethods.linalg.factorisers import Solve
from gradmethods.model.conditioning import levelled
from gradmethods.model.model import Model
from gradmethods.model.support import finite_tables


class MeanFieldSystem:
    def __init__(self, model: Model, marginals: Floats) -> None:
        graph = model.graph
        self._graph = graph
        self._marginals = marginals
        self._basis = make_basis(graph, marginals, TINY)
        self._unit_weights = frozen(np.ones(graph.n_factors))

        blocks = structure(graph)
        identity = np.zeros(blocks.variables.pattern.diagonal_start[-1])
        identity[blocks.diagonal_entries] = 1.0
        couplings = cross_moments(graph, blocks, self._basis, self._interactions(model))
        couplings *= -1
        self._matrix = BlockMatrix(blocks.variables, identity, couplings)

    def _interactions(self, model: Model) -> Floats:
        """μ_α times what is left of θ_α without its main effects.

        That has zero mean given any one variable, so its plain second moments are E[φ_i θ_α φ_jᵀ].
        """
        graph = self._graph
        marginals = self._marginals
        level_model, _ = levelled(model)
        weighted = covariance_with(graph, marginals, finite_tables(level_model))[0]
        masses = np.maximum(marginals.take(node_entries(graph)), TINY)
        effects = marginalise(graph, weighted) / masses
        interactions = np.zeros(graph.size)
        expand_onto_tables(graph, marginals, -effects, weighted, self._unit_weights, interactions)
        return interactions

    def hessian(self) -> BlockMatrix:
        return self._matrix

    def refinements(self, seeds: Floats, solve: Solve) -> Iterator[Estimate]:
        graph = self._graph
        variables = Blocks.of_variables(graph)
        nodes = self._marginals[: graph.node_size]
        forces = seeds[: graph.node_size]
        terms = np.abs(forces)
        if len(seeds) > graph.node_size:
            forces = forces + self._onto_variables(seeds)
            terms += self._onto_variables(np.abs(seeds))  # at even odds a table's seeds cancel
        h = project(self._basis, variables, forces)
        x = np.zeros(len(h))
        residual = h
        while True:
            x += solve(frozen(residual))
            residual = h - self._matrix @ x
            values = self._gradient(evaluate(self._basis, variables, x))
            node_residual = nodes * evaluate(self._basis, variables, residual)
            yield Estimate(values, norm(values), norm(node_residual), norm(terms))

    def _onto_variables(self, tables: Floats) -> Floats:
        return sum_onto_variables(self._graph, marginalise(self._graph, tables), self._unit_weights)

    def _gradient(self, u: Floats) -> Floats:
        graph = self._graph
        values = np.empty(graph.size)
        values[: graph.node_size] = self._marginals[: graph.node_size] * u
        at_slots = u.take(node_entries(graph))
        no_seeds = frozen(np.empty(0))
        expand_onto_tables(graph, self._marginals, at_slots, no_seeds, self._unit_weights, values)
        return values
