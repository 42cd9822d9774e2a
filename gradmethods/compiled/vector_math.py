"""exp, log and small matrix products on SIMD vectors. Numba has only the C library's scalar functions."""

import math

from gradmethods.arrays import Floats
from gradmethods.compiled import simd
from gradmethods.compiled.jit import helper, inline
from gradmethods.compiled.simd import SINGLE, STREAM, Vector, Width, load, store

_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_TWO_52 = 2.0**52
_ROUNDER = 1.5 * _TWO_52 + 1023  # adding it leaves round(x) + 1023 in the low bits
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / k for k in range(19, 0, -2))


@inline
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Horner's rule on the even and the odd terms apart, which halves the chain of dependent steps."""
    square = x * x
    odd, even = square * coefficients[0] + coefficients[2], square * coefficients[1] + coefficients[3]
    for k in range(4, len(coefficients), 2):
        odd, even = odd * square + coefficients[k], even * square + coefficients[k + 1]
    return odd * x + even


@inline
def exp(x: Vector) -> Vector:
    """exp(x) to a few ulp for x ≤ 709, and 0 from −708 down and for NaN."""
    biased = x * (1 / math.log(2)) + _ROUNDER
    power = biased - _ROUNDER
    remainder = x - power * _LN2_HIGH - power * _LN2_LOW
    value = _polynomial(_EXP_SERIES, remainder) * simd.bits_into_exponent(biased)
    return simd.if_above(x, -708.0, value, 0.0)


@inline
def log(x: Vector) -> Vector:
    """log(x) to a few ulp, for x between 1e-307 and 1e307."""
    # x = 2^power · m with m in [√½, √2), and log m = 2 atanh((m − 1) / (m + 1)).
    biased = simd.bits_from_exponent(x * math.sqrt(2))
    power = simd.bitwise_or(biased, _TWO_52) - (_TWO_52 + 1023)
    scale = simd.bits_into_exponent(biased)
    s = (x - scale) / (x + scale)
    return power * _LN2_HIGH + (s * _polynomial(_ATANH_SERIES, s * s) + power * _LN2_LOW)


@helper
def log_add(x: Vector, y: Vector) -> Vector:
    """log(exp(x) + exp(y)). Where both are −inf their difference is NaN, for which `exp` gives 0."""
    high = simd.maximum(x, y)
    return high + log(exp(simd.minimum(x, y) - high) + 1.0)


@helper
def exp_range(source: Floats, scale: float, target: Floats, start: int, stop: int) -> None:
    """`target[start:stop] = exp(scale * source[start:stop])`."""
    tail = stop - (stop - start) % len(STREAM)
    for at in range(start, tail, len(STREAM)):
        store(target, at, exp(load(source, at, STREAM) * scale))
    for at in range(tail, stop):
        store(target, at, exp(load(source, at, SINGLE) * scale))


@inline
def contract(tables: Floats, start: int, left: Vector, right: Vector, lanes: Width) -> tuple[Vector, Vector]:
    """T·right and left·T for the square table T at `start`, which is read once for both."""
    by_row = by_column = simd.fill(0.0, lanes)
    for a in range(len(lanes)):
        row = load(tables, start + a * len(lanes), lanes)
        by_row = simd.replace(by_row, a, simd.total(row * right))
        by_column = row * left[a] + by_column
    return by_row, by_column


@inline
def add_to(array: Floats, start: int, vector: Vector, lanes: Width) -> None:
    store(array, start, load(array, start, lanes) + vector)


@inline
def times_table(left: Vector, tables: Floats, start: int, lanes: Width) -> Vector:
    """left·T for the square table T at `start`."""
    product = simd.fill(0.0, lanes)
    for a in range(len(lanes)):
        product = load(tables, start + a * len(lanes), lanes) * left[a] + product
    return product
