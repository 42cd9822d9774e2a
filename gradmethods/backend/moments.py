"""Linear passes over all tables at once.

A vector that stops after the variables' entries stands for one that is zero on every factor.
Losses on the variables' marginals give such vectors, and these passes then skip the tables.
"""

import math

import numpy as np

from gradmethods.arrays import Floats, Integers, frozen
from gradmethods.backend.batches.protocol import Batches, Weights
from gradmethods.backend.kinds.protocol import EdgeMarginals, Tables
from gradmethods.backend.layout import FlatGraph, Layout, slot_entries
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import buffers, simd
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.runtime.rows import get_row, set_row, work_rows
from gradmethods.backend.runtime.simd import SINGLE, Width, load, store
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.structure import block_uses
from gradmethods.backend.tables import outer, row_count, shape_of
from gradmethods.backend.vectors import dot

UNWEIGHTED = Weights(frozen(np.ones(1)), 1.0)

_COVARIANCE_COST = 4  # of an entry, over that of copying one: three loops and two reductions


def covariance_with(graph: FlatGraph, marginals: Floats, g: Floats) -> tuple[Floats, float]:
    """μ·(g − E[g]), with the mean taken in each block, and the 2-norm of μ·g.

    A band keeps its mean, since a constant on the band alone is no constant on the edge.
    """
    result = buffers.empty(len(g))
    block_starts = [graph.layout.variable_start]
    squares = 0.0
    if len(g) > graph.node_size and graph.structure:
        squares = _weigh_statistics(graph, marginals, g, result)
    elif len(g) > graph.node_size:
        block_starts.append(graph.layout.table_start)
    lanes = plan(graph).block_lanes
    for starts in block_starts:
        parts = spans(len(starts) - 1, _COVARIANCE_COST * (starts[-1] - starts[0]))
        squares += sum(run_spans(_covariance_with, parts, starts, marginals, g, result, lanes))
    return frozen(result), math.sqrt(squares)


def _weigh_statistics(graph: FlatGraph, marginals: Floats, g: Floats, result: Floats) -> float:
    """The statistics' part of `covariance_with`. Returns the sum of the squares of μ·g."""
    statistics = slice(graph.node_size, None)
    weighted = marginals[statistics] * g[statistics]
    result[statistics] = weighted
    if graph.structure and not graph.structure.radius:
        starts = graph.block_start - graph.node_size
        means = np.add.reduceat(weighted, starts[:-1]) / np.maximum(block_uses(graph), 1)
        result[statistics] -= marginals[statistics] * np.repeat(means, np.diff(starts))
    return dot(weighted, weighted)


def marginalise(graph: FlatGraph, vector: Floats) -> Floats:
    """Each table of `vector` summed onto each of its slots."""
    return sum_tables_onto_slots(graph, plan(graph).tables(frozen(vector)))


def sum_tables_onto_slots(graph: FlatGraph, tables: Tables | EdgeMarginals) -> Floats:
    slots = buffers.empty(graph.message_size)
    plan(graph).passes.independent.run(_marginalise, tables, slots)
    return slots


def expand_onto_tables(
    graph: FlatGraph, marginals: Floats, slots: Floats, offsets: Floats, rho: Floats, result: Floats
) -> float:
    """Set each table of `result` to μ_α·(the sum of its slots' values) + offsets_α / ρ_α.

    Returns the sum of the squares that it wrote.
    """
    chosen = plan(graph)
    tables = chosen.tables(frozen(marginals))
    arguments = tables, frozen(slots), frozen(offsets), Weights(rho, 0.0), result
    return sum(chosen.passes.independent.run(_expand, *arguments))


def sum_onto_variables(graph: FlatGraph, slots: Floats, rho: Floats) -> Floats:
    """Σ_α ρ_α slots_{α,i} for each variable i."""
    result = np.zeros(graph.node_size)
    add_onto_variables(graph, slots, Weights(rho, 0.0), result)
    return result


def add_onto_variables(graph: FlatGraph, slots: Floats, rho: Weights, nodes: Floats) -> None:
    """The same, added to `nodes`."""
    plan(graph).passes.scatter.run(_add_onto_variables, frozen(slots), rho, nodes)


def spread_onto_slots(graph: FlatGraph, nodes: Floats, slots: Floats, scale: float) -> Floats:
    """A new message vector: the entries of each slot's variable, plus `scale` times its own."""
    result = buffers.empty(graph.message_size)
    parts = spans(len(graph.layout.slot_variable), graph.message_size)
    run_spans(_spread, parts, graph.layout, frozen(nodes), frozen(slots), scale, result)
    return result


