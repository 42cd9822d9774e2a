"""The marginals of edges that have no tables: μ(a, b) = c₁(a) T(a, b) c₂(b), for cavities c."""

import math
from typing import Any, NamedTuple

from gradmethods.arrays import Floats, Reals
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.layout import Structure
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import get_row, rows_from, set_row
from gradmethods.backend.runtime.simd import Width
from gradmethods.backend.structure import OUTSIDE, statistic_of
from gradmethods.backend.tables import row_count, slot_rows


@inline
def _multiply(left: Reals, right: Reals, out: Reals, rows: int, lanes: Width) -> None:
    for row in range(rows):
        set_row(out, row, get_row(left, row, lanes) * get_row(right, row, lanes), lanes)


@with_compiled_methods
class FactoredMarginals(NamedTuple):
    """See `EdgeMarginals` for what each method computes. Each costs one or two contractions."""

    values: Reals  # the cavities, as a message vector, scaled so that each edge's Z is 1
    tables: Any  # `StructuredTables`

    def mass(self, factor: int, first: int, rows: int, columns: int, a: int, b: int) -> float:
        potential = self.tables.at(factor, a, b, columns)
        return float(self.values[first + a] * potential * self.values[first + rows + b])

    def contract_sums(
        self, batches: GatheredBatches, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> None:
        lanes = batches.lanes
        rows = row_count(batches.shape(batch))
        cavities = batches.slots(batch, self.values, scratch)
        weighted = rows_from(scratch, rows, lanes)
        _multiply(cavities, slots, weighted, rows, lanes)
        self.tables.contract(batches, batch, weighted, out, rows_from(weighted, rows, lanes))
        _multiply(cavities, out, out, rows, lanes)

    def marginalise(self, batches: GatheredBatches, batch: int, out: Reals, scratch: Reals) -> None:
        lanes = batches.lanes
        rows = row_count(batches.shape(batch))
        cavities = batches.slots(batch, self.values, scratch)
        self.tables.contract(batches, batch, cavities, out, rows_from(scratch, rows, lanes))
        _multiply(cavities, out, out, rows, lanes)

    def add_statistics(
        self,
        batches: GatheredBatches,
        batch: int,
        structure: Structure,
        terms: Floats,
        sums: Floats,
        scratch: Floats,
    ) -> None:
        lanes = batches.lanes
        rows = row_count(batches.shape(batch))
        second, _ = slot_rows(batches.shape(batch), 1)
        cavities = batches.slots(batch, self.values, scratch)
        weighted = cavities
        if len(terms):
            weighted = batches.slots(batch, terms, rows_from(scratch, rows, lanes))
            _multiply(cavities, weighted, weighted, rows, lanes)
        room = rows_from(scratch, 2 * rows, lanes)
        for position in range(2 if len(terms) else 1):
            left = cavities if position else weighted
            right = rows_from(weighted if position else cavities, second, lanes)
            self.tables.add_statistics(batches, batch, structure, left, right, sums, room)


@with_compiled_methods
class LogFactoredMarginals(NamedTuple):
    """The same in logs, where a cavity all but contradicts a table and c₁ T c₂ has no range.

    Each operation goes through every entry of every table.
    """

    values: Floats  # the log-cavities, as a message vector
    logs: Any  # `StructuredTables`, of θ less its peak
    rho: Floats
    peaks: Floats  # by edge: its largest score, to the last bit
    totals: Floats  # by edge: Σ exp(score − peak)
    multipliers: Any  # `StructuredTables`, by which each marginal is multiplied

    def score(self, factor: int, first: int, rows: int, columns: int, a: int, b: int) -> float:
        potential = self.logs.at(factor, a, b, columns) / self.rho[factor]
        return float(self.values[first + a] + potential + self.values[first + rows + b])

    def mass(self, factor: int, first: int, rows: int, columns: int, a: int, b: int) -> float:
        score = self.score(factor, first, rows, columns, a, b)
        marginal = math.exp(score - self.peaks[factor]) / self.totals[factor]
        return float(marginal * self.multipliers.at(factor, a, b, columns))

    def contract_sums(
        self, batches: GatheredBatches, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> None:
        width = len(batches.lanes)
        _, rows = slot_rows(batches.shape(batch), 0)
        _, columns = slot_rows(batches.shape(batch), 1)
        for at in range((rows + columns) * width):
            out[at] = 0.0
        for lane in range(width):
            factor = batches.factor(batch, lane)
            first = batches.slot_places[batch * width + lane]
            for a in range(rows):
                for b in range(columns):
                    mass = self.mass(factor, first, rows, columns, a, b)
                    out[a * width + lane] += mass * slots[(rows + b) * width + lane]
                    out[(rows + b) * width + lane] += mass * slots[a * width + lane]

    def marginalise(self, batches: GatheredBatches, batch: int, out: Reals, scratch: Reals) -> None:
        for at in range(row_count(batches.shape(batch)) * len(batches.lanes)):
            scratch[at] = 1.0
        self.contract_sums(batches, batch, scratch, out, scratch)

    def add_statistics(
        self,
        batches: GatheredBatches,
        batch: int,
        structure: Structure,
        terms: Floats,
        sums: Floats,
        scratch: Floats,
    ) -> None:
        _, rows = slot_rows(batches.shape(batch), 0)
        _, columns = slot_rows(batches.shape(batch), 1)
        for lane in range(batches.real_lanes(batch)):
            factor = batches.factor(batch, lane)
            first = batches.slot_places[batch * len(batches.lanes) + lane]
            for a in range(rows):
                for b in range(columns):
                    statistic = statistic_of(structure, factor, a, b, columns)
                    if statistic == OUTSIDE:
                        continue
                    mass = self.mass(factor, first, rows, columns, a, b)
                    if len(terms):
                        mass *= terms[first + a] + terms[first + rows + b]
                    sums[statistic - structure.block_start[0]] += mass
