"""The part of sweeps in logs that is particular to `Shared` and `Banded` edges."""

import math
from typing import Any, NamedTuple

import numpy as np

from gradmethods.arrays import TINY, Floats, frozen
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.kinds.factored import FactoredMarginals, LogFactoredMarginals
from gradmethods.backend.kinds.protocol import EdgeMarginals
from gradmethods.backend.kinds.structured import exponentiated, less_peaks, tables_of
from gradmethods.backend.layout import FlatGraph, Layout
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import get_row, set_row
from gradmethods.backend.runtime.simd import Vector
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.runtime.vector_math import log, log_add
from gradmethods.backend.softmax import exponentials
from gradmethods.backend.structure import edge_shape
from gradmethods.backend.sweeps.log_factors import (
    SAFE_MASS,
    Workspace,
    new_workspace,
    sum_onto_log_slots,
    weighted_log_partitions,
)
from gradmethods.backend.tables import row_count, slot_rows

_SAFE_PARTITION = 1e-55  # just under the least that sweeps on probabilities can meet

RAREST_EDGE_MARGINAL = TINY / _SAFE_PARTITION
"""An edge's marginal below this may be lost to an underflow in one of its three factors."""


@with_compiled_methods
class EdgeFactors(NamedTuple):
    """The counterpart of `Factors`."""

    logs: Any  # `StructuredTables`, of θ_α less its largest entry
    rho: Weights
    peaks: Floats  # by factor: the largest θ_α / ρ_α
    scaled: Any  # `StructuredTables`, of exp(θ_α / ρ_α − peak), or of zeros if those are too many

    def log_message(
        self, batches: GatheredBatches, batch: int, lane: int, row: int, log_cavities: Floats
    ) -> float:
        """One entry of one message, by a running log-sum-exp over the other variable."""
        _, rows = slot_rows(batches.shape(batch), 0)
        _, columns = slot_rows(batches.shape(batch), 1)
        factor = batches.factor(batch, lane)
        first, states = slot_rows(batches.shape(batch), 1 if row < rows else 0)
        peak = -math.inf
        total = 0.0
        for other in range(first, first + states):
            a = min(row, other)
            b = max(row, other) - rows
            term = self.logs.at(factor, a, b, columns) / self.rho.by_factor[factor]
            term += log_cavities[other * len(batches.lanes) + lane]
            if term > peak:
                total = total * math.exp(peak - term) + 1.0
                peak = term
            elif term > -math.inf:
                total += math.exp(term - peak)
        return peak + math.log(total)

    def sum_in_logs(self, batches: GatheredBatches, batch: int, work: Workspace) -> Vector:
        """Only the entries that underflow are summed in logs, so that a band stays cheap."""
        lanes = batches.lanes
        shape = batches.shape(batch)
        self.scaled.contract(batches, batch, work.cavities, work.log_sums, work.scratch)
        for row in range(row_count(shape)):
            messages = get_row(work.log_sums, row, lanes)
            log_cavities = get_row(work.log_cavities, row, lanes)
            logs = log(simd.maximum(messages, SAFE_MASS))
            for lane in range(len(lanes)):
                if messages[lane] <= SAFE_MASS and log_cavities[lane] > -math.inf:
                    exact = self.log_message(batches, batch, lane, row, work.log_cavities)
                    logs = simd.replace(logs, lane, exact)
            set_row(work.log_sums, row, logs + log_cavities, lanes)

        log_partition = simd.fill(-math.inf, lanes)
        for row in range(slot_rows(shape, 0)[1]):
            log_partition = log_add(log_partition, get_row(work.log_sums, row, lanes))
        return log_partition


def prepare_edges(graph: FlatGraph, theta: Floats, rho: Weights) -> EdgeFactors:
    logs, peaks = less_peaks(graph, tables_of(graph, theta))
    scaled = exponentiated(graph, logs, rho)
    if scaled is None:
        scaled = tables_of(graph, np.zeros(graph.size))  # every message is then summed in logs
    return EdgeFactors(logs, rho, frozen(peaks / rho.by_factor), scaled)


def evaluate_edges(
    graph: FlatGraph, factors: EdgeFactors, log_cavities: Floats
) -> tuple[EdgeMarginals, float]:
    """Each μ_α ∝ exp(θ_α / ρ_α + Σ log-cavities), and Σ ρ_α log Z_α. Overwrites the cavities."""
    results = plan(graph).gathered_passes.independent.run(_normalise, factors, log_cavities)
    total = math.fsum(part for part, _ in results)
    is_in_range = min(least for _, least in results) > math.log(_SAFE_PARTITION)
    if is_in_range and factors.scaled.values.any():
        cavities = exponentials(log_cavities, out=log_cavities)
        return FactoredMarginals(frozen(cavities), factors.scaled), total
    ones = tables_of(graph, np.ones(graph.size), beyond=1.0)
    peaks = np.full(graph.n_factors, -math.inf)
    totals = np.zeros(graph.n_factors)
    rho = factors.rho.by_factor
    in_logs = LogFactoredMarginals(frozen(log_cavities), factors.logs, rho, peaks, totals, ones)
    run_spans(_sum_scores, spans(graph.n_factors, graph.sweep_size), graph.layout, in_logs)
    return in_logs, total


@kernel
def _sum_scores(start: int, stop: int, layout: Layout, edges: LogFactoredMarginals) -> None:
    """Each edge is normalised by its own scores, however coarsely huge terms have rounded them."""
    for factor in range(start, stop):
        rows, columns = edge_shape(layout, factor)
        first = layout.message_start[2 * factor]
        for a, b in np.ndindex(rows, columns):
            score = edges.score(factor, first, rows, columns, a, b)
            edges.peaks[factor] = max(edges.peaks[factor], score)
        for a, b in np.ndindex(rows, columns):
            score = edges.score(factor, first, rows, columns, a, b)
            edges.totals[factor] += math.exp(score - edges.peaks[factor])


@kernel
def _normalise(
    start: int, stop: int, batches: GatheredBatches, factors: EdgeFactors, log_cavities: Floats
) -> tuple[float, float]:
    """Returns Σ ρ_α log Z_α, and the least log Z_α after the shifts to peaks of 0."""
    lanes = batches.lanes
    work = new_workspace(batches, log_cavities)
    total = 0.0
    least = 0.0
    for batch in range(start, stop):
        batches.slots(batch, log_cavities, work.log_cavities)  # gathered batches make a copy
        shifts, log_partition, _ = sum_onto_log_slots(batches, batch, factors, work)
        total += weighted_log_partitions(batches, batch, factors, log_partition + shifts)
        least = min(least, simd.smallest(log_partition))
        for row in range(row_count(batches.shape(batch))):
            shifted = get_row(work.log_cavities, row, lanes) - log_partition / 2
            set_row(work.log_cavities, row, shifted, lanes)
        batches.store_slots(batch, log_cavities, work.log_cavities)
    return total, least
