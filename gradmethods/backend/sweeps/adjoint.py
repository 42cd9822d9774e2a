"""The message update in reverse mode, at a fixed point, for any batches, tables and precision.

Forwards, a cavity is n_{α,i} = log μ_i − m_{α→i} and a belief is ĉ_i log μ_i = θ_i + Σ ρ_α m_{α→i}.
The derivative of m_{α→i}(a) by n_{α,j}(b) is μ_α(x_j = b | x_i = a). A bar marks a cotangent,
dL/d·, and b_i is θ_i + Σ ρ_α m_{α→i}. The reverse of each step is

    m̄_{α→i} = ρ_α b̄_i − n̄_{α,i}        ĉ_i b̄_i = seed_i + Σ_α n̄_{α,i}
    n̄_{α,j}(b) = seed_{α,j}(b) + Σ_{i≠j} Σ_a μ_α(b | a) m̄_{α→i}(a)

with the seeds μ·(g − E[g]). At the fixed point

    dL/dθ_i = b̄_i        ρ_α dL/dθ_α = seed_α + Σ_i μ_α(· | x_i) m̄_{α→i}.

The conditionals come from the marginals, so there is no tape.
"""

import math
from typing import NamedTuple

import numpy as np

from gradmethods.arrays import TINY, Floats, Reals, frozen
from gradmethods.backend.batches.protocol import Batches, Pass, Weights
from gradmethods.backend.kinds.protocol import Tables
from gradmethods.backend.layout import FlatGraph
from gradmethods.backend.moments import UNWEIGHTED, add_onto_variables, marginalise
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import buffers, simd
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import fill_like, get_row, set_row, work_rows
from gradmethods.backend.runtime.simd import Vector
from gradmethods.backend.tables import row_count, slot_rows
from gradmethods.backend.vectors import copy, norm

_SINGLE_TINY = 1e-25  # dividing a cotangent by a larger mass cannot overflow float32


class AdjointUpdate(NamedTuple):
    """Sweeps that change the two cotangents in place, in the precision of those arrays."""

    order: Pass
    marginals: Tables
    node_marginals: Floats | None
    """None to sum them from the tables."""
    rho: Weights
    slot_seeds: Reals
    """Empty where they are all 0."""
    belief_bars: Reals
    cavity_bars: Reals
    inverse_totals: Reals | None = None
    """1 / ĉ_i at each state, or None where ĉ = 1."""

    def sweep(self, damping: float) -> float:
        """Returns the 2-norm of the undamped changes."""
        fixed = self.marginals, self.node_marginals, self.rho, self.slot_seeds
        bars = self.belief_bars, self.cavity_bars
        squares = self.order.run(_sweep, *fixed, *bars, damping, self.inverse_totals)
        return math.sqrt(sum(squares))


