"""The message update on probabilities, for any batches and tables, in float64 or float32.

With the belief b_i and the message m_{α→i}, the cavity is b_i / m_{α→i}. The new message is the
table exp(θ_α / ρ_α) contracted with the other cavities. The belief then moves by the power ρ_α of
the ratio between the new message and the old. Under general counting numbers that power is
ρ_α / ĉ_i, and `inverse_totals` has 1 / ĉ_i at each state. Where it is None, that code is not
compiled.
"""

import math
from typing import NamedTuple

from gradmethods.arrays import Reals
from gradmethods.backend.batches.protocol import Batches, Pass, Weights
from gradmethods.backend.kinds.protocol import Tables
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import fill_like, get_row, set_row, work_rows
from gradmethods.backend.runtime.simd import Vector
from gradmethods.backend.runtime.vector_math import exp, log, power
from gradmethods.backend.tables import row_count, slot_rows

MIN_BELIEF = 1e-150
"""Above this, no product of a belief, a message and a table entry leaves float64's range."""

_LARGEST_LOG_MOVE = 80.0  # of a belief in one update: float32 reaches e⁸⁷


class MessageUpdate(NamedTuple):
    """Sweeps that change `messages` and `beliefs` in place, in the precision of those arrays."""

    order: Pass
    tables: Tables
    rho: Weights
    messages: Reals
    beliefs: Reals
    inverse_totals: Reals | None = None

    def sweep(self, damping: float) -> float:
        """Returns the largest undamped change in a log-message, or infinity when out of range."""
        arguments = self.tables, self.rho, self.messages, self.beliefs, damping
        return max(self.order.run(_sweep, *arguments, self.inverse_totals), default=0.0)


@inline
def rarer(rarest: Vector, belief: Vector) -> Vector:
    """The smaller of the two, passing over impossible states."""
    return simd.minimum(rarest, simd.if_above(belief, 0.0, belief, 1.0))


@inline
def multiply_by_powers(
    batches: Batches, batch: int, rho: Weights, beliefs: Reals, ratios: Reals
) -> None:
    """beliefs *= ratios^ρ, in the rows of one batch."""
    lanes = batches.lanes
    rows = row_count(batches.shape(batch))
    if rho.common == 1:
        for row in range(rows):
            ratio = get_row(ratios, row, lanes)
            set_row(beliefs, row, get_row(beliefs, row, lanes) * ratio, lanes)
        return
    weights, common = batches.weights(batch, rho)
    for row in range(rows):
        ratio = power(get_row(ratios, row, lanes), weights, common)
        set_row(beliefs, row, get_row(beliefs, row, lanes) * ratio, lanes)


@inline
def _multiply_by_any_powers(
    batches: Batches, batch: int, rho: Weights, inverse_totals: Reals, beliefs: Reals, ratios: Reals
) -> Vector:
    """beliefs *= ratios^(ρ / ĉ), in the rows of one batch. Returns the largest moves of a log.

    The beliefs are normalised too. Left to the updates, their sums would diverge at powers above 2.
    """
    lanes = batches.lanes
    shape = batches.shape(batch)
    weights, _ = batches.weights(batch, rho)
    zero = fill_like(beliefs, 0.0, lanes)
    moves = zero
    for position in range(len(shape) - 1):
        first, count = slot_rows(shape, position)
        sums = zero
        for row in range(first, first + count):
            move = log(get_row(ratios, row, lanes)) * get_row(inverse_totals, row, lanes) * weights
            belief = get_row(beliefs, row, lanes) * exp(move)
            set_row(beliefs, row, belief, lanes)
            sums += belief
            moves = simd.maximum(moves, simd.absolute(move))
        total = batches.over_states(sums)
        for row in range(first, first + count):
            set_row(beliefs, row, get_row(beliefs, row, lanes) / total, lanes)
    return moves


@kernel
def _sweep(
    start: int,
    stop: int,
    batches: Batches,
    tables: Tables,
    rho: Weights,
    messages: Reals,
    beliefs: Reals,
    damping: float,
    inverse_totals: Reals | None,
) -> float:
    lanes = batches.lanes
    own_beliefs = work_rows(beliefs, batches.slot_room, lanes)
    work = work_rows(beliefs, batches.slot_room, lanes)
    inverses = work_rows(beliefs, batches.slot_room, lanes)
    cavities = work_rows(beliefs, batches.slot_room, lanes)
    ratios = work_rows(beliefs, batches.slot_room, lanes)
    scratch = work_rows(beliefs, batches.scratch_room, lanes)

    one = fill_like(beliefs, 1.0, lanes)
    highest = one
    lowest = one
    rarest = one
    largest_moves = one * 0.0
    overflows = one * 0.0  # turns into NaN once anything has overflowed
    for batch in range(start, stop):
        rows = row_count(batches.shape(batch))
        batches.prefetch(batch, tables.values, messages, beliefs)
        batches.load_nodes(batch, beliefs, own_beliefs)
        own_messages = batches.slots(batch, messages, work)
        for row in range(rows):
            inverse = 1.0 / get_row(own_messages, row, lanes)
            set_row(inverses, row, inverse, lanes)
            set_row(cavities, row, get_row(own_beliefs, row, lanes) * inverse, lanes)

        # Dividing by the factor's own Z makes each ratio the factor's marginal over the belief.
        partition = tables.contract(batches, batch, cavities, ratios, scratch)
        scale = (1 - damping) / partition
        overflows += scale * partition * 0.0
        for row in range(rows):
            ratio = get_row(ratios, row, lanes) * get_row(inverses, row, lanes) * scale + damping
            set_row(ratios, row, ratio, lanes)
            set_row(own_messages, row, get_row(own_messages, row, lanes) * ratio, lanes)
            highest = simd.maximum(highest, ratio)
            lowest = simd.minimum(lowest, ratio)
        batches.store_slots(batch, messages, own_messages)

        # In float32 rare states may underflow, since float64 forms the beliefs anew afterwards.
        if not simd.is_single(one):
            rarest = simd.minimum(rarest, partition)
            for row in range(rows):
                rarest = rarer(rarest, get_row(own_beliefs, row, lanes))

        if inverse_totals is None:
            multiply_by_powers(batches, batch, rho, own_beliefs, ratios)
        else:
            batches.load_nodes(batch, inverse_totals, inverses)
            moves = _multiply_by_any_powers(batches, batch, rho, inverses, own_beliefs, ratios)
            largest_moves = simd.maximum(largest_moves, moves)
        batches.store_nodes(batch, beliefs, own_beliefs)

    if simd.total(overflows) != 0 or simd.smallest(rarest) < MIN_BELIEF:
        return math.inf
    if simd.largest(largest_moves) > _LARGEST_LOG_MOVE:
        return math.inf
    largest_ratio = max(simd.largest(highest), 1 / simd.smallest(lowest))
    return math.log(largest_ratio) / (1 - damping)
