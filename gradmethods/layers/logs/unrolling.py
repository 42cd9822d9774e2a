"""Converged log-marginals from truncated sweeps, which work in logs and so reach any depth.

The sweeps are doubled until neither the logs nor, in the backward pass, the gradient moves.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.moments import sum_onto_variables
from gradmethods.backend.vectors import norm
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.infer import infer
from gradmethods.inference.truncated import Truncated
from gradmethods.layers.evaluation import Array, Evaluation
from gradmethods.layers.logs.lifting import table_sums
from gradmethods.layers.logs.settling import logs_agree, message_nudge
from gradmethods.methods.accuracy import ROUNDING_FLOOR, SLACK
from gradmethods.model.model import Model

_FEWEST_SWEEPS = 8  # between fewer, a slow mode could move too little to show
_MOST_SWEEPS = 1024  # bounds the time, and the memory of the tape


def of_tape(solution: Solution, count: int) -> Evaluation:
    """The first `count` log-marginals of a solution that has a tape."""
    return Evaluation(frozen(solution.log_marginals[:count]), solution.pull_back_logs)


def by_sweeps(solution: Solution, count: int, tol: float, gradient_tol: float) -> Evaluation | None:
    """The same for a converged solution. None where the sweeps do not settle on that solution."""
    model = solution.model
    inference = _undamped(solution.inference)
    found = _settled_logs(model, inference, count, tol)
    if found is None:
        return None
    logs, enough = found
    if not logs_agree(np.exp(logs), solution.marginals[:count], tol):
        return None
    if count > model.graph.node_size and solution.counting:
        second = _settled_logs(_with_another_start(model), inference, count, tol)
        if second is None or not logs_agree(logs, second[0], tol):
            return None

    def pull_back(g: Array) -> Floats:
        floor = ROUNDING_FLOOR * norm(np.where(logs > -np.inf, g, 0.0).astype(float))
        previous = None
        for _, swept in _doubling(model, inference, count, enough):
            gradient = swept.pull_back(g)
            allowed = max(gradient_tol * norm(gradient), floor)
            if previous is not None and norm(gradient - previous) <= allowed:
                return gradient
            previous = gradient
        raise ConvergenceError(
            f"the gradient of the log-marginals of {inference!r} did not settle in {_MOST_SWEEPS} "
            "sweeps: ask for a larger tol, weaken the couplings, or use Truncated"
        )

    return Evaluation(logs, pull_back)


def _undamped(inference: Any) -> Inference:
    """The same entropy, without the options that `Truncated` refuses."""
    if hasattr(inference, "damping"):
        inference = dataclasses.replace(inference, damping=0.0, algorithm="auto")
    return cast(Inference, inference)


def _doubling(
    model: Model, inference: Inference, count: int, sweeps: int
) -> Iterator[tuple[int, Evaluation]]:
    while sweeps <= _MOST_SWEEPS:
        yield sweeps, of_tape(infer(model, Truncated(inference, sweeps)), count)
        sweeps *= 2


def _settled_logs(
    model: Model, inference: Inference, count: int, tol: float
) -> tuple[Floats, int] | None:
    """The log-marginals, and the fewest sweeps that came within `tol` of them."""
    previous = None
    for sweeps, swept in _doubling(model, inference, count, _FEWEST_SWEEPS):
        if previous is not None and logs_agree(previous, swept.output, tol / SLACK):
            return swept.output, sweeps // 2
        previous = swept.output
    return None


def _with_another_start(model: Model) -> Model:
    """The same distribution, with terms moved from the dense tables to their variables.

    Uniform messages in this model are nudged messages in the given one.
    """
    graph = model.graph
    moved = message_nudge(graph.message_size)
    unweighted = np.ones(graph.n_factors)
    theta = model.theta.copy()
    theta[: graph.node_size] += sum_onto_variables(graph, moved, unweighted)
    theta[graph.node_size :] -= table_sums(graph, moved)
    return Model(graph, theta)
