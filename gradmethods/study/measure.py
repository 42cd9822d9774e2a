"""The one routine that times a method and checks its answer, for the command line and for asv."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gradmethods.arrays import Floats, float_vector
from gradmethods.backend.vectors import combine, norm
from gradmethods.errors import ConvergenceError, GradMethodsError, NotApplicableError
from gradmethods.formats.uai import read_marginals
from gradmethods.inference.exact import Exact
from gradmethods.inference.infer import infer
from gradmethods.methods.accuracy import SLACK
from gradmethods.methods.registry import make_method
from gradmethods.study.cases import Case
from gradmethods.study.problem import Problem
from gradmethods.study.reference import find_reference, relative_error
from gradmethods.study.rows import Row, Status, failure
from gradmethods.study.timing import measure_call, timed

_SKETCH_SIZE = 48
"""A count sketch of n numbers estimates a distance to about 1/√(2n), which is 10% here."""

_SKETCH_DIGITS = 3
"""More would lengthen the stored rows, and be lost in the sketch's own error."""

# The exact marginals fill one column only, so elimination is tried only where it is cheap.
_EXACT_MAX_ENTRIES = 2**24
_EXACT_MAX_VARIABLES = 5000

# A second gradient is timed several times where it is quick, since one short timing is noisy.
_QUICK_SECONDS = 0.1
_QUICK_REPEATS = 3

_STATUS_OF_ERROR = {
    ConvergenceError: Status.UNCONVERGED,
    NotApplicableError: Status.DECLINED,
    MemoryError: Status.OUT_OF_MEMORY,
}


class CaseBenchmark:
    """Runs inference and finds the reference gradient for one case, and then measures methods.

    Args:
        case: What to run.
        tightest_tol: The smallest tolerance that a method will be asked for.
        on_run: Called as each run starts, so that a time limit can apply to each run alone.

    Attributes:
        columns: What all rows of this case share.
    """

    def __init__(self, case: Case, tightest_tol: float, on_run: Callable[[], None]) -> None:
        problem = Problem(case)
        inference = measure_call(problem.infer, on_run)
        problem.solution = inference.result
        on_run()
        reference = find_reference(problem.solution, problem.g, tightest_tol)
        on_run()

        self._problem = problem
        self._reference = reference
        self._on_run = on_run
        self.columns: Row = {
            "variables": problem.model.graph.n_variables,
            "entries": problem.model.graph.size,
            "inference_seconds": inference.seconds,
            "inference_peak_bytes": inference.peak_bytes,
            "inference_algorithm": ", ".join(problem.solution.algorithms),
            "inference_iterations": problem.solution.iterations,
            "marginal_error": _marginal_error(problem),
        }
        if reference is not None:
            self.columns["reference"] = reference.methods
            self.columns["reference_error"] = reference.disagreement

    def measure(self, spec: str, tol: float) -> Row:
        """The columns that belong to one method: its costs, its error and its status."""
        problem = self._problem
        run = functools.partial(make_method(spec, tol).gradient, problem.solution, problem.g)

        def reset() -> None:
            problem.forget()
            self._on_run()

        first = measure_call(run, reset)
        self._on_run()
        repeats = _QUICK_REPEATS if first.seconds < _QUICK_SECONDS else 1
        repeat_seconds = min(timed(run)[1] for _ in range(repeats))
        problem.forget()

        gradient = first.result
        costs = {
            "seconds": first.seconds,
            "setup_seconds": gradient.work.setup_seconds,
            "solve_seconds": first.seconds - gradient.work.setup_seconds,
            "repeat_seconds": repeat_seconds,
            "peak_bytes": first.peak_bytes,
            "iterations": int(gradient.work.iterations),
            "error_estimate": float(gradient.error_estimate),
            "algorithm": str(gradient.algorithm),
        }
        values = float_vector(gradient.values, len(problem.g), "the gradient")
        return costs | self._check_accuracy(values, tol)

    def _check_accuracy(self, values: Floats, tol: float) -> Row:
        reference = self._reference
        if not np.isfinite(values).all():
            return failure(Status.INACCURATE, "the gradient is not finite")
        if reference is None:
            return failure(Status.UNVERIFIED, "no two independent computations gave a reference")

        problem = self._problem
        error = relative_error(values, reference.values, problem.solution, problem.g, tol)
        row = {"error": error, "sketch": _sketch_of_error(values, reference.values)}
        if error > SLACK * tol + reference.disagreement:
            reason = f"its error is over {SLACK:g} times the tolerance"
            return row | failure(Status.INACCURATE, reason)
        if reference.disagreement > tol:
            reason = "the reference is less accurate than the tolerance"
            return row | failure(Status.UNVERIFIED, reason)
        return row | {"status": Status.OK}


def failure_row(error: BaseException) -> Row:
    """The status and the reason of an attempt that raised."""
    reason = str(error)
    if not isinstance(error, GradMethodsError):
        reason = f"{type(error).__name__}: {reason}"
    reason = " ".join(reason.split())
    for kind, status in _STATUS_OF_ERROR.items():
        if isinstance(error, kind):
            return failure(status, reason)
    return failure(Status.ERROR, reason)


def _sketch_of_error(values: Floats, reference: Floats) -> list[float]:
    """A count sketch of (values − reference) / ‖reference‖.

    The distance between two methods' sketches estimates the relative distance between their
    gradients, which are too large to store. So all sketches use the same signs.
    """
    difference = combine(1, values, -1, reference)
    signs = 2 * np.random.default_rng(0).integers(0, 2, len(difference), dtype=np.int8) - 1
    padding = -len(difference) % _SKETCH_SIZE
    buckets = np.pad(difference * signs, (0, padding)).reshape(-1, _SKETCH_SIZE).sum(axis=0)
    scale = norm(reference) or 1.0
    return [float(f"{value:.{_SKETCH_DIGITS}g}") for value in buckets / scale]


def _marginal_error(problem: Problem) -> float | None:
    """The largest error in a variable's marginal, or None where the exact ones are not known."""
    node_size = problem.model.graph.node_size
    exact = _marginals_by_elimination(problem)
    if exact is None:
        exact = _published_marginals(problem)
    if exact is None or len(exact) != node_size:
        return None
    return float(np.abs(problem.solution.marginals[:node_size] - exact).max(initial=0.0))


def _marginals_by_elimination(problem: Problem) -> Floats | None:
    graph = problem.model.graph
    if graph.n_variables <= _EXACT_MAX_VARIABLES:
        with contextlib.suppress(GradMethodsError):
            return infer(problem.model, Exact(_EXACT_MAX_ENTRIES)).marginals[: graph.node_size]
    return None


def _published_marginals(problem: Problem) -> Floats | None:
    """Those in a `.MAR` file beside the model."""
    instance = problem.case.instance
    answers = f"{instance.path}.MAR"
    # A competition's answers are for the evidence that it ships under the same name.
    if instance.evidence == f"{instance.path}.evid" and Path(answers).is_file():
        with contextlib.suppress(GradMethodsError):
            return read_marginals(answers)
    return None
