"""An edge's weights times a vector, and the reverse of that product."""

from typing import Any

from gradmethods.arrays import Floats
from gradmethods.backend.kinds.products import times_band
from gradmethods.backend.log_sums import peak_of
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import helper, inline
from gradmethods.backend.runtime.rows import view
from gradmethods.backend.runtime.simd import SINGLE, load, store
from gradmethods.backend.runtime.vector_math import exp
from gradmethods.backend.truncated.edges import LANES, Edge, Problem, Work

_FIRST, _COUNT, _PEAK = range(3)  # the entries of `Work.loaded`


@helper
def exponentiate(logs: Floats, peak: float, target: Floats, count: int) -> None:
    """target = exp(logs − peak), for arrays of `Work`. It is at most 1, and 0 for −inf − (−inf)."""
    for at in range(0, count, len(LANES)):
        store(target, at, exp(simd.minimum(0.0, load(logs, at, LANES) - peak)))


@inline
def load_weights(problem: Problem, edge: Edge, work: Work) -> int:
    """Set the weights to (θ − its peak) / c_α, and return how many they are.

    Where the edge before had the same, as it often does with a shared table, it sets none.
    """
    count = problem.factors[edge.factor]
    if work.loaded[_FIRST] == edge.first and work.loaded[_COUNT] == count:
        return 0
    size = edge.reach if edge.reach else edge.rows * edge.columns
    for at in range(size):
        work.weights[at] = view(problem.theta, edge.first, size)[at]
    if edge.reach:
        # Where no entry lies beyond the band, its 0 must not count as the peak.
        has_beyond = edge.reach < max(edge.rows, edge.columns)
        work.weights[size] = 0.0 if has_beyond else work.weights[0]
        size += 1
    peak = peak_of(work.weights, 0, size)
    scale = 1 / count
    for at in range(size):
        work.weights[at] = (work.weights[at] - peak) * scale
    work.loaded[_FIRST] = edge.first
    work.loaded[_COUNT] = count
    work.loaded[_PEAK] = peak
    return size


@inline
def theta_peak(work: Work) -> float:
    """What `load_weights` took off the log-potentials."""
    return float(work.loaded[_PEAK])


@inline
def multiply(edge: Edge, work: Work) -> None:
    """product(column) = Σ_row weights(row, column) · source(row)."""
    if edge.reach:
        _times_band(work.weights, edge.reach, work.source, edge.rows, work.product, edge.columns)
        return
    for column in range(edge.columns):
        work.product[column] = 0.0
    if edge.inner == 1:
        for row in range(edge.rows):
            line = view(work.weights, row * edge.columns, edge.columns)
            _add_scaled(work.product, line, work.source[row])
        return
    for outer in range(edge.rows // edge.inner):
        source = view(work.source, outer * edge.inner, edge.inner)
        for column in range(edge.columns):
            line = view(work.weights, (outer * edge.columns + column) * edge.inner, edge.inner)
            work.product[column] += _dot(line, source)


@inline
def pull_back_source(edge: Edge, work: Work) -> None:
    """Add to `cavity_bars` what `product_bars` gives them, where the source is their exp."""
    bars = work.product_bars
    if edge.reach:
        _times_band(work.weights, edge.reach, bars, edge.columns, work.source_bars, edge.rows)
    elif edge.inner == 1:
        for row in range(edge.rows):
            line = view(work.weights, row * edge.columns, edge.columns)
            work.source_bars[row] = _dot(line, bars)
    else:
        for row in range(edge.rows):
            work.source_bars[row] = 0.0
        for outer in range(edge.rows // edge.inner):
            source_bars = view(work.source_bars, outer * edge.inner, edge.inner)
            for column in range(edge.columns):
                line = view(work.weights, (outer * edge.columns + column) * edge.inner, edge.inner)
                _add_scaled(source_bars, line, bars[column])
    for row in range(edge.rows):
        work.cavity_bars[row] += work.source[row] * work.source_bars[row]


@inline
def pull_back_weights(
    edge: Edge, work: Work, slopes: Floats, scale: float, gradient: Floats
) -> None:
    """Add to the gradient what `product_bars` gives it, where dweights/dθ = scale · slopes."""
    source = work.source
    bars = work.product_bars
    if edge.reach:
        for distance in range(edge.reach):
            total = _diagonal(source, edge.rows, bars, edge.columns, distance)
            if distance:
                total += _diagonal(bars, edge.columns, source, edge.rows, distance)
            gradient[edge.first + distance] += scale * slopes[distance] * total
    elif edge.inner == 1:
        for row in range(edge.rows):
            at = row * edge.columns
            target = view(gradient, edge.first + at, edge.columns)
            _add_product(target, view(slopes, at, edge.columns), bars, scale * source[row])
    else:
        for outer in range(edge.rows // edge.inner):
            part = view(source, outer * edge.inner, edge.inner)
            for column in range(edge.columns):
                at = (outer * edge.columns + column) * edge.inner
                target = view(gradient, edge.first + at, edge.inner)
                _add_product(target, view(slopes, at, edge.inner), part, scale * bars[column])


@helper
def _times_band(
    band: Floats, reach: int, source: Floats, states: int, target: Floats, count: int
) -> None:
    for a in range(states, max(states, count) + reach):
        source[a] = 0.0
    # Only the length of the radius is read. That of an array keeps it out of the kernel's type.
    radius: Any = view(band, 0, reach)
    times_band(band, source, states, target, count, radius, SINGLE)


@inline
def _diagonal(left: Floats, n_left: int, right: Floats, n_right: int, offset: int) -> float:
    """Σ left(a) · right(a + offset)."""
    count = max(0, min(n_left, n_right - offset))
    return _dot(view(right, offset, count), left)


@inline
def _dot(left: Floats, right: Floats) -> float:
    """Over the length of `left`."""
    tail = len(left) - len(left) % len(LANES)
    sums = simd.fill(0.0, LANES)
    for at in range(0, tail, len(LANES)):
        sums += load(left, at, LANES) * load(right, at, LANES)
    total: float = simd.total(sums)
    for at in range(tail, len(left)):
        total += left[at] * right[at]
    return total


@inline
def _add_scaled(target: Floats, source: Floats, scale: float) -> None:
    """Over the length of `source`."""
    for at in range(len(source)):
        target[at] += scale * source[at]


@inline
def _add_product(target: Floats, left: Floats, right: Floats, scale: float) -> None:
    """Over the length of `target`."""
    for at in range(len(target)):
        target[at] += scale * left[at] * right[at]