def product_tables(graph: FlatGraph, slots: Floats) -> Floats:
    """The outer product of each factor's slots: the tables alone, without the variables."""
    tables = np.empty(graph.size - graph.node_size)
    parts = spans(graph.n_factors, graph.size)
    run_spans(_product_tables, parts, graph.layout, frozen(slots), tables)
    return tables


@kernel
def _covariance_with(
    start: int, stop: int, starts: Integers, marginals: Floats, g: Floats, out: Floats, lanes: Width
) -> float:
    zero = simd.fill(0.0, lanes)
    squares = zero
    for block in range(np.uint64(start), np.uint64(stop)):
        rows = range(starts[block], starts[block + np.uint64(1)], len(lanes))

        # Measured from its value at the likeliest entry, a constant g gives exactly 0, and a
        # saturated block loses no digits.
        peaks = zero - 1.0
        g_at_peaks = zero
        for at in rows:
            masses = load(marginals, at, lanes)
            g_at_peaks = simd.if_above(masses, peaks, load(g, at, lanes), g_at_peaks)
            peaks = simd.maximum(peaks, masses)
        origin = simd.largest(simd.if_above(simd.largest(peaks), peaks, -math.inf, g_at_peaks))

        terms = zero
        for at in rows:
            masses = load(marginals, at, lanes)
            terms += masses * (load(g, at, lanes) - origin)
            weighted = masses * load(g, at, lanes)
            squares += weighted * weighted
        mean = simd.total(terms)
        for at in rows:
            store(out, at, load(marginals, at, lanes) * ((load(g, at, lanes) - origin) - mean))
    return float(simd.total(squares))


@kernel
def _marginalise(start: int, stop: int, batches: Batches, tables: Tables, slots: Floats) -> None:
    work = work_rows(slots, batches.slot_room, batches.lanes)
    scratch = work_rows(slots, batches.scratch_room, batches.lanes)
    for batch in range(start, stop):
        sums = batches.slots(batch, slots, work)
        tables.marginalise(batches, batch, sums, scratch)
        batches.store_slots(batch, slots, sums)


@kernel
def _expand(
    start: int,
    stop: int,
    batches: Batches,
    tables: Tables,
    slots: Floats,
    offsets: Floats,
    rho: Weights,
    out: Floats,
) -> float:
    work = work_rows(out, batches.slot_room, batches.lanes)
    scratch = work_rows(out, batches.scratch_room, batches.lanes)
    squares = simd.fill(0.0, batches.lanes)
    for batch in range(start, stop):
        terms = batches.slots(batch, slots, work)
        weights, _ = batches.weights(batch, rho)
        squares += tables.store_expansion(batches, batch, terms, offsets, 1 / weights, out, scratch)
    return float(simd.total(squares))


@kernel
def _add_onto_variables(
    start: int, stop: int, batches: Batches, slots: Floats, rho: Weights, nodes: Floats
) -> None:
    lanes = batches.lanes
    work = work_rows(nodes, batches.slot_room, lanes)
    sums = work_rows(nodes, batches.slot_room, lanes)
    for batch in range(start, stop):
        terms = batches.slots(batch, slots, work)
        weights, _ = batches.weights(batch, rho)
        batches.load_nodes(batch, nodes, sums)
        for row in range(row_count(batches.shape(batch))):
            term = get_row(terms, row, lanes) * weights
            set_row(sums, row, get_row(sums, row, lanes) + term, lanes)
        batches.store_nodes(batch, nodes, sums)


@kernel
def _spread(
    start: int, stop: int, layout: Layout, nodes: Floats, slots: Floats, scale: float, out: Floats
) -> None:
    for slot in range(start, stop):
        first, node, states = slot_entries(layout, slot)
        for a in range(np.uint64(states)):  # unsigned indices let LLVM vectorise
            at = np.uint64(first) + a
            out[at] = nodes[np.uint64(node) + a] + scale * slots[at]


@kernel
def _product_tables(start: int, stop: int, layout: Layout, slots: Floats, tables: Floats) -> None:
    for factor in range(start, stop):
        shape = shape_of(layout, factor)
        table = tables[layout.table_start[factor] - layout.table_start[0] :]
        outer(shape, len(shape) - 1, slots[shape[0] :], table, False, SINGLE)
