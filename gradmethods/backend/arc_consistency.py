"""Constraint propagation over the hard zeros of the tables."""

import math

import numpy as np

from gradmethods.arrays import Booleans, Floats
from gradmethods.backend.layout import (
    FlatGraph,
    Incidence,
    Layout,
    Structure,
    incidence,
    slot_entries,
    slots_of,
    table_of,
)
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.runtime.simd import SINGLE
from gradmethods.backend.structure import statistic_of
from gradmethods.backend.tables import outer, row_count, shape_of, sum_onto_slots


def enforce_arc_consistency(graph: FlatGraph, theta: Floats, possible: Floats) -> int:
    """Set `possible` from 1 to 0 at each state that some factor cannot complete.

    Returns a factor that is left without any entry, or −1.
    """
    has_zero = _has_hard_zero(graph, theta)
    return _propagate(graph.layout, graph.structure, incidence(graph), has_zero, theta, possible)


def zero_between_possible_states(graph: FlatGraph, theta: Floats, possible: Floats) -> int:
    """A band's or a shared table's −inf that some edge has between two possible states, or −1."""
    assert graph.structure is not None
    has_zero = _has_hard_zero(graph, theta)
    return _first_conflict(graph.layout, graph.structure, has_zero, theta, possible)


def _has_hard_zero(graph: FlatGraph, theta: Floats) -> Booleans:
    """By factor. The others rule nothing out."""
    by_block = np.logical_or.reduceat(theta == -math.inf, graph.block_start[:-1])
    return np.asarray(by_block[graph.structure.block] if graph.structure else by_block)


@inline
def _count_supports(
    layout: Layout, factor: int, theta: Floats, possible: Floats, table: Floats, supports: Floats
) -> float:
    """For each slot and state, the allowed entries of the table that have it. Returns them all."""
    for slot in slots_of(layout, factor):
        message, node, states = slot_entries(layout, slot)
        for a in range(states):
            supports[message + a] = possible[node + a]
    shape = shape_of(layout, factor)
    own = view(supports, shape[0], row_count(shape))
    outer(shape, len(shape) - 1, own, table, False, SINGLE)
    start, size = table_of(layout, factor)
    for entry in range(size):
        if theta[start + entry] == -math.inf:
            table[entry] = 0.0
    return float(sum_onto_slots(shape, table, own, table, False, SINGLE)[0])


@inline
def _count_edge_supports(
    layout: Layout,
    structure: Structure,
    factor: int,
    theta: Floats,
    possible: Floats,
    supports: Floats,
) -> tuple[float, int]:
    """`_count_supports` for an edge without a table: all possible pairs, less the forbidden ones.

    It also returns the statistic that forbids one of those pairs, or −1.
    """
    first_message, first_node, rows = slot_entries(layout, 2 * factor)
    second_message, second_node, columns = slot_entries(layout, 2 * factor + 1)
    possible_rows = _sum(possible, first_node, rows)
    possible_columns = _sum(possible, second_node, columns)
    for b in range(columns):
        supports[second_message + b] = possible[second_node + b] * possible_rows

    reach = structure.radius if structure.radius else max(rows, columns)
    conflict = -1
    for a in range(rows):
        supports[first_message + a] = possible[first_node + a] * possible_columns
        if not possible[first_node + a]:
            continue
        for b in range(max(a - reach + 1, 0), min(a + reach, columns)):
            statistic = statistic_of(structure, factor, a, b, columns)
            if possible[second_node + b] and theta[statistic] == -math.inf:
                supports[first_message + a] -= 1
                supports[second_message + b] -= 1
                conflict = statistic
    return _sum(supports, first_message, rows), conflict


@inline
def _sum(values: Floats, start: int, count: int) -> float:
    total = 0.0
    for at in range(start, start + count):
        total += values[at]
    return total


@kernel
def _first_conflict(
    layout: Layout, structure: Structure, has_zero: Booleans, theta: Floats, possible: Floats
) -> int:
    supports = np.empty(layout.message_start[-1])
    for factor in range(len(has_zero)):
        if has_zero[factor]:
            _, conflict = _count_edge_supports(layout, structure, factor, theta, possible, supports)
            if conflict >= 0:
                return conflict
    return -1


@kernel
def _propagate(
    layout: Layout,
    structure: Structure | None,
    incident: Incidence,
    has_zero: Booleans,
    theta: Floats,
    possible: Floats,
) -> int:
    stack = np.empty(len(has_zero), np.int64)
    waiting = 0
    for factor in range(len(has_zero)):
        if has_zero[factor]:
            stack[waiting] = factor
            waiting += 1
    is_waiting = has_zero.copy()
    table = np.empty(layout.largest_table)
    supports = np.empty(layout.message_start[-1])
    while waiting:
        waiting -= 1
        factor = stack[waiting]
        if structure is None:
            allowed = _count_supports(layout, factor, theta, possible, table, supports)
        else:
            allowed, _ = _count_edge_supports(layout, structure, factor, theta, possible, supports)
        if allowed == 0:
            return int(factor)
        for slot in slots_of(layout, factor):
            message, node, states = slot_entries(layout, slot)
            variable = layout.slot_variable[slot]
            for a in range(states):
                if supports[message + a] or not possible[node + a]:
                    continue
                possible[node + a] = 0.0
                for k in range(incident.start[variable], incident.start[variable + 1]):
                    neighbour = incident.slot_factor[incident.slots[k]]
                    if has_zero[neighbour] and not is_waiting[neighbour]:
                        is_waiting[neighbour] = True
                        stack[waiting] = neighbour
                        waiting += 1
        is_waiting[factor] = False
    return -1
