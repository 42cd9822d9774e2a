"""Naive mean field: coordinate ascent on the evidence lower bound over fully factorised distributions."""

import math
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import Floats, frozen, require_count
from gradmethods.compiled.jit import inline, kernel
from gradmethods.compiled.threads import stop_if_abandoned
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Solution
from gradmethods.inference.messages import exponentials, normalise
from gradmethods.inference.progress import Progress, Verdict
from gradmethods.inference.sweeps import symmetry_breaker
from gradmethods.model.graph import Incidence, Layout, incidence
from gradmethods.model.model import Model
from gradmethods.model.moments import node_entries, product_tables
from gradmethods.model.support import finite_tables, pruned_unaries
from gradmethods.model.tables import normalise_logs, slot_entries, table_of


class MeanFieldSolution(Solution):
    """Each table of its marginals is the product of its variables'. `state` holds their logs."""


@dataclass(frozen=True)
class MeanField:
    """The best fully factorised distribution near its start. `log_partition` is a lower bound on log Z.

    It declines hard zeros between possible states, where the bound is −inf almost everywhere.
    """

    max_iterations: int = 100_000

    def __post_init__(self) -> None:
        require_count("max_iterations", self.max_iterations)

    def solve(self, model: Model, tol: float, start: Solution | None = None) -> MeanFieldSolution:
        graph, unaries = model.graph, pruned_unaries(model)
        theta = finite_tables(model)
        logs, progress = unaries + np.log(symmetry_breaker(graph)[0]), Progress(math.inf)
        if isinstance(start, MeanFieldSolution) and isinstance(start.state, np.ndarray):
            logs = np.where(unaries > -math.inf, np.maximum(start.state, -1e3), -math.inf)
            progress = Progress(math.inf, start.rate)
        normalise(graph, logs)
        beliefs, verdict = exponentials(logs), Verdict.RUNNING
        while verdict is Verdict.RUNNING and progress.iterations < self.max_iterations:
            stop_if_abandoned()
            verdict = progress.record(_sweep(graph.layout, incidence(graph), theta, unaries, logs, beliefs), tol)
        if verdict is not Verdict.CONVERGED:
            remedy = "raise max_iterations" if verdict is Verdict.RUNNING else "ask for a larger tol"
            raise ConvergenceError(
                f"{self!r} reached a residual of {progress.residual:.1e}, not {tol:.1e}: {remedy}",
                progress.residual,
            )
        marginals = np.concatenate([beliefs, product_tables(graph, beliefs.take(node_entries(graph)))])
        possible = beliefs > 0
        bound = np.sum(beliefs[possible] * (unaries[possible] - logs[possible]))
        bound += np.sum(marginals[graph.node_size :] * theta[graph.node_size :])
        solution = MeanFieldSolution(
            model,
            self,
            marginals,
            float(bound),
            error=progress.error,
            iterations=progress.iterations,
            algorithms=("coordinate ascent",),
            state=frozen(logs),
        )
        solution.rate = progress.rate
        return solution


@inline
def _add_expected_table(
    layout: Layout, factor: int, own: int, theta: Floats, beliefs: Floats, table: Floats, field: Floats
) -> None:
    """Add E[θ_α | x_i] to `field`, by averaging out the slots after `own`, and then those before it."""
    first, size = table_of(layout, factor)
    for entry in range(size):
        table[entry] = theta[first + entry]
    for slot in range(layout.slot_start[factor + 1] - 1, own, -1):
        _, node, states = slot_entries(layout, slot)
        size //= states
        for row in range(size):
            total = 0.0
            for a in range(states):
                total += table[row * states + a] * beliefs[node + a]
            table[row] = total
    for slot in range(layout.slot_start[factor], own):
        _, node, states = slot_entries(layout, slot)
        size //= states
        for column in range(size):
            total = 0.0
            for a in range(states):
                total += table[a * size + column] * beliefs[node + a]
            table[column] = total
    for a in range(size):
        field[a] += table[a]


@kernel
def _sweep(layout: Layout, incident: Incidence, theta: Floats, unaries: Floats, logs: Floats, beliefs: Floats) -> float:
    """Returns the largest change in the log of a belief that float64 can hold."""
    table, field, change = (
        np.empty(layout.largest_table),
        np.empty(layout.states.max() if len(logs) else 0),
        0.0,
    )
    for variable in range(len(layout.states)):
        node, states = layout.variable_start[variable], layout.states[variable]
        for a in range(states):
            field[a] = unaries[node + a]
        for slot in incident.slots[incident.start[variable] : incident.start[variable + 1]]:
            _add_expected_table(layout, incident.slot_factor[slot], slot, theta, beliefs, table, field)
        normalise_logs(field, 0, states)
        for a in range(states):
            if max(field[a], logs[node + a]) > -700:
                change = max(change, abs(field[a] - logs[node + a]))
            logs[node + a], beliefs[node + a] = field[a], math.exp(field[a])
    return change
