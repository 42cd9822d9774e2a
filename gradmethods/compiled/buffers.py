"""Recycles the memory of mid-sized vectors.

Between calls the C allocator hands such blocks back to the system, and faulting them in again costs up to a fifth of
a gradient's time. Larger ones come in huge pages, and smaller ones stay with the allocator.
"""

import collections
import contextlib
import weakref

import numpy as np

from gradmethods.arrays import Floats

_SMALLEST, _LARGEST = 2**14, 2**21  # entries
_KEPT = 12

_idle: collections.deque[tuple[int, memoryview]] = collections.deque(maxlen=_KEPT)


def empty(size: int) -> Floats:
    """`np.empty(size)`. Its memory is offered again once the array and all its views are gone."""
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(size)
    memory = _take(size) or _allocate(size)
    array = np.frombuffer(memory)  # NumPy makes this array, not the buffer, the base of its views
    weakref.finalize(array, _idle.append, (size, memory)).atexit = False
    return array


def full(size: int, value: float) -> Floats:
    array = empty(size)
    array.fill(value)
    return array


def release() -> None:
    """Free the idle memory."""
    _idle.clear()


def _allocate(size: int) -> memoryview:
    """On a cache line, which also lets JAX take a result without copying it."""
    padded = np.empty(size + 7)
    start = -padded.ctypes.data % 64 // 8
    return padded[start : start + size].data


def _take(size: int) -> memoryview | None:
    """Each step on a deque is atomic, so threads and finalisers need no lock."""
    with contextlib.suppress(IndexError):
        for _ in range(len(_idle)):
            idle_size, memory = _idle.pop()
            if idle_size == size:
                return memory
            _idle.appendleft((idle_size, memory))
    return None
