"""Any factor, seen from one of its slots as an edge.

The edge's *columns* are the states of that slot's variable. Its *rows* are the joint states of the
factor's other variables, in C order. So one matrix product serves every arity and every kind.
"""

from typing import NamedTuple

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.layout import FlatGraph, Layout, Structure, slot_entries, slots_of
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.runtime.simd import width
from gradmethods.backend.structure import OUTSIDE
from gradmethods.memo import memoised

LANES = width(4)
"""A lane is a state. Most variables have few, and would leave a wider vector empty."""

NO_MESSAGES = np.empty(0)
"""In place of a message vector, where the cavities are the beliefs themselves."""


class Problem(NamedTuple):
    """A model with its entropy."""

    layout: Layout
    blocks: Structure  # a dense table counts as one that a single factor shares
    theta: Floats  # only the factors' part is read
    unaries: Floats  # the variables' log-potentials, −inf at every impossible state
    factors: Floats  # c_α
    totals: Floats  # ĉ_i = c_i + Σ c_α

    @classmethod
    def of(
        cls, graph: FlatGraph, theta: Floats, unaries: Floats, factors: Floats, totals: Floats
    ) -> "Problem":
        return cls(graph.layout, _blocks(graph), *map(frozen, (theta, unaries, factors, totals)))


@memoised
def _blocks(graph: FlatGraph) -> Structure:
    return graph.structure or Structure(frozen(np.arange(graph.n_factors)), graph.block_start, 0)


class Edge(NamedTuple):
    factor: int
    slot: int
    first: int  # where the factor's statistics start in the flat layout
    rows: int
    columns: int
    inner: int  # the joint states of the later slots, which is a column's stride in the table
    reach: int  # the distances of a band that its variables' states can have, or 0 for a table


class Work(NamedTuple):
    """Room for one edge. A whole vector may be read or written at the last entry of each array."""

    weights: Floats  # a table, or a band and then the weight of all that lies beyond it
    loaded: Floats  # the first statistic and the c_α of the weights, and their peak in θ
    cavities: Floats  # by row: the sum of the other variables' cavities
    cavity_bars: Floats  # by row
    source: Floats  # by row: what the weights multiply
    source_bars: Floats  # by row
    product: Floats  # by column
    product_bars: Floats  # by column
    message: Floats  # by column
    message_bars: Floats  # by column
    terms: Floats  # by row or by column

    @classmethod
    def of(cls, problem: Problem) -> "Work":
        radius = problem.blocks.radius
        states = int(problem.layout.states.max(initial=1))
        longest = max(states, problem.layout.largest_table)
        block = radius + 1 if radius else np.diff(problem.blocks.block_start).max(initial=1)
        # A band's product reads one radius to either side.
        vectors = np.zeros((len(cls._fields) - 2, longest + 2 * radius + len(LANES)))
        by_state = (vector[radius:] for vector in vectors)
        return cls(np.zeros(block + len(LANES)), np.full(3, -1.0), *by_state)


@inline
def edge_at(problem: Problem, factor: int, slot: int) -> Edge:
    layout = problem.layout
    rows = inner = 1
    for other in slots_of(layout, factor):
        states = layout.states[layout.slot_variable[other]]
        if other != slot:
            rows *= states
        if other > slot:
            inner *= states
    columns = layout.states[layout.slot_variable[slot]]
    first = problem.blocks.block_start[problem.blocks.block[factor]]
    reach = min(problem.blocks.radius, max(rows, columns))
    return Edge(factor, slot, first, rows, columns, inner, reach)


@inline
def statistic_at(edge: Edge, row: int, column: int) -> int:
    """An entry's statistic, as an index into the flat layout, or `OUTSIDE`."""
    if edge.reach:
        distance = abs(row - column)
        return edge.first + distance if distance < edge.reach else OUTSIDE
    if edge.inner == 1:  # which spares a division
        return edge.first + row * edge.columns + column
    return edge.first + (row // edge.inner * edge.columns + column) * edge.inner + row % edge.inner


@inline
def gather_cavities(layout: Layout, edge: Edge, logs: Floats, messages: Floats, work: Work) -> None:
    """Set `work.cavities` to the sum of log μ_j − m_{α→j} over the other variables j."""
    work.cavities[0] = 0.0
    rows = 1
    for slot in slots_of(layout, edge.factor):
        if slot == edge.slot:
            continue
        at, node, states = slot_entries(layout, slot)
        cavity = view(work.terms, 0, states)
        for a in range(states):
            cavity[a] = view(logs, node, states)[a]
        if len(messages):
            for a in range(states):
                cavity[a] -= view(messages, at, states)[a]
        for row in range(rows - 1, -1, -1):  # backwards, so that it can grow in place
            earlier = work.cavities[row]
            for a in range(states):
                view(work.cavities, row * states, states)[a] = earlier + cavity[a]
        rows *= states


@inline
def scatter_cavities(
    layout: Layout, edge: Edge, log_bars: Floats, message_bars: Floats, work: Work
) -> None:
    """The transpose of `gather_cavities`. It adds to both bars, and uses up `work.cavity_bars`."""
    rows = edge.rows
    for slot in range(
        layout.slot_start[edge.factor + 1] - 1, layout.slot_start[edge.factor] - 1, -1
    ):
        if slot == edge.slot:
            continue
        at, node, states = slot_entries(layout, slot)
        rows //= states
        for row in range(rows):
            bars = view(work.cavity_bars, row * states, states)
            total = 0.0
            for a in range(states):
                total += bars[a]
                view(log_bars, node, states)[a] += bars[a]
            if len(message_bars):
                for a in range(states):
                    view(message_bars, at, states)[a] -= bars[a]
            work.cavity_bars[row] = total
