"""Message passing in logs, one message at a time, on any graph and any kind of factor.

The state is a message vector of finite logs. A sweep records each update's cavities. Nothing
depends on a constant added to a message, so the bars of each message add up to 0.
"""

import math

import numpy as np

from gradmethods.arrays import Floats, Integers
from gradmethods.backend.layout import FlatGraph, incidence, slot_entries
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.truncated.beliefs import (
    normalise_beliefs,
    pull_back_beliefs,
    share_of,
    sum_beliefs,
)
from gradmethods.backend.truncated.edges import (
    Problem,
    Work,
    edge_at,
    gather_cavities,
    scatter_cavities,
)
from gradmethods.backend.truncated.log_messages import (
    compute_message,
    multiply_cavities,
    pull_back_message,
)
from gradmethods.backend.truncated.order import update_order
from gradmethods.memo import memoised

# Around a loop of hard zeros a log-message can double with each sweep. This bound is far beyond
# any sum of log-potentials, and leaves room to add messages up.
_LARGEST_MESSAGE = 1e200


class MessagePassing:
    """The `Recurrence` of Bethe's entropy, a tree-reweighted one, or any counting numbers."""

    def __init__(self, graph: FlatGraph, problem: Problem) -> None:
        self.problem = problem
        self.size = graph.size
        self.record_size = _record_size(graph)
        self._message_size = graph.message_size
        self._order = update_order(graph), incidence(graph).slot_factor

    def start(self) -> Floats:
        return np.zeros(self._message_size)

    def sweep(self, state: Floats, record: Floats) -> None:
        logs = sum_beliefs(self.problem, state)
        _sweep(self.problem, *self._order, logs, state, record, Work.of(self.problem))

    def reverse(self, record: Floats, bars: Floats, gradient: Floats) -> None:
        log_bars = np.zeros(len(self.problem.unaries))
        work = Work.of(self.problem)
        _reverse(self.problem, *self._order, record, log_bars, bars, gradient, work)
        pull_back_beliefs(self.problem, log_bars, bars, gradient)

    def pull_back_start(self, bars: Floats, gradient: Floats) -> None:
        """Uniform messages do not depend on θ."""

    def log_beliefs(self, state: Floats) -> Floats:
        logs = sum_beliefs(self.problem, state)
        normalise_beliefs(self.problem.layout.variable_start, logs)
        return logs


@memoised
def _record_size(graph: FlatGraph) -> int:
    """The rows of the edges of all slots."""
    if graph.structure:
        return graph.message_size
    layout = graph.layout
    tables = np.diff(layout.table_start)[incidence(graph).slot_factor]
    return int(np.sum(tables // layout.states[layout.slot_variable]))


@kernel
def _sweep(
    problem: Problem,
    order: Integers,
    slot_factor: Integers,
    logs: Floats,
    messages: Floats,
    record: Floats,
    work: Work,
) -> None:
    recorded = 0
    for slot in order:
        edge = edge_at(problem, slot_factor[slot], slot)
        gather_cavities(problem.layout, edge, logs, messages, work)
        if len(record):
            for row in range(edge.rows):
                view(record, recorded, edge.rows)[row] = work.cavities[row]
            recorded += edge.rows
        compute_message(problem, edge, work)
        at, node, states = slot_entries(problem.layout, slot)
        share = share_of(problem, edge.factor, slot)
        _replace(view(messages, at, states), work.message, view(logs, node, states), share)


@inline
def _replace(message: Floats, new: Floats, logs: Floats, share: float) -> None:
    """Store the new message, and move its variable's log-beliefs by `share` times the change.

    It is measured from the likeliest state. Its own peak may be a huge number at a masked state,
    and taking that off would round the others away.
    """
    highest = -math.inf
    origin = 0.0
    for a in range(len(message)):
        belief = logs[a] + share * (new[a] - message[a])
        if belief > highest:
            highest = belief
            origin = new[a]
    for a in range(len(message)):
        bounded = min(max(new[a] - origin, -_LARGEST_MESSAGE), _LARGEST_MESSAGE)
        value = bounded if logs[a] > -math.inf else 0.0
        logs[a] += share * (value - message[a])
        message[a] = value


@kernel
def _reverse(
    problem: Problem,
    order: Integers,
    slot_factor: Integers,
    record: Floats,
    log_bars: Floats,
    message_bars: Floats,
    gradient: Floats,
    work: Work,
) -> None:
    recorded = len(record)
    for step in range(len(order) - 1, -1, -1):
        slot = order[step]
        edge = edge_at(problem, slot_factor[slot], slot)
        recorded -= edge.rows
        for row in range(edge.rows):
            work.cavities[row] = view(record, recorded, edge.rows)[row]
            work.cavity_bars[row] = 0.0

        at, node, states = slot_entries(problem.layout, slot)
        share = share_of(problem, edge.factor, slot)
        bars = view(message_bars, at, states)
        for a in range(states):
            through_belief = share * view(log_bars, node, states)[a]
            work.message_bars[a] = bars[a] + through_belief
            bars[a] = -through_belief
        _centre(view(work.message_bars, 0, states))

        multiply_cavities(problem, edge, work)
        pull_back_message(problem, edge, work, gradient)
        scatter_cavities(problem.layout, edge, log_bars, message_bars, work)


@inline
def _centre(bars: Floats) -> None:
    """Take off the sum that rounding has left, which each update would otherwise multiply.

    Each bar gives in proportion to its size, so a tiny one keeps its digits and a zero stays zero.
    """
    total = size = 0.0
    for a in range(len(bars)):
        total += bars[a]
        size += abs(bars[a])
    if size > 0:
        excess = total / size
        for a in range(len(bars)):
            bars[a] -= excess * abs(bars[a])
