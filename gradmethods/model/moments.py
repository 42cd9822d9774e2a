"""Linear passes over all tables at once. Each has a general kernel, and a tuned one for pairwise graphs.

A vector that stops after the variables' entries stands for one that is zero on every factor. Losses on node
marginals give such vectors, and these passes then skip the tables.
"""

import math

import numpy as np

from gradmethods.arrays import Floats, Integers, expand_blocks, frozen
from gradmethods.compiled import buffers, simd
from gradmethods.compiled.jit import kernel
from gradmethods.compiled.simd import SINGLE, Width, gather, load, scatter, store
from gradmethods.compiled.threads import run_spans, spans
from gradmethods.memo import memoised
from gradmethods.model.graph import FactorGraph, Layout
from gradmethods.model.schedule import schedule
from gradmethods.model.tables import (
    Steps,
    entry,
    fill_batch,
    fold,
    gather_entries,
    messages_of,
    new_batch,
    outer,
    slot_entries,
    slots_of,
    table_of,
)


def covariance_with(graph: FactorGraph, marginals: Floats, g: Floats) -> tuple[Floats, float]:
    """μ·(g − E[g]), with the mean taken per variable and per factor, and the 2-norm of μ·g."""
    result = buffers.empty(len(g))
    blocks = [graph.layout.variable_start] + [graph.layout.table_start] * (len(g) > graph.node_size)
    squares = 0.0
    for starts in blocks:
        parts = spans(len(starts) - 1, starts[-1] - starts[0])
        squares += sum(run_spans(_covariance_with, parts, starts, marginals, g, result))
    return frozen(result), math.sqrt(squares)


def marginalise(graph: FactorGraph, vector: Floats) -> Floats:
    """Each table of `vector` summed onto each of its slots."""
    slots = buffers.empty(graph.message_size)
    parts = spans(graph.n_factors, graph.size)
    if graph.lanes:
        run_spans(_marginalise_pairwise, parts, frozen(vector[graph.node_size :]), slots, graph.lanes)
    else:
        schedule(graph).visit(_marginalise, graph.layout, frozen(vector), slots, graph.batch_lanes)
    return slots


def tilt_tables(
    graph: FactorGraph, marginals: Floats, slots: Floats, offset: Floats, rho: Floats, result: Floats
) -> float:
    """Set each table of `result` to μ_α·(sum of its slots' values) + offset_α / ρ_α.

    Returns the sum of the squares that it wrote.
    """
    parts = spans(graph.n_factors, graph.size)
    arguments = marginals, frozen(slots), offset, rho, result
    if graph.lanes:
        return sum(run_spans(_tilt_pairwise, parts, graph.node_size, *arguments, graph.lanes))
    return sum(schedule(graph).visit(_tilt, graph.layout, *arguments, graph.batch_lanes))


@kernel
def _covariance_with(start: int, stop: int, starts: Integers, marginals: Floats, g: Floats, out: Floats) -> float:
    squares = 0.0
    for block in range(start, stop):
        # Measured from the likeliest entry, a constant g gives exactly 0 and a saturated block loses nothing.
        likeliest = starts[block]
        for at in range(starts[block], starts[block + 1]):
            likeliest = at if marginals[at] > marginals[likeliest] else likeliest
        origin, mean = g[likeliest], 0.0
        for at in range(starts[block], starts[block + 1]):
            mean += marginals[at] * (g[at] - origin)
            squares += (marginals[at] * g[at]) ** 2
        for at in range(starts[block], starts[block + 1]):
            out[at] = marginals[at] * ((g[at] - origin) - mean)
    return squares


@kernel
def _marginalise(
    step: int, stop: int, steps: Steps, layout: Layout, vector: Floats, slots: Floats, lanes: Width
) -> None:
    batch, table = new_batch(layout, lanes), np.empty(layout.largest_table * len(lanes))
    sums = np.empty(layout.widest_factor * len(lanes))
    while step < stop:
        step = fill_batch(batch, layout, steps, step, stop, lanes)
        gather_entries(vector, batch.table, table_of(layout, batch.factor[0])[1], table, lanes)
        fold(layout, batch.factor[0], table, sums, False, lanes)
        for at in range(messages_of(layout, batch.factor[0])[1]):
            scatter(slots, batch.message, 0, at, entry(sums, at, lanes))


