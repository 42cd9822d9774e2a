"""What a kernel's speed depends on in the processor: its shuffles, underflow, and its caches."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from gradmethods.backend.runtime import codegen
from gradmethods.backend.runtime.codegen import INT32, address, primitive

_IS_X86 = binding.get_process_triple().startswith("x86_64")
_FLUSH_TO_ZERO = 0x8040  # the bits of x86's control register for subnormal results and operands


def permutes_freely(context: Any) -> bool:
    """Whether the target shuffles two whole vectors in one instruction, as AVX-512 does."""
    _, _, features = context.codegen().magic_tuple()
    return "+avx512f" in features


def _control_register(builder: Any, instruction: str, slot: Any) -> None:
    pointer = builder.bitcast(slot, cgutils.voidptr_t)
    codegen.call(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), pointer)


@primitive
def flush_subnormals(_: Any) -> Any:
    """Has this thread take subnormal numbers for 0, and returns the mode for `restore_mode`.

    On x86 each one can cost a hundred cycles. On other processors this does nothing.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if not _IS_X86:
            return INT32(0)
        slot = cgutils.alloca_once(builder, INT32)
        _control_register(builder, "stmxcsr", slot)
        mode = builder.load(slot)
        builder.store(builder.or_(mode, INT32(_FLUSH_TO_ZERO)), slot)
        _control_register(builder, "ldmxcsr", slot)
        return mode

    return types.int32(), generate


@primitive
def restore_mode(_: Any, mode: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if _IS_X86:
            _control_register(builder, "ldmxcsr", cgutils.alloca_once_value(builder, values[0]))

    return types.void(types.int32), generate


@primitive
def stream(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """`simd.store` to an aligned place that is neither read first nor kept in the cache."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place = address(context, builder, signature, values)
        pointer = builder.bitcast(place, vector.llvm.as_pointer())
        instruction = builder.store(
            values[2], pointer, align=vector.count * vector.scalar.bitwidth // 8
        )
        instruction.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return types.void(array, start, vector), generate


@primitive
def finish_streams(_: Any) -> Any:
    """Makes what `stream` wrote visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate
