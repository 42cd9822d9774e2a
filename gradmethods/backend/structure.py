"""Edges that have no dense table of their own, and the linear map between the two forms.

Each entry (a, b) of such an edge's table belongs to at most one *statistic*. With A the matrix of
zeros and ones that says which, the dense log-potentials are Aθ, and the statistics' expectations
are Aᵀ times the dense marginals.
"""

import math

import numpy as np

from gradmethods.arrays import Floats, Integers, frozen
from gradmethods.backend.layout import FlatGraph, Layout, Structure
from gradmethods.backend.runtime import buffers
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.memo import memoised

OUTSIDE = -1
"""In place of a statistic, for an entry beyond the band. Its log-potential is 0."""


@inline
def statistic_of(structure: Structure, factor: int, a: int, b: int, columns: int) -> int:
    """The statistic of an edge's entry (a, b), as an index into the flat layout, or `OUTSIDE`."""
    first = structure.block_start[structure.block[factor]]
    if not structure.radius:
        return int(first + a * columns + b)
    distance = abs(a - b)
    return int(first + distance) if distance < structure.radius else OUTSIDE


@inline
def edge_shape(layout: Layout, factor: int) -> tuple[int, int]:
    """The states of an edge's first variable, and of its second."""
    first = layout.slot_variable[2 * factor]
    second = layout.slot_variable[2 * factor + 1]
    return layout.states[first], layout.states[second]


@memoised
def block_uses(graph: FlatGraph) -> Integers:
    """How many factors have each block of the flat layout. Only a shared table can have several."""
    if not graph.structure:
        return frozen(np.ones(graph.n_factors, np.int64))
    return frozen(np.bincount(graph.structure.block, minlength=len(graph.block_start) - 1))


@memoised
def contraction_norm(graph: FlatGraph) -> float:
    """A bound on ‖A‖: the root of the most entries that one statistic has."""
    if not graph.structure:
        return 1.0
    if graph.structure.radius:
        return math.sqrt(2 * graph.cardinalities.max(initial=1))
    return math.sqrt(block_uses(graph).max(initial=1))


def expand(graph: FlatGraph, dense: FlatGraph, vector: Floats) -> Floats:
    """A·vector, in the layout of `dense`: the same graph with a table for each factor."""
    expanded = buffers.empty(dense.size)
    expanded[: graph.node_size] = vector[: graph.node_size]
    parts = spans(graph.n_factors, dense.size)
    run_spans(_expand, parts, dense.layout, graph.structure, frozen(vector), expanded)
    return expanded


def contract(graph: FlatGraph, dense: FlatGraph, vector: Floats) -> Floats:
    """Aᵀ·vector, for a vector in the layout of `dense`."""
    contracted = np.zeros(graph.size)
    contracted[: graph.node_size] = vector[: graph.node_size]
    assert graph.structure is not None
    _contract(dense.layout, graph.structure, frozen(vector), contracted)
    return contracted


@kernel
def _expand(
    start: int, stop: int, dense: Layout, structure: Structure, vector: Floats, expanded: Floats
) -> None:
    for factor in range(start, stop):
        rows, columns = edge_shape(dense, factor)
        for a in range(rows):
            row = dense.table_start[factor] + a * columns
            for b in range(columns):
                statistic = statistic_of(structure, factor, a, b, columns)
                expanded[row + b] = 0.0 if statistic == OUTSIDE else vector[statistic]


@kernel
def _contract(dense: Layout, structure: Structure, vector: Floats, contracted: Floats) -> None:
    for factor in range(len(structure.block)):
        rows, columns = edge_shape(dense, factor)
        for a in range(rows):
            row = dense.table_start[factor] + a * columns
            for b in range(columns):
                statistic = statistic_of(structure, factor, a, b, columns)
                if statistic != OUTSIDE:
                    contracted[statistic] += vector[row + b]
