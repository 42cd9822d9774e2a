"""Messages along each line of a strip and back again, and the exact reverse of that.

A pass takes each pixel's message from the side that it came from, and no longer needs the one from
the other side once it has gone by. So one array, `messages`, holds both in turn. Likewise
`crossing` brings what the other direction gives to each belief, and takes back what this one gives.
The rows multiply the unaries in, both on the way in and on the way out, so the columns need none.

The tape holds the normalised cavities q, and nothing else. A message is m = Tq, so the reverse gets
it from one more product. That is quicker than reading it from memory, and needs no powers.
"""

from typing import NamedTuple

from gradmethods.arrays import Reals
from gradmethods.backend.runtime import processor
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import (
    add_to_row,
    fill_like,
    get_row,
    prefetch_row,
    set_row,
    view,
    work_rows,
)
from gradmethods.backend.runtime.simd import SINGLE, Vector, Width
from gradmethods.backend.truncated.lines.powers import Form
from gradmethods.backend.truncated.lines.terms import Registers, Terms
from gradmethods.backend.truncated.lines.tiles import Lines, turn_tile

_WORK_VECTORS = 5  # what the reverse needs. A pass forwards needs three.
_TAPE_LEAD = 64  # rows that the tape is asked for ahead of its use, to cover the memory's latency


class Forward(NamedTuple):
    """The arrays of a sweep in one direction. The last three may be empty."""

    crossing: Reals
    messages: Reals  # between sweeps, those that came backwards
    unaries: Reals
    onward_messages: Reals  # receives a copy of the others
    tape: Reals


class Reverse(NamedTuple):
    """The adjoints of the logs of the arrays in `Forward`. `unaries` may be empty."""

    crossing: Reals
    messages: Reals
    unaries: Reals
    terms: Reals  # the adjoint of T itself
    tape: Reals


@kernel
def sweep_strips(
    start: int, stop: int, lines: Lines, terms: Terms, form: Form, arrays: Forward
) -> None:
    lanes = lines.lanes
    work = work_rows(arrays.crossing, _WORK_VECTORS * _work_size(terms), lanes)
    _fill_rows(work, _WORK_VECTORS * _work_size(terms), 0.0, lanes)
    mode = processor.flush_subnormals()
    for bundle in range(start, stop):
        for strip in lines.strips_of(bundle):
            _pass(lines, strip, 1, terms, form, arrays, work)
            if len(arrays.onward_messages):
                _copy_strip(lines, strip, arrays.messages, arrays.onward_messages)
            _pass(lines, strip, -1, terms, form, arrays, work)
            _reset_idle_pixels(lines, strip, arrays)
    processor.restore_mode(mode)
    processor.finish_streams()


@kernel
def reverse_strips(
    start: int, stop: int, lines: Lines, terms: Terms, rho: float, bars: Reverse
) -> None:
    lanes = lines.lanes
    work = work_rows(bars.crossing, _WORK_VECTORS * _work_size(terms), lanes)
    _fill_rows(work, _WORK_VECTORS * _work_size(terms), 0.0, lanes)
    mode = processor.flush_subnormals()
    for bundle in range(start, stop):
        for strip in lines.strips_of(bundle):
            _reverse_pass(lines, bundle, strip, 1, terms, rho, bars, work)
            _reverse_pass(lines, bundle, strip, -1, terms, rho, bars, work)
    processor.restore_mode(mode)


