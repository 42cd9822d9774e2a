"""Batches of any factors, with a factor in each SIMD lane, on ordinary vectors."""

from typing import NamedTuple

import numpy as np

from gradmethods.arrays import (
    Indices,
    Integers,
    Reals,
    frozen,
    offsets_of,
)
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.layout import Layout, Structure
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import helper
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.runtime.simd import SINGLE, Vector, Width
from gradmethods.backend.runtime.transposition import gather_items, scatter_items
from gradmethods.backend.schedule import MAX_BATCH
from gradmethods.backend.tables import Shape, row_count, slot_rows

SCRATCH_TABLES = 4
"""Room for a batch's table, and for three more that a contraction builds from it."""

_ONES_THEN_ZEROS = np.repeat([1.0, 0.0], MAX_BATCH)


@with_compiled_methods
class GatheredBatches(NamedTuple):
    """Spare lanes repeat the batch's last factor, and so store what it stores."""

    first_step: Integers  # by batch, into the order in which the factors come
    first_slot: Integers  # by batch, into the batches' slots
    slot_row: Integers  # by slot: the rows of all earlier slots
    table_row: Integers  # by batch: the rows of all earlier tables
    factors: Indices  # by batch and lane
    table_places: Indices  # by batch and lane: where the table starts in the flat layout
    slot_places: Indices  # by batch and lane: where the first slot starts in a message vector
    node_places: Indices  # by slot and lane: where the variable starts
    lanes: Width
    slot_room: Width | int
    scratch_room: Width | int
    states: Width = SINGLE  # for a subclass whose slots all have this many rows

    def shape(self, batch: int) -> Shape:
        first = self.first_slot[batch]
        return view(self.slot_row, first, self.first_slot[batch + 1] - first + 1)

    def weights(self, batch: int, rho: Weights) -> tuple[Vector, float]:
        if rho.common:
            return simd.fill(rho.common, self.lanes), rho.common
        return simd.gather(rho.by_factor, self.factors, batch * len(self.lanes), 0, self.lanes), 0.0

    def factor(self, batch: int, lane: int) -> int:
        return int(self.factors[np.uint64(batch * len(self.lanes) + lane)])

    def real_lanes(self, batch: int) -> int:
        """The lanes that are not spare."""
        return int(self.first_step[batch + 1] - self.first_step[batch])

    def is_real(self, batch: int) -> Vector:
        return simd.load(_ONES_THEN_ZEROS, MAX_BATCH - self.real_lanes(batch), self.lanes)

    def over_states(self, total: Vector) -> Vector:
        return total

    def gather(
        self, array: Reals, starts: Indices, first: int, count: int, rows: Reals, row: int
    ) -> None:
        gather_rows(array, starts, first, count, rows, row, self.lanes)

    def scatter(
        self, array: Reals, starts: Indices, first: int, count: int, rows: Reals, row: int
    ) -> None:
        _scatter_rows(array, starts, first, count, rows, row, self.lanes)

    def load_nodes(self, batch: int, nodes: Reals, work: Reals) -> None:
        shape = self.shape(batch)
        source = view(nodes, 0, len(nodes))
        for position in range(len(shape) - 1):
            row, states = slot_rows(shape, position)
            first = (self.first_slot[batch] + position) * len(self.lanes)
            self.gather(source, self.node_places, first, states, work, row)

    def store_nodes(self, batch: int, nodes: Reals, work: Reals) -> None:
        shape = self.shape(batch)
        for position in range(len(shape) - 1):
            row, states = slot_rows(shape, position)
            first = (self.first_slot[batch] + position) * len(self.lanes)
            self.scatter(nodes, self.node_places, first, states, work, row)

    def slots(self, batch: int, messages: Reals, work: Reals) -> Reals:
        source = view(messages, 0, len(messages))
        rows = row_count(self.shape(batch))
        self.gather(source, self.slot_places, batch * len(self.lanes), rows, work, 0)
        return view(work, 0, len(work))

    def store_slots(self, batch: int, messages: Reals, slots: Reals) -> None:
        rows = row_count(self.shape(batch))
        self.scatter(messages, self.slot_places, batch * len(self.lanes), rows, slots, 0)

    def table(self, batch: int, tables: Reals, work: Reals) -> Reals:
        source = view(tables, 0, len(tables))
        rows = self.table_row[batch + 1] - self.table_row[batch]
        self.gather(source, self.table_places, batch * len(self.lanes), rows, work, 0)
        return view(work, 0, len(work))

    def store_table(self, batch: int, tables: Reals, work: Reals) -> None:
        rows = self.table_row[batch + 1] - self.table_row[batch]
        self.scatter(tables, self.table_places, batch * len(self.lanes), rows, work, 0)

    def prefetch(self, batch: int, tables: Reals, messages: Reals, nodes: Reals) -> None:
        pass  # the lanes' loads do not wait for each other, which hides their latency already


