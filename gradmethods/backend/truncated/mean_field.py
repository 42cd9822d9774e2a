"""Mean field's sweeps with their reverse: log μ_i = θ_i + Σ E[θ_α | x_i], in the order of i.

The state is the variables' normalised log-beliefs. A sweep records them before and after.
"""

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.layout import FlatGraph, Incidence, incidence
from gradmethods.backend.log_sums import normalise_logs
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.truncated.beliefs import (
    normalise_beliefs,
    pull_back_normalisation,
    pull_back_softmax,
)
from gradmethods.backend.truncated.edges import (
    NO_MESSAGES,
    Edge,
    Problem,
    Work,
    edge_at,
    gather_cavities,
    scatter_cavities,
)
from gradmethods.backend.truncated.matrices import (
    exponentiate,
    load_weights,
    multiply,
    pull_back_source,
    pull_back_weights,
)


class CoordinateAscent:
    """The `Recurrence` of mean field. The tables must be finite, and each c_α must be 1."""

    def __init__(self, graph: FlatGraph, problem: Problem) -> None:
        self.problem = problem
        self.size = graph.size
        self.record_size = 2 * graph.node_size
        self._incident = incidence(graph)

    def start(self) -> Floats:
        logs = self.problem.unaries.copy()
        normalise_beliefs(self.problem.layout.variable_start, logs)
        return logs

    def sweep(self, state: Floats, record: Floats) -> None:
        if len(record):
            record[: len(state)] = state
        _sweep(self.problem, self._incident, state, NO_MESSAGES, Work.of(self.problem))
        if len(record):
            record[len(state) :] = state

    def reverse(self, record: Floats, bars: Floats, gradient: Floats) -> None:
        before = record[: len(bars)]
        logs = record[len(bars) :].copy()
        work = Work.of(self.problem)
        ones = np.ones(len(work.weights))
        _reverse(
            self.problem, self._incident, before, logs, bars, NO_MESSAGES, ones, gradient, work
        )

    def pull_back_start(self, bars: Floats, gradient: Floats) -> None:
        pull_back_normalisation(self.problem.layout.variable_start, self.start(), bars)
        gradient[: len(bars)] += bars

    def log_beliefs(self, state: Floats) -> Floats:
        return state.copy()


@inline
def _load(problem: Problem, edge: Edge, logs: Floats, no_messages: Floats, work: Work) -> None:
    """The weights are θ itself, and the source is the product of the other variables' beliefs."""
    load_weights(problem, edge, work)
    gather_cavities(problem.layout, edge, logs, no_messages, work)
    exponentiate(work.cavities, 0.0, work.source, edge.rows)


@kernel
def _sweep(
    problem: Problem, incident: Incidence, logs: Floats, no_messages: Floats, work: Work
) -> None:
    layout = problem.layout
    for variable in range(len(layout.states)):
        node = layout.variable_start[variable]
        field = view(logs, node, layout.states[variable])
        for a in range(len(field)):
            field[a] = problem.unaries[node + a]
        for slot in incident.slots[incident.start[variable] : incident.start[variable + 1]]:
            edge = edge_at(problem, incident.slot_factor[slot], slot)
            _load(problem, edge, logs, no_messages, work)
            multiply(edge, work)
            for a in range(len(field)):
                field[a] += work.product[a]
        normalise_logs(logs, node, len(field))


@kernel
def _reverse(
    problem: Problem,
    incident: Incidence,
    before: Floats,
    logs: Floats,
    bars: Floats,
    no_messages: Floats,
    ones: Floats,
    gradient: Floats,
    work: Work,
) -> None:
    """`logs` starts as the sweep left them, and each variable in turn is put back to `before`."""
    layout = problem.layout
    for variable in range(len(layout.states) - 1, -1, -1):
        node = layout.variable_start[variable]
        states = layout.states[variable]
        pull_back_softmax(logs, bars, node, node + states)
        for a in range(states):
            work.product_bars[a] = bars[node + a]
            gradient[node + a] += bars[node + a]
            bars[node + a] = 0.0
            logs[node + a] = before[node + a]
        for slot in incident.slots[incident.start[variable] : incident.start[variable + 1]]:
            edge = edge_at(problem, incident.slot_factor[slot], slot)
            _load(problem, edge, logs, no_messages, work)
            for row in range(edge.rows):
                work.cavity_bars[row] = 0.0
            pull_back_source(edge, work)
            pull_back_weights(edge, work, ones, 1.0, gradient)
            scatter_cavities(layout, edge, bars, no_messages, work)