@kernel
def _marginalise_pairwise(start: int, stop: int, tables: Floats, slots: Floats, lanes: Width) -> None:
    states = len(lanes)
    for edge in range(start, stop):
        by_column = simd.fill(0.0, lanes)
        for a in range(states):
            row = load(tables, (edge * states + a) * states, lanes)
            slots[2 * edge * states + a] = simd.total(row)
            by_column += row
        store(slots, (2 * edge + 1) * states, by_column)


@kernel
def _tilt(
    step: int,
    stop: int,
    steps: Steps,
    layout: Layout,
    marginals: Floats,
    slots: Floats,
    offset: Floats,
    rho: Floats,
    out: Floats,
    lanes: Width,
) -> float:
    batch, table = new_batch(layout, lanes), np.empty(layout.largest_table * len(lanes))
    terms, squares = np.empty(layout.widest_factor * len(lanes)), simd.fill(0.0, lanes)
    while step < stop:
        step = fill_batch(batch, layout, steps, step, stop, lanes)
        gather_entries(slots, batch.message, messages_of(layout, batch.factor[0])[1], terms, lanes)
        outer(layout, batch.factor[0], terms, table, False, lanes)
        scale = 1.0 / gather(rho, batch.factor, 0, 0, lanes)
        for k in range(table_of(layout, batch.factor[0])[1]):
            value = gather(marginals, batch.table, 0, k, lanes) * entry(table, k, lanes)
            if len(offset) == len(out):
                value += gather(offset, batch.table, 0, k, lanes) * scale
            scatter(out, batch.table, 0, k, value)
            squares += value * value * load(batch.is_real, 0, lanes)
    total: float = simd.total(squares)
    return total


@kernel
def _tilt_pairwise(
    start: int,
    stop: int,
    first: int,
    marginals: Floats,
    slots: Floats,
    offset: Floats,
    rho: Floats,
    out: Floats,
    lanes: Width,
) -> float:
    states, squares = len(lanes), simd.fill(0.0, lanes)
    for edge in range(start, stop):
        by_column = load(slots, (2 * edge + 1) * states, lanes)
        for a in range(states):
            at = first + (edge * states + a) * states
            row = load(marginals, at, lanes) * (by_column + slots[2 * edge * states + a])
            if at < len(offset):
                row += load(offset, at, lanes) * (1 / rho[edge])
            store(out, at, row)
            squares += row * row
    total: float = simd.total(squares)
    return total


@memoised
def node_entries(graph: FactorGraph) -> Integers:
    """For each entry of a message vector, the entry of the same variable and state in the flat layout."""
    layout = graph.layout
    return expand_blocks(layout.variable_start[layout.slot_variable], np.diff(layout.message_start))


def sum_onto_variables(graph: FactorGraph, slots: Floats, rho: Floats) -> Floats:
    """Σ_α ρ_α slots_{α,i} for each variable i."""
    result = np.zeros(graph.node_size)
    schedule(graph).visit(_sum_onto_variables, graph.layout, frozen(slots), rho, result)
    return result


@kernel
def _sum_onto_variables(
    start: int, stop: int, steps: Steps, layout: Layout, slots: Floats, rho: Floats, out: Floats
) -> None:
    for factor in steps[start:stop, 0]:
        for slot in slots_of(layout, factor):
            message, node, states = slot_entries(layout, slot)
            for a in range(states):
                out[node + a] += rho[factor] * slots[message + a]


def product_tables(graph: FactorGraph, slots: Floats) -> Floats:
    """The outer product of each factor's slot vectors: the tables alone, without the variables' entries."""
    tables = np.empty(graph.size - graph.node_size)
    run_spans(_product_tables, spans(graph.n_factors, graph.size), graph.layout, frozen(slots), tables)
    return tables


@kernel
def _product_tables(start: int, stop: int, layout: Layout, slots: Floats, tables: Floats) -> None:
    for factor in range(start, stop):
        table = tables[layout.table_start[factor] - layout.table_start[0] :]
        outer(layout, factor, slots[messages_of(layout, factor)[0] :], table, True, SINGLE)
