"""A banded or a shared table times a vector, with one edge in each SIMD lane.

A vector has a row for each state. The number of states is not part of a kernel's type.
"""

import numpy as np

from gradmethods.arrays import Reals
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.rows import fill_like, get_row, set_row
from gradmethods.backend.runtime.simd import Vector, Width

_BLOCK = 4  # sums that grow side by side, so that each waits less for its own last addition


@inline
def entry(table: Reals, at: int) -> float:
    """An unsigned index spares Numba's test for a negative one."""
    return table[np.uint64(at)]  # type: ignore[no-any-return]


@inline
def times_band(
    band: Reals, source: Reals, states: int, target: Reals, count: int, radius: Width, lanes: Width
) -> None:
    """target(b) = Σ_a T(a, b) source(a), for `count` states b.

    `band` has a row for each distance |a − b| below the radius, and then one for all the others.
    `source` has `states` rows. Rows of zeros must reach one radius before it, and one radius past
    the longer of it and `target`.

    The sums beyond the band leave it out. Taking it off a total would cancel where it repels.
    """
    reach = len(radius)
    beyond = fill_like(target, 0.0, lanes)
    for a in range(count + reach, states):
        beyond += get_row(source, a, lanes)
    for b in range(count - 1, -1, -1):
        beyond += get_row(source, b + reach, lanes)
        set_row(target, b, beyond, lanes)

    before = fill_like(target, 0.0, lanes)
    for b in range(count):
        before += get_row(source, b - reach, lanes)
        outside = before + get_row(target, b, lanes)
        set_row(target, b, band_row(band, source, b, outside, radius, lanes), lanes)


@inline
def band_row(
    band: Reals, source: Reals, state: int, outside: Vector, radius: Width, lanes: Width
) -> Vector:
    """One row of `times_band`, given the sum of `source` outside the band around `state`."""
    total = get_row(source, state, lanes) * get_row(band, 0, lanes)
    for distance in range(1, len(radius)):
        total += at_distance(source, state, distance, lanes) * get_row(band, distance, lanes)
    return total + outside * get_row(band, len(radius), lanes)


@inline
def at_distance(source: Reals, state: int, distance: int, lanes: Width) -> Vector:
    """The sum of a padded `source` over the one or two states that far from `state`."""
    if not distance:
        return get_row(source, state, lanes)
    return get_row(source, state - distance, lanes) + get_row(source, state + distance, lanes)


@inline
def times_table(
    table: Reals,
    strides: tuple[int, int],
    source: Reals,
    states: int,
    target: Reals,
    count: int,
    lanes: Width,
) -> None:
    """target(b) = Σ_a T(a, b) source(a), for `count` states b and one table in all lanes.

    `strides` are the table's steps along a and along b, so its transpose needs no copy.
    """
    along_a, along_b = strides
    zero = fill_like(target, 0.0, lanes)
    in_blocks = count - count % _BLOCK
    for b in range(0, in_blocks, _BLOCK):
        first = second = third = fourth = zero
        for a in range(states):
            row = get_row(source, a, lanes)
            at = a * along_a + b * along_b
            first += row * entry(table, at)
            second += row * entry(table, at + along_b)
            third += row * entry(table, at + 2 * along_b)
            fourth += row * entry(table, at + 3 * along_b)
        set_row(target, b, first, lanes)
        set_row(target, b + 1, second, lanes)
        set_row(target, b + 2, third, lanes)
        set_row(target, b + 3, fourth, lanes)
    for b in range(in_blocks, count):
        total = zero
        for a in range(states):
            total += get_row(source, a, lanes) * entry(table, a * along_a + b * along_b)
        set_row(target, b, total, lanes)


@inline
def times_tables(
    tables: Reals, strides: tuple[int, int], source: Reals, states: int, target: Reals, lanes: Width
) -> None:
    """The same for a square table in each lane. `tables` has a row for each entry."""
    along_a, along_b = strides
    for b in range(states):
        total = fill_like(target, 0.0, lanes)
        for a in range(states):
            total += get_row(source, a, lanes) * get_row(tables, a * along_a + b * along_b, lanes)
        set_row(target, b, total, lanes)
