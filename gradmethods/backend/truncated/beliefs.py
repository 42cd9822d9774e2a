"""The variables' log-beliefs, ĉ_i log μ_i = θ_i + Σ c_α m_{α→i} up to a constant, and back."""

import math

import numpy as np

from gradmethods.arrays import Floats, Integers
from gradmethods.backend.layout import slot_entries, slots_of
from gradmethods.backend.log_sums import normalise_logs
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.truncated.edges import Problem


@inline
def share_of(problem: Problem, factor: int, slot: int) -> float:
    """c_α / ĉ_i: the weight of a message in its variable's log-belief."""
    return float(problem.factors[factor] / problem.totals[problem.layout.slot_variable[slot]])


@kernel
def sum_beliefs(problem: Problem, messages: Floats) -> Floats:
    """The log-beliefs, not normalised."""
    layout = problem.layout
    logs = np.empty(len(problem.unaries))
    for variable in range(len(layout.states)):
        for node in range(layout.variable_start[variable], layout.variable_start[variable + 1]):
            logs[node] = problem.unaries[node] / problem.totals[variable]
    for factor in range(len(problem.factors)):
        for slot in slots_of(layout, factor):
            at, node, states = slot_entries(layout, slot)
            share = share_of(problem, factor, slot)
            for a in range(states):
                view(logs, node, states)[a] += share * view(messages, at, states)[a]
    return logs


@kernel
def pull_back_beliefs(
    problem: Problem, log_bars: Floats, message_bars: Floats, gradient: Floats
) -> None:
    """The transpose of `sum_beliefs`. It adds to `message_bars` and to the gradient."""
    layout = problem.layout
    for variable in range(len(layout.states)):
        for node in range(layout.variable_start[variable], layout.variable_start[variable + 1]):
            gradient[node] += log_bars[node] / problem.totals[variable]
    for factor in range(len(problem.factors)):
        for slot in slots_of(layout, factor):
            at, node, states = slot_entries(layout, slot)
            share = share_of(problem, factor, slot)
            for a in range(states):
                view(message_bars, at, states)[a] += share * view(log_bars, node, states)[a]


@kernel
def normalise_beliefs(starts: Integers, logs: Floats) -> Floats:
    """Normalise each variable's logs in place. Returns what was taken off each."""
    shifts = np.empty(len(starts) - 1)
    for variable in range(len(shifts)):
        states = starts[variable + 1] - starts[variable]
        shifts[variable] = normalise_logs(logs, starts[variable], states)
    return shifts


@inline
def pull_back_softmax(logs: Floats, bars: Floats, start: int, stop: int) -> None:
    """The reverse of normalising one variable's logs, in place: bars − μ · Σ bars.

    The result adds up to 0. That gives it at the likeliest state, where the formula would cancel.
    """
    total = 0.0
    likeliest = start
    for node in range(start, stop):
        total += bars[node]
        if logs[node] > logs[likeliest]:
            likeliest = node
    others = 0.0
    for node in range(start, stop):
        if node != likeliest:
            bars[node] -= math.exp(logs[node]) * total
            others += bars[node]
    bars[likeliest] = -others


@kernel
def pull_back_normalisation(starts: Integers, logs: Floats, bars: Floats) -> None:
    """The reverse of `normalise_beliefs`, in place, given the logs that it left."""
    for variable in range(len(starts) - 1):
        pull_back_softmax(logs, bars, starts[variable], starts[variable + 1])