class Adjoint:
    """The cotangents for one vector of seeds, which may stop after the variables' entries.

    `is_consistent` promises that the tables agree with the variables even at the rarest states,
    which saves summing them. Near a maximum on the boundary the two can differ by a factor of 1e20,
    and only a table's own sums then make true conditionals of it.
    """

    def __init__(
        self,
        graph: FlatGraph,
        marginals: Floats,
        rho: Weights,
        seeds: Floats,
        is_consistent: bool,
        inverse_totals: Floats | None = None,
    ) -> None:
        self._inverse_totals = inverse_totals
        self._graph = graph
        self._plan = plan(graph)
        self._marginals = marginals
        self._rho = rho
        self._seeds = seeds
        self._belief_bars = buffers.empty(graph.node_size)
        self._is_zero = len(seeds) == graph.node_size
        """Whether all n̄ are 0. They are not written out until a float64 sweep needs them."""
        if self._is_zero:
            self._slot_seeds = np.empty(0)
            self._cavity_bars = buffers.empty(graph.message_size)
        else:
            self._slot_seeds = marginalise(graph, seeds)
            self._cavity_bars = self._slot_seeds.copy()
        self._sum_belief_bars()
        self._update = AdjointUpdate(
            order=self._plan.passes.sweep,
            marginals=self._plan.tables(marginals),
            node_marginals=marginals if is_consistent else None,
            rho=rho,
            slot_seeds=self._slot_seeds,
            belief_bars=self._belief_bars,
            cavity_bars=self._cavity_bars,
            inverse_totals=inverse_totals,
        )

    def _sum_belief_bars(self) -> None:
        copy(self._seeds[: self._graph.node_size], self._belief_bars)
        if not self._is_zero:
            add_onto_variables(self._graph, self._cavity_bars, UNWEIGHTED, self._belief_bars)
        if self._inverse_totals is not None:
            self._belief_bars *= self._inverse_totals

    def sweep(self, damping: float) -> float:
        """Returns the 2-norm of the undamped changes."""
        if self._is_zero:
            buffers.fill(self._cavity_bars, 0.0)
            self._is_zero = False
        return self._update.sweep(damping)

    def single_copy(self) -> AdjointUpdate | None:
        """The same sweeps in float32, or None where the graph does not pack. Ask before a sweep."""
        packing = self._plan.packing
        if packing is None:
            return None
        marginals = packing.pack_tables(self._marginals)
        if self._is_zero:
            slot_seeds = np.empty(0, np.float32)
            cavity_bars = packing.constant_slots(0.0)
        else:
            slot_seeds = packing.pack_slots(self._slot_seeds)
            cavity_bars = slot_seeds.copy()
        inverses = self._inverse_totals
        return AdjointUpdate(
            order=packing.sweep,
            marginals=marginals,
            node_marginals=None,  # summing packed tables is quicker than gathering
            rho=self._rho,
            slot_seeds=slot_seeds,
            belief_bars=packing.pack_nodes(self._belief_bars),
            cavity_bars=cavity_bars,
            inverse_totals=None if inverses is None else packing.pack_nodes(inverses),
        )

    def adopt(self, single: AdjointUpdate) -> None:
        """Take its n̄. Its b̄ have drifted from them, so they are summed anew."""
        assert self._plan.packing is not None
        self._plan.packing.unpack_slots(single.cavity_bars, self._cavity_bars)
        self._is_zero = False
        self._sum_belief_bars()

    def gradient(self) -> tuple[Floats, float, float]:
        """dL/dθ, its norm, and the norm of the terms m̄ that it was summed from."""
        values = buffers.empty(self._graph.size)
        copy(self._belief_bars, values[: self._graph.node_size])
        fixed = self._update.marginals, self._update.node_marginals, self._rho, frozen(self._seeds)
        bars = self._belief_bars, self._cavity_bars
        parts = self._plan.passes.independent.run(_store_table_gradients, *fixed, *bars, values)
        table_squares = sum(part[0] for part in parts)
        term_squares = sum(part[1] for part in parts)
        size = math.hypot(math.sqrt(table_squares), norm(self._belief_bars))
        return values, size, math.sqrt(term_squares)


@inline
def _load_masses(
    batches: Batches,
    batch: int,
    marginals: Tables,
    node_marginals: Floats | None,
    masses: Reals,
    scratch: Reals,
) -> None:
    if node_marginals is None:
        marginals.marginalise(batches, batch, masses, scratch)
    else:
        batches.load_nodes(batch, node_marginals, masses)


@inline
def _condition(
    batches: Batches, batch: int, rho: Vector, belief_bars: Reals, cavity_bars: Reals, slots: Reals
) -> Vector:
    """Turn the masses μ_i in `slots` into m̄ / μ_i − Σ m̄. Returns the squares of m̄, by lane.

    The division turns a table into conditionals, and the sum reverses normalising a message.
    """
    lanes = batches.lanes
    shape = batches.shape(batch)
    zero = fill_like(slots, 0.0, lanes)
    tiny = _SINGLE_TINY if simd.is_single(zero) else TINY
    squares = zero
    for position in range(len(shape) - 1):
        first, count = slot_rows(shape, position)
        sums = zero
        for row in range(first, first + count):
            message_bar = get_row(belief_bars, row, lanes) * rho - get_row(cavity_bars, row, lanes)
            mass = get_row(slots, row, lanes)
            set_row(slots, row, simd.if_above(mass, tiny, message_bar / mass, 0.0), lanes)
            sums += message_bar
            squares += message_bar * message_bar
        total = batches.over_states(sums)
        for row in range(first, first + count):
            set_row(slots, row, get_row(slots, row, lanes) - total, lanes)
    return squares


