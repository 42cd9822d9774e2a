"""Runs a fixed number of sweeps, and keeps what it takes to run them in reverse."""

import math
from typing import Protocol

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.runtime.threads import stop_if_abandoned

TAPE_BYTES = 2**30
"""A longer tape gives way to checkpoints, at the price of making each sweep twice."""

NO_RECORD = np.empty(0)
"""In place of a record, for a sweep that will not be reversed."""


class Recurrence(Protocol):
    """A map from θ and a state to the next state, with its reverse. It holds no state itself."""

    size: int
    """The length of θ."""
    record_size: int
    """How many numbers the reverse of one sweep needs."""

    def start(self) -> Floats:
        """The cold state, in a new array."""

    def sweep(self, state: Floats, record: Floats) -> None:
        """Update the state in place, and fill the record unless it is `NO_RECORD`."""

    def reverse(self, record: Floats, bars: Floats, gradient: Floats) -> None:
        """Turn the bars of the state after a sweep into those before it, and add to dL/dθ."""

    def pull_back_start(self, bars: Floats, gradient: Floats) -> None:
        """Add to dL/dθ what the bars of the cold state give it."""

    def log_beliefs(self, state: Floats) -> Floats:
        """The variables' normalised log-beliefs, in a new array."""


class Tape:
    """The state after that many sweeps, as a function of θ.

    Over `TAPE_BYTES` it keeps only the state at the start of each stretch of √sweeps, and the
    reverse sweeps each stretch again. The gradient is the same to the last bit.
    """

    def __init__(self, recurrence: Recurrence, sweeps: int) -> None:
        self._recurrence = recurrence
        self._checkpoints: list[Floats] = []
        self._records: Floats | None = None
        self.state = recurrence.start()
        """What the last sweep left. Do not change it."""
        if sweeps * recurrence.record_size * self.state.itemsize <= TAPE_BYTES:
            self._lengths = [sweeps]
            self._records = self._record(self.state, sweeps)
            return
        stretch = math.isqrt(sweeps)
        self._lengths = [min(stretch, sweeps - done) for done in range(0, sweeps, stretch)]
        for index, length in enumerate(self._lengths):
            if index:
                self._checkpoints.append(self.state.copy())
            for _ in range(length):
                stop_if_abandoned()
                recurrence.sweep(self.state, NO_RECORD)

    def pull_back(self, bars: Floats) -> Floats:
        """dL/dθ in the flat layout. `bars` is ∂L/∂state, and is left as that of the cold state."""
        gradient = np.zeros(self._recurrence.size)
        for index in reversed(range(len(self._lengths))):
            self._reverse(self._records_of(index), bars, gradient)
        self._recurrence.pull_back_start(bars, gradient)
        return gradient

    def _record(self, state: Floats, sweeps: int) -> Floats:
        records = np.empty((sweeps, self._recurrence.record_size))
        for record in records:
            stop_if_abandoned()
            self._recurrence.sweep(state, record)
        return records

    def _records_of(self, index: int) -> Floats:
        if self._records is not None:
            return self._records
        state = self._checkpoints[index - 1].copy() if index else self._recurrence.start()
        return self._record(state, self._lengths[index])

    def _reverse(self, records: Floats, bars: Floats, gradient: Floats) -> None:
        for record in records[::-1]:
            stop_if_abandoned()
            self._recurrence.reverse(record, bars, gradient)
