"""What comes before and after the line sweeps at each pixel: unaries, marginals and their seeds.

Each kernel is for `Tiling.for_tiles`.
"""

import math

import numpy as np

from gradmethods.arrays import Reals
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import fill_like, get_row, set_row
from gradmethods.backend.runtime.simd import Vector, Width
from gradmethods.backend.runtime.vector_math import exp, log
from gradmethods.backend.truncated.lines.powers import Form
from gradmethods.backend.truncated.lines.tiles import turn_tile


@kernel
def exponentiate_unaries(
    start: int, stop: int, states: int, lanes: Width, logits: Reals, peak: float, unaries: Reals
) -> float:
    """Shifts each pixel's logits to a maximum of 0, and writes peak · exp(logits), facing the rows.

    Returns NaN if a logit is NaN or +∞, or if all of a pixel's are −∞.
    """
    check = fill_like(logits, 0.0, lanes)
    root = math.sqrt(peak)
    for tile in range(start, stop):
        for first in _pixels(tile, states, lanes):
            top = largest_row(logits, first, states, lanes)
            for row in range(first, first + states):
                logit = get_row(logits, row, lanes) - top
                check += logit
                set_row(logits, row, logit, lanes)
                half = exp(logit * 0.5) * root  # exp(logit) itself could underflow
                set_row(unaries, row, half * half, lanes)
        turn_tile(unaries, tile * len(lanes) * states, states, lanes)
    return np.float64(simd.total(check))


@kernel
def form_marginals(
    start: int,
    stop: int,
    states: int,
    lanes: Width,
    form: Form,
    logits: Reals,
    rightwards: Reals,
    leftwards: Reals,
    from_columns: Reals,
    as_logs: bool,
) -> None:
    """Replaces `logits` by the marginals or their logs. It uses up `rightwards`."""
    for tile in range(start, stop):
        corner = tile * len(lanes) * states
        for row in range(corner, corner + len(lanes) * states):
            share = form.for_belief(get_row(rightwards, row, lanes), get_row(leftwards, row, lanes))
            set_row(rightwards, row, log(share), lanes)
        turn_tile(rightwards, corner, states, lanes)

        for first in _pixels(tile, states, lanes):
            for row in range(first, first + states):
                shares = get_row(rightwards, row, lanes) + log(get_row(from_columns, row, lanes))
                set_row(logits, row, get_row(logits, row, lanes) + shares, lanes)
            _normalise(logits, first, states, as_logs, lanes)


@inline
def _normalise(beliefs: Reals, first: int, states: int, as_logs: bool, lanes: Width) -> None:
    top = largest_row(beliefs, first, states, lanes)
    total = fill_like(beliefs, 0.0, lanes)
    for row in range(first, first + states):
        shifted = get_row(beliefs, row, lanes) - top
        weight = exp(shifted)
        total += weight
        set_row(beliefs, row, shifted if as_logs else weight, lanes)
    log_total = log(total)
    for row in range(first, first + states):
        belief = get_row(beliefs, row, lanes)
        set_row(beliefs, row, belief - log_total if as_logs else belief / total, lanes)


@kernel
def form_seeds(
    start: int,
    stop: int,
    states: int,
    lanes: Width,
    output: Reals,
    is_log: bool,
    bars: Reals,
    turned: Reals,
) -> None:
    """Replaces the adjoint g of `output` by that of the log-beliefs. `turned` gets it too.

    That is g − μ Σg for log-marginals, and μ (g − Σμg) for marginals.
    """
    for tile in range(start, stop):
        for first in _pixels(tile, states, lanes):
            total = fill_like(bars, 0.0, lanes)
            for row in range(first, first + states):
                g = get_row(bars, row, lanes)
                total += g if is_log else g * get_row(output, row, lanes)
            for row in range(first, first + states):
                g = get_row(bars, row, lanes)
                value = get_row(output, row, lanes)
                seed = g - exp(value) * total if is_log else value * (g - total)
                set_row(bars, row, seed, lanes)
                set_row(turned, row, seed, lanes)
        turn_tile(turned, tile * len(lanes) * states, states, lanes)


@inline
def _pixels(tile: int, states: int, lanes: Width) -> range:
    """The first row of each position in a tile."""
    size = len(lanes) * states
    return range(tile * size, (tile + 1) * size, states)


@inline
def largest_row(rows: Reals, first: int, count: int, lanes: Width) -> Vector:
    top = get_row(rows, first, lanes)
    for row in range(first + 1, first + count):
        top = simd.maximum(top, get_row(rows, row, lanes))
    return top
