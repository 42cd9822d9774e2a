"""Fixed-width vectors of float64 or float32 for kernels, mapped straight onto LLVM's vector type.

LLVM does not vectorise a loop over five states by itself. With these a kernel says `row * cavity`,
and gets the widest instructions that the processor has.

A *width* is passed to a kernel as a tuple of that length, which makes it part of the kernel's type.
Numba then compiles and caches one version for each width.

A vector has the precision of the array that it came from. A scalar takes that of the vector that it
meets, and a store that of its array.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from gradmethods.backend.runtime import codegen
from gradmethods.backend.runtime.codegen import (
    INT32,
    INT64,
    VectorType,
    address,
    lane_addresses,
    primitive,
    shuffle,
    splat,
)

Vector: TypeAlias = Any
Width: TypeAlias = tuple[int, ...]

_FUSE = ("contract",)
_CACHE_LINE_BITS = 512
_MAX_PREFETCHED_LINES = 8  # the hardware follows on by itself
_PREFETCH_FLAGS = INT32(0), INT32(3), INT32(1)  # to read, keep close, as data
_MANTISSA_BITS = {32: 23, 64: 52}


def width(lanes: int) -> Width:
    return (0,) * lanes


STREAM = width(8)
"""The width for elementwise passes over long arrays."""

SINGLE = width(1)
PAIR = width(2)


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    common = _common(*signature.args)
    vectors = []
    for kind, value in zip(signature.args, values, strict=True):
        if isinstance(kind, VectorType):
            vectors.append(codegen.convert(builder, value, common.scalar))
        else:
            scalar = context.cast(builder, value, kind, common.scalar)
            vectors.append(splat(builder, scalar, common.count))
    return vectors


def _common(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, VectorType)), None)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right, flags=_FUSE)


@primitive
def load(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + len(lanes)]`, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return codegen.load_vector(
            builder, address(context, builder, signature, values), signature.return_type
        )

    return VectorType(array.dtype, lanes.count)(array, start, lanes), generate


@primitive
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """`array[start : start + len(vector)] = vector`, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        codegen.store_vector(
            builder, address(context, builder, signature, values), values[2], array.dtype
        )

    return types.void(array, start, vector), generate


@primitive
def gather(_: Any, array: Any, starts: Any, row: Any, offset: Any, lanes: Any) -> Any:
    """`array[starts[row + lane] + offset]` for each lane, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.Constant(signature.return_type.llvm, None)
        for lane, pointer in enumerate(
            lane_addresses(context, builder, signature, values, lanes.count)
        ):
            vector = builder.insert_element(vector, builder.load(pointer), INT32(lane))
        return vector

    return VectorType(array.dtype, lanes.count)(
        array, starts, types.int64, types.int64, lanes
    ), generate


@primitive
def fill(_: Any, value: Any, lanes: Any) -> Any:
    """In float32 for a value of that type, and else in float64."""
    scalar = types.float32 if value == types.float32 else types.float64

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return splat(builder, values[0], lanes.count)

    return VectorType(scalar, lanes.count)(scalar, lanes), generate


@primitive
def is_single(_: Any, vector: Any) -> Any:
    """Whether it is in float32: a constant, so a branch on it costs nothing."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_constant(types.boolean, vector.scalar == types.float32)

    return types.boolean(vector), generate


@primitive
def replace(_: Any, vector: Any, lane: Any, value: Any) -> Any:
    """A copy of `vector` with `value` in one lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return vector(vector, types.int64, vector.scalar), generate


@primitive
def _extract(_: Any, vector: Any, lane: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.scalar(vector, types.int64), generate


@primitive
def any_above(_: Any, vector: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_above = builder.fcmp_ordered(">", *_as_vectors(context, builder, signature, values))
        bits = ir.IntType(vector.count)
        return builder.icmp_unsigned("!=", builder.bitcast(is_above, bits), bits(0))

    return types.boolean(vector, limit), generate


@primitive
def prefetch(_: Any, array: Any, start: Any, rows: Any, lanes: Any) -> Any:
    """Ask for the first cache lines of `len(rows)` vectors."""
    last = rows.count * lanes.count - 1
    offsets = [*range(0, last, _CACHE_LINE_BITS // array.dtype.bitwidth), last]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = address(context, builder, signature, values)
        for offset in offsets[:_MAX_PREFETCHED_LINES]:
            _prefetch(builder, builder.gep(first, [INT64(offset)]))

    return types.void(array, start, rows, lanes), generate


@primitive
def prefetch_line(_: Any, array: Any, at: Any) -> Any:
    """Ask for the cache line of `array[at]`, which may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _prefetch(builder, address(context, builder, signature, values))

    return types.void(array, at), generate


