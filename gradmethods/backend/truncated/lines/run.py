"""A fixed number of line sweeps on one grid: their precision, their order and their tape."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from gradmethods.arrays import Reals
from gradmethods.backend.runtime import buffers
from gradmethods.backend.runtime.threads import Spans, run_spans, spans
from gradmethods.backend.truncated.lines.edges import Edges
from gradmethods.backend.truncated.lines.passes import (
    Forward,
    Reverse,
    reverse_strips,
    sweep_strips,
)
from gradmethods.backend.truncated.lines.pixels import exponentiate_unaries
from gradmethods.backend.truncated.lines.powers import form_for
from gradmethods.backend.truncated.lines.tiles import Lines, Tiling
from gradmethods.backend.truncated.tape import TAPE_BYTES

_WORK_PER_ENTRY = 8  # two passes take about as long as that many plain loops over the entries


def safe_spread(dtype: np.dtype, states: int, rho: float) -> float:
    """The largest spread S of log T at which underflow changes no message beyond rounding.

    Messages lie in [e^−S, 1]. A cavity is a unary times three of them to the power ρ, and one to
    the power ρ − 1. So with unaries that peak at A, its largest entry is at least A e^(−3ρS), and
    the next message at least e^−S of that. Underflow takes at most tiny · e^((1 − ρ)S) from each of
    the K entries. With A from `_unary_peak`, the ratio is 2K² tiny² e^((3 + ρ)S).
    """
    limits = np.finfo(dtype)
    room = math.log(limits.eps) - 2 * math.log(limits.tiny) - math.log(2 * states**2)
    return room / (3 + rho)


def _unary_peak(tiling: Tiling, rho: float, spread: float) -> float:
    """As high as leaves the reciprocal of a cavity's total a normal number."""
    tiny = float(np.finfo(tiling.dtype).tiny)
    return math.exp(-(1 - rho) * spread) / (2 * tiling.states * tiny)


class Messages(NamedTuple):
    """All that one sweep hands to the next, or the adjoints of its logs."""

    from_columns: Reals  # (down · up)^ρ
    leftwards: Reals
    upwards: Reals