@kernel
def _sweep(
    start: int,
    stop: int,
    batches: Batches,
    marginals: Tables,
    node_marginals: Floats | None,
    rho: Weights,
    slot_seeds: Reals,
    belief_bars: Reals,
    cavity_bars: Reals,
    damping: float,
    inverse_totals: Reals | None,
) -> float:
    """Returns the sum of the squares of the undamped changes."""
    lanes = batches.lanes
    own_belief_bars = work_rows(belief_bars, batches.slot_room, lanes)
    work = work_rows(belief_bars, batches.slot_room, lanes)
    conditioned = work_rows(belief_bars, batches.slot_room, lanes)
    new_bars = work_rows(belief_bars, batches.slot_room, lanes)
    scratch = work_rows(belief_bars, batches.scratch_room, lanes)

    zero = fill_like(belief_bars, 0.0, lanes)
    squares = zero
    for batch in range(start, stop):
        rows = row_count(batches.shape(batch))
        batches.prefetch(batch, marginals.values, cavity_bars, belief_bars)
        batches.load_nodes(batch, belief_bars, own_belief_bars)
        own_cavity_bars = batches.slots(batch, cavity_bars, work)
        _load_masses(batches, batch, marginals, node_marginals, conditioned, scratch)
        weights, _ = batches.weights(batch, rho)
        _condition(batches, batch, weights, own_belief_bars, own_cavity_bars, conditioned)

        marginals.contract_sums(batches, batch, conditioned, new_bars, scratch)
        if len(slot_seeds):
            seeds = batches.slots(batch, slot_seeds, conditioned)
            for row in range(rows):
                seeded = get_row(new_bars, row, lanes) + get_row(seeds, row, lanes)
                set_row(new_bars, row, seeded, lanes)

        if inverse_totals is not None:
            batches.load_nodes(batch, inverse_totals, conditioned)
        own_squares = zero
        for row in range(rows):
            old_bar = get_row(own_cavity_bars, row, lanes)
            change = get_row(new_bars, row, lanes) - old_bar
            move = change * (1 - damping)
            set_row(own_cavity_bars, row, old_bar + move, lanes)
            if inverse_totals is not None:
                move *= get_row(conditioned, row, lanes)
            set_row(own_belief_bars, row, get_row(own_belief_bars, row, lanes) + move, lanes)
            own_squares += change * change
        squares += own_squares * batches.is_real(batch)
        batches.store_slots(batch, cavity_bars, own_cavity_bars)
        batches.store_nodes(batch, belief_bars, own_belief_bars)
    return np.float64(simd.total(squares))


@kernel
def _store_table_gradients(
    start: int,
    stop: int,
    batches: Batches,
    marginals: Tables,
    node_marginals: Floats | None,
    rho: Weights,
    seeds: Floats,
    belief_bars: Floats,
    cavity_bars: Floats,
    gradient: Floats,
) -> tuple[float, float]:
    """Returns the sum of the squares that it wrote, and Σ m̄²."""
    lanes = batches.lanes
    own_belief_bars = work_rows(gradient, batches.slot_room, lanes)
    work = work_rows(gradient, batches.slot_room, lanes)
    terms = work_rows(gradient, batches.slot_room, lanes)
    scratch = work_rows(gradient, batches.scratch_room, lanes)

    table_squares = simd.fill(0.0, lanes)
    term_squares = simd.fill(0.0, lanes)
    for batch in range(start, stop):
        batches.load_nodes(batch, belief_bars, own_belief_bars)
        own_cavity_bars = batches.slots(batch, cavity_bars, work)
        _load_masses(batches, batch, marginals, node_marginals, terms, scratch)
        weights, _ = batches.weights(batch, rho)
        squares = _condition(batches, batch, weights, own_belief_bars, own_cavity_bars, terms)
        term_squares += squares * batches.is_real(batch)

        scale = 1 / weights
        for row in range(row_count(batches.shape(batch))):
            set_row(terms, row, get_row(terms, row, lanes) * scale, lanes)
        table_squares += marginals.store_expansion(
            batches, batch, terms, seeds, scale, gradient, scratch
        )
    return simd.total(table_squares), simd.total(term_squares)
