"""How a grid lies in memory while its lines are swept.

A *strip* is a set of neighbouring lines, one in each SIMD lane. At each position along them it has
a row for each state. A strip of rows and a strip of columns cross in a square *tile*. An array over
the pixels is a list of tiles, down each strip of columns in turn. A tile *faces* the columns if its
lanes are columns, and transposing it in place makes it face the rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from gradmethods.arrays import Reals
from gradmethods.backend.runtime import buffers, simd
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import fill_like
from gradmethods.backend.runtime.simd import SINGLE, Width, load, store
from gradmethods.backend.runtime.team import MAX_PARTS
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.runtime.transposition import transpose_square

_ROW_BYTES = 32  # one AVX2 register. With two to a row, the reverse runs out of registers.


@with_compiled_methods
class Lines(NamedTuple):
    """All the rows of a grid, or all its columns."""

    lanes: Width
    states: int
    length: int  # the pixels in a line
    strips: int
    bundles: int  # of neighbouring strips, each of which one thread takes in order
    tiles: int  # in a strip
    strip_step: int  # in rows, from a tile to the one beside it in the next strip
    tile_step: int  # in rows, from a tile to the next of its strip

    def first_row(self, strip: int, position: int) -> int:
        tile, within = divmod(position, len(self.lanes))
        return strip * self.strip_step + tile * self.tile_step + within * self.states

    def strips_of(self, bundle: int) -> range:
        first = self.strips * bundle // self.bundles
        return range(first, self.strips * (bundle + 1) // self.bundles)

    def edge_after(self, strip: int, position: int, step: int) -> int:
        """The edges from `position` to `position + step`, counted along each strip in turn."""
        return strip * (self.length - 1) + min(position, position + step)


class Tiling:
    """The tiles of one grid in one precision. The last strips are filled up with idle lines."""

    def __init__(self, states: int, height: int, width: int, dtype: DTypeLike) -> None:
        self.dtype: np.dtype = np.dtype(dtype)
        self.states = states
        self.shape = states, height, width
        side = _ROW_BYTES // self.dtype.itemsize
        self.lanes = simd.width(side)
        down = -(-height // side)
        across = -(-width // side)
        tile = side * states
        self.rows = self._lines(width, down, across, tile, down * tile)
        self.columns = self._lines(height, across, down, down * tile, tile)
        self.size = down * across * tile * side
        self._tiles = down * across
        self._strips_shape = across, down * side, states, side

    def _lines(self, length: int, strips: int, tiles: int, *steps: int) -> Lines:
        return Lines(self.lanes, self.states, length, strips, min(strips, MAX_PARTS), tiles, *steps)

    def empty(self) -> Reals:
        return buffers.aligned(self.size, self.dtype)

    def empty_image(self, dtype: DTypeLike) -> Reals:
        return buffers.aligned(math.prod(self.shape), dtype).reshape(self.shape)

    def full(self, value: float) -> Reals:
        return filled(self.size, value, self.dtype)

    def pack(self, image: Reals, scale: float = 1.0) -> Reals:
        """Tiles that face the columns, from an array of (states, height, width)."""
        tiles = self.empty()
        pack(image.transpose(1, 0, 2), tiles.reshape(self._strips_shape), scale)
        return tiles

    def unpack(self, tiles: Reals, image: Reals, scale: float = 1.0) -> Reals:
        """The reverse of `pack`, into `image`."""
        unpack(tiles.reshape(self._strips_shape), image.transpose(1, 0, 2), scale)
        return image

    def turn(self, tiles: Reals) -> Reals:
        """Makes the tiles face the other way, in place."""
        self.for_tiles(_turn, tiles)
        return tiles

    def for_tiles(self, function: Any, *arguments: Any) -> list[Any]:
        """Runs the kernel `function(start, stop, states, lanes, *arguments)` over all tiles."""
        parts = spans(self._tiles, self.size)
        return run_spans(function, parts, self.states, self.lanes, *arguments)


def filled(size: int, value: float, dtype: DTypeLike) -> Reals:
    array: Any = buffers.aligned(size, dtype)
    buffers.fill(array, value)
    return array  # type: ignore[no-any-return]


def pack(array: Reals, strips: Reals, scale: float = 1.0) -> None:
    """Copies `scale` times (positions, entries, lines) to (strips, positions, entries, lanes).

    `array` may have any strides. Where `strips` is larger, it is filled up with zeros.
    """
    if min(array.strides) < 0 or not array.flags.aligned:
        array = array.copy()
    _move(_pack, array, strips, scale, is_written=False)


def unpack(strips: Reals, array: Reals, scale: float = 1.0) -> None:
    """The reverse of `pack`."""
    _move(_unpack, array, strips, scale, is_written=True)


def _move(function: Any, array: Reals, strips: Reals, scale: float, is_written: bool) -> None:
    strides = tuple(stride // array.itemsize for stride in array.strides)
    # Kernels do not check indices, so the first entry gives them the whole array.
    origin = as_strided(array, (min(array.size, 1),), (array.itemsize,), writeable=is_written)
    parts = spans(strips.shape[1], strips.size)
    sizes = _Sizes(*array.shape, *strides, *strips.shape[:3])
    run_spans(
        function, parts, origin, strips.reshape(-1), scale, sizes, simd.width(strips.shape[3])
    )


@with_compiled_methods
class _Sizes(NamedTuple):
    """The shape and the strides of an array, and the shape of its strips."""

    positions: int
    entries: int
    lines: int
    position_stride: int
    entry_stride: int
    line_stride: int
    strips: int
    strip_positions: int
    strip_entries: int

    def places(self, strip: int, position: int, entry: int, side: int) -> tuple[int, int, int]:
        """Where a row starts in the array and in the strips, and how many lanes the array has."""
        first_line = strip * side
        at = position * self.position_stride + entry * self.entry_stride
        row = (strip * self.strip_positions + position) * self.strip_entries + entry
        is_inside = position < self.positions and entry < self.entries
        count = min(side, self.lines - first_line) if is_inside else 0
        return at + first_line * self.line_stride, row * side, count


@kernel
def _pack(
    start: int, stop: int, array: Reals, strips: Reals, scale: float, sizes: _Sizes, lanes: Width
) -> None:
    for position in range(start, stop):
        for strip in range(sizes.strips):
            for entry in range(sizes.strip_entries):
                source, target, count = sizes.places(strip, position, entry, len(lanes))
                if count == len(lanes) and sizes.line_stride == 1:
                    store(strips, target, load(array, source, lanes) * scale)
                    continue
                store(strips, target, fill_like(strips, 0.0, lanes))
                for lane in range(count):
                    value = load(array, source + lane * sizes.line_stride, SINGLE)
                    store(strips, target + lane, value * scale)


@kernel
def _unpack(
    start: int, stop: int, array: Reals, strips: Reals, scale: float, sizes: _Sizes, lanes: Width
) -> None:
    for position in range(start, stop):
        for strip in range(sizes.strips):
            for entry in range(sizes.entries):
                target, source, count = sizes.places(strip, position, entry, len(lanes))
                if count == len(lanes) and sizes.line_stride == 1:
                    store(array, target, load(strips, source, lanes) * scale)
                    continue
                for lane in range(count):
                    value = load(strips, source + lane, SINGLE)
                    store(array, target + lane * sizes.line_stride, value * scale)


@inline
def turn_tile(tiles: Reals, first_row: int, states: int, lanes: Width) -> None:
    for row in range(first_row, first_row + states):
        transpose_square(tiles, row * len(lanes), states * len(lanes), lanes)


@kernel
def _turn(start: int, stop: int, states: int, lanes: Width, tiles: Reals) -> None:
    for tile in range(start, stop):
        turn_tile(tiles, tile * len(lanes) * states, states, lanes)
