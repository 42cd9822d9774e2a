"""A band on each edge, and one value for all the entries beyond it. An edge is in each lane."""

from typing import NamedTuple

from gradmethods.arrays import Floats, Reals
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.kinds.products import at_distance, times_band
from gradmethods.backend.layout import Structure
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import fill_like, get_row, rows_from, set_row
from gradmethods.backend.runtime.simd import Vector, Width
from gradmethods.backend.tables import inner, slot_rows


@inline
def _padded(
    source: Reals, states: int, extent: int, room: Reals, radius: Width, lanes: Width
) -> Reals:
    """A copy in `room`, with zeros from one radius before it to one radius past `extent`."""
    copy = rows_from(room, len(radius), lanes)
    zero = fill_like(room, 0.0, lanes)
    for a in range(len(radius)):
        set_row(room, a, zero, lanes)
    for a in range(states):
        set_row(copy, a, get_row(source, a, lanes), lanes)
    for a in range(states, extent + len(radius)):
        set_row(copy, a, zero, lanes)
    return rows_from(room, len(radius), lanes)


@with_compiled_methods
class BandedTables(NamedTuple):
    """See `StructuredTables` for what each method computes."""

    values: Floats  # by distance, up to the radius itself, and then by edge
    edges: int
    radius: Width

    def at(self, factor: int, a: int, b: int, columns: int) -> float:
        distance = min(abs(a - b), len(self.radius))
        return float(self.values[distance * self.edges + factor])

    def band_row(self, batches: GatheredBatches, batch: int, distance: int) -> Vector:
        first = batch * len(batches.lanes)
        offset = distance * self.edges
        return simd.gather(self.values, batches.factors, first, offset, batches.lanes)

    def contract(
        self, batches: GatheredBatches, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> Vector:
        lanes = batches.lanes
        shape = batches.shape(batch)
        for distance in range(len(self.radius) + 1):
            set_row(scratch, distance, self.band_row(batches, batch, distance), lanes)
        room = rows_from(scratch, len(self.radius) + 1, lanes)
        for position in range(2):
            source_row, states = slot_rows(shape, position)
            target_row, count = slot_rows(shape, 1 - position)
            source = rows_from(slots, source_row, lanes)
            padded = _padded(source, states, max(states, count), room, self.radius, lanes)
            target = rows_from(out, target_row, lanes)
            times_band(scratch, padded, states, target, count, self.radius, lanes)
        return inner(slots, out, slot_rows(shape, 0)[1], lanes)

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
        padded = _padded(right, columns, max(rows, columns), scratch, self.radius, lanes)
        for distance in range(len(self.radius)):
            total = simd.fill(0.0, lanes)
            for a in range(rows):
                total += get_row(left, a, lanes) * at_distance(padded, a, distance, lanes)
            total *= self.band_row(batches, batch, distance)
            for lane in range(batches.real_lanes(batch)):
                sums[batches.factor(batch, lane) * len(self.radius) + distance] += total[lane]
