"""Truncated sweeps on one image, from logits to marginals and back, on probabilities.

A sweep goes along each row and back, and then down each column and up.
"""

import math

import numpy as np

from gradmethods.arrays import Booleans, Reals
from gradmethods.backend.truncated.lines.pixels import form_marginals, form_seeds
from gradmethods.backend.truncated.lines.run import LineSweeps, Messages
from gradmethods.errors import ConvergenceError


def sweep_grid(
    logits: Reals,
    horizontal: Reals,
    vertical: Reals,
    is_banded: bool,
    rho: float,
    sweeps: int,
    log: bool,
    keep_tape: bool,
) -> "GridSweeps | None":
    """Makes that many sweeps from uniform messages. The arrays may have any strides.

    Args:
        logits: (labels, height, width), in float32 or float64. −∞ rules a label out.
        horizontal: (height, width − 1, radius) for bands. Otherwise (height, width − 1, labels,
            labels), or (labels, labels) for a shared table.
        vertical: The same, with (height − 1, width).
        is_banded: Whether the edge terms are bands.
        rho: The counting number of every edge.
        sweeps: At least 1.
        log: Whether to give the logs of the marginals.
        keep_tape: Whether `pull_back` will be called.

    Returns:
        The result, or None where the sweeps must be made in logs: an edge term is not finite or is
        too strong for float64, a logit is NaN or +∞, a pixel has no label, or ρ is above 1.
    """
    lines = LineSweeps.of(logits, horizontal, vertical, is_banded, float(rho))
    if lines is None:
        return None
    return GridSweeps(lines, logits.dtype, sweeps, bool(log), keep_tape)


class GridSweeps:
    """The result of `sweep_grid`.

    Attributes:
        output: The marginals or their logs, in the shape and the precision of the logits.
    """

    def __init__(
        self, lines: LineSweeps, dtype: np.dtype, sweeps: int, log: bool, keep_tape: bool
    ) -> None:
        tiling = lines.tiling
        rightwards = tiling.empty()
        messages = lines.run(sweeps, keep_tape, rightwards, np.empty(0, tiling.dtype))
        shares = rightwards, messages.leftwards, messages.from_columns
        tiling.for_tiles(form_marginals, lines.form, lines.logits, *shares, log)
        self._dtype = dtype
        self._log = log
        self._lines = lines if keep_tape else None
        self.output = tiling.unpack(lines.logits, tiling.empty_image(dtype))

    def pull_back(self, g: Reals) -> tuple[Reals, Reals, Reals]:
        """The gradients in the logits and the two edge terms, given the one in `output`.

        `g` may be anything at a label that is impossible.

        Raises:
            ConvergenceError: The gradient overflows.
        """
        lines = self._lines
        if lines is None:
            raise ValueError("these sweeps kept no tape: make them with keep_tape=True")
        tiling = lines.tiling
        largest = _largest(g)
        if not math.isfinite(largest):
            g = np.where(self._is_possible(lines), g, 0)
            largest = _largest(g)
        scale = _unit_for(largest, g.dtype)
        seeds = tiling.pack(g, 1 / scale)
        bars = Messages(tiling.empty(), tiling.full(0.0), tiling.full(0.0))
        output = lines.logits
        tiling.for_tiles(form_seeds, output, self._log, seeds, bars.from_columns)
        unary_bars = tiling.full(0.0)
        horizontal, vertical = lines.pull_back(bars, seeds, unary_bars, scale)
        gradient = tiling.unpack(tiling.turn(unary_bars), tiling.empty_image(self._dtype), scale)
        if not all(math.isfinite(_largest(each)) for each in (gradient, horizontal, vertical)):
            raise ConvergenceError(
                f"the gradient overflows {self._dtype}: scale the loss down, or make fewer sweeps "
                "if each one magnifies a change in the logits"
            )
        return gradient, horizontal, vertical

    def _is_possible(self, lines: LineSweeps) -> Booleans:
        """From the tiles, since the caller may have changed `output`."""
        output = lines.tiling.unpack(lines.logits, lines.tiling.empty_image(self._dtype))
        return output > (-math.inf if self._log else 0.0)


def _unit_for(largest: float, dtype: np.dtype) -> float:
    """A power of two near the largest entry. The reverse divides by messages as small as e^−S."""
    if not math.isfinite(largest):
        raise ValueError(f"the gradient of the loss has an entry of {largest}: it must be finite")
    limit = np.finfo(dtype).maxexp - 2  # so that it and its reciprocal are normal numbers
    return math.ldexp(1.0, min(max(math.frexp(largest)[1], -limit), limit))


def _largest(array: Reals) -> float:
    """The largest magnitude, without a copy. It is NaN if any entry is."""
    return float(np.maximum(array.max(initial=0), -array.min(initial=0)))
