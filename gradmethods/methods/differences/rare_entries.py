"""Finite differences for the part of g that sits on very unlikely entries, as a log loss's does.

With g = 1/μ = 1e12, a step that is small for that entry moves the likely ones by less than their
rounding. But rare entries act on the rest only through their seeds μ·g. So lift them to a
probability ε, scale g to keep the seeds, differentiate there, and extrapolate to ε = 0.

That is right only if the lifts do not interact. The gradient of log μ_k is the distribution given
k, and lifting another entry can change that by a share that does not vanish with ε. It changes μ_k
by the same share, so that *distortion* is extrapolated too, and its limit counts as an error.

A statistic of a band or of a shared table is a sum of entries, and a lift raises them all. They can
interact with each other, so even one such statistic needs that check.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import EPSILON, TINY, Floats, Integers
from gradmethods.backend.vectors import norm, scaled
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Solution
from gradmethods.methods.differences.extrapolation import extrapolate
from gradmethods.methods.differences.quotients import (
    TIGHTEST,
    Differences,
    Quotient,
    independent_sum,
    more_accurate,
)
from gradmethods.model.conditioning import levelled
from gradmethods.model.graph import FactorGraph

_FIRST_LIFT = 3e-3  # the largest ε: a larger one rises further above rounding, but is less linear
_STILL_RARE = 0.1  # a lift that ends above this has tipped tied states into another phase
_NEEDS_OWN_LIFT = _FIRST_LIFT / 1e3  # a table entry below this did not rise with its states
_LIFT_SAFETY = 3  # the extrapolation aims this far below the allowance, to leave room for its check

_SIDES = 4  # the highest order allows the longest step, and so has the least rounding
_STEP = 1e-2  # in a rare entry's log-marginal; the truncation is about its fourth power
_LONGEST_MOVE = 0.1  # of a log-marginal in one step, for the differences to be near linear
_MAX_SHORTENINGS = 6  # of the step, each by up to 1/_STEP²
_ROUNDING = 4 * EPSILON  # of a marginal, relative to itself: a few operations' worth
_MARGIN = 10  # on the error of one entry, which two steps give only roughly
_HOPELESS = 100  # times the allowance, which rests on a guess at the size of the gradient
_MAX_SPLITS = 256  # bounds the work, since each split differentiates both halves anew


@dataclass(frozen=True)
class _Slopes(Quotient):
    """A quotient that also has an estimate of the error in each entry."""

    errors: Floats


class RareEntries:
    """Differentiates along the rare entries of `direction`, to the absolute error `allowance`."""

    def __init__(
        self, differences: Differences, solution: Solution, direction: Floats, allowance: float
    ) -> None:
        self._differences = differences
        self._solution = solution
        self._direction = direction
        self._allowance = allowance
        self._splits_left = _MAX_SPLITS

    def gradient(self, entries: Integers) -> Quotient:
        """The gradient for g on `entries`. Those that interact when lifted are taken apart."""
        whole = self._together(entries)
        if whole.error <= self._allowance or len(entries) == 1 or self._splits_left <= 0:
            return whole
        self._splits_left -= 1
        first_half = self.gradient(entries[::2])
        if first_half.error > min(whole.error, _HOPELESS * self._allowance):
            return whole  # the second half could only add to that error
        halves = independent_sum(first_half, self.gradient(entries[1::2]))
        return more_accurate(whole, halves)

    def _together(self, entries: Integers) -> Quotient:
        """The gradient by direct differences, or by a lift where those are not accurate enough."""
        direction = np.zeros(len(self._solution.marginals))
        direction[entries] = self._direction[entries]
        try:
            direct = self._differentiate(self._solution, direction)
        except ConvergenceError:
            return Quotient(direction, math.inf)
        if direct.error <= self._allowance:
            return direct

        gradient_at = self._lifted_gradient(entries)
        target = self._allowance / _LIFT_SAFETY
        try:
            lifted = extrapolate(gradient_at, _FIRST_LIFT, sides=1, target=lambda _: target)
        except ConvergenceError:
            return direct

        values, distortions = np.split(lifted.values, [len(direction)])

        # Rare marginals have relative precision, so the direct differences do resolve those
        # entries. Whatever the lift disagrees by, beyond their error, counts as its own error.
        disagreement = np.abs(values - direct.values)
        excess = np.maximum(disagreement - _MARGIN * direct.errors, 0.0)
        error = lifted.error + norm(np.nan_to_num(excess, posinf=0.0))
        error += _MARGIN * norm(distortions)
        return more_accurate(direct, Quotient(values, error))

    def _differentiate(self, base: Solution, direction: Floats) -> _Slopes:
        """One quotient at `base`, with errors from a second at half the step."""
        length = np.abs(direction).max()  # up to 1e300, for which a step would underflow
        unit = direction / length

        def slopes_at(step: float) -> Floats:
            return self._differences.quotient(base, unit, step, _SIDES, TIGHTEST).values

        step = _STEP * _weights(base, np.flatnonzero(unit)).min()
        coarse = slopes_at(step)
        # Rare states that are tied to each other move far more than their own log-potentials do.
        for _ in range(_MAX_SHORTENINGS):
            move = step * largest_log_slope(base, coarse)
            if move <= _LONGEST_MOVE:
                break
            step *= _STEP / min(move, 1 / _STEP)
            coarse = slopes_at(step)

        fine = slopes_at(step / 2)
        rounding = _ROUNDING * base.susceptibility * base.marginals / step
        errors = np.abs(coarse - fine) + rounding
        return _Slopes(scaled(length, coarse), float(length) * norm(errors), scaled(length, errors))

    def _lifted_gradient(self, entries: Integers) -> Callable[[float], Quotient]:
        """The gradient for g on `entries`, as a function of the probability ε of the lift.

        After the gradient come the entries' distortions, each times its seed.
        """
        solution = self._solution
        graph = solution.model.graph
        seeds = solution.marginals[entries] * self._direction[entries]
        implied = [_implied_entries(graph, entry) for entry in entries]
        states = np.unique(np.concatenate(implied))
        states = states[states < graph.node_size]
        rare_states = states[solution.marginals[states] < _FIRST_LIFT]

        # A table entry that is rare only because one of its states is needs no lift of its own.
        in_tables = entries[entries >= graph.node_size]
        trial = self._lift(solution, rare_states, _FIRST_LIFT)
        rare_in_tables = in_tables[trial.marginals[in_tables] < _NEEDS_OWN_LIFT]
        all_lifted = np.append(rare_states, rare_in_tables)
        has_statistic = graph.structure is not None and len(in_tables) > 0
        is_one_entry = len(entries) == 1 and not has_statistic

        def gradient_at(mass: float) -> Quotient:
            with_states = self._lift(solution, rare_states, mass)
            base = self._lift(with_states, rare_in_tables, mass)
            if base.marginals[all_lifted].max(initial=0.0) > _STILL_RARE:
                raise ConvergenceError("lifting the rare entries left the solution's branch")
            direction = np.zeros(graph.size)
            direction[entries] = seeds / np.maximum(base.marginals[entries], TINY)
            slopes = self._differentiate(base, direction)
            if is_one_entry:  # its own lifts leave the distribution given it as it is
                return slopes

            rises = np.zeros(graph.size)
            rises[rare_states] = _log_rise(solution, rare_states, mass)
            rises[rare_in_tables] = _log_rise(with_states, rare_in_tables, mass)
            own_rises = np.array([rises[parts].sum() for parts in implied])
            logs = np.log(np.maximum(base.marginals[entries], TINY))
            distortions = logs - np.log(solution.marginals[entries]) - own_rises
            return Quotient(np.append(slopes.values, seeds * distortions), slopes.error)

        return gradient_at

    def _lift(self, start: Solution, entries: Integers, mass: float) -> Solution:
        """The solution at a θ that adds about `mass` to the probability of each of `entries`."""
        if len(entries) == 0:
            return start
        theta = levelled(start.model)[0].theta.copy()
        theta[entries] += _weights(start, entries) * _log_rise(start, entries, mass)
        return self._differences.rerun(start, theta, TIGHTEST)


def _log_rise(start: Solution, entries: Integers, mass: float) -> Floats:
    return np.log1p(mass / np.maximum(start.marginals[entries], TINY))


def largest_log_slope(solution: Solution, slopes: Floats) -> float:
    """The largest slope of a variable's log-marginal, given the slopes of the marginals."""
    masses = solution.marginals[: solution.model.graph.node_size]
    log_slopes = np.abs(slopes[: len(masses)]) / np.maximum(masses, TINY)
    return float(log_slopes.max(where=masses > 0, initial=0.0))


