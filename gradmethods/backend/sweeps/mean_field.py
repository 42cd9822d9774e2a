"""Mean field's update: each variable in turn takes the expectation of its log-potentials."""

import math

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.layout import Incidence
from gradmethods.backend.log_sums import normalise_logs
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.sweeps.expectations import Factors

_LOWEST_LOG = -700.0  # a rarer belief is at the end of float64's range, and its change is noise


@kernel
def sweep_mean_field(
    factors: Factors, incident: Incidence, unaries: Floats, logs: Floats, beliefs: Floats
) -> float:
    """Update `beliefs` and their `logs`. Returns the largest change in a log."""
    layout = factors.layout
    scratch = np.empty(factors.room)
    field = np.empty(layout.states.max() if len(logs) else 0)
    change = 0.0
    for variable in range(len(layout.states)):
        node = layout.variable_start[variable]
        states = layout.states[variable]
        for a in range(states):
            field[a] = unaries[node + a]
        for slot in incident.slots[incident.start[variable] : incident.start[variable + 1]]:
            factor = incident.slot_factor[slot]
            factors.add_expectation(factor, slot, beliefs, scratch, field)
        normalise_logs(field, 0, states)
        for a in range(states):
            if max(field[a], logs[node + a]) > _LOWEST_LOG:
                change = max(change, abs(field[a] - logs[node + a]))
            logs[node + a] = field[a]
            beliefs[node + a] = math.exp(field[a])
    return change
