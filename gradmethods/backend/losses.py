"""The loops of the losses that compare marginals with true labels.

A *block* is one variable's states, or one factor's table, in the flat layout. `starts` says where
each block begins, and `truths` holds the index of each block's true entry, or `MISSING`.
"""

import math

import numpy as np

from gradmethods.arrays import Floats, Integers
from gradmethods.backend.layout import Layout, Structure, slots_of
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.structure import OUTSIDE, edge_shape, statistic_of

MISSING = -1
"""The label of a variable whose true state is not known."""


@kernel
def true_table_entries(layout: Layout, labels: Integers) -> Integers:
    """The index of each factor's true entry, or `MISSING` where one of its labels is missing."""
    entries = np.empty(len(layout.table_start) - 1, np.int64)
    for factor in range(len(entries)):
        entry = 0
        is_known = True
        for slot in slots_of(layout, factor):
            variable = layout.slot_variable[slot]
            entry = entry * layout.states[variable] + labels[variable]
            if labels[variable] == MISSING:
                is_known = False
        entries[factor] = layout.table_start[factor] + entry if is_known else MISSING
    return entries


@kernel
def true_statistics(layout: Layout, structure: Structure, labels: Integers) -> Integers:
    """The same for edges without tables. It is `MISSING` for labels beyond the band, too."""
    entries = np.full(len(structure.block), MISSING)
    for factor in range(len(entries)):
        a = labels[layout.slot_variable[2 * factor]]
        b = labels[layout.slot_variable[2 * factor + 1]]
        if a == MISSING or b == MISSING:
            continue
        _, columns = edge_shape(layout, factor)
        statistic = statistic_of(structure, factor, a, b, columns)
        if statistic != OUTSIDE:
            entries[factor] = statistic
    return entries


@kernel
def quadratic_loss(
    starts: Integers, truths: Integers, marginals: Floats, gradient: Floats
) -> float:
    """Σ (μ − the truth's indicator)². Its gradient is written into `gradient`, which holds 0s."""
    total = 0.0
    for block, truth in enumerate(truths):
        if truth == MISSING:
            continue
        for at in range(starts[block], starts[block + 1]):
            indicator = 1.0 if at == truth else 0.0
            difference = marginals[at] - indicator
            gradient[at] = 2 * difference
            total += difference**2
    return total


@kernel
def smoothed_error_loss(
    starts: Integers, truths: Integers, marginals: Floats, gradient: Floats, sharpness: float
) -> float:
    """Σ sigmoid(sharpness · (largest wrong μ − true μ)), with `gradient` as in `quadratic_loss`."""
    total = 0.0
    for block, truth in enumerate(truths):
        if truth == MISSING:
            continue
        likeliest_wrong = -1
        for at in range(starts[block], starts[block + 1]):
            if at != truth and (likeliest_wrong < 0 or marginals[at] > marginals[likeliest_wrong]):
                likeliest_wrong = at
        if likeliest_wrong < 0:  # the block has only one entry
            continue
        margin = sharpness * (marginals[likeliest_wrong] - marginals[truth])
        # The sigmoid and its slope in terms of exp(−|margin|), which cannot overflow.
        tail = math.exp(-abs(margin))
        numerator = 1.0 if margin > 0 else tail
        total += numerator / (1 + tail)
        slope = sharpness * tail / (1 + tail) ** 2
        gradient[likeliest_wrong] = slope
        gradient[truth] = -slope
    return total
