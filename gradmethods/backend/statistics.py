"""Passes over the marginals of `Shared` and `Banded` edges, which have no tables."""

import numpy as np

from gradmethods.arrays import Floats, Integers, frozen
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.kinds.factored import FactoredMarginals, LogFactoredMarginals
from gradmethods.backend.kinds.protocol import EdgeMarginals
from gradmethods.backend.kinds.structured import multiplied, structure_of, tables_of
from gradmethods.backend.layout import FlatGraph, Layout, Structure
from gradmethods.backend.moments import sum_tables_onto_slots
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import buffers
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import view, work_rows
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.structure import edge_shape

_NO_TERMS = frozen(np.empty(0))


def expected_statistics(
    graph: FlatGraph, marginals: EdgeMarginals, terms: Floats = _NO_TERMS
) -> Floats:
    """Σ μ(a, b) over each statistic's entries, each weighted by terms₁(a) + terms₂(b) if given."""
    structure = structure_of(graph)
    batches = plan(graph).batches
    count = plan(graph).covering_batches
    size = graph.size - graph.node_size

    # Each edge has its band to itself. But the parts share tables, so each sums into a copy.
    parts = spans(count, graph.sweep_size)
    if not structure.radius and len(parts) * size > graph.sweep_size:
        parts = spans(count, 0)
    sums = np.zeros((1 if structure.radius else len(parts), size))
    arguments = batches, marginals, structure, frozen(terms), frozen(parts[:, 0].copy()), sums
    run_spans(_add_statistics, parts, *arguments)
    return sums[0] if len(sums) == 1 else sums.sum(axis=0)  # type: ignore[no-any-return]


def weighted_marginals(graph: FlatGraph, marginals: EdgeMarginals, g: Floats) -> EdgeMarginals:
    """μ·g, for g in the flat layout."""
    if isinstance(marginals, FactoredMarginals):
        return marginals._replace(tables=multiplied(graph, marginals.tables, g))
    assert isinstance(marginals, LogFactoredMarginals)
    return marginals._replace(multipliers=tables_of(graph, g))


class EdgeLoss:
    """A loss's gradient g in the statistics, as the seeds μ·(g − E[g]) of each edge's entries."""

    def __init__(self, graph: FlatGraph, marginals: EdgeMarginals, g: Floats) -> None:
        self._graph = graph
        self._marginals = marginals
        self._g = g
        sums = sum_tables_onto_slots(graph, weighted_marginals(graph, marginals, g))
        self._means = np.add.reduceat(sums, graph.layout.message_start[:-1])[::2]
        sums -= sum_tables_onto_slots(graph, marginals) * self._on_slots(self._means)
        self.slot_seeds = sums
        """The seeds, summed onto each slot."""

    def statistic_seeds(self, rho: Floats) -> Floats:
        """The seeds over ρ_α, summed into the statistics."""
        graph = self._graph
        # Each of an edge's two slots carries half of its weight.
        masses = expected_statistics(graph, self._marginals, self._on_slots(0.5 / rho))
        means = expected_statistics(graph, self._marginals, self._on_slots(0.5 * self._means / rho))
        return masses * self._g[graph.node_size :] - means

    def _on_slots(self, by_edge: Floats) -> Floats:
        """A message vector that has each edge's value at all the states of both its slots."""
        return np.repeat(by_edge, np.diff(self._graph.layout.message_start[::2]))


def dense_marginals(
    graph: FlatGraph, dense: FlatGraph, flat: Floats, marginals: EdgeMarginals
) -> Floats:
    """The marginals in the layout of `dense`: the variables' from `flat`, and all the tables."""
    result = buffers.empty(dense.size)
    result[: graph.node_size] = flat[: graph.node_size]
    run_spans(_write_tables, spans(graph.n_factors, dense.size), dense.layout, marginals, result)
    return result


@inline
def write_table(layout: Layout, factor: int, marginals: EdgeMarginals, table: Floats) -> None:
    rows, columns = edge_shape(layout, factor)
    first = layout.message_start[2 * factor]
    for a in range(rows):
        for b in range(columns):
            table[a * columns + b] = marginals.mass(factor, first, rows, columns, a, b)


@kernel
def _write_tables(
    start: int, stop: int, dense: Layout, marginals: EdgeMarginals, flat: Floats
) -> None:
    for factor in range(start, stop):
        write_table(dense, factor, marginals, flat[dense.table_start[factor] :])


@kernel
def _add_statistics(
    start: int,
    stop: int,
    batches: GatheredBatches,
    marginals: EdgeMarginals,
    structure: Structure,
    terms: Floats,
    part_starts: Integers,
    sums: Floats,
) -> None:
    part = 0
    while part + 1 < len(sums) and part_starts[part + 1] <= start:
        part += 1
    own_sums = view(sums[part], 0, sums.shape[1])
    scratch = work_rows(own_sums, batches.scratch_room, batches.lanes)
    for batch in range(start, stop):
        marginals.add_statistics(batches, batch, structure, terms, own_sums, scratch)
