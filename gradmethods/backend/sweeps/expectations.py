"""What mean field needs of each kind of factor: expectations under a product of beliefs.

Each class here has the method `add_expectation(factor, slot, beliefs, scratch, field)`. It adds
E[θ_α | x_i] to `field`, up to a constant, for the variable i in that slot of the factor. `beliefs`
has an entry for each state of each variable, `scratch` has `room` entries, and θ is finite.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.kinds.products import times_band, times_table
from gradmethods.backend.layout import (
    FlatGraph,
    Layout,
    Structure,
    node_entries,
    slot_entries,
    table_of,
)
from gradmethods.backend.moments import product_tables
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.runtime.simd import SINGLE, Width
from gradmethods.backend.runtime.threads import run_spans, spans


@with_compiled_methods
class DenseFactors(NamedTuple):
    layout: Layout
    theta: Floats
    room: int

    def add_expectation(
        self, factor: int, slot: int, beliefs: Floats, scratch: Floats, field: Floats
    ) -> None:
        """Average out the later slots, and then the earlier ones."""
        layout = self.layout
        first, size = table_of(layout, factor)
        for entry in range(size):
            scratch[entry] = self.theta[first + entry]
        for later in range(layout.slot_start[factor + 1] - 1, slot, -1):
            _, node, states = slot_entries(layout, later)
            size //= states
            for row in range(size):
                total = 0.0
                for a in range(states):
                    total += scratch[row * states + a] * beliefs[node + a]
                scratch[row] = total
        for earlier in range(layout.slot_start[factor], slot):
            _, node, states = slot_entries(layout, earlier)
            size //= states
            for column in range(size):
                total = 0.0
                for a in range(states):
                    total += scratch[a * size + column] * beliefs[node + a]
                scratch[column] = total
        _add(scratch, size, field)


@with_compiled_methods
class SharedFactors(NamedTuple):
    layout: Layout
    structure: Structure
    theta: Floats
    room: int

    def add_expectation(
        self, factor: int, slot: int, beliefs: Floats, scratch: Floats, field: Floats
    ) -> None:
        _, _, count = slot_entries(self.layout, slot)
        _, node, states = slot_entries(self.layout, _other_slot(slot))
        first = self.structure.block_start[self.structure.block[factor]]
        table = view(self.theta, first, count * states)
        strides = (1, states) if slot == 2 * factor else (count, 1)
        times_table(table, strides, view(beliefs, node, states), states, scratch, count, SINGLE)
        _add(scratch, count, field)


@with_compiled_methods
class BandedFactors(NamedTuple):
    layout: Layout
    structure: Structure
    theta: Floats
    room: int
    radius: Width

    def add_expectation(
        self, factor: int, slot: int, beliefs: Floats, scratch: Floats, field: Floats
    ) -> None:
        _, _, count = slot_entries(self.layout, slot)
        _, node, states = slot_entries(self.layout, _other_slot(slot))
        radius = len(self.radius)
        longer = max(count, states)
        band = view(scratch, 0, radius + 1)
        expectation = view(scratch, radius + 1, count)
        padded = view(scratch, radius + 1 + count, longer + 2 * radius)

        weights = view(self.theta, self.structure.block_start[factor], radius)
        _level_band(weights, longer, band)
        for at in range(len(padded)):
            padded[at] = 0.0
        source = view(padded, radius, states)
        for a in range(states):
            source[a] = beliefs[node + a]
        times_band(band, source, states, expectation, count, self.radius, SINGLE)
        _add(expectation, count, field)


Factors: TypeAlias = DenseFactors | SharedFactors | BandedFactors


def factors_of(graph: FlatGraph, theta: Floats) -> Factors:
    layout = graph.layout
    structure = graph.structure
    if structure is None:
        return DenseFactors(layout, theta, layout.largest_table)
    most_states = int(graph.cardinalities.max(initial=0))
    if not structure.radius:
        return SharedFactors(layout, structure, theta, most_states)
    band = structure.radius + 1
    padded_beliefs = most_states + 2 * structure.radius
    room = band + most_states + padded_beliefs
    return BandedFactors(layout, structure, theta, room, simd.width(structure.radius))


def product_marginals(graph: FlatGraph, beliefs: Floats) -> Floats:
    """The whole flat layout's marginals, where the variables are independent."""
    if graph.structure is None:
        return np.concatenate([beliefs, product_tables(graph, beliefs.take(node_entries(graph)))])
    marginals = np.zeros(graph.size)
    marginals[: graph.node_size] = beliefs
    arguments = graph.layout, graph.structure, frozen(beliefs), marginals
    if graph.structure.radius:
        parts = spans(graph.n_factors, graph.message_size * graph.structure.radius)
        run_spans(_expect_distances, parts, *arguments)
    else:
        _expect_pairs(*arguments)  # in one thread, since edges add to the same entries
    return marginals


@inline
def _other_slot(slot: int) -> int:
    """Edge e has the slots 2e and 2e + 1."""
    return slot ^ 1


@inline
def _add(values: Floats, count: int, field: Floats) -> None:
    for a in range(count):
        field[a] += values[a]


@inline
def _level_band(weights: Floats, states: int, band: Floats) -> None:
    """Set `band` to the weights and then the 0 beyond them, less the largest that can occur.

    A huge reward inside the band so becomes a penalty outside it, and costs the field no digits.
    """
    radius = len(weights)
    peak = 0.0 if radius < states else weights[0]
    for distance in range(min(radius, states)):
        peak = max(peak, weights[distance])
    for distance in range(radius):
        band[distance] = weights[distance] - peak
    band[radius] = -peak


@kernel
def _expect_distances(
    start: int, stop: int, layout: Layout, structure: Structure, beliefs: Floats, marginals: Floats
) -> None:
    for factor in range(start, stop):
        _, first, rows = slot_entries(layout, 2 * factor)
        _, second, columns = slot_entries(layout, 2 * factor + 1)
        for shift in range(1 - structure.radius, structure.radius):
            total = 0.0
            for a in range(max(0, -shift), min(rows, columns - shift)):
                total += beliefs[first + a] * beliefs[second + a + shift]
            marginals[structure.block_start[factor] + abs(shift)] += total


@kernel
def _expect_pairs(layout: Layout, structure: Structure, beliefs: Floats, marginals: Floats) -> None:
    for factor in range(len(structure.block)):
        _, first, rows = slot_entries(layout, 2 * factor)
        _, second, columns = slot_entries(layout, 2 * factor + 1)
        table_start = structure.block_start[structure.block[factor]]
        of_columns = view(beliefs, second, columns)
        for a in range(rows):
            of_row = beliefs[first + a]
            row = view(marginals, table_start + a * columns, columns)
            for b in range(columns):
                row[b] += of_row * of_columns[b]
