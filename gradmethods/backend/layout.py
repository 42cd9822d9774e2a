"""A factor graph as kernels see it: a few integer arrays, and the ways to index them.

A *slot* is one variable's place in one factor's scope. The *flat layout* holds each variable's
states and then each factor's table. A *message vector* has an entry for each slot and state.

On a graph with a `Structure`, every table is empty, and blocks of statistics follow the states.
"""

from typing import Any, NamedTuple

import numpy as np

from gradmethods.arrays import Floats, Integers, expand_blocks, frozen, offsets_of
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.simd import Width
from gradmethods.memo import Memoising, memoised


class Layout(NamedTuple):
    states: Integers  # by variable
    variable_start: Integers  # by variable, into the flat layout
    table_start: Integers  # by factor, into the flat layout
    slot_start: Integers  # by factor, into the slots
    slot_variable: Integers  # by slot
    message_start: Integers  # by slot, into a message vector
    largest_table: int
    widest_factor: int  # the most entries that one factor has in a message vector

    @classmethod
    def of(
        cls, states: Integers, slot_start: Integers, slot_variable: Integers, table_sizes: Floats
    ) -> "Layout":
        variable_start = offsets_of(states)
        message_start = offsets_of(states[slot_variable])
        return cls(
            states=states,
            variable_start=variable_start,
            table_start=offsets_of(table_sizes, variable_start[-1]),
            slot_start=slot_start,
            slot_variable=slot_variable,
            message_start=message_start,
            largest_table=int(table_sizes.max(initial=1)),
            widest_factor=int(np.diff(message_start[slot_start]).max(initial=0)),
        )


class Structure(NamedTuple):
    """Where the statistics lie, on a graph of edges that have no dense tables of their own."""

    block: Integers  # by factor: its band, or the table that it shares
    block_start: Integers  # by block, into the flat layout
    radius: int  # of the bands, or 0 where the blocks are shared tables


class FlatGraph(Memoising):
    """A layout with its sizes. All that the backend derives from a graph is kept with it.

    `block_start` has the starts of the blocks that follow the variables: tables, or statistics.
    `sweep_size` is the work of a pass over the factors, in entries.
    """

    def __init__(self, layout: Layout, structure: Structure | None = None) -> None:
        super().__init__()
        self.layout = layout
        self.structure = structure
        self.block_start = structure.block_start if structure else layout.table_start
        self.cardinalities = layout.states
        """The number of states of each variable."""
        self.n_variables = len(layout.states)
        """The number of variables."""
        self.n_factors = len(layout.table_start) - 1
        """The number of factors."""
        self.size = int(self.block_start[-1])
        """The length of a vector in the flat layout."""
        self.node_size = int(layout.variable_start[-1])
        """How many entries, at the start of the flat layout, belong to variables."""
        self.message_size = int(layout.message_start[-1])
        """The length of a vector that has an entry for each factor, variable and state."""
        self.sweep_size = self.size + (2 * self.message_size if structure else 0)
        self.states = _common_value(layout.states)
        """The cardinality that all variables share, or None."""
        self.arity = _common_value(np.diff(layout.slot_start))
        """The arity that all factors share, or None."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for array in self._arrays():
            array.setflags(write=False)

    def _arrays(self) -> list[Integers]:
        fields = (*self.layout, *(self.structure or ()))
        return [field for field in fields if isinstance(field, np.ndarray)]


def _common_value(values: Integers) -> int | None:
    if len(values) and values.min() == values.max():
        return int(values[0])
    return None


class Incidence(NamedTuple):
    """The graph from the variables' side."""

    start: Integers  # by variable, into `slots`
    slots: Integers
    slot_factor: Integers  # by slot


@memoised
def incidence(graph: FlatGraph) -> Incidence:
    members = graph.layout.slot_variable
    arities = np.diff(graph.layout.slot_start)
    return Incidence(
        start=offsets_of(np.bincount(members, minlength=graph.n_variables)),
        slots=frozen(np.argsort(members, kind="stable")),
        slot_factor=frozen(np.repeat(np.arange(graph.n_factors), arities)),
    )


@memoised
def node_entries(graph: FlatGraph) -> Integers:
    """For each entry of a message vector, that of its variable and state in the flat layout."""
    layout = graph.layout
    return expand_blocks(layout.variable_start[layout.slot_variable], np.diff(layout.message_start))


@kernel
def measure_tables(
    states: Integers, slot_start: Integers, slot_variable: Integers
) -> tuple[Floats, int]:
    """Table sizes, in floats so as not to overflow, and the first slot with a bad variable or −1.

    A variable is bad where it does not exist, or is in its scope twice.
    """
    sizes = np.ones(len(slot_start) - 1)
    last_seen_in = np.full(len(states), -1)
    for factor in range(len(sizes)):
        for slot in range(slot_start[factor], slot_start[factor + 1]):
            variable = slot_variable[slot]
            if not 0 <= variable < len(states) or last_seen_in[variable] == factor:
                return sizes, slot
            last_seen_in[variable] = factor
            sizes[factor] *= states[variable]
    return sizes, -1


@inline
def variable_rows(starts: Integers, variable: int, lanes: Width) -> tuple[int, int]:
    """A variable's first row of that width, and its rows. A width above 1 is each one's size."""
    if len(lanes) > 1:  # a constant, so the compiler removes the loops over these rows
        return variable, 1
    return starts[variable], starts[variable + 1] - starts[variable]


@inline
def slots_of(layout: Layout, factor: int) -> range:
    return range(layout.slot_start[factor], layout.slot_start[factor + 1])


@inline
def table_of(layout: Layout, factor: int) -> tuple[int, int]:
    """Where the table starts in the flat layout, and its size."""
    start = layout.table_start[factor]
    return start, layout.table_start[factor + 1] - start


@inline
def messages_of(layout: Layout, factor: int) -> tuple[int, int]:
    """Where the factor's slots start in a message vector, and how many entries they have."""
    start = layout.message_start[layout.slot_start[factor]]
    return start, layout.message_start[layout.slot_start[factor + 1]] - start


@inline
def slot_entries(layout: Layout, slot: int) -> tuple[int, int, int]:
    """Where the slot starts in a message vector, where its variable starts, and its states."""
    variable = layout.slot_variable[slot]
    return layout.message_start[slot], layout.variable_start[variable], layout.states[variable]


@inline
def advance(layout: Layout, factor: int, configuration: Integers) -> None:
    """Step `configuration`, one state per slot, to the table's next entry. Wraps round to zeros."""
    first = layout.slot_start[factor]
    for position in range(layout.slot_start[factor + 1] - first - 1, -1, -1):
        configuration[position] += 1
        if configuration[position] < layout.states[layout.slot_variable[first + position]]:
            return
        configuration[position] = 0
