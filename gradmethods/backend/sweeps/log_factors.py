"""Factors' marginals from log-cavities: what sweeps in logs and Newton's method are built on.

The tables are contracted as probabilities, after each factor and cavity is shifted to a peak of 1.
Only a batch in which that underflows is done again with a log-sum-exp for each entry.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gradmethods.arrays import Floats, Integers, Reals, frozen
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.kinds.dense import DenseTables, spare_table, store_normalised
from gradmethods.backend.layout import FlatGraph, Layout, slot_entries, table_of
from gradmethods.backend.log_sums import peak_of
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import helper, inline, kernel
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import get_row, set_row, work_rows
from gradmethods.backend.runtime.simd import Vector, Width
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.runtime.vector_math import exp, exp_range, log
from gradmethods.backend.tables import Shape, outer, row_count, slot_rows, sum_onto_slots

SAFE_MASS = 1e-250
"""Beside a sum above this, terms that underflowed do not matter."""

_SAFE_LOG_PARTITION = math.log(1e-7)  # above it, no marginal over 1e-300 comes from an underflow


class Workspace(NamedTuple):
    """Rows for one batch."""

    log_cavities: Floats
    cavities: Floats
    log_sums: Floats
    scratch: Floats


@with_compiled_methods
class Factors(NamedTuple):
    """The tables θ_α / ρ_α, as logs and as exponentials."""

    theta: Floats
    rho: Weights
    peaks: Floats  # by factor: the largest θ_α / ρ_α
    scaled: DenseTables  # exp(θ_α / ρ_α − peak)

    def sum_in_logs(self, batches: GatheredBatches, batch: int, work: Workspace) -> Vector:
        """Set `work.log_sums` to the logs of the unnormalised slot marginals. Returns log Z_α."""
        logs = _log_table(batches, batch, self, work)
        return sum_onto_slots(batches.shape(batch), logs, work.log_sums, logs, True, batches.lanes)


def prepare_factors(graph: FlatGraph, theta: Floats, rho: Weights) -> Factors:
    peaks = np.empty(graph.n_factors)
    scaled = np.empty(graph.size)
    parts = spans(graph.n_factors, graph.size)
    run_spans(_scale_tables, parts, graph.layout.table_start, theta, rho.by_factor, peaks, scaled)
    return Factors(theta, rho, frozen(peaks), DenseTables(frozen(scaled)))


def evaluate_factors(
    graph: FlatGraph, factors: Factors, log_cavities: Floats, marginals: Floats
) -> tuple[Floats, float]:
    """Write each μ_α ∝ exp(θ_α / ρ_α + Σ log-cavities) into `marginals`.

    Returns the logs of their sums onto the slots, and Σ ρ_α log Z_α.
    """
    log_sums = np.empty(len(log_cavities))
    each_factor = plan(graph).gathered_passes.independent
    totals = each_factor.run(_evaluate, factors, frozen(log_cavities), marginals, log_sums)
    return log_sums, math.fsum(totals)


@kernel
def new_workspace(batches: GatheredBatches, like: Floats) -> Workspace:
    return Workspace(
        work_rows(like, batches.slot_room, batches.lanes),
        work_rows(like, batches.slot_room, batches.lanes),
        work_rows(like, batches.slot_room, batches.lanes),
        work_rows(like, batches.scratch_room, batches.lanes),
    )


@inline
def _shift_to_peaks(shape: Shape, logs: Floats, lanes: Width) -> Vector:
    """Shift each slot to a peak of 0, and return the sum of the shifts."""
    shifts = simd.fill(0.0, lanes)
    for position in range(len(shape) - 1):
        first, states = slot_rows(shape, position)
        peak = get_row(logs, first, lanes)
        for row in range(first + 1, first + states):
            peak = simd.maximum(peak, get_row(logs, row, lanes))
        for row in range(first, first + states):
            set_row(logs, row, get_row(logs, row, lanes) - peak, lanes)
        shifts += peak
    return shifts


@inline
def _peaks_of(batches: GatheredBatches, batch: int, factors: Factors) -> Vector:
    lanes = batches.lanes
    return simd.gather(factors.peaks, batches.factors, batch * len(lanes), 0, lanes)


@inline
def weighted_log_partitions(
    batches: GatheredBatches, batch: int, factors: Any, less_peaks: Vector
) -> float:
    """Σ ρ_α log Z_α over a batch, from each log Z_α less its table's peak."""
    rho, _ = batches.weights(batch, factors.rho)
    log_partitions = less_peaks + _peaks_of(batches, batch, factors)
    return float(simd.total(rho * batches.is_real(batch) * log_partitions))


@helper
def _log_table(batches: GatheredBatches, batch: int, factors: Factors, work: Workspace) -> Reals:
    """The log of the unnormalised marginal, in the scratch rows."""
    lanes = batches.lanes
    shape = batches.shape(batch)
    theta = batches.table(batch, factors.theta, work.scratch)
    logs = spare_table(work.scratch, 1, shape, lanes)
    rho, _ = batches.weights(batch, factors.rho)
    peak = _peaks_of(batches, batch, factors)
    for k in range(outer(shape, len(shape) - 1, work.log_cavities, logs, True, lanes)):
        potential = get_row(theta, k, lanes) / rho - peak
        set_row(logs, k, get_row(logs, k, lanes) + potential, lanes)
    return logs