@inline
def _pass(
    lines: Lines, strip: int, step: int, terms: Terms, form: Form, arrays: Forward, work: Reals
) -> None:
    lanes = lines.lanes
    states = lines.states
    cavity = _work_vector(work, 0, terms)
    sums = _work_vector(work, 1, terms)
    message = _work_vector(work, 2, terms)
    band = work_rows(work, terms.radius + SINGLE, lanes)
    window = work_rows(work, terms.radius + terms.radius, lanes)
    held = Registers(band, work_rows(work, terms.radius, lanes), window)
    zero = fill_like(work, 0.0, lanes)
    edges = lines.length - 1
    taped = (2 * strip if step > 0 else 2 * strip + 1) * edges * states

    _fill_rows(message, states, form.uniform, lanes)
    for done in range(lines.length):
        position = done if step > 0 else edges - done
        at = lines.first_row(strip, position)
        if step > 0 and position % len(lanes) == 0:
            turn_tile(arrays.crossing, at, states, lanes)

        total = zero
        for a in range(states):
            row = _take_message(at + a, get_row(message, a, lanes), step, form, arrays, lanes)
            total += row
            set_row(cavity, a, row, lanes)
            set_row(sums, a, total, lanes)
        if done == edges:
            break

        edge = lines.edge_after(strip, position, step)
        terms.start_product(edge, step > 0, cavity, sums, -1, held)
        scale = 1.0 / total
        ahead = at + step * lines.tile_step
        for b in range(states - 1, -1, -1):
            row = terms.product_row(cavity, sums, b, -1, held)
            set_row(message, b, form.stored(row * scale), lanes)
            if len(arrays.tape):
                normalised = get_row(cavity, b, lanes) * scale
                processor.stream(arrays.tape, (taped + b) * len(lanes), normalised)
            _prefetch(arrays, ahead + b, lanes)
        taped += states


@inline
def _take_message(
    row: int, message: Vector, step: int, form: Form, arrays: Forward, lanes: Width
) -> Vector:
    """Stores one row of the message that has reached a pixel, and returns that of its cavity."""
    opposite = get_row(arrays.messages, row, lanes)
    field = get_row(arrays.crossing, row, lanes)
    share = form.for_belief(message, opposite)
    if len(arrays.unaries):
        unary = get_row(arrays.unaries, row, lanes)
        field *= unary
        share *= unary
    set_row(arrays.messages, row, message, lanes)
    if step < 0:
        set_row(arrays.crossing, row, share, lanes)
    return field * form.for_cavity(message, opposite)


@inline
def _reverse_pass(
    lines: Lines,
    bundle: int,
    strip: int,
    step: int,
    terms: Terms,
    rho: float,
    bars: Reverse,
    work: Reals,
) -> None:
    """Undoes the pass that went against `step`.

    With m = Tq and q = n / Σn, the adjoint b of log m gives the ratios y = b / m. The adjoint of T
    is then q ⊗ y, and that of log n is q · (Tᵀy − Σb). Σb is 0 but for rounding, which would grow
    from sweep to sweep if it were left in.
    """
    lanes = lines.lanes
    states = lines.states
    cavity = _work_vector(work, 0, terms)
    sums = _work_vector(work, 1, terms)
    cavity_bar = _work_vector(work, 2, terms)
    ratios = _work_vector(work, 3, terms)
    ratio_sums = _work_vector(work, 4, terms)
    band = work_rows(work, terms.radius + SINGLE, lanes)
    window = work_rows(work, terms.radius + terms.radius, lanes)
    held = Registers(band, work_rows(work, terms.radius, lanes), window)
    zero = fill_like(work, 0.0, lanes)
    edges = lines.length - 1
    taped = (2 * strip + 2 if step > 0 else 2 * strip + 1) * edges * states

    _fill_rows(cavity_bar, states, 0.0, lanes)
    for done in range(lines.length):
        position = done if step > 0 else edges - done
        at = lines.first_row(strip, position)
        if step > 0 and position % len(lanes) == 0:
            turn_tile(bars.crossing, at, states, lanes)
        if done == edges:
            for b in range(states):
                _take_cavity_bar(at + b, get_row(cavity_bar, b, lanes), step, rho, bars, lanes)
            break

        taped -= states
        total = zero
        for a in range(states):
            row = get_row(bars.tape, taped + a, lanes)
            total += row
            set_row(cavity, a, row, lanes)
            set_row(sums, a, total, lanes)

        edge = lines.edge_after(strip, position, step)
        terms.start_product(edge, step < 0, cavity, sums, -1, held)
        total = bar_total = zero
        for b in range(states - 1, -1, -1):
            message = terms.product_row(cavity, sums, b, -1, held)
            bar = _take_cavity_bar(at + b, get_row(cavity_bar, b, lanes), step, rho, bars, lanes)
            bar_total += bar
            ratio = bar / message
            total += ratio
            set_row(ratios, b, ratio, lanes)
            set_row(ratio_sums, b, total, lanes)
            prefetch_row(bars.tape, taped + b - states - _TAPE_LEAD, lanes)

        terms.start_product(edge, step > 0, ratios, ratio_sums, 1, held)
        ahead = at + step * lines.tile_step
        for a in range(states):
            row = terms.product_row(ratios, ratio_sums, a, 1, held)
            probability = get_row(cavity, a, lanes)
            terms.note_row(probability, ratios, a, held)
            set_row(cavity_bar, a, probability * (row - bar_total), lanes)
            _prefetch(bars, ahead + a, lanes)
        if step > 0:
            terms.add_gradient(bars.terms, bundle, edge, ratios, cavity, held)
        else:
            terms.add_gradient(bars.terms, bundle, edge, cavity, ratios, held)


