"""Loops over a dense table of any shape, for kernels. Each costs O(table size) whatever the arity.

Such tables are too small and too varied to vectorise one at a time. So the loops run on several
factors of one shape, a factor to each SIMD lane. With one lane they are plain scalar loops.
"""

import math
from typing import TypeAlias

from gradmethods.arrays import Integers, Reals
from gradmethods.backend.layout import Layout
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.rows import fill_like, get_row, set_row, view
from gradmethods.backend.runtime.simd import Vector, Width
from gradmethods.backend.runtime.vector_math import log_add

Shape: TypeAlias = Integers | tuple[int, ...]
"""The row at which each of a factor's slots starts, and then where the last one ends.

Only differences count. A tuple is known to the compiler, which then unrolls the loops over it.
"""


@inline
def shape_of(layout: Layout, factor: int) -> Shape:
    first = layout.slot_start[factor]
    return view(layout.message_start, first, layout.slot_start[factor + 1] - first + 1)


@inline
def row_count(shape: Shape) -> int:
    """The rows of all the slots together."""
    return int(shape[len(shape) - 1] - shape[0])


@inline
def slot_rows(shape: Shape, position: int) -> tuple[int, int]:
    """The slot's first row, and how many it has."""
    return shape[position] - shape[0], shape[position + 1] - shape[position]


@inline
def table_size(shape: Shape) -> int:
    size = 1
    for position in range(len(shape) - 1):
        size *= shape[position + 1] - shape[position]
    return size


@inline
def inner(left: Reals, right: Reals, rows: int, lanes: Width) -> Vector:
    """The sum of the products of their first rows."""
    total = fill_like(left, 0.0, lanes)
    for row in range(rows):
        total += get_row(left, row, lanes) * get_row(right, row, lanes)
    return total


@inline
def outer(shape: Shape, count: int, slots: Reals, table: Reals, is_sum: bool, lanes: Width) -> int:
    """Set `table` to the outer product, or sum, of the first `count` slots. Returns its size."""
    set_row(table, 0, simd.fill(0.0 if is_sum else 1.0, lanes), lanes)
    size = 1
    for position in range(count):
        first, states = slot_rows(shape, position)
        for row in range(size - 1, -1, -1):  # backwards, so that the table can grow in place
            head = get_row(table, row, lanes)
            for a in range(states):
                value = get_row(slots, first + a, lanes)
                set_row(table, row * states + a, head + value if is_sum else head * value, lanes)
        size *= states
    return size


@inline
def sum_onto_slots(
    shape: Shape, table: Reals, slots: Reals, folded: Reals, in_logs: bool, lanes: Width
) -> Vector:
    """Sum `table` onto each slot, and return its total. `folded` is scratch, and may be `table`.

    The last variable goes first, and is summed out of the table on the way.
    """
    zero = fill_like(slots, -math.inf if in_logs else 0.0, lanes)
    rows = table_size(shape)
    for position in range(len(shape) - 2, -1, -1):
        first, states = slot_rows(shape, position)
        rows //= states
        for row in range(rows):
            total = zero
            for a in range(states):
                value = get_row(table, row * states + a, lanes)
                before = get_row(slots, first + a, lanes) if row else zero
                if in_logs:
                    set_row(slots, first + a, log_add(before, value), lanes)
                    total = log_add(total, value)
                else:
                    set_row(slots, first + a, before + value, lanes)
                    total += value
            set_row(folded, row, total, lanes)
        table = folded
    return get_row(table, 0, lanes)
