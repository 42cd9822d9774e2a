"""Recycles the memory of mid-sized vectors, and of tapes.

Between calls the C allocator hands such blocks back to the system, and faulting them in again costs
up to a fifth of a gradient's time.
"""

import collections
import contextlib
import math
import weakref
from typing import TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from gradmethods.arrays import Floats, Reals, Singles
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.runtime.threads import run_spans, spans

_Array = TypeVar("_Array", Floats, Singles)
_Block: TypeAlias = tuple[int, memoryview, weakref.ref[Floats]]
"""A number of entries, their memory, and the array that uses it. It is idle once that is gone."""

_SMALLEST = 2**14  # entries: the allocator keeps smaller blocks itself
_LARGEST = 2**21  # entries: larger blocks come in huge pages, which fault in fast
_POOL_SIZE = 20  # blocks: more would save more faults, and hold more idle memory
_TAPE_POOL_SIZE = 16  # blocks: a batch has a tape for each image
_TAPE_SLACK = 1.5  # a tape may take a block this much too large, since images vary in size
_CACHE_LINE = 64  # bytes
_ENTRY_BYTES = 8

# The latest blocks handed out. They are polled, because a finaliser could swallow a Ctrl-C.
_pool: collections.deque[_Block] = collections.deque(maxlen=_POOL_SIZE)
_tapes: collections.deque[_Block] = collections.deque(maxlen=_TAPE_POOL_SIZE)


def empty(size: int) -> Floats:
    """`np.empty(size)`. Its memory is offered again once the array and all its views are gone."""
    if size < _SMALLEST:
        return np.empty(size)
    if size > _LARGEST:
        return np.frombuffer(_allocate(size))
    memory = _take_idle(_pool, size, size)
    if memory is None:
        memory = _allocate(size)
    array = np.frombuffer(memory)  # NumPy makes this array, not the buffer, the base of its views
    _pool.append((size, memory, weakref.ref(array)))
    return array


def singles(size: int) -> Singles:
    """The same in float32, and always aligned to a cache line."""
    return cast(Singles, aligned(size, np.float32))


def aligned(size: int, dtype: DTypeLike) -> Reals:
    """The same in either precision."""
    doubles = _doubles_for(size, dtype)
    block = empty(doubles) if doubles >= _SMALLEST else np.frombuffer(_allocate(doubles))
    return block.view(dtype)[:size]


def tape(size: int, dtype: DTypeLike) -> Reals:
    """`aligned` for a block that is written only once, and so is recycled however large it is.

    Faulting it in would cost as much as filling it. Idle tapes are freed before a new one is made,
    so the pool never holds more than was in use at one time.
    """
    doubles = _doubles_for(size, dtype)
    if doubles < _SMALLEST:
        return aligned(size, dtype)
    memory = _take_idle(_tapes, doubles, _TAPE_SLACK * doubles)
    if memory is None:
        while _take_idle(_tapes, 0, math.inf) is not None:
            pass
        memory = _allocate(doubles)
    block = np.frombuffer(memory)
    _tapes.append((len(block), memory, weakref.ref(block)))
    return block.view(dtype)[:size]


def fill(array: _Array, value: float) -> _Array:
    """Fills `array` on all threads, which also shares out the faulting in of fresh pages."""
    entries = len(array) // 2  # writing an entry is less work than reading and combining one
    run_spans(_fill, spans(len(array), entries), array, value)
    return array


def release() -> None:
    """Frees the idle memory."""
    _pool.clear()
    _tapes.clear()


@kernel
def _fill(start: int, stop: int, array: Reals, value: float) -> None:
    array[start:stop] = value


def _doubles_for(size: int, dtype: DTypeLike) -> int:
    return size * np.dtype(dtype).itemsize // _ENTRY_BYTES + 1


def _allocate(size: int) -> memoryview:
    """Memory aligned to a cache line, which suits wide vectors and saves JAX a copy of a result."""
    padded = np.empty(size + _CACHE_LINE // _ENTRY_BYTES - 1)
    bytes_to_next_line = -padded.ctypes.data % _CACHE_LINE
    start = bytes_to_next_line // _ENTRY_BYTES
    return padded[start : start + size].data


def _take_idle(pool: collections.deque[_Block], least: int, most: float) -> memoryview | None:
    """The latest idle block within those sizes, since it may still be in cache.

    Each step on a deque is atomic, so threads need no lock.
    """
    with contextlib.suppress(IndexError):  # another thread emptied the pool
        for _ in range(len(pool)):
            block = pool.pop()
            block_size, memory, user = block
            if least <= block_size <= most and user() is None:
                return memory
            pool.appendleft(block)
    return None
