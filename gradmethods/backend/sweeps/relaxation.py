"""Block coordinate descent on the dual of Newton's inner problem, one variable at a time."""

import math

from gradmethods.arrays import Floats
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.layout import FlatGraph, Incidence, Layout, incidence, messages_of
from gradmethods.backend.log_sums import normalise_logs, peak_of
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.sweeps.log_factors import Factors, new_workspace, sum_onto_log_slots


def relax_variables(
    graph: FlatGraph,
    factors: Factors,
    field: Floats,
    totals: Floats,
    floor: float,
    beliefs: Floats,
    cavities: Floats,
) -> None:
    """Set each variable's log-belief to (field + Σ ρ m) / total, and its cavities to match."""
    structure = graph.layout, incidence(graph), plan(graph).single_factors
    _relax(*structure, factors, field, totals, floor, beliefs, cavities)


@kernel
def _relax(
    layout: Layout,
    incident: Incidence,
    batches: GatheredBatches,
    factors: Factors,
    field: Floats,
    totals: Floats,
    floor: float,
    beliefs: Floats,
    cavities: Floats,
) -> None:
    work = new_workspace(batches, beliefs)
    for variable in range(len(layout.states)):
        node = layout.variable_start[variable]
        states = layout.states[variable]
        slots = incident.slots[incident.start[variable] : incident.start[variable + 1]]
        for a in range(states):
            beliefs[node + a] = field[node + a]

        # Each slot holds its factor's message for a moment, in place of its cavity.
        for slot in slots:
            factor = incident.slot_factor[slot]
            own = layout.message_start[slot]
            for a in range(states):
                cavities[own + a] = 0.0 if field[node + a] > -math.inf else -math.inf
            first, count = messages_of(layout, factor)
            for at in range(count):
                work.log_cavities[at] = cavities[first + at]
            sum_onto_log_slots(batches, factor, factors, work)
            peak = peak_of(work.log_sums, own - first, states)
            for a in range(states):
                cavities[own + a] = max(work.log_sums[own - first + a] - peak, floor)
                beliefs[node + a] += factors.rho.by_factor[factor] * cavities[own + a]

        for a in range(states):
            beliefs[node + a] /= totals[node]
        normalise_logs(beliefs, node, states)
        for slot in slots:
            own = layout.message_start[slot]
            for a in range(states):
                cavities[own + a] = beliefs[node + a] - cavities[own + a]
