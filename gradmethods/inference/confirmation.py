"""Confirms that a fixed point attracts, by solving again from a nudged copy of it.

Small changes do not prove convergence. On a saddle, or along a mode that barely contracts, the
changes are small however far off the answer is. But a nudge along such a mode grows or stays,
where at a true solution it dies out.
"""

import dataclasses
import math
from typing import Protocol

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.log_sums import NEGLIGIBLE
from gradmethods.inference.fixed_point import FixedPoint
from gradmethods.inference.slow_modes import has_symmetric_neighbours
from gradmethods.memo import memoised
from gradmethods.model.graph import FactorGraph

NEAR_EXACT = 1e-13
"""A tolerance that is as good as rounding allows."""

_LOOSEST_ACCURACY = 1e-6  # so that the nudge, which is a multiple of it, stays in the linear range
_FINE_ACCURACY = 1e-10  # the tightest that a slow iteration can be trusted to reach
_NUDGE = 3e4  # times the accuracy
_AGREEMENT = 10  # times the accuracy: two solves' errors, as logs
_GROWN = 1e-3  # a fine nudge that has become this large has left a saddle
_GROWN_MESSAGE = _GROWN / 10  # several messages add up to such a move of a belief
_LEEWAY = 0.1  # of the gap 1 − rate: log-marginals that move less leave the slowest rate alone
_SLOWEST_UNSUSPECTED = 0.9  # the rate of the slowest mode that can hide without raising suspicion
_MAX_SADDLES = 8  # each round leaves all the saddles that it finds, so more means that it cycles


class Solver(Protocol):
    """A fixed-point iteration on one model. Its solves give None where they stall."""

    graph: FactorGraph

    def solve(self, logs: Floats | None, tol: float, rate: float | None) -> FixedPoint | None:
        """From a state in logs. `rate` is that of the slowest mode known."""

    def solve_to_rounding(self, logs: Floats | None) -> FixedPoint | None:
        """As far as float64 goes, and in float64 throughout."""

    def nudged(self, logs: Floats, nudge: Floats) -> Floats:
        """The state in which the variables' log-beliefs have moved by `nudge`."""

    def may_hide_slow_mode(self, point: FixedPoint) -> bool: ...


class UnconfirmedError(Exception):
    """The iteration cannot vouch for its answer. `point` is stationary, if there is one."""

    def __init__(self, point: FixedPoint | None = None) -> None:
        self.point = point


@memoised
def nudge_pattern(graph: FactorGraph) -> Floats:
    """Fixed numbers of size 1 on the variables' states.

    One half favours low states everywhere, so that a symmetric ferromagnet falls into one phase
    and not into domains. The other half is random, to reach every other mode.
    """
    states = np.repeat(graph.cardinalities, graph.cardinalities)
    firsts = np.repeat(graph.layout.variable_start[:-1], graph.cardinalities)
    index = np.arange(graph.node_size) - firsts
    preference: Floats = 0.5 - index / np.maximum(states - 1, 1)
    return frozen(preference + _random_pattern(graph, seed=0))


def _random_pattern(graph: FactorGraph, seed: int) -> Floats:
    return np.random.default_rng(seed).uniform(-0.5, 0.5, graph.node_size)


def confirm(
    solver: Solver,
    point: FixedPoint,
    tol: float,
    origin: Floats | None,
    neighbour: FixedPoint | None,
) -> FixedPoint:
    """`point`, or the stable fixed point that it leads to, within `tol`.

    `origin` is the state that `point` was solved from. `neighbour` is the solution of a nearby
    model, whose confirmation may carry over.
    """
    if neighbour is not None and neighbour.leeway > 0:
        moved = _distance(point.marginals, neighbour.marginals)
        if moved < neighbour.leeway:
            return _at_rate(solver, point, tol, neighbour.rate, neighbour.leeway - moved)
    if not solver.may_hide_slow_mode(point):
        return _with_room_for_a_hidden_mode(solver, point, tol)

    accuracy = min(max(tol, _FINE_ACCURACY), _LOOSEST_ACCURACY)
    if point.error > accuracy:
        point = _required(solver.solve(point.passing_logs(), accuracy, point.rate))

    # One pattern can all but miss the mode of a symmetric block, so a second one follows there.
    patterns = [nudge_pattern(solver.graph)]
    if has_symmetric_neighbours(solver.graph, point):
        patterns.append(_random_pattern(solver.graph, seed=1))
    rates = []
    for pattern in patterns:
        rate = _rate_of_return(solver, point, accuracy, pattern)
        if rate is None:
            return _leave_saddles(solver, origin, tol, pattern)
        rates.append(rate)
    return _confirmed(solver, point, rates[0], tol)


