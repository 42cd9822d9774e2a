"""Runs kernels over fixed parts of a job on a pool of threads.

A job is cut into parts by its size alone and results are combined in order, so no result depends on the
number of threads. Numba's own `prange` is avoided: of its threading layers, one aborts when two threads call
it, one aborts after a fork, and one needs another package.
"""

import contextlib
import contextvars
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba

from gradmethods.arrays import require_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Span = tuple[int, int]

_MAX_PARTS = 16
_ENTRIES_PER_PART = 200_000  # about 0.1 ms of work: less than that does not pay for waking a thread

_limit: contextvars.ContextVar[int] = contextvars.ContextVar("threads")


def thread_count() -> int:
    """The threads that kernels may use: all usable cores, unless `NUMBA_NUM_THREADS` or `threads` says so."""
    return int(_limit.get(numba.config.NUMBA_NUM_THREADS))


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """Let the calls that this thread makes inside the block use at most `count` threads."""
    require_count("the number of threads", count)
    token = _limit.set(count)
    try:
        yield
    finally:
        _limit.reset(token)


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One pool per process, because a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(max(_MAX_PARTS, thread_count()), "gradmethods")


def part_count(entries: int) -> int:
    """How many parts a job over that many table entries is cut into: a power of two."""
    return min(_MAX_PARTS, 1 << max(0, (int(entries) // _ENTRIES_PER_PART).bit_length() - 1))


def spans(count: int, entries: int) -> list[Span]:
    """Even ranges that cover `count` items, which hold `entries` numbers between them."""
    if entries < 2 * _ENTRIES_PER_PART:
        return [(0, count)]
    parts = part_count(entries)
    return list(itertools.pairwise(count * part // parts for part in range(parts + 1)))


def thread_map(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`[function(item) for item in items]`, on all threads. Calls inside `function` get one thread each."""
    workers = min(thread_count(), len(items))
    if workers <= 1:
        return [function(item) for item in items]
    results: dict[int, _Result] = {}
    waiting = list(reversed(range(len(items))))

    def work() -> None:
        with threads(1):
            try:
                while (index := _take(waiting)) is not None:
                    results[index] = function(items[index])
            finally:
                waiting.clear()  # after an error or Ctrl-C, the other threads stop too

    helpers = [_pool(os.getpid()).submit(work) for _ in range(workers - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [results[index] for index in range(len(items))]


def _take(waiting: list[int]) -> int | None:
    try:
        return waiting.pop()
    except IndexError:
        return None


def run_spans(kernel: Callable[..., _Result], parts: Sequence[Span], *arguments: Any) -> list[_Result]:
    """Call `kernel(start, stop, *arguments)` for each part."""
    if len(parts) == 1:
        return [kernel(*parts[0], *arguments)]
    return thread_map(lambda part: kernel(*part, *arguments), parts)
