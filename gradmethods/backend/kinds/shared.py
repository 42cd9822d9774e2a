"""A few tables that many edges share. An edge is in each lane.

Where all of a batch's edges have the same table, which is usual, each entry is read once for all.
"""

from typing import NamedTuple

from gradmethods.arrays import Floats, Indices, Reals
from gradmethods.backend.batches.gathered import GatheredBatches, gather_rows
from gradmethods.backend.kinds.products import entry, times_table
from gradmethods.backend.layout import Structure
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import (
    fill_like,
    get_row,
    rows_from,
    set_row,
    view,
    work_rows,
)
from gradmethods.backend.runtime.simd import SINGLE, Vector
from gradmethods.backend.tables import inner, slot_rows


@with_compiled_methods
class SharedTables(NamedTuple):
    """See `StructuredTables` for what each method computes."""

    values: Reals
    first: Indices  # by edge: where its table starts in `values`

    def at(self, factor: int, a: int, b: int, columns: int) -> float:
        return float(self.values[self.first[factor] + a * columns + b])

    def find_tables(self, batches: GatheredBatches, batch: int, starts: Indices) -> bool:
        """Set where each lane's table starts. Returns whether they are all the same."""
        is_common = True
        for lane in range(len(batches.lanes)):
            starts[lane] = self.first[batches.factor(batch, lane)]
            is_common &= starts[lane] == starts[0]
        return is_common

    def contract(
        self, batches: GatheredBatches, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> Vector:
        lanes = batches.lanes
        _, rows = slot_rows(batches.shape(batch), 0)
        _, columns = slot_rows(batches.shape(batch), 1)
        second = rows_from(slots, rows, lanes)
        onto_second = rows_from(out, rows, lanes)
        starts = work_rows(self.first, SINGLE, lanes)
        if self.find_tables(batches, batch, starts):
            table = view(self.values, starts[0], rows * columns)
            times_table(table, (1, columns), second, columns, out, rows, lanes)
            times_table(table, (columns, 1), slots, rows, onto_second, columns, lanes)
            return inner(slots, out, rows, lanes)

        for b in range(columns):
            set_row(onto_second, b, fill_like(out, 0.0, lanes), lanes)
        for a in range(rows):
            gather_rows(view(self.values, a * columns, 0), starts, 0, columns, scratch, 0, lanes)
            set_row(out, a, inner(scratch, second, columns, lanes), lanes)
            for b in range(columns):
                term = get_row(scratch, b, lanes) * get_row(slots, a, lanes)
                set_row(onto_second, b, get_row(onto_second, b, lanes) + term, lanes)
        return inner(slots, out, rows, lanes)

    def add_statistics(
        self,
        batches: GatheredBatches,
        batch: int,
        structure: Structure,
        left: Floats,
        right: Floats,
        sums: Floats,
        scratch: Floats,
    ) -> None:
        lanes = batches.lanes
        _, rows = slot_rows(batches.shape(batch), 0)
        _, columns = slot_rows(batches.shape(batch), 1)
        starts = work_rows(self.first, SINGLE, lanes)
        is_common = self.find_tables(batches, batch, starts)
        for lane in range(1 if is_common else batches.real_lanes(batch)):
            group = structure.block[batches.factor(batch, lane)]
            first = structure.block_start[group] - structure.block_start[0]
            for a in range(rows):
                table = view(self.values, starts[lane] + a * columns, columns)
                target = view(sums, first + a * columns, columns)
                heads = get_row(left, a, lanes) * batches.is_real(batch)
                if is_common:
                    for b in range(columns):
                        total = simd.total(heads * get_row(right, b, lanes))
                        target[b] += total * entry(table, b)
                else:
                    head = heads[lane]
                    for b in range(columns):
                        target[b] += head * entry(right, b * len(lanes) + lane) * entry(table, b)
