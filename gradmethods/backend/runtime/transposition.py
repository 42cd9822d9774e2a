"""Moves items between an ordinary array and rows that hold one item in each SIMD lane.

The items lie anywhere in the array, each with its entries side by side. Moving several entries at
once is a transposition in registers, which takes fewer instructions than moving them one by one.
"""

from typing import Any

from numba import types
from numpy.typing import NDArray

from gradmethods.backend.runtime import codegen
from gradmethods.backend.runtime.codegen import (
    INT64,
    VectorType,
    address,
    lane_addresses,
    primitive,
    shuffle,
)
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.processor import permutes_freely
from gradmethods.backend.runtime.simd import PAIR, SINGLE, Width, width

_Array = NDArray[Any]

_FOUR = width(4)
_EIGHT = width(8)
_GROUP_BITS = 128  # most shuffles of wider vectors work on each such group of lanes apart


def padded_count(count: int) -> int:
    """`count` rounded up to what moves in the fewest steps: 1, 2, 4, or a multiple of 8."""
    if count <= 2:
        return count
    if count <= 4:
        return 4
    return (count + 7) // 8 * 8


def _regroup(builder: Any, vectors: list[Any], count: int) -> list[Any]:
    """The same numbers in the same order, in vectors of `count` lanes."""
    length = vectors[0].type.count
    while length < count:
        length *= 2
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(builder, left, right, range(length)) for left, right in pairs]
    pieces = [range(start, start + count) for start in range(0, length, count)]
    return [shuffle(builder, vector, vector, piece) for vector in vectors for piece in pieces]


def _unzip(builder: Any, vectors: list[Any]) -> list[Any]:
    """The even elements and then the odd ones. Done log₂ n times, it transposes n columns."""
    count = vectors[0].type.count
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    picks = [range(parity, 2 * count, 2) for parity in (0, 1)]
    return [shuffle(builder, left, right, pick) for pick in picks for left, right in pairs]


