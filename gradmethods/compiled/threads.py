"""Runs kernels over fixed parts of a job on a pool of threads.

A job is cut into parts by its size alone and results are combined in order, so no result depends on the
number of threads. Numba's own `prange` is avoided: of its threading layers, one aborts when two threads call
it, one aborts after a fork, and one needs another package. So are `concurrent.futures` and `threading.Thread`:
they take their locks in Python code, where a Ctrl-C leaves one held and hangs the process.
"""

import _thread
import contextlib
import contextvars
import functools
import itertools
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numba

from gradmethods.arrays import require_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Span = tuple[int, int]

_MAX_PARTS = 16
_ENTRIES_PER_PART = 200_000  # about 0.1 ms of work: less than that does not pay for waking a thread

_limit: contextvars.ContextVar[int] = contextvars.ContextVar("threads")
_enclosing_job: contextvars.ContextVar["_Job | None"] = contextvars.ContextVar("job", default=None)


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


def part_count(entries: int) -> int:
    """How many parts a job over that many table entries is cut into: a power of two."""
    return min(_MAX_PARTS, 1 << max(0, (int(entries) // _ENTRIES_PER_PART).bit_length() - 1))


def spans(count: int, entries: int) -> list[Span]:
    """Even ranges that cover `count` items, which hold `entries` numbers between them."""
    if entries < 2 * _ENTRIES_PER_PART:
        return [(0, count)]
    parts = part_count(entries)
    return list(itertools.pairwise(count * part // parts for part in range(parts + 1)))


def run_spans(kernel: Callable[..., _Result], parts: Sequence[Span], *arguments: Any) -> list[_Result]:
    """Call `kernel(start, stop, *arguments)` for each part."""
    stop_if_abandoned()
    if len(parts) == 1:
        return [kernel(*parts[0], *arguments)]
    return thread_map(lambda part: kernel(*part, *arguments), parts)


def thread_map(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`[function(item) for item in items]`, on all threads. Calls inside `function` get one thread each."""
    workers = min(thread_count(), len(items))
    if workers <= 1:
        return [function(item) for item in items]
    job, seats = _Job(function, items, workers), [_thread.allocate_lock() for _ in range(workers - 1)]
    try:
        _pool(os.getpid()).invite(job, seats)
        job.work(0)
        for seat in seats:
            with seat:  # a helper holds its seat while it works, and one that comes later finds nothing to do
                pass
    except BaseException as interrupt:
        job.errors.append(interrupt)
    if job.errors:
        raise job.errors[0]
    return job.results


def stop_if_abandoned() -> None:
    """For long loops inside `thread_map`: Ctrl-C reaches only the main thread, and an error only its own."""
    if (job := _enclosing_job.get()) and job.errors:
        raise _AbandonedError


class _AbandonedError(Exception):
    pass


class _Job:
    """Each thread starts on its own stretch of the items, whose data its cache may still hold, and then helps."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any], workers: int) -> None:
        self._function, self._workers, self._context = function, workers, contextvars.copy_context()
        self._waiting = dict(enumerate(items))
        self.results: list[Any] = [None] * len(items)
        self.errors: list[BaseException] = []

    def work(self, worker: int) -> None:
        self._context.copy().run(self._take_items, len(self.results) * worker // self._workers)

    def _take_items(self, first: int) -> None:
        _limit.set(1)
        _enclosing_job.set(self)
        try:
            for index in itertools.chain(range(first, len(self.results)), range(first - 1, -1, -1)):
                if self.errors or not self._waiting:
                    return
                if (item := self._waiting.pop(index, self)) is not self:  # one atomic step, so it needs no lock
                    self.results[index] = self._function(item)
        except BaseException as error:
            self.errors.append(error)


class _Pool:
    def __init__(self) -> None:
        self._invitations: queue.SimpleQueue[tuple[_Job, int, _thread.LockType]] = queue.SimpleQueue()
        self._size = 0

    def invite(self, job: _Job, seats: list[_thread.LockType]) -> None:
        while self._size < len(seats):
            _thread.start_new_thread(self._serve, ())
            self._size += 1
        for worker, seat in enumerate(seats, 1):
            self._invitations.put((job, worker, seat))

    def _serve(self) -> None:
        while True:
            self._help(*self._invitations.get())

    @staticmethod
    def _help(job: _Job, worker: int, seat: _thread.LockType) -> None:
        with seat:
            job.work(worker)


@functools.cache
def _pool(_process: int) -> _Pool:
    """One pool per process, because a forked child inherits none of its parent's threads."""
    return _Pool()
