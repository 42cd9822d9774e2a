"""The order in which one sweep visits the factors. It depends on the graph alone.

A sweep first runs inwards along the branches that hang off the graph, then over the loopy core,
and then outwards again. So a forest takes one sweep.

For threads, the variables are cut into parts. Round 0 of the core has the factors inside each
part, and round d those between the parts p and p xor d. So no two groups of a round share a
variable. Factors over more than two parts come last.

Inside a group, the factors go tile by tile, to stay in cache. Inside a tile they go by shape and
then by colour, so that successive updates can share SIMD lanes and do not wait for each other.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gradmethods.arrays import Indices, Integers, frozen, offsets_of
from gradmethods.backend.layout import FlatGraph, Layout, slots_of
from gradmethods.backend.ordering import peel_branches, sort_keys
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.threads import Spans, as_spans, part_count, run_spans
from gradmethods.memo import memoised

_Result = TypeVar("_Result")

Steps: TypeAlias = Indices
"""A row for each update, with the four columns below."""

FACTOR, FIRST_VARIABLE, LAST_VARIABLE, REST_OF_BATCH = range(4)

MAX_BATCH = 16
"""The most factors in a batch: as many float32 as the widest vectors hold."""

PREFETCH_DISTANCE = 12
"""So many edges take about as long as a load from memory."""

_TILE_ENTRIES = 2**16  # half a megabyte, which stays in a core's own cache
_MIN_TILE_VARIABLES = 256  # or a tile's colours would not fill the batches
_ENTRIES_PER_ROUND = 20_000  # a smaller round does not repay sharing it among threads
_ENTRIES_PER_CALL = 2**24  # kernels return to Python this often, so that Ctrl-C is seen


class Core(NamedTuple):
    """The size of what is left of a graph without its branches."""

    variables: int
    links: int
    """Σ (arity − 1). A forest has fewer links than variables."""


@dataclass(frozen=True)
class Schedule:
    steps: Steps
    phases: list[Spans]
    """Phases run one after the other. The spans of `steps` in one phase may run at once."""
    covering_phases: list[Spans]
    """The same without the outward pass, so that each factor comes once."""
    core: Core

    def visit(self, update: Callable[..., _Result], *arguments: Any) -> list[_Result]:
        """Call `update(start, stop, steps, *arguments)` over each factor once."""
        results = []
        for phase in self.covering_phases:
            results += run_spans(update, phase, self.steps, *arguments)
        return results

    def batch_starts(self, phases: list[Spans], max_factors: int) -> Integers:
        """The first step of each batch, and then where the last ends. None crosses a span's end."""
        bounds = np.unique(np.concatenate([[0], *(phase.ravel() for phase in phases)]))
        return _batch_starts(self.steps, bounds, max_factors)


def in_batches(phases: list[Spans], first_step: Integers) -> list[Spans]:
    """The same phases, counted in batches and not in steps."""
    return [frozen(np.searchsorted(first_step, phase)) for phase in phases]


@memoised
def schedule(graph: FlatGraph) -> Schedule:
    levels, core_degrees = peel_branches(graph.layout)
    parts = part_count(graph.sweep_size)
    tile_variables = _TILE_ENTRIES * graph.n_variables // (graph.sweep_size + 1)
    tile_variables = max(tile_variables, _MIN_TILE_VARIABLES)
    groups, tiles, classes = sort_keys(graph.layout, parts, tile_variables)

    branches = np.flatnonzero(levels)
    branches = branches[np.lexsort((classes[branches], levels[branches]))]
    core = np.flatnonzero(levels == 0)
    core = core[np.lexsort((classes[core], tiles[core]))]
    order = np.concatenate([branches, core, branches[::-1]])

    group_sizes = np.bincount(groups[core], minlength=parts * parts + 1)
    group_starts = offsets_of(group_sizes, len(branches)).tolist()
    rounds = [group_starts[first : first + parts + 1] for first in range(0, parts * parts, parts)]
    entries_per_step = (graph.sweep_size + 1) / (graph.n_factors + 1)
    return Schedule(
        steps=frozen(_list_steps(graph.layout, order)),
        phases=_phases(rounds, len(order), entries_per_step),
        covering_phases=_phases(rounds, graph.n_factors, entries_per_step),
        core=Core(int(np.count_nonzero(core_degrees)), int(core_degrees.sum()) - len(core)),
    )


def loopy_core(graph: FlatGraph) -> Core:
    return schedule(graph).core


def _phases(rounds: list[list[int]], stop: int, entries_per_step: float) -> list[Spans]:
    """Shares out each round that is large enough, and joins the rest into serial stretches.

    A round is the first step of each of its groups, and then where the last one ends.
    """
    stride = math.ceil(_ENTRIES_PER_CALL / entries_per_step)

    def serial(start: int, end: int) -> list[Spans]:
        return [as_spans([(at, min(at + stride, end))]) for at in range(start, end, stride)]

    phases = []
    done = 0
    for bounds in rounds:
        is_large = (bounds[-1] - bounds[0]) * entries_per_step > _ENTRIES_PER_ROUND
        if len(rounds) > 1 and is_large:
            phases += serial(done, bounds[0])
            phases.append(as_spans((a, b) for a, b in itertools.pairwise(bounds) if a < b))
            done = bounds[-1]
    return phases + serial(done, stop)


@inline
def _can_join(layout: Layout, factor: int, leader: int, last_used: Integers, first: int) -> bool:
    """Whether it has the leader's shape, and no variable that a step from `first` on has used."""
    slots = slots_of(layout, factor)
    if len(slots) != len(slots_of(layout, leader)):
        return False
    for slot in slots:
        variable = layout.slot_variable[slot]
        counterpart = layout.slot_variable[slot - slots.start + layout.slot_start[leader]]
        if last_used[variable] >= first or layout.states[variable] != layout.states[counterpart]:
            return False
    return True


@kernel
def _list_steps(layout: Layout, order: Integers) -> Steps:
    steps = np.zeros((len(order), 4), np.int32)
    last_used = np.full(len(layout.states), -1)  # by variable: a step
    first = 0  # of the batch that is being filled
    for step in range(len(order)):
        factor = order[step]
        is_full = step - first == MAX_BATCH
        if is_full or not _can_join(layout, factor, order[first], last_used, first):
            first = step
        steps[step, FACTOR] = factor
        for slot in slots_of(layout, factor):
            last_used[layout.slot_variable[slot]] = step
            steps[step, FIRST_VARIABLE] = layout.slot_variable[layout.slot_start[factor]]
            steps[step, LAST_VARIABLE] = layout.slot_variable[slot]
        for member in range(first, step + 1):
            steps[member, REST_OF_BATCH] += 1
    return steps


@kernel
def _batch_starts(steps: Steps, bounds: Integers, max_factors: int) -> Integers:
    starts = np.empty(bounds[-1] + 1, np.int64)
    count = 0
    step = 0
    for bound in bounds:
        while step < bound:
            starts[count] = step
            count += 1
            step = min(step + steps[step, REST_OF_BATCH], step + max_factors, bound)
    starts[count] = step
    return starts[: count + 1]
