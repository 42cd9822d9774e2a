"""Passes over each variable's block of states, and over plain vectors of logs."""

import math

from gradmethods.arrays import Floats, Integers, frozen
from gradmethods.backend.layout import FlatGraph, variable_rows
from gradmethods.backend.log_sums import normalise_logs
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import buffers, simd
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.runtime.rows import get_row, set_row
from gradmethods.backend.runtime.simd import Width
from gradmethods.backend.runtime.threads import Spans, run_spans, spans
from gradmethods.backend.runtime.vector_math import exp_range

# What an entry costs, over the cost of copying one. It decides how many threads are worth using.
_VECTOR_EXP_COST = 2
_DIVISION_COST = 4
_SCALAR_EXP_COST = 16


def exponentials(logs: Floats, out: Floats | None = None) -> Floats:
    result = buffers.empty(len(logs)) if out is None else out
    run_spans(_exponentiate, spans(len(logs), _VECTOR_EXP_COST * len(logs)), frozen(logs), result)
    return result


def normalise(graph: FlatGraph, logs: Floats) -> None:
    """Turn each variable's entries into log-probabilities, in place."""
    parts = spans(graph.n_variables, _SCALAR_EXP_COST * graph.node_size)
    run_spans(_normalise_logs, parts, graph.layout.variable_start, logs)


def normalise_masses(graph: FlatGraph, masses: Floats) -> None:
    """Scale each variable's entries to a sum of 1, in place."""
    starts = graph.layout.variable_start
    run_spans(_normalise_masses, _spans(graph), starts, masses, plan(graph).block_lanes)


def softmax(graph: FlatGraph, logs: Floats, masses: Floats) -> float:
    """Set `masses`. Returns the lowest finite log, measured from the highest of its variable."""
    starts = graph.layout.variable_start
    lanes = plan(graph).block_lanes
    return min(run_spans(_softmax, _spans(graph), starts, frozen(logs), masses, lanes))


def _spans(graph: FlatGraph) -> Spans:
    return spans(graph.n_variables, _DIVISION_COST * graph.node_size)


@kernel
def _exponentiate(start: int, stop: int, logs: Floats, out: Floats) -> None:
    exp_range(logs, 1.0, out, start, stop)


@kernel
def _normalise_logs(start: int, stop: int, starts: Integers, logs: Floats) -> None:
    for variable in range(start, stop):
        normalise_logs(logs, starts[variable], starts[variable + 1] - starts[variable])


@kernel
def _normalise_masses(
    start: int, stop: int, starts: Integers, masses: Floats, lanes: Width
) -> None:
    for variable in range(start, stop):
        first, count = variable_rows(starts, variable, lanes)
        sums = get_row(masses, first, lanes)
        for k in range(1, count):
            sums += get_row(masses, first + k, lanes)
        total = simd.total(sums)
        for k in range(count):
            set_row(masses, first + k, get_row(masses, first + k, lanes) / total, lanes)


@kernel
def _softmax(
    start: int, stop: int, starts: Integers, logs: Floats, masses: Floats, lanes: Width
) -> float:
    lowest = simd.fill(0.0, lanes)
    for variable in range(start, stop):
        first, count = variable_rows(starts, variable, lanes)
        peaks = get_row(logs, first, lanes)
        for k in range(1, count):
            peaks = simd.maximum(peaks, get_row(logs, first + k, lanes))
        peak = simd.largest(peaks)
        for k in range(count):
            shifted = get_row(logs, first + k, lanes) - peak
            lowest = simd.minimum(lowest, simd.if_above(shifted, -math.inf, shifted, 0.0))
            set_row(masses, first + k, shifted, lanes)
    exp_range(masses, 1.0, masses, starts[start], starts[stop])
    _normalise_masses(start, stop, starts, masses, lanes)
    return float(simd.smallest(lowest))
