"""Fixed-width vectors of float64 for Numba kernels, mapped straight onto LLVM's vector type.

LLVM does not vectorise loops over five states by itself. With these a kernel says `row * cavity`, and gets
the widest instructions that the processor has. A width is passed to a kernel as a tuple of that length, which
makes it part of the kernel's type: Numba then compiles and caches one version per width.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Vector: TypeAlias = Any
Width: TypeAlias = tuple[int, ...]

_DOUBLE, _INT32, _INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_FUSE = ("contract",)
_CACHE_LINE = 8


def width(lanes: int) -> Width:
    return (0,) * lanes


STREAM = width(8)
"""The width for elementwise passes over long arrays."""

SINGLE, PAIR = width(1), width(2)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Vector{count}")


def _vector_model(manager: Any, kind: _VectorType) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(_DOUBLE, kind.count))


register_model(_VectorType)(_vector_model)


def _primitive(typer: Callable[..., Any]) -> Any:
    """Make a kernel-only function of `typer`, which returns its signature and its code generator."""
    return intrinsic(typer)


def _shuffle(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _splat(builder: Any, scalar: Any, count: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT32(0))
    return _shuffle(builder, single, single, [0] * count)


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    count = signature.return_type.count
    return [
        value
        if isinstance(kind, _VectorType)
        else _splat(builder, context.cast(builder, value, kind, types.float64), count)
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _common(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


def _address(context: Any, builder: Any, signature: Any, values: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _add(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right, flags=_FUSE)


@_primitive
def load(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """`array[start : start + len(lanes)]`, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(_DOUBLE, lanes.count)
        return builder.load(_address(context, builder, signature, values, vector), align=8, typ=vector)

    return _VectorType(lanes.count)(array, start, lanes), generate


@_primitive
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """`array[start : start + len(vector)] = vector`, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, signature, values, values[2].type), align=8)

    return types.void(array, start, vector), generate


def _lane_addresses(context: Any, builder: Any, signature: Any, values: Any, count: int) -> list[Any]:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    starts = context.make_array(signature.args[1])(context, builder, values[1]).data
    base, row = builder.gep(data, [values[3]]), builder.gep(starts, [values[2]])
    return [builder.gep(base, [builder.load(builder.gep(row, [_INT64(lane)]))]) for lane in range(count)]


@_primitive
def gather(_: Any, array: Any, starts: Any, row: Any, offset: Any, lanes: Any) -> Any:
    """`array[starts[row + lane] + offset]` for each lane, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.Constant(ir.VectorType(_DOUBLE, lanes.count), None)
        for lane, address in enumerate(_lane_addresses(context, builder, signature, values, lanes.count)):
            vector = builder.insert_element(vector, builder.load(address), _INT32(lane))
        return vector

    return _VectorType(lanes.count)(array, starts, types.int64, types.int64, lanes), generate


@_primitive
def scatter(_: Any, array: Any, starts: Any, row: Any, offset: Any, vector: Any) -> Any:
    """The reverse of `gather`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for lane, address in enumerate(_lane_addresses(context, builder, signature, values, vector.count)):
            builder.store(builder.extract_element(values[4], _INT32(lane)), address)

    return types.void(array, starts, types.int64, types.int64, vector), generate


@_primitive
def fill(_: Any, value: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _splat(builder, values[0], lanes.count)

    return _VectorType(lanes.count)(types.float64, lanes), generate


@_primitive
def replace(_: Any, vector: Any, lane: Any, value: Any) -> Any:
    """A copy of `vector` with `value` in one lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return vector(vector, types.int64, types.float64), generate


@_primitive
def _extract(_: Any, vector: Any, lane: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return types.float64(vector, types.int64), generate


@_primitive
def prefetch(_: Any, array: Any, start: Any, rows: Any, lanes: Any) -> Any:
    """Ask for the first cache lines of `len(rows)` vectors. The hardware follows on by itself."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, last = _address(context, builder, signature, values, _DOUBLE), rows.count * lanes.count - 1
        for offset in [*range(0, last, _CACHE_LINE), last][:8]:
            line = builder.gep(first, [_INT64(offset)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(3), _INT32(1))

    return types.void(array, start, rows, lanes), generate


def _lanewise(emit: Callable[..., Any], arity: int) -> Any:
    """A primitive that applies `emit` lane by lane, broadcasting the scalars among its arguments."""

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
    return _primitive(by_arity[arity])


def _llvm_function(name: str) -> Any:
    return _lanewise(lambda builder, x: _call(builder, f"llvm.{name}.v{x.type.count}f64", x.type, x), 1)


def _shifted(direction: str) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        bits = builder.bitcast(x, ir.VectorType(_INT64, x.type.count))
        mantissa_length = ir.Constant(bits.type, [52] * x.type.count)
        return builder.bitcast(getattr(builder, direction)(bits, mantissa_length), x.type)

    return _lanewise(emit, 1)


def _bitwise_or(builder: Any, left: Any, right: Any) -> Any:
    bits = ir.VectorType(_INT64, left.type.count)
    return builder.bitcast(builder.or_(builder.bitcast(left, bits), builder.bitcast(right, bits)), left.type)


def _reduction(combine: Callable[..., Any]) -> Any:
    """A primitive that folds a vector in halves, in an order that does not depend on the processor."""

    def fold(builder: Any, vector: Any) -> Any:
        count, half = vector.type.count, vector.type.count // 2
        if count == 1:
            return builder.extract_element(vector, _INT32(0))
        halves = (_shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half))
        result = fold(builder, combine(builder, *halves))
        if count % 2:
            result = combine(builder, result, builder.extract_element(vector, _INT32(count - 1)))
        return result

    return _primitive(
        lambda _, vector: (types.float64(vector), lambda _c, builder, _s, values: fold(builder, values[0]))
    )


sqrt = _llvm_function("sqrt")
absolute = _llvm_function("fabs")
maximum = _lanewise(_larger, 2)
minimum = _lanewise(_smaller, 2)
if_above = _lanewise(lambda builder, x, y, a, b: builder.select(builder.fcmp_ordered(">", x, y), a, b), 4)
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
