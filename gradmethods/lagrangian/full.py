"""The Lagrangian system as published, with D = diag(−c/μ):

    dL/dθ = (D⁻¹Bᵀ(BD⁻¹Bᵀ)⁻¹BD⁻¹ − D⁻¹) g.

With W = −D⁻¹ = diag(μ/c), that is dL/dθ = W(g − Bᵀν) where BWBᵀν = BWg. B has a normalisation row
for each variable. For each factor it has every marginalisation row of the first variable, and all
but one of each other's. Where some c_i is negative, BWBᵀ is indefinite.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from gradmethods.arrays import Floats, Integers
from gradmethods.backend.layout import incidence, node_entries
from gradmethods.backend.linear.basis import make_basis
from gradmethods.backend.vectors import norm
from gradmethods.errors import NotApplicableError
from gradmethods.lagrangian.polytope import constraint_matrix
from gradmethods.lagrangian.protocol import Estimate
from gradmethods.linalg.factorisers import Solve
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.graph import FactorGraph

_ZERO_COUNTING = 1e-9  # of ĉ_i: a c_i is that less a sum of weights, which rounding can leave
_SMALLEST_SHIFT = 1e-12  # keeps the preconditioner's blocks invertible where rows are redundant


class FullSystem:
    """`matrix` is BWBᵀ, scaled to unit size.

    It has `shift` on its diagonal, for the rows that hard zeros make redundant. The rows of states
    less likely than `floor` are left out.
    """

    def __init__(
        self,
        graph: FactorGraph,
        marginals: Floats,
        counting: CountingNumbers,
        shift: float,
        floor: float,
    ) -> None:
        is_zero = np.abs(counting.variables) < _ZERO_COUNTING * counting.totals
        if is_zero.any():
            raise NotApplicableError(
                "the published system needs D⁻¹, which does not exist: variable "
                f"{np.argmax(is_zero)} has counting number 0. Use system='reduced'"
            )
        self._graph = graph
        sizes = np.append(graph.cardinalities, np.diff(graph.layout.table_start))
        self._counts = np.repeat(np.append(counting.variables, counting.factors), sizes)
        self._weights = marginals / self._counts
        self._marginals = marginals
        self._all_rows = constraint_matrix(graph)
        self._kept = _independent_rows(graph, marginals, floor)
        rows = self._all_rows[self._kept]
        self._scale = (abs(rows) @ np.abs(self._weights)) ** -0.5
        self._rows = scipy.sparse.diags(self._scale) @ rows
        self._shift = shift
        self._gain = counting.gain

    def _product(self, weights: Floats, shift: float) -> scipy.sparse.csc_matrix:
        product = self._rows @ scipy.sparse.diags(weights) @ self._rows.T
        return (product + shift * scipy.sparse.identity(len(self._kept))).tocsc()

    def matrix(self) -> scipy.sparse.csc_matrix:
        return self._product(self._weights, self._shift)

    def preconditioner(self) -> Solve:
        """A positive definite approximate inverse.

        It is exact on each factor's own block of BWBᵀ, once the normalisation rows are eliminated.
        """
        count = self._graph.n_variables
        table_weights = self._weights.copy()
        table_weights[: self._graph.node_size] = 0.0
        blocks = self._product(table_weights, max(self._shift, _SMALLEST_SHIFT))[count:, count:]
        solve_blocks: Solve = np.copy
        if blocks.shape[0]:
            solve_blocks = scipy.sparse.linalg.splu(blocks, "NATURAL", diag_pivot_thresh=0.0).solve

        # The normalisation rows have the diagonal sign(c_i), after scaling.
        signs = np.sign(self._counts[self._graph.layout.variable_start[:-1]])
        border = self._rows[:count] @ scipy.sparse.diags(self._weights) @ self._rows[count:].T
        border = (scipy.sparse.diags(signs) @ border).tocsr()

        def precondition(r: Floats) -> Floats:
            lower = solve_blocks(r[count:] - border.T @ r[:count])
            return np.concatenate([r[:count] - border @ lower, lower])

        return precondition

    def refinements(self, seeds: Floats, solve: Solve) -> Iterator[Estimate]:
        """The residual is B·dL/dθ over all rows, the redundant ones too."""
        values = np.zeros(self._graph.size)
        values[: len(seeds)] = seeds / self._counts[: len(seeds)]
        multipliers = np.zeros(len(self._kept))
        residual = self._all_rows @ values
        while True:
            step = solve(self._scale * residual[self._kept])
            multipliers += step
            values = values - self._weights * (self._rows.T @ step)
            residual = self._all_rows @ values
            terms = norm(self._marginals * (abs(self._rows).T @ np.abs(multipliers)))
            yield Estimate(values, norm(values), self._gain * norm(residual), terms)


def _independent_rows(graph: FactorGraph, marginals: Floats, floor: float) -> Integers:
    """The rows of B to keep. Each slot but a factor's first drops that of its likeliest state."""
    layout = graph.layout
    is_kept = marginals.take(node_entries(graph)) > floor
    first_slots = layout.slot_start[incidence(graph).slot_factor]
    is_later_slot = np.arange(len(layout.slot_variable)) > first_slots
    likeliest_states = make_basis(graph, marginals, floor).pivot[layout.slot_variable]
    likeliest_rows = layout.message_start[:-1] + likeliest_states
    is_kept[likeliest_rows[is_later_slot]] = False
    return np.append(np.arange(graph.n_variables), graph.n_variables + np.flatnonzero(is_kept))
