"""Batches whose tables and messages have been copied to float32, in the order of the sweep.

A sweep then streams through them. Only the variables' entries are still gathered, and each
variable is padded to a number of entries that moves in one step.
"""

import numpy as np

from gradmethods.arrays import Reals
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.runtime.simd import SINGLE, Vector
from gradmethods.backend.runtime.transposition import gather_items, padded_count, scatter_items
from gradmethods.backend.tables import Shape, slot_rows

_PREFETCH_ROWS = 64  # each a cache line: far enough ahead to hide the latency of memory

_padded_count = inline(padded_count)


@with_compiled_methods
class PackedBatches(GatheredBatches):
    """`node_places` point into the padded entries of the variables."""

    __slots__ = ()

    def origins(self, batch: int) -> tuple[int, int, int]:
        """The batch's first slot, the first row of its slots, and the first row of its table."""
        slot = self.first_slot[batch]
        return slot, self.slot_row[slot], self.table_row[batch]

    def weights(self, batch: int, rho: Weights) -> tuple[Vector, float]:
        if rho.common:
            return simd.fill(np.float32(rho.common), self.lanes), rho.common
        by_lane = simd.gather(rho.by_factor, self.factors, batch * len(self.lanes), 0, self.lanes)
        return simd.fill(np.float32(1), self.lanes) * by_lane, 0.0  # the product rounds to float32

    def load_nodes(self, batch: int, nodes: Reals, work: Reals) -> None:
        shape = self.shape(batch)
        for position in range(len(shape) - 1):  # each slot overwrites the padding of the last
            row, states = slot_rows(shape, position)
            first = (self.origins(batch)[0] + position) * len(self.lanes)
            count = _padded_count(states)
            gather_items(nodes, self.node_places, first, count, work, row, self.lanes)

    def store_nodes(self, batch: int, nodes: Reals, work: Reals) -> None:
        shape = self.shape(batch)
        for position in range(len(shape) - 1):
            row, states = slot_rows(shape, position)
            first = (self.origins(batch)[0] + position) * len(self.lanes)
            count = _padded_count(states)
            scatter_items(nodes, self.node_places, first, count, work, row, self.lanes)

    def slots(self, batch: int, messages: Reals, work: Reals) -> Reals:
        start = self.origins(batch)[1] * len(self.lanes)
        return view(messages, start, len(messages) - start)

    def store_slots(self, batch: int, messages: Reals, slots: Reals) -> None:
        pass

    def table(self, batch: int, tables: Reals, work: Reals) -> Reals:
        start = self.origins(batch)[2] * len(self.lanes)
        return view(tables, start, len(tables) - start)


@with_compiled_methods
class PackedEdges(PackedBatches):
    """The same for edges between variables of equal cardinality, whose sizes are constants."""

    __slots__ = ()

    def shape(self, batch: int) -> Shape:
        return 0, len(self.states), 2 * len(self.states)

    def origins(self, batch: int) -> tuple[int, int, int]:
        states = len(self.states)
        return 2 * batch, 2 * states * batch, states * states * batch

    def prefetch(self, batch: int, tables: Reals, messages: Reals, nodes: Reals) -> None:
        states = len(self.states)
        if states > 2:  # binary edges are too quick to gain
            # A prefetch past the end of an array is harmless.
            ahead = batch + 1 + _PREFETCH_ROWS // (states * states)
            _, first_slot_row, first_table_row = self.origins(ahead)
            for row in range(min(states * states, _PREFETCH_ROWS)):
                simd.prefetch(tables, (first_table_row + row) * len(self.lanes), SINGLE, SINGLE)
            for row in range(2 * states):
                simd.prefetch(messages, (first_slot_row + row) * len(self.lanes), SINGLE, SINGLE)


@with_compiled_methods
class PackedBareEdges(PackedEdges):
    """The same for edges that have no tables of their own."""

    __slots__ = ()

    def prefetch(self, batch: int, tables: Reals, messages: Reals, nodes: Reals) -> None:
        pass  # the hardware follows the messages by itself
