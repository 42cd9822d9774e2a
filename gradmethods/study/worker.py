"""The process in which attempts run. It reads pickled requests from standard input, and answers on its output.

A request is `("case", case, tightest)`, `("measure", method, tol)` or `("extra", name)`. Besides the answer,
the worker reports when a run starts and while it compiles, so that the time limit covers one run alone.
"""

import os
import pickle
import sys
import threading
import time
from typing import Any, BinaryIO

import psutil
from numba.core import event

from gradmethods.study.environment import environment
from gradmethods.study.extras import EXTRAS
from gradmethods.study.measure import Referee, failure_row
from gradmethods.study.meters import COMPILER
from gradmethods.study.rows import Row


class _Channel(event.Listener):  # type: ignore[misc]
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._lock, self._depth = stream, threading.RLock(), 0

    def send(self, kind: str, payload: Any = None) -> None:
        with self._lock:
            pickle.dump((kind, payload), self._stream)
            self._stream.flush()

    def on_run(self) -> None:
        self.send("run")

    def on_start(self, _: event.Event) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self.send("compiling")

    def on_end(self, _: event.Event) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                self.send("compiled")


def _exit_with(parent: psutil.Process) -> None:
    while parent.is_running() and os.getppid() == parent.pid:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    # The pipes get descriptors of their own, so that a method that prints or reads cannot disturb them.
    requests, channel = os.fdopen(os.dup(0), "rb"), _Channel(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_exit_with, args=(psutil.Process().parent(),), daemon=True).start()
    event.register(COMPILER, channel)
    channel.send("answer", environment())
    referee = None
    while requests.peek(1):
        kind, *arguments = pickle.load(requests)
        answer: Row
        try:
            if kind == "case":
                referee = None  # free the last case first
                referee = Referee(arguments[0], arguments[1], channel.on_run)
                answer = referee.columns
            elif kind == "extra":
                answer = {"points": EXTRAS[arguments[0]](channel.on_run)}
            else:
                assert referee is not None
                answer = referee.measure(*arguments)
        except Exception as error:
            answer = failure_row(error)
        sys.stdout.flush()
        channel.send("answer", answer)


if __name__ == "__main__":
    main()