def _zip(builder: Any, vectors: list[Any]) -> list[Any]:
    """The reverse of `_unzip`."""
    count = vectors[0].type.count
    half = len(vectors) // 2
    interleaved = [k // 2 + k % 2 * count for k in range(2 * count)]
    picks = [interleaved[:count], interleaved[count:]]
    pairs = zip(vectors[:half], vectors[half:], strict=True)
    return [shuffle(builder, left, right, pick) for left, right in pairs for pick in picks]


def _transposed_groups(builder: Any, rows: list[Any]) -> list[Any]:
    """Transposes each of the squares that lie side by side in these rows."""
    group = len(rows)
    half = group // 2
    count = rows[0].type.count
    low = [k - k % group + k % group // 2 + k % 2 * count for k in range(count)]
    high = [pick + half for pick in low]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [shuffle(builder, *pair, picks) for pair in pairs for picks in (low, high)]
    return rows


def _move_by_groups(
    builder: Any, items: list[Any], places: list[Any], scalar: Any, is_gather: bool
) -> None:
    """Loads and stores take 128 bits of each item to its place, so no shuffle leaves its group."""
    group = _GROUP_BITS // scalar.bitwidth
    piece_type = VectorType(scalar, group)
    row_type = VectorType(scalar, len(items))
    for skip in range(0, len(places), group):
        pieces = [builder.gep(item, [INT64(skip)]) for item in items]
        own_places = places[skip : skip + group]
        if is_gather:
            loaded = [codegen.load_vector(builder, piece, piece_type) for piece in pieces]
            rows = [_regroup(builder, loaded[k::group], len(items))[0] for k in range(group)]
            for place, row in zip(own_places, _transposed_groups(builder, rows), strict=True):
                codegen.store_vector(builder, place, row, scalar)
            continue
        rows = [codegen.load_vector(builder, place, row_type) for place in own_places]
        for k, row in enumerate(_transposed_groups(builder, rows)):
            for piece, value in zip(pieces[k::group], _regroup(builder, [row], group), strict=True):
                codegen.store_vector(builder, piece, value, scalar)


def _block_mover(is_gather: bool) -> Any:
    """Moves `array[starts[first + lane] + skip + k]` to or from row `row + k`, for k in a block."""

    def typer(
        _: Any,
        array: Any,
        starts: Any,
        first: Any,
        skip: Any,
        rows: Any,
        offset: Any,
        block: Any,
        lanes: Any,
    ) -> Any:
        item_type = VectorType(array.dtype, block.count)
        row_type = VectorType(rows.dtype, lanes.count)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            items = lane_addresses(context, builder, signature, values, lanes.count)
            origin = address(context, builder, signature, values, argument=4)
            places = [builder.gep(origin, [INT64(k * lanes.count)]) for k in range(block.count)]
            is_long = min(block.count, lanes.count) * array.dtype.bitwidth >= _GROUP_BITS
            if is_long and array.dtype == rows.dtype and not permutes_freely(context):
                _move_by_groups(builder, items, places, array.dtype, is_gather)
            elif is_gather:
                transpose(builder, items, item_type, places, row_type)
            else:
                transpose(builder, places, row_type, items, item_type)

        def transpose(
            builder: Any, sources: Any, source_type: Any, targets: Any, target_type: Any
        ) -> None:
            vectors = [codegen.load_vector(builder, source, source_type) for source in sources]
            vectors = [codegen.convert(builder, vector, rows.dtype) for vector in vectors]
            vectors = _regroup(builder, vectors, lanes.count)
            for _ in range(block.count.bit_length() - 1):
                vectors = _unzip(builder, vectors) if is_gather else _zip(builder, vectors)
            vectors = _regroup(builder, vectors, target_type.count)
            for target, vector in zip(targets, vectors, strict=True):
                codegen.store_vector(builder, target, vector, target_type.scalar)

        index = types.int64
        return types.void(array, starts, index, index, rows, index, block, lanes), generate

    return primitive(typer)


def _item_mover(is_gather: bool) -> Any:
    move = _block_mover(is_gather)

    @inline
    def move_items(
        array: _Array, starts: _Array, first: int, count: int, rows: _Array, row: int, lanes: Width
    ) -> None:
        # Blocks of eight entries, and then one block for each lower bit of the count.
        done = count // 8 * 8
        for skip in range(0, done, 8):
            move(array, starts, first, skip, rows, (row + skip) * len(lanes), _EIGHT, lanes)
        if count & 4:
            move(array, starts, first, done, rows, (row + done) * len(lanes), _FOUR, lanes)
            done += 4
        if count & 2:
            move(array, starts, first, done, rows, (row + done) * len(lanes), PAIR, lanes)
            done += 2
        if count & 1:
            move(array, starts, first, done, rows, (row + done) * len(lanes), SINGLE, lanes)

    return move_items


def _transposed(builder: Any, rows: list[Any], group: int) -> list[Any]:
    """A square block, by shuffles that either stay within groups of lanes or move whole groups.

    Those are the cheap ones where a group is 128 bits wide.
    """
    count = len(rows)
    lanes = range(count)
    rows = list(rows)
    distance = count // 2
    while distance >= group:
        low = [count + k - distance if k & distance else k for k in lanes]
        high = [count + k if k & distance else k + distance for k in lanes]
        for first in (k for k in lanes if not k & distance):
            pair = rows[first], rows[first + distance]
            rows[first] = shuffle(builder, *pair, low)
            rows[first + distance] = shuffle(builder, *pair, high)
        distance //= 2

    squares = [rows[first : first + group] for first in range(0, count, group)]
    return [row for square in squares for row in _transposed_groups(builder, square)]


@primitive
def transpose_square(_: Any, array: Any, start: Any, stride: Any, lanes: Any) -> Any:
    """Transposes in place the square whose row k is the vector at `start + k * stride`."""
    kind = VectorType(array.dtype, lanes.count)
    group = _GROUP_BITS // array.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        origin = address(context, builder, signature, values)
        offsets = [builder.mul(values[2], INT64(k)) for k in range(lanes.count)]
        places = [builder.gep(origin, [offset]) for offset in offsets]
        rows = [codegen.load_vector(builder, place, kind) for place in places]
        for place, column in zip(places, _transposed(builder, rows, group), strict=True):
            codegen.store_vector(builder, place, column, array.dtype)

    return types.void(array, types.int64, types.int64, lanes), generate


gather_items = _item_mover(is_gather=True)
"""`gather_items(array, starts, first, count, rows, row, lanes)` copies `count` numbers from
`array[starts[first + lane]:]` into each lane of `rows`, from `row` on."""

scatter_items = _item_mover(is_gather=False)
"""The reverse of `gather_items`, with the same arguments."""
