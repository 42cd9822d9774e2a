"""Arrays that kernels read a SIMD vector at a time: row k is the vector at `k * len(lanes)`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel.models import ArrayModel
from numba.extending import register_model
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from gradmethods.arrays import Reals
from gradmethods.backend.runtime.codegen import INT64, VectorType, address, primitive, splat
from gradmethods.backend.runtime.jit import inline
from gradmethods.backend.runtime.simd import Vector, Width, load, prefetch_line, store

_Array = NDArray[Any]

_CACHE_LINE = 64  # bytes


class _ViewType(types.Buffer):  # type: ignore[misc]
    """An array in all but name, because Numba forbids a helper to return an array.

    A helper counts no references. So it may return only a fresh `view`, which owns no memory.
    """

    def __init__(self, scalar: Any) -> None:
        super().__init__(scalar, ndim=1, layout="C")


register_model(_ViewType)(ArrayModel)


@inline
def get_row(rows: Reals, index: int, lanes: Width) -> Vector:
    return load(rows, index * len(lanes), lanes)


@inline
def set_row(rows: Reals, index: int, value: Vector, lanes: Width) -> None:
    store(rows, index * len(lanes), value)


@inline
def add_to_row(rows: Reals, index: int, value: Vector, lanes: Width) -> None:
    set_row(rows, index, get_row(rows, index, lanes) + value, lanes)


@inline
def prefetch_row(rows: Reals, index: int, lanes: Width) -> None:
    """For a row that is one cache line. It may lie outside the array."""
    prefetch_line(rows, index * len(lanes))


def _unowned_array(context: Any, builder: Any, kind: Any, data: Any, length: Any) -> Any:
    array = context.make_array(kind)(context, builder)
    item_size = INT64(kind.dtype.bitwidth // 8)
    data = builder.bitcast(data, array.data.type)
    populate_array(array, data, [length], [item_size], item_size, meminfo=None)
    return array._getvalue()


@primitive
def fill_like(_: Any, rows: Any, value: Any, lanes: Any) -> Any:
    """A vector with `value` in each lane, in the precision of `rows`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return splat(builder, values[1], lanes.count)

    return VectorType(rows.dtype, lanes.count)(rows, rows.dtype, lanes), generate


@primitive
def _view(_: Any, array: Any, start: Any, length: Any) -> Any:
    kind = _ViewType(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = address(context, builder, signature, values)
        return _unowned_array(context, builder, kind, data, values[2])

    return kind(array, types.int64, types.int64), generate


view: Callable[[_Array, int, int], _Array] = _view
"""`view(array, start, length)` is `array[start : start + length]`, unchecked. It does not keep
`array` alive. It is always writable, so that a callee is not compiled again for read-only data."""


@primitive
def work_rows(_: Any, like: Any, count: Any, lanes: Any) -> Any:
    """Uninitialised room for `count` rows, in the precision of `like`. Only a kernel may ask.

    A `count` given as a width is known to the compiler. The room is then on the stack, so that
    LLVM can keep it in registers.
    """
    kind = _ViewType(like.dtype)
    scalar = like.dtype
    lane_count = lanes.count

    def allocate(rows: int) -> Any:
        return np.empty(rows * lane_count, scalar)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(count, types.Integer):
            array = types.Array(scalar, 1, "C")  # which has the same data model
            return context.compile_internal(builder, allocate, array(count), [values[1]])
        length = count.count * lane_count
        room = cgutils.alloca_once(builder, ir.ArrayType(context.get_data_type(scalar), length))
        room.align = _CACHE_LINE
        return _unowned_array(context, builder, kind, room, INT64(length))

    return kind(like, count, lanes), generate
