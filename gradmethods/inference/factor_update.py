"""One factor's marginals from its cavities: the step that every general solver is built on."""

import math
from typing import NamedTuple

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.compiled import simd, vector_math
from gradmethods.compiled.jit import inline, kernel
from gradmethods.compiled.simd import STREAM, load, store
from gradmethods.compiled.threads import run_spans, spans
from gradmethods.model.graph import Layout
from gradmethods.model.model import Model
from gradmethods.model.tables import fold, messages_of, normalise_logs, outer, peak_of, slots_of, table_of

_SAFE_MASS = 1e-250  # beside a sum above this, terms that underflowed do not matter


class Factors(NamedTuple):
    """The tables θ_α / ρ_α, as logs and as exponentials scaled to a peak of 1."""

    layout: Layout
    theta: Floats
    rho: Floats
    peaks: Floats
    scaled: Floats


class Workspace(NamedTuple):
    table: Floats
    cavities: Floats
    sums: Floats


def prepare_factors(model: Model, rho: Floats) -> Factors:
    graph, layout = model.graph, model.graph.layout
    factors = Factors(layout, model.theta, rho, np.empty(graph.n_factors), np.empty(graph.size))
    run_spans(_scale_tables, spans(graph.n_factors, graph.size), factors)
    return factors


def evaluate_factors(factors: Factors, cavities: Floats, marginals: Floats) -> tuple[Floats, float]:
    """Write each μ_α ∝ exp(θ_α / ρ_α + Σ cavities) into `marginals`.

    Returns the logs of their sums onto the slots, and Σ ρ_α log Z_α.
    """
    log_sums = np.empty(len(cavities))
    parts = spans(len(factors.rho), 8 * len(marginals))
    return log_sums, math.fsum(run_spans(_evaluate, parts, factors, frozen(cavities), marginals, log_sums))


@kernel
def new_workspace(factors: Factors) -> Workspace:
    padded = factors.layout.widest_factor + len(STREAM)
    return Workspace(np.empty(factors.layout.largest_table), np.zeros(padded), np.ones(padded))


@inline
def _log_table(factors: Factors, factor: int, work: Workspace) -> None:
    outer(factors.layout, factor, work.cavities, work.table, False)
    start, size = table_of(factors.layout, factor)
    for entry in range(size):
        work.table[entry] += factors.theta[start + entry] / factors.rho[factor] - factors.peaks[factor]


@inline
def _table(factors: Factors, factor: int, work: Workspace) -> None:
    for at in range(0, messages_of(factors.layout, factor)[1], len(STREAM)):
        store(work.sums, at, vector_math.exp(load(work.cavities, at, STREAM)))
    outer(factors.layout, factor, work.sums, work.table, True)
    start, size = table_of(factors.layout, factor)
    for entry in range(size):
        work.table[entry] *= factors.scaled[start + entry]


@inline
def update_factor(factors: Factors, factor: int, work: Workspace) -> tuple[float, bool]:
    """From the logs in `work.cavities`, set `work.sums` to the logs of the factor's marginal on each slot.

    Shifts each slot's cavity to a peak of 0. Returns log Z_α for the shifted cavities and the scaled table, and
    whether probabilities had the range for the job. Where they do not, it is redone in logs.
    """
    layout = factors.layout
    first, count = messages_of(layout, factor)
    for slot in slots_of(layout, factor):
        start, stop = layout.message_start[slot] - first, layout.message_start[slot + 1] - first
        peak = peak_of(work.cavities, start, stop - start)
        for at in range(start, stop):
            work.cavities[at] -= peak
    _table(factors, factor, work)
    total = fold(layout, factor, work.table, work.sums, False)
    in_range = True
    for at in range(count):
        in_range &= (work.sums[at] > _SAFE_MASS) | (work.cavities[at] == -math.inf)
    if in_range:
        for at in range(0, count, len(STREAM)):
            sums = load(work.sums, at, STREAM) * (1 / total)
            store(work.sums, at, simd.if_above(sums, 0.0, vector_math.log(sums), -math.inf))
        return math.log(total), True
    _log_table(factors, factor, work)
    log_total = fold(layout, factor, work.table, work.sums, True)
    for at in range(count):
        work.sums[at] -= log_total
    return log_total, False


@kernel
def _scale_tables(start: int, stop: int, factors: Factors) -> None:
    for factor in range(start, stop):
        first, size = table_of(factors.layout, factor)
        factors.peaks[factor] = peak_of(factors.theta, first, size) / factors.rho[factor]
        for at in range(first, first + size):
            factors.scaled[at] = factors.theta[at] / factors.rho[factor] - factors.peaks[factor]
    starts = factors.layout.table_start
    vector_math.exp_range(factors.scaled, 1.0, factors.scaled, starts[start], starts[stop])


@kernel
def _evaluate(start: int, stop: int, factors: Factors, cavities: Floats, marginals: Floats, log_sums: Floats) -> float:
    layout, work, total = factors.layout, new_workspace(factors), 0.0
    for factor in range(start, stop):
        first, count = messages_of(layout, factor)
        for at in range(count):
            work.cavities[at] = cavities[first + at]
        log_total, in_range = update_factor(factors, factor, work)
        for at in range(count):
            log_sums[first + at] = work.sums[at]
        shifts = factors.peaks[factor]
        for slot in slots_of(layout, factor):
            shifts += peak_of(cavities, layout.message_start[slot], layout.states[layout.slot_variable[slot]])
        total += factors.rho[factor] * (log_total + shifts)

        table, size = table_of(layout, factor)
        if in_range:
            _table(factors, factor, work)
        else:
            _log_table(factors, factor, work)
            normalise_logs(work.table, 0, size)
            vector_math.exp_range(work.table, 1.0, work.table, 0, size)
        scale = math.exp(-log_total) if in_range else 1.0
        for entry in range(size):
            marginals[table + entry] = work.table[entry] * scale
    return total