@helper
def sum_onto_log_slots(
    batches: GatheredBatches, batch: int, factors: Any, work: Workspace
) -> tuple[Vector, Vector, bool]:
    """From `work.log_cavities`, set `work.log_sums` to the log of each factor's slot marginals.

    The cavities are shifted in place. Returns the sum of those shifts, the log Z_α that is left,
    and whether probabilities lacked the range.
    """
    lanes = batches.lanes
    shape = batches.shape(batch)
    rows = row_count(shape)
    shifts = _shift_to_peaks(shape, work.log_cavities, lanes)
    for row in range(rows):
        set_row(work.cavities, row, exp(get_row(work.log_cavities, row, lanes)), lanes)

    messages = work.log_sums
    partition = factors.scaled.contract(batches, batch, work.cavities, messages, work.scratch)
    least_message = partition
    scale = 1.0 / partition
    for row in range(rows):
        message = get_row(messages, row, lanes)
        log_cavity = get_row(work.log_cavities, row, lanes)
        if_possible = simd.if_above(log_cavity, -math.inf, message, 1.0)
        least_message = simd.minimum(least_message, if_possible)

        # A mass rounds least as one product. But the cavity of a masked state must stay a log.
        mass = message * get_row(work.cavities, row, lanes)
        product = simd.if_above(mass, SAFE_MASS, mass, simd.maximum(message, SAFE_MASS))
        rest = simd.if_above(mass, SAFE_MASS, 0.0, log_cavity)
        set_row(work.log_sums, row, log(product * scale) + rest, lanes)
    if simd.smallest(least_message) > SAFE_MASS:
        return shifts, log(partition), False

    log_partition = factors.sum_in_logs(batches, batch, work)
    for row in range(rows):
        set_row(work.log_sums, row, get_row(work.log_sums, row, lanes) - log_partition, lanes)
    return shifts, log_partition, True


@kernel
def _scale_tables(
    start: int,
    stop: int,
    table_start: Integers,
    theta: Floats,
    rho: Floats,
    peaks: Floats,
    scaled: Floats,
) -> None:
    for factor in range(start, stop):
        first = table_start[factor]
        last = table_start[factor + 1]
        peaks[factor] = peak_of(theta, first, last - first) / rho[factor]
        for at in range(np.uint64(first), np.uint64(last)):
            scaled[at] = theta[at] / rho[factor] - peaks[factor]
    exp_range(scaled, 1.0, scaled, table_start[start], table_start[stop])


@kernel
def _evaluate(
    start: int,
    stop: int,
    batches: GatheredBatches,
    factors: Factors,
    log_cavities: Floats,
    marginals: Floats,
    log_sums: Floats,
) -> float:
    lanes = batches.lanes
    work = new_workspace(batches, marginals)
    total = 0.0
    for batch in range(start, stop):
        batches.slots(batch, log_cavities, work.log_cavities)  # gathered batches make a copy
        shifts, log_partition, needs_logs = sum_onto_log_slots(batches, batch, factors, work)
        batches.store_slots(batch, log_sums, work.log_sums)
        total += weighted_log_partitions(batches, batch, factors, log_partition + shifts)

        if needs_logs or simd.smallest(log_partition) < _SAFE_LOG_PARTITION:
            table = _log_table(batches, batch, factors, work)
            for k in range(len(table) // len(lanes)):
                set_row(table, k, exp(get_row(table, k, lanes) - log_partition), lanes)
            store_normalised(batches, batch, marginals, table)
        else:
            factors.scaled.store_marginals(batches, batch, work.cavities, marginals, work.scratch)
    return total


def sum_log_partitions(
    graph: FlatGraph, theta: Floats, rho: Floats, log_cavities: Floats, marginals: Floats
) -> float:
    """Σ ρ_α log Z_α, read off tables of marginals that were made from these cavities."""
    arguments = graph.layout, theta, rho, frozen(log_cavities), marginals
    return math.fsum(run_spans(_sum_log_partitions, spans(graph.n_factors, graph.size), *arguments))


@kernel
def _sum_log_partitions(
    start: int,
    stop: int,
    layout: Layout,
    theta: Floats,
    rho: Floats,
    log_cavities: Floats,
    marginals: Floats,
) -> float:
    """Any one entry of a table gives its log Z_α, and the likeliest gives it best."""
    total = 0.0
    for factor in range(start, stop):
        first, size = table_of(layout, factor)
        likeliest = first
        for at in range(first, first + size):
            if marginals[at] > marginals[likeliest]:
                likeliest = at
        entry = likeliest - first
        rest = -math.log(marginals[likeliest])
        for slot in range(layout.slot_start[factor + 1] - 1, layout.slot_start[factor] - 1, -1):
            message, _, states = slot_entries(layout, slot)
            entry, state = divmod(entry, states)
            rest += log_cavities[message + state]
        total += theta[likeliest] + rho[factor] * rest
    return total