def _weights(solution: Solution, entries: Integers) -> Floats:
    """How much θ must rise to raise each entry's log-marginal by 1: ρ in a table, and else ĉ."""
    graph = solution.model.graph
    weights = np.ones(len(entries))
    if solution.counting is not None:
        is_in_table = entries >= graph.node_size
        by_block = _smallest_by_block(graph, solution.counting.factors)
        weights[is_in_table] = by_block[_blocks_of(graph, entries[is_in_table])]
        weights[~is_in_table] = solution.counting.state_totals[entries[~is_in_table]]
    return weights


def _smallest_by_block(graph: FactorGraph, rho: Floats) -> Floats:
    """A shared table takes the smallest ρ of its edges, so that none of them rises too far."""
    if not graph.structure:
        return rho
    smallest = np.full(len(graph.block_start) - 1, math.inf)
    np.minimum.at(smallest, graph.structure.block, rho)
    return smallest


def _blocks_of(graph: FactorGraph, table_entries: Integers) -> Integers:
    """The table or the band that holds each entry."""
    return np.searchsorted(graph.block_start, table_entries, "right") - 1


def _implied_entries(graph: FactorGraph, entry: int) -> Integers:
    """The entry itself and, for an entry of a dense table, the states that it is made of."""
    if entry < graph.node_size or graph.structure:
        return np.array([entry])
    layout = graph.layout
    factor = int(_blocks_of(graph, np.array([entry]))[0])
    scope = list(graph.scope(factor))
    configuration = np.unravel_index(entry - layout.table_start[factor], layout.states[scope])
    return np.append(layout.variable_start[scope] + configuration, entry)
