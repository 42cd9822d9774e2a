"""Large work arrays are recycled, but never while they are in use."""

import tracemalloc

import numpy as np

from gradmethods.backend.runtime import buffers


def test_a_buffer_is_recycled_only_once_its_last_view_is_gone():
    buffers.release()
    view = buffers.fill(buffers.empty(50_000), 7.0)[10:].reshape(-1, 10).T
    address = view.ctypes.data - 80
    other = buffers.fill(buffers.empty(50_000), 0.0)
    assert (view == 7).all()
    del view
    assert buffers.empty(50_000).ctypes.data == address != other.ctypes.data


def test_a_tape_is_recycled_until_it_is_released():
    size = 5_000_000
    buffers.release()
    tracemalloc.start()
    try:
        first = buffers.tape(size, np.float32)
        second = buffers.tape(size, np.float32)
        addresses = {first.ctypes.data, second.ctypes.data}
        assert len(addresses) == 2
        del first, second
        assert buffers.tape(size - 1000, np.float32).ctypes.data in addresses
        buffers.tape(3 * size, np.float32)  # the two idle ones make way for it
        assert tracemalloc.get_traced_memory()[1] < 4 * 3.1 * size
        buffers.release()
        assert tracemalloc.get_traced_memory()[0] < size
    finally:
        tracemalloc.stop()
