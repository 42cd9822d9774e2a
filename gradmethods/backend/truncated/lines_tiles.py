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
from gradmethods.backend.runtime import buffers
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.methods import with_compiled_methods
from gradmethods.backend.runtime.rows import fill_like, set_row
from gradmethods.backend.runtime.simd import SINGLE, Width, load, store, width
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.runtime.transposition import transpose_square

_ROW_BYTES = 32  # a cache line, so that a row of the tape is written without being read


@with_compiled_methods
class Lines(NamedTuple):
    """All the rows of a grid, or all its columns."""

    lanes: Width
    states: int
    length: int  # the pixels in a line
    strips: int
    tiles: int  # in a strip
    strip_step: int  # in rows, from a tile to the one beside it in the next strip
    tile_step: int  # in rows, from a tile to the next of its strip

    def first_row(self, strip: int, position: int) -> int:
        tile, within = divmod(position, len(self.lanes))
        return strip * self.strip_step + tile * self.tile_step + within * self.states

    def edge_after(self, strip: int, position: int, step: int) -> int:
        """The edges from `position` to `position + step`, counted along each strip in turn."""
        return strip * (self.length - 1) + min(position, position + step)


class Tiling:
    """The tiles of one grid in one precision. The last strips are filled up with idle lines."""

    def __init__(self, states: int, height: int, breadth: int, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.states = states
        self.shape = states, height, breadth
        side = _ROW_BYTES // self.dtype.itemsize
        self.lanes = width(side)
        down = -(-height // side)
        across = -(-breadth // side)
        tile = side * states
        self.rows = Lines(self.lanes, states, breadth, down, across, tile, down * tile)
        self.columns = Lines(self.lanes, states, height, across, down, down * tile, tile)
        self.size = down * across * tile * side
        self._tiles = down * across
        self._strips_shape = across, down * side, states, side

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
    layouts = array.shape, strides, strips.shape[:3], width(strips.shape[3])
    run_spans(function, parts, origin, strips.reshape(-1), scale, *layouts)


_Triple = tuple[int, int, int]


@kernel
def _pack(
    start: int,
    stop: int,
    array: Reals,
    strips: Reals,
    scale: float,
    shape: _Triple,
    strides: _Triple,
    room: _Triple,
    lanes: Width,
) -> None:
    side = len(lanes)
    for position in range(start, stop):
        for strip in range(room[0]):
            lines = min(side, shape[2] - strip * side)
            for entry in range(room[2]):
                row = (strip * room[1] + position) * room[2] + entry
                at = position * strides[0] + entry * strides[1] + strip * side * strides[2]
                is_inside = position < shape[0] and entry < shape[1]
                if is_inside and lines == side and strides[2] == 1:
                    set_row(strips, row, load(array, at, lanes) * scale, lanes)
                    continue
                set_row(strips, row, fill_like(strips, 0.0, lanes), lanes)
                for lane in range(lines if is_inside else 0):
                    store(strips, row * side + lane, load(array, at, SINGLE) * scale)
                    at += strides[2]


@kernel
def _unpack(
    start: int,
    stop: int,
    array: Reals,
    strips: Reals,
    scale: float,
    shape: _Triple,
    strides: _Triple,
    room: _Triple,
    lanes: Width,
) -> None:
    side = len(lanes)
    for position in range(start, min(stop, shape[0])):
        for entry in range(shape[1]):
            for strip in range(room[0]):
                lines = min(side, shape[2] - strip * side)
                source = ((strip * room[1] + position) * room[2] + entry) * side
                at = position * strides[0] + entry * strides[1] + strip * side * strides[2]
                if lines == side and strides[2] == 1:
                    store(array, at, load(strips, source, lanes) * scale)
                    continue
                for lane in range(lines):
                    store(
                        array, at + lane * strides[2], load(strips, source + lane, SINGLE) * scale
                    )


@inline
def turn_tile(tiles: Reals, first_row: int, states: int, lanes: Width) -> None:
    for row in range(first_row, first_row + states):
        transpose_square(tiles, row * len(lanes), states * len(lanes), lanes)


@kernel
def _turn(start: int, stop: int, states: int, lanes: Width, tiles: Reals) -> None:
    for tile in range(start, stop):
        turn_tile(tiles, tile * len(lanes) * states, states, lanes)
