"""Loops over one factor's table, for kernels. Each costs O(table size) whatever the arity."""

import math

from gradmethods.arrays import Floats, Integers
from gradmethods.compiled.jit import inline
from gradmethods.model.graph import Layout


@inline
def slots_of(layout: Layout, factor: int) -> range:
    return range(layout.slot_start[factor], layout.slot_start[factor + 1])


@inline
def table_of(layout: Layout, factor: int) -> tuple[int, int]:
    """Where the table starts in the flat layout, and its size."""
    return layout.table_start[factor], layout.table_start[factor + 1] - layout.table_start[factor]


@inline
def messages_of(layout: Layout, factor: int) -> tuple[int, int]:
    """Where the factor's slots start in a message vector, and how many entries they have."""
    start = layout.message_start[layout.slot_start[factor]]
    return start, layout.message_start[layout.slot_start[factor + 1]] - start


@inline
def slot_entries(layout: Layout, slot: int) -> tuple[int, int, int]:
    """Where the slot starts in a message vector, where its variable does in the flat layout, its states."""
    variable = layout.slot_variable[slot]
    return layout.message_start[slot], layout.variable_start[variable], layout.states[variable]


@inline
def outer(layout: Layout, factor: int, slots: Floats, table: Floats, multiply: bool) -> None:
    """Set `table` to the outer product, or outer sum, of the factor's slot vectors."""
    table[0] = 1.0 if multiply else 0.0
    filled, at = 1, 0
    for slot in slots_of(layout, factor):
        states = layout.message_start[slot + 1] - layout.message_start[slot]
        for row in range(filled - 1, -1, -1):
            head = table[row]
            for a in range(states):
                table[row * states + a] = head * slots[at + a] if multiply else head + slots[at + a]
        filled *= states
        at += states


@inline
def log_add(x: float, y: float) -> float:
    high, low = max(x, y), min(x, y)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


@inline
def fold(layout: Layout, factor: int, table: Floats, slots: Floats, in_logs: bool) -> float:
    """Sum `table` onto each slot, last variable first, and return its total. Overwrites `table`."""
    zero = -math.inf if in_logs else 0.0
    _, rows = table_of(layout, factor)
    _, at = messages_of(layout, factor)
    for slot in range(layout.slot_start[factor + 1] - 1, layout.slot_start[factor] - 1, -1):
        states = layout.message_start[slot + 1] - layout.message_start[slot]
        rows //= states
        at -= states
        for a in range(states):
            slots[at + a] = zero
        for row in range(rows):
            total = zero
            for a in range(states):
                value = table[row * states + a]
                slots[at + a] = log_add(slots[at + a], value) if in_logs else slots[at + a] + value
                total = log_add(total, value) if in_logs else total + value
            table[row] = total
    return float(table[0])


@inline
def advance(layout: Layout, factor: int, configuration: Integers) -> None:
    """Step `configuration`, one state per slot, to the table's next entry. Wraps round to all zeros."""
    first = layout.slot_start[factor]
    for position in range(layout.slot_start[factor + 1] - first - 1, -1, -1):
        configuration[position] += 1
        if configuration[position] < layout.states[layout.slot_variable[first + position]]:
            return
        configuration[position] = 0


@inline
def peak_of(values: Floats, start: int, count: int) -> float:
    peak = -math.inf
    for at in range(start, start + count):
        peak = max(peak, values[at])
    return peak


@inline
def normalise_logs(values: Floats, start: int, count: int) -> float:
    """Shift `count` values so that their exponentials add up to 1, and return the shift."""
    peak, total = peak_of(values, start, count), 0.0
    for at in range(start, start + count):
        total += math.exp(values[at] - peak)
    log_total = math.log(total)
    for at in range(start, start + count):
        values[at] = (values[at] - peak) - log_total
    return peak + log_total
