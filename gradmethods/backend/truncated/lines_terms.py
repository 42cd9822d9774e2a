"""The kinds of edge term, as the passes along a strip see them: T = exp(θ / ρ), at most 1.

A product with T takes two loops over the states, in opposite directions, so that each can share its
loop with other work. The first writes `source`, and its running totals to `sums`. Then comes
`start_product`, and the second loop asks for each `product_row`. `source` and `sums` have a radius
of zeros on either side.

`is_onwards` says that the source is the first variable of the edge. `held` and `bars` are the
caller's registers, with a row for each distance and one more.
"""

from typing import NamedTuple, TypeAlias

from gradmethods.arrays import Reals
from gradmethods.backend.kinds.products import at_distance, band_row, times_table, times_tables
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import add_to_row, fill_like, get_row, set_row, view
from gradmethods.backend.runtime.simd import Vector, Width


@with_compiled_methods
class Bands(NamedTuple):
    """Each edge has a row for each distance below the radius, and one for all the others."""

    values: Reals
    radius: Width
    states: int
    lanes: Width

    def hold(self, edge: int, held: Reals, bars: Reals) -> None:
        """Readies the registers for one edge."""
        lanes = self.lanes
        rows = len(self.radius) + 1
        for distance in range(rows):
            set_row(held, distance, get_row(self.values, edge * rows + distance, lanes), lanes)
            set_row(bars, distance, fill_like(bars, 0.0, lanes), lanes)

    def start_product(self, edge: int, is_onwards: bool, source: Reals, sums: Reals) -> None:
        pass

    def product_row(
        self, held: Reals, source: Reals, sums: Reals, state: int, step: int, behind: Vector
    ) -> tuple[Vector, Vector]:
        """Σ_a T(a, state) source(a), and the `behind` for `state + step`. The first one is 0."""
        lanes = self.lanes
        reach = step * len(self.radius)
        behind += get_row(source, state - reach, lanes)
        outside = behind + get_row(sums, state + reach, lanes)
        return band_row(held, source, state, outside, self.radius, lanes), behind

    def note_row(self, bars: Reals, cavity: Vector, ratios: Reals, state: int) -> None:
        """Takes note of one row of the cavity, for `add_gradient`."""
        for distance in range(len(self.radius)):
            nearby = at_distance(ratios, state, distance, self.lanes)
            add_to_row(bars, distance, cavity * nearby, self.lanes)

    def add_gradient(
        self, gradient: Reals, strip: int, edge: int, bars: Reals, first: Reals, second: Reals
    ) -> None:
        """Adds the adjoint of T, which is first(a) · second(b)."""
        lanes = self.lanes
        rows = len(self.radius) + 1
        for distance in range(len(self.radius)):
            add_to_row(gradient, edge * rows + distance, get_row(bars, distance, lanes), lanes)


@with_compiled_methods
class EdgeTables(NamedTuple):
    """Each edge has a row for each entry of its table. See `Bands` for the methods."""

    values: Reals
    radius: Width  # unused, but for the size of the caller's registers
    states: int
    lanes: Width

    def hold(self, edge: int, held: Reals, bars: Reals) -> None:
        pass

    def start_product(self, edge: int, is_onwards: bool, source: Reals, sums: Reals) -> None:
        size = self.states * self.states * len(self.lanes)
        tables = view(self.values, edge * size, size)
        strides = _strides(self.states, is_onwards)
        times_tables(tables, strides, source, self.states, sums, self.lanes)

    def product_row(
        self, held: Reals, source: Reals, sums: Reals, state: int, step: int, behind: Vector
    ) -> tuple[Vector, Vector]:
        return get_row(sums, state, self.lanes), behind

    def note_row(self, bars: Reals, cavity: Vector, ratios: Reals, state: int) -> None:
        pass

    def add_gradient(
        self, gradient: Reals, strip: int, edge: int, bars: Reals, first: Reals, second: Reals
    ) -> None:
        _add_outer_product(gradient, edge, first, second, self.states, self.lanes)


@with_compiled_methods
class SharedTable(EdgeTables):
    """One table for all edges. Its gradient has a table in each lane of each strip."""

    def start_product(self, edge: int, is_onwards: bool, source: Reals, sums: Reals) -> None:
        strides = _strides(self.states, is_onwards)
        times_table(self.values, strides, source, self.states, sums, self.states, self.lanes)

    def add_gradient(
        self, gradient: Reals, strip: int, edge: int, bars: Reals, first: Reals, second: Reals
    ) -> None:
        _add_outer_product(gradient, strip, first, second, self.states, self.lanes)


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