def _with_room_for_a_hidden_mode(solver: Solver, point: FixedPoint, tol: float) -> FixedPoint:
    """A symmetric block can hide a mode that is not soft, but still slower than the rate seen."""
    worst_error = point.change * _SLOWEST_UNSUSPECTED / (1 - _SLOWEST_UNSUSPECTED)
    if worst_error <= max(tol, _FINE_ACCURACY) or not has_symmetric_neighbours(solver.graph, point):
        return point
    tighter = _required(solver.solve(point.passing_logs(), tol, _SLOWEST_UNSUSPECTED))
    return dataclasses.replace(tighter, rate=point.rate, susceptibility=point.susceptibility)


def _rate_of_return(
    solver: Solver, point: FixedPoint, accuracy: float, pattern: Floats
) -> float | None:
    """The rate at which a nudge dies out, or None if it does not."""
    second = _from_nudge(solver, point, accuracy, pattern)
    if second is None or _belief_distance(solver, point, second) > _AGREEMENT * accuracy:
        return None
    return second.rate


def _leave_saddles(
    solver: Solver, origin: Floats | None, tol: float, pattern: Floats
) -> FixedPoint:
    """Start again in float64 alone, so that the weakest field chooses before a nudge does."""
    for _ in range(_MAX_SADDLES):
        point = _required(solver.solve_to_rounding(origin))
        second = _from_nudge(solver, point, _FINE_ACCURACY, pattern)
        if second is None:
            raise UnconfirmedError(point)
        distance = _belief_distance(solver, point, second)
        if distance <= _AGREEMENT * _FINE_ACCURACY:
            return _confirmed(solver, point, second.rate, tol)
        if distance < _GROWN:
            raise UnconfirmedError(point)
        # Take only what has grown, or the nudge would stay in a slow mode elsewhere.
        has_grown = np.abs(second.logs - point.logs) > _GROWN_MESSAGE
        origin = np.where(has_grown, second.logs, point.logs)
    raise UnconfirmedError


def _from_nudge(
    solver: Solver, point: FixedPoint, accuracy: float, pattern: Floats
) -> FixedPoint | None:
    nudge = _NUDGE * accuracy * pattern
    return solver.solve(solver.nudged(point.passing_logs(), nudge), accuracy, None)


def _belief_distance(solver: Solver, first: FixedPoint, second: FixedPoint) -> float:
    nodes = slice(solver.graph.node_size)
    return _distance(first.marginals[nodes], second.marginals[nodes])


def _distance(first: Floats, second: Floats) -> float:
    """The largest difference in the log of a marginal that is not negligible."""
    ratios = np.maximum(first, NEGLIGIBLE) / np.maximum(second, NEGLIGIBLE)
    return math.log(max(ratios.max(initial=1.0), 1 / ratios.min(initial=1.0)))


def _confirmed(solver: Solver, point: FixedPoint, nudge_rate: float, tol: float) -> FixedPoint:
    rate = max(point.rate, nudge_rate)
    return _at_rate(solver, point, tol, rate, _LEEWAY * (1 - rate))


def _at_rate(
    solver: Solver, point: FixedPoint, tol: float, rate: float, leeway: float
) -> FixedPoint:
    """The point within `tol`, now that its slowest mode is known to contract at `rate`."""
    rate = max(rate, point.rate)
    error = max(point.error, point.change * rate / (1 - rate))
    if error > tol:
        point = _required(solver.solve(point.passing_logs(), tol, rate))
        error = point.error
    return dataclasses.replace(
        point, error=error, rate=rate, susceptibility=1 / (1 - rate), leeway=leeway
    )


def _required(point: FixedPoint | None) -> FixedPoint:
    if point is None:
        raise UnconfirmedError
    return point
