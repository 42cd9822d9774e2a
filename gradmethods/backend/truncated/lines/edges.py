"""Brings the edge terms of one direction into the layout of its strips, and their gradient back."""

import math

import numpy as np
from numpy.typing import DTypeLike

from gradmethods.arrays import Reals
from gradmethods.backend.runtime import buffers, simd
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.runtime.rows import fill_like, get_row, set_row
from gradmethods.backend.runtime.simd import SINGLE, Width, width
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.runtime.vector_math import exp
from gradmethods.backend.truncated.lines.pixels import largest_row
from gradmethods.backend.truncated.lines.terms import Bands, EdgeTables, SharedTable, Terms
from gradmethods.backend.truncated.lines.tiles import Lines, Tiling, filled, pack, unpack


class Edges:
    """The edges along all rows, or along all columns.

    Args:
        weights: A shared table, or a band or a table at each (row, column) of edges.
        axis: The axis of the grid that the lines run along.

    Attributes:
        terms: T = exp(weights / ρ), with each edge's largest entry scaled to 1.
        spread: The largest −log T, which is NaN or ∞ if a weight is not finite.
    """

    def __init__(
        self, weights: Reals, is_banded: bool, rho: float, tiling: Tiling, axis: int
    ) -> None:
        self.lines: Lines = tiling.rows if axis == 1 else tiling.columns
        self._axis = axis
        self._rho = rho
        self._shape = weights.shape
        self._given_dtype: DTypeLike = weights.dtype
        self._is_shared = weights.ndim == 2
        states = tiling.states
        lanes = tiling.lanes
        self.terms: Terms
        if self._is_shared:
            self._strips_shape = self.lines.bundles, 1, states * states, len(lanes)
            with np.errstate(over="ignore"):  # the spread shows it
                table = weights.astype(tiling.dtype, order="C").reshape(-1)
            self.spread = _exponentiate(0, 1, table, len(table), rho, SINGLE)
            self.terms = SharedTable(table, SINGLE, states, lanes)
            return

        entries = weights.shape[2] + 1 if is_banded else states * states  # 0 beyond a band
        self._strips_shape = self.lines.strips, self.lines.length - 1, entries, len(lanes)
        values = buffers.aligned(math.prod(self._strips_shape), tiling.dtype)
        pack(self._by_position(weights), values.reshape(self._strips_shape))
        parts = spans(self.lines.strips * (self.lines.length - 1), len(values))
        self.spread = float(np.max(run_spans(_exponentiate, parts, values, entries, rho, lanes)))
        if is_banded:
            self.terms = Bands(values, width(entries - 1), states, lanes)
        else:
            self.terms = EdgeTables(values, SINGLE, states, lanes)

    def zero_bars(self) -> Reals:
        """Room to add up the adjoint of T."""
        return filled(math.prod(self._strips_shape), 0.0, self.terms.values.dtype)

    @np.errstate(over="ignore", invalid="ignore")  # the caller names an overflow
    def gradient(self, bars: Reals, scale: float) -> Reals:
        """`scale` times the gradient in the weights, from the adjoint of T, which it uses up."""
        strips = bars.reshape(self._strips_shape)
        gradient: Reals = np.empty(self._shape, self._given_dtype)
        if self._is_shared:
            totals = strips.sum(axis=0, dtype=np.float64).sum(axis=-1) * self.terms.values
            gradient[...] = totals.reshape(self._shape) * (scale / self._rho)
        else:
            bars *= self.terms.values
            unpack(strips, self._by_position(gradient), scale / self._rho)
        return gradient

    def _by_position(self, weights: Reals) -> Reals:
        """As (positions, entries, lines)."""
        flat = weights.reshape(*weights.shape[:2], math.prod(weights.shape[2:]))
        return flat.transpose(self._axis, 2, 1 - self._axis)


@kernel
def _exponentiate(
    start: int, stop: int, values: Reals, entries: int, rho: float, lanes: Width
) -> float:
    """Replaces the weights of those edges by T, and returns their spread."""
    lowest = check = fill_like(values, 0.0, lanes)
    for first in range(start * entries, stop * entries, entries):
        top = largest_row(values, first, entries, lanes)
        for row in range(first, first + entries):
            exponent = (get_row(values, row, lanes) - top) / rho
            lowest = simd.minimum(lowest, exponent)
            check += exponent * 0.0  # NaN unless it is finite
            set_row(values, row, exp(exponent), lanes)
    return np.float64(simd.total(check) - simd.smallest(lowest))