@inline
def _take_cavity_bar(
    row: int, cavity_bar: Vector, step: int, rho: float, bars: Reverse, lanes: Width
) -> Vector:
    """The reverse of `_take_message`. Between the passes, `messages` has the first cavity_bar."""
    share_bar = get_row(bars.crossing, row, lanes)
    earlier = get_row(bars.messages, row, lanes)
    message_bar = (share_bar + cavity_bar) * rho
    if step > 0:
        set_row(bars.messages, row, cavity_bar, lanes)
        return message_bar + earlier

    field_bar = earlier + cavity_bar
    set_row(bars.crossing, row, field_bar, lanes)
    set_row(bars.messages, row, cavity_bar * (rho - 1), lanes)
    if len(bars.unaries):
        add_to_row(bars.unaries, row, field_bar + share_bar, lanes)
    return message_bar + earlier * (rho - 1)


@inline
def _prefetch(arrays: Forward | Reverse, row: int, lanes: Width) -> None:
    prefetch_row(arrays.crossing, row, lanes)
    prefetch_row(arrays.messages, row, lanes)
    if len(arrays.unaries):
        prefetch_row(arrays.unaries, row, lanes)


@inline
def _reset_idle_pixels(lines: Lines, strip: int, arrays: Forward) -> None:
    """Those past the end get no messages. They are in idle lines that must stay within range."""
    lanes = lines.lanes
    one = fill_like(arrays.crossing, 1.0, lanes)
    first = lines.first_row(strip, lines.length)
    idle = lines.tiles * len(lanes) - lines.length
    for row in range(first, first + idle * lines.states):
        share = get_row(arrays.unaries, row, lanes) if len(arrays.unaries) else one
        set_row(arrays.crossing, row, share, lanes)


@inline
def _copy_strip(lines: Lines, strip: int, source: Reals, target: Reals) -> None:
    lanes = lines.lanes
    for tile in range(lines.tiles):
        first = lines.first_row(strip, tile * len(lanes))
        for row in range(first, first + len(lanes) * lines.states):
            set_row(target, row, get_row(source, row, lanes), lanes)


@inline
def _work_size(terms: Terms) -> int:
    return terms.states + 2 * len(terms.radius)


@inline
def _work_vector(work: Reals, index: int, terms: Terms) -> Reals:
    """A row for each state, with a radius of zeros on either side."""
    first = index * _work_size(terms) + len(terms.radius)
    return view(work, first * len(terms.lanes), terms.states * len(terms.lanes))


@inline
def _fill_rows(rows: Reals, count: int, value: float, lanes: Width) -> None:
    for row in range(count):
        set_row(rows, row, fill_like(rows, value, lanes), lanes)
