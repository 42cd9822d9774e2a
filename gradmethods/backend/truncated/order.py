"""The order of the updates in a truncated sweep. Trained weights depend on it, so it is fixed.

A sweep goes through forests that partition the factors. Each tree is rooted at its last variable.
Messages go inwards to the roots and then back outwards, so a sweep updates each message once.
"""

from collections.abc import Iterator

import numpy as np

from gradmethods.arrays import Booleans, Integers, frozen
from gradmethods.backend.forests import grow_forest
from gradmethods.backend.layout import FlatGraph, Incidence, Layout, incidence, slots_of
from gradmethods.backend.runtime.jit import kernel
from gradmethods.memo import memoised


@memoised
def update_order(graph: FlatGraph) -> Integers:
    """Every slot once, in the order in which a sweep updates the messages to them."""
    incident = incidence(graph)
    passes = [_there_and_back(graph.layout, incident, forest) for forest in _forests(graph)]
    return frozen(np.concatenate([np.empty(0, np.int64), *passes]))


@memoised
def grid_shape(graph: FlatGraph) -> tuple[int, int] | None:
    """The height and the width, if the scopes are exactly those of `FactorGraph.grid`."""
    if graph.arity != 2:
        return None
    pairs = graph.layout.slot_variable.reshape(-1, 2)
    width = int(pairs[-1, 1] - pairs[-1, 0])  # the last edge is vertical, or this is a chain
    if width < 1 or graph.n_variables % width:
        return None
    index = np.arange(graph.n_variables).reshape(-1, width)
    firsts = np.append(index[:, :-1], index[:-1])
    seconds = np.append(index[:, 1:], index[1:])
    if np.array_equal(pairs[:, 0], firsts) and np.array_equal(pairs[:, 1], seconds):
        return len(index), width
    return None


def _forests(graph: FlatGraph) -> Iterator[Booleans]:
    """A grid's rows and then its columns. Elsewhere, each factor that closes no cycle, in turn."""
    shape = grid_shape(graph)
    if shape:
        height, width = shape
        is_horizontal = np.arange(graph.n_factors) < height * (width - 1)
        yield is_horizontal
        yield ~is_horizontal
        return
    is_left = np.ones(graph.n_factors, np.bool_)
    while is_left.any():
        left_first = np.argsort(~is_left, kind="stable")
        forest = grow_forest(graph.layout, left_first) & is_left
        yield forest
        is_left &= ~forest


@kernel
def _there_and_back(layout: Layout, incident: Incidence, is_in_forest: Booleans) -> Integers:
    """The forest's slots: those that face a root, leaves first, and then the others, root first."""
    inward = np.empty(len(is_in_forest), np.int64)
    outward = np.empty(len(layout.slot_variable), np.int64)
    n_inward = n_outward = 0
    is_waiting = is_in_forest.copy()
    stack = np.empty(len(layout.states), np.int64)
    for root in range(len(layout.states) - 1, -1, -1):
        stack[0] = root
        height = 1
        while height:
            height -= 1
            parent = stack[height]
            for slot in incident.slots[incident.start[parent] : incident.start[parent + 1]]:
                factor = incident.slot_factor[slot]
                if not is_waiting[factor]:
                    continue
                is_waiting[factor] = False
                inward[n_inward] = slot
                n_inward += 1
                for child in slots_of(layout, factor):
                    if child != slot:
                        outward[n_outward] = child
                        n_outward += 1
                        stack[height] = layout.slot_variable[child]
                        height += 1

    order = np.empty(n_inward + n_outward, np.int64)
    for k in range(n_inward):
        order[k] = inward[n_inward - 1 - k]
    for k in range(n_outward):
        order[n_inward + k] = outward[k]
    return order
