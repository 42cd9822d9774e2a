"""Shares the parts of one kernel call among threads that never take the interpreter lock.

A part often lasts no longer than waking a thread, or handing it that lock, would. So helpers stay in compiled code
for a moment after each job, and watch a *board*: an integer array on which the caller posts the kernel, its arguments
and the parts. The caller takes parts too, and waits only for those that a helper has begun.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradmethods.arrays import Floats, Integers
from gradmethods.compiled import codegen
from gradmethods.compiled.codegen import INT32, INT64, address, primitive
from gradmethods.compiled.jit import inline, kernel

MAX_PARTS = 16

_IDLE_TURNS = 2000  # about a millisecond
_LINE = 8
# The board begins with these, and goes on with a cache line for each part.
_IS_TAKEN, _JOBS_SO_FAR, _OPEN_JOB, _FUNCTION, _ARGUMENTS, _PARTS, _WORKERS, _HELPERS_INSIDE = range(_LINE)
_START, _STOP, _IS_CLAIMED, _STATUS, _RESULTS = range(5)

_PART_FUNCTION = ir.FunctionType(INT32, [cgutils.voidptr_t, INT64, INT64, INT64.as_pointer()])


def new_board() -> Integers:
    return np.zeros((1 + MAX_PARTS) * _LINE, np.int64)


@functools.cache
def shared(function: Callable[..., Any]) -> Callable[..., Floats]:
    """From the kernel `function(start, stop, *arguments)`, one that takes `(board, workers, parts, *arguments)`.

    It returns a row for each part, of the up to four numbers that `function` returns.
    """

    def launch(board: Integers, workers: int, parts: Integers, *arguments: Any) -> Floats:
        return _lead(board, workers, parts, *_bind(function, arguments))

    launch.__qualname__ = f"{function.__module__}.{function.__name__}"  # names its file in the cache
    return kernel(launch)


@primitive
def _bind(typing: Any, function: Any, arguments: Any) -> Any:
    """The addresses of a `_PART_FUNCTION` that calls `function`, and of `arguments`; and how many results it has."""
    called = function.get_call_type(typing, (types.int64, types.int64, *arguments), {})
    returned = called.return_type
    kinds = [] if returned == types.none else returned if isinstance(returned, types.BaseTuple) else [returned]

    def generate(context: Any, outer: Any, signature: Any, values: Any) -> Any:
        part = ir.Function(outer.module, _PART_FUNCTION, outer.module.get_unique_name(f"{outer.function.name}.part"))
        builder, (saved, start, stop, out) = ir.IRBuilder(part.append_basic_block()), part.args
        unpacked = cgutils.unpack_tuple(builder, builder.load(builder.bitcast(saved, values[1].type.as_pointer())))
        compiled = function.dispatcher.overloads[called.args]
        context.add_linking_libs([compiled.library])
        status, result = context.call_internal_no_propagate(builder, compiled.fndesc, called, [start, stop, *unpacked])
        numbers = cgutils.unpack_tuple(builder, result) if kinds is returned else [result]
        for k, (number, kind) in enumerate(zip(numbers, kinds, strict=False)):
            bits = builder.bitcast(context.cast(builder, number, kind, types.float64), INT64)
            builder.store(bits, builder.gep(out, [INT64(k)]))
        builder.ret(builder.zext(status.is_error, INT32))
        addresses = (outer.ptrtoint(pointer, INT64) for pointer in (part, cgutils.alloca_once_value(outer, values[1])))
        return context.make_tuple(outer, signature.return_type, [*addresses, INT64(len(kinds))])

    return types.UniTuple(types.int64, 3)(function, arguments), generate


@primitive
def _call(_: Any, board: Any, at: Any, function: Any, arguments: Any, start: Any, stop: Any) -> Any:
    """Call a `_PART_FUNCTION`, with its results going to `board[at:]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        part = builder.inttoptr(values[2], _PART_FUNCTION.as_pointer())
        saved = builder.inttoptr(values[3], cgutils.voidptr_t)
        return builder.call(part, [saved, *values[4:], address(context, builder, signature, values)])

    return types.int32(board, *[types.int64] * 5), generate


def _atomic(operation: str) -> Any:
    """Applies `operation` to `board[at]` and `value` in one step, and returns what was there."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(operation, address(context, builder, signature, values), values[2], "seq_cst")

    return primitive(lambda _, board, at, value: (types.int64(board, types.int64, types.int64), generate))


_exchange, _add = _atomic("xchg"), _atomic("add")


@primitive
def _read(_: Any, board: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(address(context, builder, signature, values), "seq_cst", 8, typ=INT64)

    return types.int64(board, types.int64), generate


@primitive
def _give_way(_: Any) -> Any:
    """Offer the core to any other thread that wants it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        codegen.call(builder, "SwitchToThread" if os.name == "nt" else "sched_yield", INT32)

    return types.void(), generate


@inline
def _take_parts(board: Integers, worker: int) -> None:
    """First the worker's own stretch, whose data its cache may still hold, and then what the others have left."""
    count = board[_PARTS]
    first = count * worker // board[_WORKERS]
    for turn in range(count):
        at = _LINE * (1 + (first + turn if first + turn < count else count - 1 - turn))
        if not _exchange(board, at + _IS_CLAIMED, 1):
            span = board[at + _START], board[at + _STOP]
            board[at + _STATUS] = _call(board, at + _RESULTS, board[_FUNCTION], board[_ARGUMENTS], span[0], span[1])


@kernel
def _lead(board: Integers, workers: int, parts: Integers, function: int, arguments: int, width: int) -> Floats:
    results, failures = np.empty((len(parts), width)), 0
    if _exchange(board, _IS_TAKEN, 1):
        board = np.zeros(len(board), np.int64)  # another caller has the helpers
    board[_FUNCTION], board[_ARGUMENTS], board[_PARTS], board[_WORKERS] = function, arguments, len(parts), workers
    for part in range(len(parts)):
        at = _LINE * (1 + part)
        board[at + _START], board[at + _STOP], board[at + _IS_CLAIMED] = parts[part, 0], parts[part, 1], 0
    board[_JOBS_SO_FAR] += 1
    _exchange(board, _OPEN_JOB, board[_JOBS_SO_FAR])
    _take_parts(board, 0)
    _exchange(board, _OPEN_JOB, 0)
    while _read(board, _HELPERS_INSIDE):
        _give_way()
    for part in range(len(parts)):
        failures += board[_LINE * (1 + part) + _STATUS]
        for k in range(width):
            results[part, k] = np.int64(board[_LINE * (1 + part) + _RESULTS + k]).view(np.float64)
    _exchange(board, _IS_TAKEN, 0)
    if failures:
        raise MemoryError  # kernels raise nothing else
    return results


@kernel
def watch(board: Integers, worker: int) -> None:
    """Help with each job that wants so many workers, until none has for a while."""
    last_job, idle_turns = 0, 0
    while idle_turns < _IDLE_TURNS:
        job = _read(board, _OPEN_JOB)
        if job == 0 or job == last_job:
            idle_turns += 1
            _give_way()
            continue
        # Either the caller sees this helper inside and waits, or the helper sees that the job has closed.
        _add(board, _HELPERS_INSIDE, 1)
        if _read(board, _OPEN_JOB) == job and worker < board[_WORKERS]:
            _take_parts(board, worker)
            idle_turns = 0
        _add(board, _HELPERS_INSIDE, -1)
        last_job = job
