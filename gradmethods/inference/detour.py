"""When an iteration leaves float64 for rough sweeps in float32, and when it comes back.

Rough sweeps make the same updates several times faster, down to float32's rounding. They never end an iteration: at
least one sweep in float64 follows, and its change decides whether the tolerance is met.
"""

import math
from collections.abc import Callable

from gradmethods.inference.progress import Progress, Verdict
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model
from gradmethods.model.packing import Packing, packing

_MAX_EXPONENT = 30.0
_SHORTEST = 3  # sweeps; fewer do not repay the packing
_SETTLED = 1e-3  # below this, a change that grows may be rounding


class OutOfRangeError(ArithmeticError):
    """The numbers have left the range in which a fast path is safe: a slower one must take over."""


def detour_packing(
    model: Model, counting: CountingNumbers, progress: Progress, tol: float, noise: float
) -> Packing | None:
    """The packing to use, or None where a detour would not pay. `noise` is the change that rounding alone causes."""
    is_mild = model.coupling <= _MAX_EXPONENT * counting.smallest
    return packing(model.graph) if is_mild and progress.sweeps_until(max(tol, noise)) >= _SHORTEST else None


def take_detour(sweep: Callable[[], float], progress: Progress, tol: float, noise: float, max_sweeps: int) -> Verdict:
    """Sweeps until float64 should take over, and then says RUNNING, as it does when `max_sweeps` are used up."""
    previous = math.inf
    while progress.iterations < max_sweeps:
        change = sweep()
        # A start that is within rounding already, as a symmetric model's is, would only be made worse.
        if not change < math.inf or (previous == math.inf and change < noise):
            raise OutOfRangeError
        verdict = progress.record(change, tol)
        is_noise = change * progress.rate < noise and progress.iterations > 2
        if verdict is Verdict.CONVERGED or progress.is_nearly_within(tol) or is_noise or previous <= change < _SETTLED:
            progress.renew_patience()
            break
        if verdict is Verdict.STALLED:
            return verdict
        previous = change
    return Verdict.RUNNING
