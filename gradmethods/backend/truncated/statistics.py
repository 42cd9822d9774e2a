"""The factors' statistics under their beliefs, log μ_α = θ_α / c_α + Σ n_{α,i} − log Z_α, and back.

Each factor is seen from its last slot. Only the entries that belong to a statistic are visited, so
a band costs states × radius.
"""

import math

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.layout import slot_entries
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.truncated.edges import (
    Edge,
    Problem,
    Work,
    edge_at,
    gather_cavities,
    scatter_cavities,
)
from gradmethods.backend.truncated.log_messages import (
    compute_message,
    pull_back_message,
    sum_exponentials,
)
from gradmethods.backend.truncated.matrices import exponentiate, theta_peak


@inline
def _is_constant(problem: Problem, factor: int) -> bool:
    """Whether it has no variable, and so a table of one entry."""
    return bool(problem.layout.slot_start[factor] == problem.layout.slot_start[factor + 1])


@inline
def _normalise(
    problem: Problem, edge: Edge, logs: Floats, messages: Floats, own: Floats, work: Work
) -> float:
    """log Z_α. Sets `own` to the last slot's cavity, and `work.message` to its marginal in μ_α."""
    gather_cavities(problem.layout, edge, logs, messages, work)
    compute_message(problem, edge, work)
    at, node, states = slot_entries(problem.layout, edge.slot)
    for a in range(states):
        own[a] = logs[node + a] - messages[at + a] if len(messages) else logs[node + a]
        work.message[a] += own[a]
    peak, total = sum_exponentials(work.message, work.message, states)
    for a in range(states):
        work.message[a] /= total
    return peak + math.log(total)


@inline
def _columns_of(edge: Edge, row: int) -> tuple[int, int]:
    """The first of a row's entries that belong to a statistic, and how many they are."""
    if not edge.reach:
        return 0, edge.columns
    start = max(0, row - edge.reach + 1)
    return start, min(edge.columns, row + edge.reach) - start


@inline
def _statistic(edge: Edge, row: int, column: int) -> np.uint64:
    """For an entry that has one. An unsigned index spares Numba's test for a negative one."""
    offset = abs(row - column) if edge.reach else row * edge.columns + column
    return np.uint64(edge.first + offset)


@inline
def _score_row(
    problem: Problem, edge: Edge, row: int, own: Floats, log_z: float, shifts: Floats, work: Work
) -> None:
    """Set `work.terms` to log μ_α − shift, at the row's entries that belong to a statistic."""
    start, count = _columns_of(edge, row)
    scale = 1 / problem.factors[edge.factor]
    peak = theta_peak(work)
    cavity = work.cavities[row]
    for k in range(count):
        statistic = _statistic(edge, row, start + k)
        score = (problem.theta[statistic] - peak) * scale + cavity + view(own, start, count)[k]
        work.terms[k] = (score - log_z) - shifts[statistic]


@kernel
def sum_statistics(
    problem: Problem,
    logs: Floats,
    messages: Floats,
    shifts: Floats,
    sums: Floats,
    peaks: Floats,
    work: Work,
) -> float:
    """Add exp(log μ_α − shift) to `sums` at each entry's statistic. Returns Σ c_α log Z_α.

    `peaks` is raised to each statistic's largest exponent. All three are in the flat layout.
    """
    own = np.empty(len(work.terms))
    of_factors = 0.0
    for factor in range(len(problem.factors)):
        if _is_constant(problem, factor):
            entry = problem.blocks.block_start[factor]
            sums[entry] = 1.0
            peaks[entry] = 0.0
            of_factors += problem.theta[entry]
            continue
        edge = edge_at(problem, factor, problem.layout.slot_start[factor + 1] - 1)
        log_z = _normalise(problem, edge, logs, messages, own, work)
        of_factors += problem.factors[factor] * log_z + theta_peak(work)
        for row in range(edge.rows):
            _score_row(problem, edge, row, own, log_z, shifts, work)
            start, count = _columns_of(edge, row)
            exponentiate(work.terms, 0.0, work.source_bars, count)
            for k in range(count):
                statistic = _statistic(edge, row, start + k)
                sums[statistic] += work.source_bars[k]
                peaks[statistic] = max(peaks[statistic], work.terms[k])
    return of_factors


@kernel
def pull_back_statistics(
    problem: Problem,
    logs: Floats,
    messages: Floats,
    log_marginals: Floats,
    bars: Floats,
    partition_bar: float,
    log_bars: Floats,
    message_bars: Floats,
    gradient: Floats,
    work: Work,
) -> None:
    """Add to the last three what the statistics' logs and Σ c_α log Z_α give them.

    `bars` belongs to `log_marginals`. Both are in the flat layout, or empty.
    """
    own = np.empty(len(work.terms))
    own_bars = np.empty(len(work.terms))
    for factor in range(len(problem.factors)):
        if _is_constant(problem, factor):
            gradient[problem.blocks.block_start[factor]] += partition_bar
            continue
        edge = edge_at(problem, factor, problem.layout.slot_start[factor + 1] - 1)
        log_z = _normalise(problem, edge, logs, messages, own, work)
        scale = 1 / problem.factors[factor]
        log_z_bar = problem.factors[factor] * partition_bar
        for column in range(edge.columns):
            own_bars[column] = 0.0

        for row in range(edge.rows):
            row_bar = 0.0
            if len(bars):
                _score_row(problem, edge, row, own, log_z, log_marginals, work)
                start, count = _columns_of(edge, row)
                exponentiate(work.terms, 0.0, work.terms, count)
                for k in range(count):
                    statistic = _statistic(edge, row, start + k)
                    bar = bars[statistic] * work.terms[k]
                    gradient[statistic] += scale * bar
                    own_bars[start + k] += bar
                    row_bar += bar
            work.cavity_bars[row] = row_bar
            log_z_bar -= row_bar

        at, node, states = slot_entries(problem.layout, edge.slot)
        for a in range(states):
            work.message_bars[a] = log_z_bar * work.message[a]
            bar = own_bars[a] + work.message_bars[a]
            log_bars[node + a] += bar
            if len(message_bars):
                message_bars[at + a] -= bar
        pull_back_message(problem, edge, work, gradient)
        scatter_cavities(problem.layout, edge, log_bars, message_bars, work)
