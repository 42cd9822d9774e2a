"""Finds tied states, and variables that their factors' correlations could make critical."""

import math

import numpy as np

from gradmethods.arrays import Booleans, Floats, Integers
from gradmethods.backend.layout import (
    FlatGraph,
    Incidence,
    Layout,
    incidence,
    slot_entries,
    slots_of,
    table_of,
)
from gradmethods.backend.log_sums import NEGLIGIBLE
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.simd import SINGLE
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.tables import outer, shape_of

_RANKING_COST = 4  # of an entry, over that of copying one


def find_ties(graph: FlatGraph, marginals: Floats, closeness: float) -> Booleans:
    """Whether two of a variable's three likeliest states are within the ratio 1 + `closeness`."""
    is_tied = np.empty(graph.n_variables, bool)
    parts = spans(graph.n_variables, _RANKING_COST * graph.node_size)
    run_spans(_find_ties, parts, graph.layout.variable_start, marginals, closeness, is_tied)
    return is_tied


def any_load_reaches(
    limits: Floats,
    graph: FlatGraph,
    suspects: Integers,
    rho: Floats,
    marginals: Floats,
    is_tied: Booleans,
    least_locked: float,
) -> bool:
    """Whether Σ ρ_α σ_α / (1 + σ_α) at one of the `suspects` reaches its entry of `limits`.

    The sum is over the factors that join two tied variables, and those whose correlation σ_α is at
    least `least_locked`.
    """
    parts = spans(len(suspects), len(suspects) * graph.size // graph.n_variables)
    structure = graph.layout, incidence(graph)
    values = rho, marginals, is_tied, least_locked, limits
    return any(run_spans(_any_load_reaches, parts, suspects, *structure, *values))


@kernel
def _find_ties(
    start: int, stop: int, starts: Integers, marginals: Floats, closeness: float, is_tied: Booleans
) -> None:
    for variable in range(np.uint64(start), np.uint64(stop)):
        first = second = third = 0.0
        for at in range(np.uint64(starts[variable]), np.uint64(starts[variable + np.uint64(1)])):
            third = max(third, min(second, marginals[at]))
            second = max(second, min(first, marginals[at]))
            first = max(first, marginals[at])
        is_tied[variable] = (
            first - second < closeness * second or second - third < closeness * third
        )


@inline
def _correlation(
    layout: Layout, factor: int, marginals: Floats, inverses: Floats, table: Floats
) -> float:
    """An upper bound on σ_α, from the ratios r = μ_α / Π μ_i.

    σ² is at most χ² = E[r] − 1. On an edge it is also at most 1 less the mass that all the
    conditionals share, Σ_a μ(a) min_b r(a, b) (Dobrushin).
    """
    shape = shape_of(layout, factor)
    arity = len(shape) - 1
    for slot in slots_of(layout, factor):
        message, node, states = slot_entries(layout, slot)
        for a in range(states):
            mass = marginals[node + a]
            inverses[message - shape[0] + a] = 1 / mass if mass > NEGLIGIBLE else 0.0
    outer(shape, arity, inverses, table, False, SINGLE)

    start, size = table_of(layout, factor)
    _, node, rows = slot_entries(layout, layout.slot_start[factor])
    mean_ratio = 0.0
    overlap = 0.0
    for row in range(rows):
        least_ratio = 1.0
        for entry in range(row * size // rows, (row + 1) * size // rows):
            if 0 < table[entry] < math.inf:
                ratio = marginals[start + entry] * table[entry]
                mean_ratio += marginals[start + entry] * ratio
                least_ratio = min(least_ratio, ratio)
        overlap += marginals[node + row] * least_ratio
    by_chi_squared = math.sqrt(2 * (arity - 1) / arity * max(mean_ratio - 1, 0.0))
    by_overlap = math.sqrt(max(1 - overlap, 0.0)) if arity == 2 else float(arity - 1)
    return min(by_chi_squared, by_overlap)


@inline
def _joins_ties(layout: Layout, factor: int, variable: int, is_tied: Booleans) -> bool:
    for slot in slots_of(layout, factor):
        other = layout.slot_variable[slot]
        if other != variable and is_tied[other] and is_tied[variable]:
            return True
    return False


@inline
def _most_load(layout: Layout, factor: int, rho: Floats) -> float:
    """The load that a factor puts on each of its variables where it locks them all together."""
    arity = len(slots_of(layout, factor))
    return float(rho[factor] * (arity - 1) / arity)


@kernel
def _any_load_reaches(
    start: int,
    stop: int,
    suspects: Integers,
    layout: Layout,
    incident: Incidence,
    rho: Floats,
    marginals: Floats,
    is_tied: Booleans,
    least_locked: float,
    limits: Floats,
) -> float:
    """1 for yes and 0 for no, since a shared kernel returns floats."""
    inverses = np.empty(layout.widest_factor)
    table = np.empty(layout.largest_table)
    may_lock = least_locked < math.inf
    for variable in suspects[start:stop]:
        # Start from the most that the load could be, and read tables only while it stays that high.
        slots = incident.slots[incident.start[variable] : incident.start[variable + 1]]
        limit = limits[variable]
        load = 0.0
        for slot in slots:
            factor = incident.slot_factor[slot]
            if may_lock or _joins_ties(layout, factor, variable, is_tied):
                load += _most_load(layout, factor, rho)
        for slot in slots:
            factor = incident.slot_factor[slot]
            joins_ties = _joins_ties(layout, factor, variable, is_tied)
            if load >= limit and (may_lock or joins_ties):
                load -= _most_load(layout, factor, rho)
                correlation = _correlation(layout, factor, marginals, inverses, table)
                if joins_ties or correlation >= least_locked:
                    load += rho[factor] * correlation / (1 + correlation)
        if load >= limit:
            return 1.0
    return 0.0
