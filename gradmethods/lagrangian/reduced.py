"""The Lagrangian system with the factors eliminated.

The unknowns are u_i, the change in a variable's log-marginal, and w_{α,i}, the change in the
log-cavity that it shows to a factor. In the basis φ_i they are x_i and λ_{α,i}, and

    c_i x_i + Σ_α ρ_α λ_{α,i} = φ_iᵀ r_i        (stationarity)
    R_α λ_α − x_α = Φ_αᵀ r_α                    (consistency)

so M x = φᵀr − Σ ρ_α S_αᵀ R_α⁻¹ Φ_αᵀ r_α, with M = diag(c_i) + Σ ρ_α S_αᵀ R_α⁻¹ S_α. M is the
negative Hessian of the objective in the variables' marginals, and so is positive definite exactly
at a strict local maximum.
"""

import math
from collections.abc import Iterator

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.linear.assembly import assemble
from gradmethods.backend.linear.basis import Blocks, evaluate, make_basis, project
from gradmethods.backend.linear.constraints import consistency_residual
from gradmethods.backend.linear.kernels import linear_kernels
from gradmethods.backend.moments import expand_onto_tables, marginalise, sum_onto_variables
from gradmethods.backend.runtime import buffers
from gradmethods.backend.vectors import norm
from gradmethods.lagrangian.protocol import Estimate
from gradmethods.lagrangian.structure import structure
from gradmethods.linalg.blocks import BlockMatrix
from gradmethods.linalg.factorisers import Solve
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.graph import FactorGraph


class ReducedSystem:
    """The system at one set of marginals.

    Hard zeros make R_α singular, so its pivots are raised to `shift`. States less likely than
    `floor` are left out. Either makes `correct` inexact, and callers iterate on the true residuals.
    `consistent` promises that the tables agree with the variables, which can save work.
    """

    def __init__(
        self,
        graph: FactorGraph,
        marginals: Floats,
        counting: CountingNumbers,
        shift: float,
        floor: float,
        consistent: bool = False,
    ) -> None:
        self._graph = graph
        self._marginals = marginals
        self._counting = counting
        self._structure = structure(graph)
        self._basis = make_basis(graph, marginals, floor)

        assembler = linear_kernels(graph).assemble_consistent if consistent else assemble
        values, smallest_pivot = assembler(
            graph, self._structure, self._basis, marginals, counting.factors, shift
        )
        self._precisions = BlockMatrix(self._structure.slots, values.diagonal, values.couplings)
        self._summed_precisions = values.summed
        self.is_shifted = smallest_pivot < shift
        """Whether the matrix was moved off a singularity, so that a solve is only a step."""

    def hessian(self) -> BlockMatrix:
        return self.matrix(self._counting.variables)

    def matrix(self, variable_weights: Floats) -> BlockMatrix:
        """M, with `variable_weights` as the c_i."""
        weights = np.repeat(variable_weights, self._graph.cardinalities - 1)
        diagonal = self._summed_precisions.copy()
        diagonal[self._structure.diagonal_entries] += weights
        return BlockMatrix(self._structure.variables, diagonal, self._precisions.couplings)

    def correct(
        self, solve: Solve, stationarity: Floats, consistency: Floats | None
    ) -> tuple[Floats, Floats]:
        """u and w for the residuals r_i and r_α, where `solve` applies M⁻¹.

        Each block of a residual adds up to 0. No `consistency` stands for zeros.
        """
        basis = self._basis
        selection = self._structure.selection
        variables = Blocks.of_variables(self._graph)
        slots = Blocks.of_slots(self._graph)

        right_side = project(basis, variables, stationarity)
        if consistency is not None:
            mismatch = project(basis, slots, consistency)
            right_side -= np.bincount(selection, self._precisions @ mismatch, len(right_side))
        x = solve(frozen(right_side))

        # λ_α = R_α⁻¹ (x_α + Φ_αᵀ r_α), and the precisions are ρ_α R_α⁻¹.
        moments = x.take(selection)
        if consistency is not None:
            moments += mismatch
        multipliers = self._precisions @ moments
        if self._counting.weights.common != 1:
            slot_sizes = np.diff(self._structure.slots.pattern.start)
            multipliers /= np.repeat(self._counting.slots, slot_sizes)
        return evaluate(basis, variables, x), evaluate(basis, slots, multipliers)

    def refinements(self, seeds: Floats, solve: Solve) -> Iterator[Estimate]:
        """Ever better gradients. The residuals use no shift or floor."""
        graph = self._graph
        consistency = None
        if len(seeds) > graph.node_size:
            consistency = marginalise(graph, seeds)
            consistency /= -np.repeat(self._counting.slots, np.diff(graph.layout.message_start))
        u, w = self._step(solve, seeds[: graph.node_size], consistency)
        while True:
            estimate, stationarity, consistency = self._apply(seeds, u, w)
            yield estimate
            u_step, w_step = self._step(solve, stationarity, consistency)
            u += u_step
            w += w_step

    def _step(
        self, solve: Solve, stationarity: Floats, consistency: Floats | None
    ) -> tuple[Floats, Floats]:
        """One step of refinement, which a subclass may take in another way."""
        return self.correct(solve, stationarity, consistency)

    def _apply(self, seeds: Floats, u: Floats, w: Floats) -> tuple[Estimate, Floats, Floats]:
        """The gradient for u and w, and their residuals of stationarity and of consistency.

        dL/dθ_i = μ_i u_i, and dL/dθ_α = seed_α / ρ_α + μ_α Σ w_{α,i}.
        """
        graph = self._graph
        rho = self._counting.factors
        nodes = self._marginals[: graph.node_size]
        values = buffers.empty(graph.size)
        node_values = np.multiply(nodes, u, out=values[: graph.node_size])
        table_squares = expand_onto_tables(graph, self._marginals, w, seeds, rho, values)
        size = math.hypot(math.sqrt(table_squares), norm(node_values))

        forces = np.repeat(self._counting.variables, graph.cardinalities) * u
        forces += sum_onto_variables(graph, w, rho)
        stationarity = seeds[: graph.node_size] - nodes * forces
        consistency, terms = consistency_residual(graph, values, nodes, w)
        residual = self._residual(stationarity, consistency)
        soft_residual = self._soft_residual(node_values, stationarity, consistency)
        return Estimate(values, size, residual, terms, soft_residual), stationarity, consistency

    def _residual(self, stationarity: Floats, consistency: Floats) -> float:
        """The size of both, as the change in the gradient that they would cause by themselves."""
        counting = self._counting
        if counting.is_general:
            stationarity = stationarity / counting.state_totals
        return math.hypot(norm(stationarity), counting.gain * norm(consistency))

    def _soft_residual(
        self, node_values: Floats, stationarity: Floats, consistency: Floats
    ) -> float | None:
        """`Estimate.soft_residual`, for a subclass that knows where the soft modes lie."""
        return None