class LineSweeps:
    """The sweeps of one model. Make it with `LineSweeps.of`.

    Attributes:
        logits: In tiles that face the columns, less each pixel's largest. The caller may reuse it.
    """

    def __init__(self, tiling: Tiling, rows: Edges, columns: Edges, rho: float) -> None:
        self.tiling = tiling
        self.form = form_for(rho)
        self.logits: Reals
        self._rows = rows
        self._columns = columns
        self._unaries = tiling.empty()
        self._nothing = self._tape = np.empty(0, tiling.dtype)
        self._row_tape_size = _tape_size(tiling.rows)
        self._sweep_tape_size = self._row_tape_size + _tape_size(tiling.columns)
        self._stretches: list[int] = []  # the sweeps in each
        self._checkpoints: dict[int, Messages] = {}
        self._taped_stretch: int | None = None
        self._tape_lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tape_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Streaming stores need the tape to be aligned, which a copy of it may not be."""
        vars(self).update(state)
        self._tape_lock = threading.Lock()
        self._tape = buffers.tape(len(state["_tape"]), self.tiling.dtype)
        self._tape[:] = state["_tape"]

    @classmethod
    def of(
        cls, logits: Reals, horizontal: Reals, vertical: Reals, is_banded: bool, rho: float
    ) -> "LineSweeps | None":
        """In the precision of `logits` where that is safe, else in float64, or else None."""
        if not 0 < rho <= 1:
            return None
        for dtype in dict.fromkeys([logits.dtype, np.dtype(np.float64)]):
            states, height, width = logits.shape
            tiling = Tiling(states, height, width, dtype)
            rows = Edges(horizontal, is_banded, rho, tiling, axis=1)
            columns = Edges(vertical, is_banded, rho, tiling, axis=0)
            spread = float(np.maximum(rows.spread, columns.spread))
            if spread <= safe_spread(dtype, states, rho):
                sweeps = cls(tiling, rows, columns, rho)
                sweeps.logits = tiling.pack(logits)
                arguments = sweeps.logits, _unary_peak(tiling, rho, spread), sweeps._unaries
                checks = tiling.for_tiles(exponentiate_unaries, *arguments)
                return None if any(map(math.isnan, checks)) else sweeps
        return None

    def run(self, sweeps: int, keep_tape: bool, rightwards: Reals, downwards: Reals) -> Messages:
        """Sweeps from uniform messages. The two arrays, unless empty, get the last of that name."""
        self._stretches = self._cut(sweeps) if keep_tape else [sweeps]
        if keep_tape:
            size = self._stretches[-1] * self._sweep_tape_size
            self._tape = buffers.tape(size, self.tiling.dtype)
        *earlier, last = self._stretches
        messages = self._uniform()
        for stretch, count in enumerate(earlier):
            if stretch:
                self._checkpoints[stretch] = self._copy(messages)
            for _ in range(count):
                self._sweep(messages, None)
        if earlier:
            self._checkpoints[len(earlier)] = self._copy(messages)
        for sweep in range(last - 1):
            self._sweep(messages, sweep)
        self._sweep(messages, last - 1, (rightwards, downwards))
        self._taped_stretch = len(earlier) if keep_tape else None
        return messages

    def pull_back(
        self, bars: Messages, row_bars: Reals, unary_bars: Reals, scale: float
    ) -> tuple[Reals, Reals]:
        """Runs the sweeps in reverse, and returns `scale` times the gradients of the edge terms.

        Args:
            bars: The adjoints of what `run` returned. `from_columns` faces the rows.
            row_bars: The adjoint of ρ log(rightwards · leftwards), facing the columns.
            unary_bars: Facing the rows. The logits' gradient and `row_bars` are added to it.
            scale: What the adjoints were divided by.
        """
        row_terms = self._rows.zero_bars()
        column_terms = self._columns.zero_bars()
        crossing = bars.from_columns
        is_last_sweep = True
        with self._tape_lock:
            for stretch in reversed(range(len(self._stretches))):
                self._record(stretch)
                for sweep in reversed(range(self._stretches[stretch])):
                    row_tape, column_tape = self._tapes(sweep)
                    down = Reverse(crossing, bars.upwards, self._nothing, column_terms, column_tape)
                    self._reverse(self._columns, down)
                    if is_last_sweep:
                        crossing += row_bars
                        is_last_sweep = False
                    across = Reverse(crossing, bars.leftwards, unary_bars, row_terms, row_tape)
                    self._reverse(self._rows, across)
        return self._rows.gradient(row_terms, scale), self._columns.gradient(column_terms, scale)

    def _cut(self, sweeps: int) -> list[int]:
        """The sweeps in each stretch. All but the last are swept twice.

        A stretch fits `TAPE_BYTES`, unless it would be so short that its checkpoints cost more.
        """
        sweep_bytes = max(self._sweep_tape_size, 1) * self.tiling.dtype.itemsize
        longest = max(TAPE_BYTES // sweep_bytes, math.isqrt(sweeps))
        full, rest = divmod(sweeps - 1, longest)
        return [rest + 1] + [longest] * full

    def _record(self, stretch: int) -> None:
        """Has the tape hold that stretch."""
        if self._taped_stretch == stretch:
            return
        self._taped_stretch = None  # in case of an interrupt
        messages = self._copy(self._checkpoints[stretch]) if stretch else self._uniform()
        for sweep in range(self._stretches[stretch]):
            self._sweep(messages, sweep)
        self._taped_stretch = stretch

    def _uniform(self) -> Messages:
        full = self.tiling.full
        return Messages(full(1.0), full(self.form.uniform), full(self.form.uniform))

    def _copy(self, messages: Messages) -> Messages:
        copies = Messages(*(self.tiling.empty() for _ in messages))
        for copy, array in zip(copies, messages, strict=True):
            copy[:] = array
        return copies

    def _tapes(self, sweep: int | None) -> tuple[Reals, Reals]:
        """For the rows and the columns in that sweep of a stretch. Both are empty if not taped."""
        if sweep is None:
            return self._nothing, self._nothing
        tape = self._tape[sweep * self._sweep_tape_size :][: self._sweep_tape_size]
        return tape[: self._row_tape_size], tape[self._row_tape_size :]

    def _sweep(
        self, messages: Messages, sweep: int | None, onward: tuple[Reals, Reals] | None = None
    ) -> None:
        row_tape, column_tape = self._tapes(sweep)
        rightwards, downwards = onward or (self._nothing, self._nothing)
        crossing = messages.from_columns
        across = Forward(crossing, messages.leftwards, self._unaries, rightwards, row_tape)
        down = Forward(crossing, messages.upwards, self._nothing, downwards, column_tape)
        for edges, arrays in ((self._rows, across), (self._columns, down)):
            run_spans(sweep_strips, self._parts(edges), edges.lines, edges.terms, self.form, arrays)

    def _reverse(self, edges: Edges, bars: Reverse) -> None:
        run_spans(reverse_strips, self._parts(edges), edges.lines, edges.terms, self.form.rho, bars)

    def _parts(self, edges: Edges) -> Spans:
        return spans(edges.lines.bundles, _WORK_PER_ENTRY * self.tiling.size)


def _tape_size(lines: Lines) -> int:
    """For the two passes along all those lines."""
    return 2 * lines.strips * (lines.length - 1) * lines.states * len(lines.lanes)
