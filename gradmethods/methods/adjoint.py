"""The message updates in reverse mode, at a fixed point.

Forwards, a cavity is n_{α,i} = log μ_i − m_{α→i}, a belief is log μ_i = θ_i + Σ ρ_α m_{α→i}, and the derivative of
m_{α→i}(a) by n_{α,j}(b) is μ_α(x_j = b | x_i = a). Writing a bar for dL/d·, the reverse of each is

    m̄_{α→i} = ρ_α b̄_i − n̄_{α,i}        b̄_i = seed_i + Σ_α n̄_{α,i}
    n̄_{α,j}(b) = seed_{α,j}(b) + Σ_{i≠j} Σ_a μ_α(b | a) m̄_{α→i}(a)

with the seeds μ·(g − E[g]). Then dL/dθ_i = b̄_i, and ρ_α dL/dθ_α = seed_α + Σ_i μ_α(· | x_i) m̄_{α→i}.
The conditionals come from the marginals, so there is no tape.
"""

import math

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.compiled import buffers, simd
from gradmethods.compiled.jit import helper, inline, kernel
from gradmethods.compiled.simd import Vector, Width, gather, load, scatter, store
from gradmethods.compiled.threads import run_spans, spans
from gradmethods.compiled.vector_math import contract
from gradmethods.inference.reweighted import ReweightedSolution
from gradmethods.linalg.vectors import norm
from gradmethods.model.graph import Layout
from gradmethods.model.moments import marginalise, sum_onto_variables, tilt_tables
from gradmethods.model.schedule import prefetch_step, schedule
from gradmethods.model.tables import (
    Batch,
    Steps,
    entry,
    fill_batch,
    fold,
    messages_of,
    new_batch,
    outer,
    set_entry,
    slot_place,
    slots_of,
    table_of,
)

_TINY = 1e-290


class Adjoint:
    def __init__(self, solution: ReweightedSolution, seeds: Floats) -> None:
        graph = self._graph = solution.model.graph
        self._marginals, self._rho, self._seeds = solution.marginals, solution.counting.factors, seeds
        self._beliefs = seeds[: graph.node_size].copy()
        if len(seeds) > graph.node_size:
            self._slot_seeds = marginalise(graph, seeds)
            self._cavities = self._slot_seeds.copy()
            self._beliefs += sum_onto_variables(graph, self._cavities, frozen(np.ones(graph.n_factors)))
        else:
            self._slot_seeds, self._cavities = np.empty(0), buffers.full(graph.message_size, 0.0)
        self._state = self._marginals, self._rho, self._beliefs, self._cavities

    def sweep(self, damping: float) -> float:
        """Returns the 2-norm of the undamped changes."""
        graph, arguments = self._graph, (*self._state, self._slot_seeds, 1 - damping)
        if graph.lanes:
            squares = schedule(graph).sweep(_sweep_pairwise, *arguments, graph.node_size, graph.lanes)
        else:
            squares = schedule(graph).sweep(_sweep, *arguments, graph.layout, graph.batch_lanes)
        return math.sqrt(sum(squares))

    def gradient(self) -> tuple[Floats, float, float]:
        """dL/dθ, its norm, and the norm of the terms that it was summed from."""
        graph = self._graph
        values, weights = buffers.empty(graph.size), buffers.empty(graph.message_size)
        parts = spans(graph.n_factors, graph.size)
        if graph.lanes:
            squares = run_spans(_weigh_pairwise, parts, *self._state, weights, graph.layout, graph.lanes)
        else:
            squares = schedule(graph).visit(_weigh, *self._state, weights, graph.layout, graph.batch_lanes)
        values[: graph.node_size] = self._beliefs
        table_squares = tilt_tables(graph, self._marginals, weights, self._seeds, self._rho, values)
        size = math.hypot(math.sqrt(table_squares), norm(self._beliefs))
        return values, size, math.sqrt(sum(squares))


@helper
def _slot_weights(
    layout: Layout,
    batch: Batch,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    weights: Floats,
    lanes: Width,
) -> Vector:
    """m̄ / μ_i for each slot, less Σ m̄: the reverse of normalising a message. Returns Σ m̄²."""
    factor, weight, squares = batch.factor[0], gather(rho, batch.factor, 0, 0, lanes), simd.fill(0.0, lanes)
    for slot in slots_of(layout, factor):
        start, states, row = slot_place(layout, factor, slot, lanes)
        total = simd.fill(0.0, lanes)
        for a in range(states):
            bar = weight * gather(beliefs, batch.node, row, a, lanes) - gather(
                cavities, batch.message, 0, start + a, lanes
            )
            marginal = gather(marginals, batch.node, row, a, lanes)
            set_entry(weights, start + a, simd.if_above(marginal, _TINY, bar / marginal, 0.0), lanes)
            total, squares = total + bar, squares + bar * bar
        for at in range(start, start + states):
            set_entry(weights, at, entry(weights, at, lanes) - total, lanes)
    return squares * load(batch.is_real, 0, lanes)


