"""The order in which one sweep visits the factors. It depends on the graph alone.

A sweep first runs inwards along the branches that hang off the graph, then over the loopy core, then outwards
again, so a forest takes one sweep. The core is cut into parts that share no variable, for threads, and a seam
between them. Inside a part, factors go tile by tile to stay in cache, and colour by colour within a tile, so
that successive updates do not wait for each other.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from gradmethods.arrays import Integers, frozen
from gradmethods.compiled.jit import kernel
from gradmethods.compiled.threads import Span, part_count, run_spans
from gradmethods.memo import memoised
from gradmethods.model.graph import FactorGraph, Layout
from gradmethods.model.tables import slots_of

Steps: TypeAlias = NDArray[np.int32]
"""A row per update: the factor, its first variable and its last."""

_Result = TypeVar("_Result")

PREFETCH_DISTANCE = 12
_TILE_ENTRIES = 2**16
_COLOURS = 64
_ENTRIES_PER_CALL = 2**24  # kernels return to Python this often, so that Ctrl-C is seen


@dataclass(frozen=True)
class Schedule:
    steps: Steps
    phases: list[list[Span]]
    """Phases run one after the other; the spans of `steps` in one phase may run at once."""
    covering_phases: list[list[Span]]
    """The same without the outward pass, so that each factor comes once."""
    core_variables: int
    core_links: int
    """Σ (arity − 1) over the core. A forest on the core has fewer links than variables."""

    def sweep(self, update: Callable[..., _Result], *arguments: Any) -> list[_Result]:
        """Call `update(start, stop, steps, *arguments)` over a whole sweep."""
        return [r for phase in self.phases for r in run_spans(update, phase, self.steps, *arguments)]

    def visit(self, update: Callable[..., _Result], *arguments: Any) -> list[_Result]:
        """The same over each factor once, for kernels that add to the factor's variables."""
        return [r for phase in self.covering_phases for r in run_spans(update, phase, self.steps, *arguments)]


@memoised
def schedule(graph: FactorGraph) -> Schedule:
    layout = graph.layout
    branches, degree = _peel_branches(layout)
    core = np.delete(np.arange(graph.n_factors), branches)
    parts = part_count(graph.size)
    keys, part_of = _sort_keys(layout, core, parts, max(1, _TILE_ENTRIES * graph.n_variables // (graph.size + 1)))
    order = np.concatenate([branches, core[np.argsort(keys, kind="stable")], branches[::-1]])

    ends = np.append(layout.slot_variable, 0)  # a factor without variables may point past the last slot
    columns = order, ends[layout.slot_start[order]], ends[layout.slot_start[order + 1] - 1]
    steps = np.stack(columns, axis=1, dtype=np.int32, casting="unsafe")

    *bounds, core_end = (len(branches) + np.cumsum([0, *np.bincount(part_of, minlength=parts + 1)])).tolist()
    stride = max(1, _ENTRIES_PER_CALL * graph.n_factors // (graph.size + 1))

    def serial(start: int, stop: int) -> list[list[Span]]:
        return [[(at, min(at + stride, stop))] for at in range(start, stop, stride)]

    def phases_until(stop: int) -> list[list[Span]]:
        if parts == 1:
            return serial(0, stop)
        return [*serial(0, bounds[0]), list(itertools.pairwise(bounds)), *serial(bounds[-1], stop)]

    links = int(degree.sum()) - len(core)
    return Schedule(frozen(steps), phases_until(len(order)), phases_until(core_end), np.count_nonzero(degree), links)


@kernel
def _peel_branches(layout: Layout) -> tuple[Integers, Integers]:
    """Remove, while there is one, a factor that shares at most one variable with the rest.

    Returns those factors in the order of removal, and each variable's degree in what is left.
    """
    factors, variables = len(layout.table_start) - 1, len(layout.states)
    # Once a variable has one factor left, the sum of its factors' indices names that factor.
    degree, index_sum = np.zeros(variables, np.int64), np.zeros(variables, np.int64)
    for factor in range(factors):
        for slot in slots_of(layout, factor):
            degree[layout.slot_variable[slot]] += 1
            index_sum[layout.slot_variable[slot]] += factor
    shared, queue, queued = np.zeros(factors, np.int64), np.empty(factors, np.int64), 0
    for factor in range(factors):
        for slot in slots_of(layout, factor):
            shared[factor] += degree[layout.slot_variable[slot]] > 1
        if shared[factor] <= 1:
            queue[queued] = factor
            queued += 1
    peeled = 0
    while peeled < queued:
        for slot in slots_of(layout, queue[peeled]):
            variable = layout.slot_variable[slot]
            degree[variable] -= 1
            index_sum[variable] -= queue[peeled]
            if degree[variable] == 1:
                shared[index_sum[variable]] -= 1
                if shared[index_sum[variable]] == 1:
                    queue[queued] = index_sum[variable]
                    queued += 1
        peeled += 1
    return queue[:queued], degree


@kernel
def _sort_keys(layout: Layout, core: Integers, parts: int, tile_variables: int) -> tuple[Integers, Integers]:
    """Each core factor's (part, tile, colour) as one integer, and its part. The seam is the last part."""
    variables = len(layout.states)
    colours_at = np.zeros(variables, np.int64)
    keys, part_of = np.empty(len(core), np.int64), np.empty(len(core), np.int64)
    for k in range(len(core)):
        low, high, in_use, colour = variables, 0, 0, 0
        for slot in slots_of(layout, core[k]):
            variable = layout.slot_variable[slot]
            low, high, in_use = min(low, variable), max(high, variable), in_use | colours_at[variable]
        while colour < _COLOURS - 1 and in_use >> colour & 1:
            colour += 1
        for slot in slots_of(layout, core[k]):
            colours_at[layout.slot_variable[slot]] |= 1 << colour
        part = low * parts // variables
        part_of[k] = part if part == high * parts // variables else parts
        keys[k] = (part_of[k] * variables + low // tile_variables) * _COLOURS + colour
    return keys, part_of
