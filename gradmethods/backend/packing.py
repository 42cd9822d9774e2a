"""Copies vectors into the float32 layout of `PackedBatches`, and messages back out of it."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gradmethods.arrays import Floats, Indices, Integers, Reals, Singles, frozen, offsets_of
from gradmethods.backend.batches.gathered import gathered_batches, scratch_rows
from gradmethods.backend.batches.packed import PackedBareEdges, PackedBatches, PackedEdges
from gradmethods.backend.batches.protocol import Pass
from gradmethods.backend.kinds.dense import DenseTables, PackedSquareTables
from gradmethods.backend.kinds.factored import FactoredMarginals
from gradmethods.backend.kinds.protocol import Tables
from gradmethods.backend.kinds.structured import AnyTables, in_single
from gradmethods.backend.layout import Layout, Structure, variable_rows
from gradmethods.backend.runtime import buffers, simd
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.runtime.rows import get_row
from gradmethods.backend.runtime.simd import SINGLE, Width
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.runtime.transposition import gather_items, padded_count, scatter_items
from gradmethods.backend.schedule import FACTOR, MAX_BATCH, Schedule, in_batches

_LANES = simd.width(MAX_BATCH)
_MOST_PADDING = 7  # entries, after a variable's last state


class Packing:
    """`edge_states` is the cardinality of a pairwise graph that has one, as a width."""

    def __init__(
        self,
        layout: Layout,
        structure: Structure | None,
        order: Schedule,
        first_step: Integers,
        edge_states: Width | None,
    ) -> None:
        distinct, by_variable = np.unique(layout.states, return_inverse=True)
        padded_states = np.array([padded_count(states) for states in distinct])[by_variable]
        self._variable_start = layout.variable_start
        self._padded_start = offsets_of(padded_states)
        padded = layout._replace(variable_start=self._padded_start)
        places = gathered_batches(padded, structure, order.steps[:, FACTOR], first_step, _LANES)

        self._batches: PackedBatches
        self._kind: Callable[[Reals], Tables]
        if edge_states:
            room = simd.width(len(edge_states) + padded_count(len(edge_states)))
            scratch = simd.width(scratch_rows(layout, structure)) if structure else SINGLE
            places = places._replace(slot_room=room, scratch_room=scratch, states=edge_states)
            self._batches = PackedBareEdges(*places) if structure else PackedEdges(*places)
            self._kind = PackedSquareTables
        else:
            places = places._replace(slot_room=layout.widest_factor + _MOST_PADDING)
            self._batches = PackedBatches(*places)
            self._kind = DenseTables
        self._node_lanes = edge_states or SINGLE
        self._slot_row = frozen(places.slot_row[places.first_slot])
        self._batch_spans = spans(
            len(first_step) - 1, layout.table_start[-1] + layout.message_start[-1]
        )
        self._variable_spans = spans(len(layout.states), 2 * layout.variable_start[-1])
        self.sweep = Pass(self._batches, in_batches(order.covering_phases, first_step))
        """Over each factor once."""

    def pack_tables(self, tables: Any) -> Any:
        """The float32 form of `Tables`, `StructuredTables` or `FactoredMarginals`."""
        if isinstance(tables, FactoredMarginals):
            cavities = self.pack_slots(cast(Floats, tables.values))
            return FactoredMarginals(cavities, in_single(tables.tables))
        if isinstance(tables, AnyTables):
            return in_single(tables)
        places = self._batches.table_places
        return self._kind(self._pack(tables.values, self._batches.table_row, places))

    def pack_slots(self, messages: Floats) -> Singles:
        return self._pack(messages, self._slot_row, self._batches.slot_places)

    def constant_slots(self, value: float) -> Singles:
        return buffers.fill(buffers.singles(self._slot_row[-1] * len(_LANES)), value)

    def unpack_slots(self, packed: Reals, messages: Floats) -> None:
        places = self._batches.slot_places
        run_spans(_unpack, self._batch_spans, self._slot_row, places, messages, packed)

    def pack_nodes(self, flat: Floats) -> Singles:
        padded = buffers.singles(self._padded_start[-1])
        starts = self._variable_start, self._padded_start
        run_spans(_pad, self._variable_spans, *starts, frozen(flat), padded, self._node_lanes)
        return padded

    def _pack(self, flat: Floats, first_row: Integers, places: Indices) -> Singles:
        packed = buffers.singles(first_row[-1] * len(_LANES))
        run_spans(_pack, self._batch_spans, first_row, places, frozen(flat), packed)
        return packed


@kernel
def _pack(
    start: int, stop: int, first_row: Integers, places: Indices, flat: Floats, packed: Singles
) -> None:
    for batch in range(start, stop):
        count = first_row[batch + 1] - first_row[batch]
        gather_items(flat, places, batch * len(_LANES), count, packed, first_row[batch], _LANES)


@kernel
def _unpack(
    start: int, stop: int, first_row: Integers, places: Indices, flat: Floats, packed: Singles
) -> None:
    for batch in range(start, stop):
        count = first_row[batch + 1] - first_row[batch]
        scatter_items(flat, places, batch * len(_LANES), count, packed, first_row[batch], _LANES)


@kernel
def _pad(
    start: int,
    stop: int,
    variable_start: Integers,
    padded_start: Integers,
    flat: Floats,
    padded: Singles,
    lanes: Width,
) -> None:
    for variable in range(start, stop):
        first, count = variable_rows(variable_start, variable, lanes)
        target = padded_start[np.uint64(variable)]
        for k in range(count):
            simd.store(padded, target + k * len(lanes), get_row(flat, first + k, lanes))
