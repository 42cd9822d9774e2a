"""Where an iteration may have a slow or unstable mode that its changes do not show.

A mode with the gap ε and the amplitude a moves by εa in a sweep. So it hides only if a is tiny,
which takes a symmetry and leaves states *tied*, or if ε is, which takes a loop of variables that
are *locked* together by correlations near 1.

Either way the place must be able to hold a soft mode. With σ_α the largest correlation across a
factor, the negative Hessian is at least ĉ_i − load_i at each variable, where
load_i = Σ_α ρ_α σ_α / (1 + σ_α). Under Bethe, a load of ĉ = 1 is σ = 1 along a ring, or σ = 1/3 on
a grid.
"""

import math

import numpy as np

from gradmethods.arrays import Booleans, expand_blocks
from gradmethods.backend.correlations import any_load_reaches, find_ties
from gradmethods.backend.layout import incidence
from gradmethods.backend.schedule import loopy_core
from gradmethods.inference.fixed_point import FixedPoint
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

_CRITICAL_LOAD = 0.9  # of ĉ: below it no mode magnifies a residual more than tenfold
_CLOSE = 1e-3  # a ratio of probabilities, or a correlation, this near 1 is always suspect
_DRIFT = 30  # and so is one within this many times the error, which a hidden mode can add up to
_EXACT_TIE = 1e-4  # two neighbours are this close by chance in one of 1e8 edges
_CHANCE_TIES = 0.1  # over states²: with few states, a wide window still catches few by chance


def may_have_saddles(graph: FactorGraph, counting: CountingNumbers) -> bool:
    """Whether the weights are more than any mixture of forests could put on the loopy core."""
    if counting.is_general:
        return not counting.is_concave  # even on a forest
    core = loopy_core(graph)
    return not counting.is_concave and counting.largest * core.links > core.variables


def may_hide_slow_mode(model: Model, counting: CountingNumbers, point: FixedPoint) -> bool:
    """For message passing. With no tie and no strong table it costs one pass over the beliefs."""
    graph = model.graph
    if not (counting.is_general or loopy_core(graph).variables):
        return False  # on a forest a sweep is exact, or the entropy is strongly concave
    is_tied = _tied_variables(graph, point)
    least_locked = 1 - _closeness(point)
    if math.tanh(model.coupling / counting.smallest) >= least_locked:  # Birkhoff's bound on σ
        suspects = np.arange(graph.n_variables)
    else:
        least_locked = math.inf
        suspects = np.flatnonzero(is_tied)
    if len(suspects) < 2:
        return False
    limits = _CRITICAL_LOAD * counting.totals
    return any_load_reaches(
        limits, graph, suspects, counting.factors, point.marginals, is_tied, least_locked
    )


def has_tied_neighbours(graph: FactorGraph, point: FixedPoint) -> bool:
    """For mean field, where strong couplings settle variables rather than lock them."""
    is_tied_slot = _tied_variables(graph, point)[graph.layout.slot_variable]
    ties_by_factor = np.bincount(incidence(graph).slot_factor[is_tied_slot])
    return bool(ties_by_factor.max(initial=0) > 1)


def has_symmetric_neighbours(graph: FactorGraph, point: FixedPoint) -> bool:
    """Whether some factor joins two variables whose ties are too exact to be by chance."""
    tied = np.flatnonzero(find_ties(graph, point.marginals, _EXACT_TIE))
    if len(tied) < 2:
        return False
    incident = incidence(graph)
    places = expand_blocks(incident.start[tied], incident.start[tied + 1] - incident.start[tied])
    factors = incident.slot_factor[incident.slots[places]]
    return len(np.unique(factors)) < len(factors)


def _closeness(point: FixedPoint) -> float:
    return max(_CLOSE, _DRIFT * max(point.change, point.error))


def _tied_variables(graph: FactorGraph, point: FixedPoint) -> Booleans:
    if not point.rate:  # the start was stationary already, so the iteration has pushed nothing
        return np.ones(graph.n_variables, bool)
    closeness = _closeness(point)
    # On larger factors the bound on σ is loose, so each chance tie would cost a second solve.
    if graph.arity == 2:
        mean_states = graph.node_size / graph.n_variables
        closeness = max(closeness, _CHANCE_TIES / mean_states**2)
    return find_ties(graph, point.marginals, closeness)