def _prefetch(builder: Any, pointer: Any) -> None:
    line = builder.bitcast(pointer, cgutils.voidptr_t)
    codegen.call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *_PREFETCH_FLAGS)


def _lanewise(emit: Callable[..., Any], arity: int) -> Any:
    """A primitive that applies `emit` lane by lane. Scalar arguments are broadcast."""

    def typed(*kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, *_as_vectors(context, builder, signature, values))

        return _common(*kinds)(*kinds), generate

    # Numba reads the number of arguments from the Python signature.
    by_arity: dict[int, Callable[..., Any]] = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        4: lambda _, a, b, c, d: typed(a, b, c, d),
    }
    return primitive(by_arity[arity])


def _llvm_function(name: str) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        overload_name = f"llvm.{name}.v{x.type.count}{x.type.element.intrinsic_name}"
        return codegen.call(builder, overload_name, x.type, x)

    return _lanewise(emit, 1)


def _as_integers(builder: Any, x: Any) -> Any:
    integer = INT32 if x.type.element == ir.FloatType() else INT64
    return builder.bitcast(x, ir.VectorType(integer, x.type.count))


def _shifted(direction: str) -> Any:
    """A primitive that shifts the bits of each lane by the length of the mantissa."""

    def emit(builder: Any, x: Any) -> Any:
        bits = _as_integers(builder, x)
        distance = ir.Constant(bits.type, [_MANTISSA_BITS[bits.type.element.width]] * x.type.count)
        return builder.bitcast(getattr(builder, direction)(bits, distance), x.type)

    return _lanewise(emit, 1)


def _select_if_above(builder: Any, x: Any, y: Any, if_so: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), if_so, otherwise)


def _bitwise_or(builder: Any, left: Any, right: Any) -> Any:
    bits = builder.or_(_as_integers(builder, left), _as_integers(builder, right))
    return builder.bitcast(bits, left.type)


def _reduction(combine: Callable[..., Any]) -> Any:
    """A primitive that folds a vector in halves, in the same order on every processor."""

    def fold(builder: Any, vector: Any) -> Any:
        count = vector.type.count
        half = count // 2
        if count == 1:
            return builder.extract_element(vector, INT32(0))
        halves = (shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half))
        result = fold(builder, combine(builder, *halves))
        if count % 2:
            result = combine(builder, result, builder.extract_element(vector, INT32(count - 1)))
        return result

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return fold(builder, values[0])

    return primitive(lambda _, vector: (vector.scalar(vector), generate))


sqrt = _llvm_function("sqrt")
absolute = _llvm_function("fabs")
maximum = _lanewise(_larger, 2)
minimum = _lanewise(_smaller, 2)
if_above = _lanewise(_select_if_above, 4)
"""`if_above(x, y, a, b)` is `a` where `x > y`, and `b` elsewhere."""
bits_into_exponent = _shifted("shl")
bits_from_exponent = _shifted("lshr")
bitwise_or = _lanewise(_bitwise_or, 2)
total = _reduction(_add)
largest = _reduction(_larger)
smallest = _reduction(_smaller)


def _define_operators(instruction: str, *operators: Any) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FUSE), 2)
    for symbol in operators:
        overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _common(a, b) else None)


_define_operators("fadd", operator.add, operator.iadd)
_define_operators("fsub", operator.sub, operator.isub)
_define_operators("fmul", operator.mul, operator.imul)
_define_operators("fdiv", operator.truediv, operator.itruediv)
overload(operator.getitem)(lambda a, b: (lambda a, b: _extract(a, b)) if _common(a) else None)