@kernel
def _sweep(
    step: int,
    stop: int,
    steps: Steps,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    seeds: Floats,
    pace: float,
    layout: Layout,
    lanes: Width,
) -> float:
    batch, squares = new_batch(layout, lanes), simd.fill(0.0, lanes)
    table, weighted = np.empty((2, layout.largest_table * len(lanes)))
    weights, sums, masses = np.empty((3, layout.widest_factor * len(lanes)))
    while step < stop:
        step = fill_batch(batch, layout, steps, step, stop, lanes)
        factor = batch.factor[0]
        _slot_weights(layout, batch, marginals, rho, beliefs, cavities, weights, lanes)
        outer(layout, factor, weights, weighted, False, lanes)
        for k in range(table_of(layout, factor)[1]):
            marginal = gather(marginals, batch.table, 0, k, lanes)
            set_entry(table, k, marginal, lanes)
            set_entry(weighted, k, marginal * entry(weighted, k, lanes), lanes)
        fold(layout, factor, weighted, sums, False, lanes)
        fold(layout, factor, table, masses, False, lanes)
        for slot in slots_of(layout, factor):
            start, states, row = slot_place(layout, factor, slot, lanes)
            for at in range(start, start + states):
                # The sum ran over every slot, so take this slot's own term out again.
                new = entry(sums, at, lanes) - entry(masses, at, lanes) * entry(weights, at, lanes)
                if len(seeds):
                    new += gather(seeds, batch.message, 0, at, lanes)
                old, belief = (
                    gather(cavities, batch.message, 0, at, lanes),
                    gather(beliefs, batch.node, row, at - start, lanes),
                )
                change = new - old
                scatter(cavities, batch.message, 0, at, change * pace + old)
                scatter(beliefs, batch.node, row, at - start, change * pace + belief)
                squares += change * change * load(batch.is_real, 0, lanes)
    total: float = simd.total(squares)
    return total


@kernel
def _weigh(
    step: int,
    stop: int,
    steps: Steps,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    out: Floats,
    layout: Layout,
    lanes: Width,
) -> float:
    batch, weights, squares = new_batch(layout, lanes), np.empty(layout.widest_factor * len(lanes)), 0.0
    while step < stop:
        step = fill_batch(batch, layout, steps, step, stop, lanes)
        squares += simd.total(_slot_weights(layout, batch, marginals, rho, beliefs, cavities, weights, lanes))
        scale = 1.0 / gather(rho, batch.factor, 0, 0, lanes)
        for at in range(messages_of(layout, batch.factor[0])[1]):
            scatter(out, batch.message, 0, at, entry(weights, at, lanes) * scale)
    return squares


@inline
def _vector_weights(bar: Vector, marginal: Vector) -> Vector:
    return bar / simd.maximum(marginal, _TINY) - simd.total(bar)


@kernel
def _sweep_pairwise(
    start: int,
    stop: int,
    steps: Steps,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    seeds: Floats,
    pace: float,
    first_table: int,
    lanes: Width,
) -> float:
    states, squares = len(lanes), simd.fill(0.0, lanes)
    for step in range(np.uint64(start), np.uint64(stop)):
        prefetch_step(steps, step, stop, marginals[first_table:], cavities, beliefs, lanes)
        edge, i, j = steps[step, 0], steps[step, 1] * states, steps[step, 2] * states
        at_i, at_j, weight = 2 * edge * states, (2 * edge + 1) * states, rho[np.uint64(edge)]
        belief_i, belief_j = load(beliefs, i, lanes), load(beliefs, j, lanes)
        old_i, old_j = load(cavities, at_i, lanes), load(cavities, at_j, lanes)
        from_i = _vector_weights(belief_i * weight - old_i, load(marginals, i, lanes))
        from_j = _vector_weights(belief_j * weight - old_j, load(marginals, j, lanes))
        new_i, new_j = contract(marginals, first_table + edge * states * states, from_i, from_j, lanes)
        if len(seeds):
            new_i, new_j = new_i + load(seeds, at_i, lanes), new_j + load(seeds, at_j, lanes)
        change_i, change_j = new_i - old_i, new_j - old_j
        store(cavities, at_i, change_i * pace + old_i)
        store(cavities, at_j, change_j * pace + old_j)
        store(beliefs, i, change_i * pace + belief_i)
        store(beliefs, j, change_j * pace + belief_j)
        squares += change_i * change_i + change_j * change_j
    total: float = simd.total(squares)
    return total


@kernel
def _weigh_pairwise(
    start: int,
    stop: int,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    weights: Floats,
    layout: Layout,
    lanes: Width,
) -> float:
    states, squares = len(lanes), simd.fill(0.0, lanes)
    for slot in range(np.uint64(2 * start), np.uint64(2 * stop)):
        node, weight = layout.slot_variable[slot] * states, rho[slot >> np.uint64(1)]
        bar = load(beliefs, node, lanes) * weight - load(cavities, slot * np.uint64(states), lanes)
        store(
            weights,
            slot * np.uint64(states),
            _vector_weights(bar, load(marginals, node, lanes)) * (1 / weight),
        )
        squares += bar * bar
    total: float = simd.total(squares)
    return total
