"""The kinds of edge term, as the passes along a strip see them: T = exp(θ / ρ), at most 1.

A product with T takes two loops over the states, in opposite directions, so that each can share its
loop with other work. The first writes `source`, and its running totals to `sums`. Then comes
`start_product`, and the second loop asks for each `product_row`. `source` and `sums` have a radius
of zeros on either side.

`is_onwards` says that the source is the first variable of the edge.
"""

from typing import NamedTuple, TypeAlias

from gradmethods.arrays import Reals
from gradmethods.backend.kinds.products import at_distance, band_row, times_table, times_tables
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import add_to_row, fill_like, get_row, set_row, view
from gradmethods.backend.runtime.simd import Vector, Width

_WIDEST_WINDOW = 3  # the rows within a larger radius do not fit the registers, and are read again


class Registers(NamedTuple):
    """Rows on the caller's stack, which the compiler keeps in registers as far as they fit."""

    band: Reals
    bars: Reals  # the adjoints of the band's rows
    window: Reals  # the total of the source behind the band, and then its rows within the band


@with_compiled_methods
class Bands(NamedTuple):
    """Each edge has a row for each distance below the radius, and one for all the others."""

    values: Reals
    radius: Width
    states: int
    lanes: Width

    def start_product(
        self, edge: int, is_onwards: bool, source: Reals, sums: Reals, step: int, held: Registers
    ) -> None:
        """Readies a product whose rows will be asked for in steps of 1 or of −1."""
        lanes = self.lanes
        reach = len(self.radius)
        zero = fill_like(source, 0.0, lanes)
        for distance in range(reach + 1):
            row = get_row(self.values, edge * (reach + 1) + distance, lanes)
            set_row(held.band, distance, row, lanes)
        first = 0 if step > 0 else self.states - 1
        for distance in range(reach):
            set_row(held.bars, distance, zero, lanes)
            set_row(held.window, distance, zero, lanes)
            row = get_row(source, first + step * (distance - 1), lanes)
            set_row(held.window, reach + distance, row, lanes)

    def product_row(
        self, source: Reals, sums: Reals, state: int, step: int, held: Registers
    ) -> Vector:
        """Σ_a T(a, state) source(a)."""
        lanes = self.lanes
        reach = len(self.radius)
        if reach > _WIDEST_WINDOW:
            add_to_row(held.window, 0, get_row(source, state - step * reach, lanes), lanes)
        else:
            add_to_row(held.window, 0, get_row(held.window, 1, lanes), lanes)
            for place in range(1, 2 * reach - 1):
                set_row(held.window, place, get_row(held.window, place + 1, lanes), lanes)
            newest = get_row(source, state + step * (reach - 1), lanes)
            set_row(held.window, 2 * reach - 1, newest, lanes)
        outside = get_row(held.window, 0, lanes) + get_row(sums, state + step * reach, lanes)
        around = self.around(source, state, held)
        return band_row(held.band, around, 0, outside, self.radius, lanes)

    def around(self, source: Reals, state: int, held: Registers) -> Reals:
        """The rows of `source` within the band of the latest product row, with `state` at 0."""
        lanes = len(self.lanes)
        if len(self.radius) > _WIDEST_WINDOW:
            return view(source, state * lanes, lanes)
        return view(held.window, len(self.radius) * lanes, lanes)

    def note_row(self, cavity: Vector, source: Reals, state: int, held: Registers) -> None:
        """Takes note, for `add_gradient`, of the cavity at the state of the latest row."""
        around = self.around(source, state, held)
        for distance in range(len(self.radius)):
            nearby = at_distance(around, 0, distance, self.lanes)
            add_to_row(held.bars, distance, cavity * nearby, self.lanes)

    def add_gradient(
        self, gradient: Reals, bundle: int, edge: int, first: Reals, second: Reals, held: Registers
    ) -> None:
        """Adds the adjoint of T, which is first(a) · second(b)."""
        lanes = self.lanes
        rows = len(self.radius) + 1
        for distance in range(len(self.radius)):
            add_to_row(gradient, edge * rows + distance, get_row(held.bars, distance, lanes), lanes)


@with_compiled_methods
class EdgeTables(NamedTuple):
    """Each edge has a row for each entry of its table. See `Bands` for the methods."""

    values: Reals
    radius: Width  # unused, but for the size of the caller's registers
    states: int
    lanes: Width

    def start_product(
        self, edge: int, is_onwards: bool, source: Reals, sums: Reals, step: int, held: Registers
    ) -> None:
        size = self.states * self.states * len(self.lanes)
        tables = view(self.values, edge * size, size)
        strides = _strides(self.states, is_onwards)
        times_tables(tables, strides, source, self.states, sums, self.lanes)

    def product_row(
        self, source: Reals, sums: Reals, state: int, step: int, held: Registers
    ) -> Vector:
        return get_row(sums, state, self.lanes)

    def note_row(self, cavity: Vector, source: Reals, state: int, held: Registers) -> None:
        pass

    def add_gradient(
        self, gradient: Reals, bundle: int, edge: int, first: Reals, second: Reals, held: Registers
    ) -> None:
        _add_outer_product(gradient, edge, first, second, self.states, self.lanes)


@with_compiled_methods
class SharedTable(EdgeTables):
    """One table for all edges. Its gradient has a table in each lane of each bundle."""

    def start_product(
        self, edge: int, is_onwards: bool, source: Reals, sums: Reals, step: int, held: Registers
    ) -> None:
        strides = _strides(self.states, is_onwards)
        times_table(self.values, strides, source, self.states, sums, self.states, self.lanes)

    def add_gradient(
        self, gradient: Reals, bundle: int, edge: int, first: Reals, second: Reals, held: Registers
    ) -> None:
        _add_outer_product(gradient, bundle, first, second, self.states, self.lanes)


Terms: TypeAlias = Bands | EdgeTables


@inline
def _strides(states: int, is_onwards: bool) -> tuple[int, int]:
    return (states, 1) if is_onwards else (1, states)


@inline
def _add_outer_product(
    tables: Reals, table: int, first: Reals, second: Reals, states: int, lanes: Width
) -> None:
    for a in range(states):
        row = (table * states + a) * states
        factor = get_row(first, a, lanes)
        for b in range(states):
            add_to_row(tables, row + b, factor * get_row(second, b, lanes), lanes)