@with_compiled_methods
class GatheredEdges(GatheredBatches):
    """The same for edges between variables of equal cardinality, whose sizes are constants."""

    __slots__ = ()

    def shape(self, batch: int) -> Shape:
        return 0, len(self.states), 2 * len(self.states)

    def gather(
        self, array: Reals, starts: Indices, first: int, count: int, rows: Reals, row: int
    ) -> None:
        gather_items(array, starts, first, count, rows, row, self.lanes)

    def scatter(
        self, array: Reals, starts: Indices, first: int, count: int, rows: Reals, row: int
    ) -> None:
        scatter_items(array, starts, first, count, rows, row, self.lanes)


def with_constant_sizes(batches: GatheredBatches, states: Width) -> GatheredEdges:
    """Their rooms are then on the stack."""
    assert isinstance(batches.scratch_room, int)
    scratch_room = simd.width(batches.scratch_room)
    sized = batches._replace(slot_room=states + states, scratch_room=scratch_room, states=states)
    return GatheredEdges(*sized)


def scratch_rows(layout: Layout, structure: Structure | None) -> int:
    if structure is None:
        return SCRATCH_TABLES * layout.largest_table
    # Cavities and their multiples, and then a band and one slot that is padded on both sides.
    return 3 * layout.widest_factor + 3 * structure.radius + 1


def gathered_batches(
    layout: Layout,
    structure: Structure | None,
    order: Integers | Indices,
    first_step: Integers,
    lanes: Width,
) -> GatheredBatches:
    """Batch b holds the factors `order[first_step[b] : first_step[b + 1]]`."""
    steps = np.minimum(first_step[:-1, None] + np.arange(len(lanes)), first_step[1:, None] - 1)
    factors = order[steps]
    first_slots = layout.slot_start[factors]
    leaders = factors[:, 0]
    arities = np.diff(layout.slot_start)[leaders]
    first_slot = offsets_of(arities)
    positions = np.arange(first_slot[-1]) - np.repeat(first_slot[:-1], arities)
    variables = layout.slot_variable[np.repeat(first_slots, arities, axis=0) + positions[:, None]]
    return GatheredBatches(
        first_step=frozen(first_step),
        first_slot=first_slot,
        slot_row=offsets_of(layout.states[variables[:, 0]]),
        table_row=offsets_of(np.diff(layout.table_start)[leaders]),
        factors=_places(factors),
        table_places=_places(layout.table_start[factors]),
        slot_places=_places(layout.message_start[first_slots]),
        node_places=_places(layout.variable_start[variables]),
        lanes=lanes,
        slot_room=layout.widest_factor,
        scratch_room=scratch_rows(layout, structure),
    )


def _places(by_lane: Integers | Indices) -> Indices:
    return frozen(by_lane.astype(np.int32).ravel())


# These two are compiled once, rather than into each of their callers.


@helper
def gather_rows(
    array: Reals, starts: Indices, first: int, count: int, rows: Reals, row: int, lanes: Width
) -> None:
    gather_items(array, starts, first, count, rows, row, lanes)


@helper
def _scatter_rows(
    array: Reals, starts: Indices, first: int, count: int, rows: Reals, row: int, lanes: Width
) -> None:
    scatter_items(array, starts, first, count, rows, row, lanes)
