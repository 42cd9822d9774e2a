"""Lifts states that are too unlikely for float64 to a depth at which they still do not matter.

Let R_α be the range of a factor's log-potentials. Its log-messages then have a range of at most
R_α / c_α. So a state whose own log-potential is D below the best one of its variable has a share of
at most exp((Σ R_α − D) / ĉ_i + 2 max R_α / c_α) in any message that leaves the variable.

While that share is lost in rounding, D changes no message. It changes only the log-marginals of
the entries that hold the state, each by −D / ĉ_i. Exact inference and mean field have c = ĉ = 1.
"""

import math
from typing import NamedTuple

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.moments import expand_onto_tables
from gradmethods.inference.base import Inference
from gradmethods.inference.registry import INFERENCES
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

MARGIN = 45.0
"""A share of e⁻⁴⁵ is lost in the rounding of float64, even if a thousand states have it."""


class Lifted(NamedTuple):
    model: Model
    rises: Floats | None
    """How far the log-marginal of each variable's state has risen. None where no state has."""


def lift(model: Model, inference: Inference, margin: float = MARGIN) -> Lifted:
    """The model with each deep state at the depth where its share is below exp(−margin)."""
    graph = model.graph
    if 2 * model.magnitude <= margin:  # a small ĉ can still make a state rare, but that is caught
        return Lifted(model, None)
    unaries = model.theta[: graph.node_size]
    peaks = np.maximum.reduceat(unaries, graph.layout.variable_start[:-1])
    peaks[peaks == -math.inf] = 0.0  # inference will name the contradiction
    unaries = unaries - np.repeat(peaks, graph.cardinalities)

    reach = _Reach.of(model, inference)
    depths = reach.pull + reach.totals * (margin + 2 * reach.widest)
    floors = -np.repeat(depths, graph.cardinalities)
    is_deep = (unaries > -math.inf) & (unaries < floors)
    if not is_deep.any():
        return Lifted(model, None)
    rises = np.subtract(floors, unaries, np.zeros(len(floors)), where=is_deep)
    theta = np.append(np.where(is_deep, floors, unaries), model.theta[graph.node_size :])
    return Lifted(Model(graph, theta), rises / np.repeat(reach.totals, graph.cardinalities))


def lowest_log_marginal(model: Model, inference: Inference) -> float:
    """A bound on the log-marginals of all possible states, and possible entries of edges."""
    reach = _Reach.of(model, inference)
    depths = (2 * model.magnitude + reach.pull) / reach.totals + 2 * reach.widest
    return -2 * float(np.max(depths + np.log(model.graph.cardinalities)))


def table_sums(graph: FactorGraph, slots: Floats) -> Floats:
    """The outer sum of each dense factor's slots: the tables alone, without the variables."""
    sums = np.empty(graph.size)
    no_offsets = np.zeros(graph.size)
    unweighted = np.ones(graph.n_factors)
    expand_onto_tables(graph, np.ones(graph.size), slots, no_offsets, unweighted, sums)
    return sums[graph.node_size :]


class _Reach(NamedTuple):
    """How far each variable's factors can move it. Beside a hard zero, that is infinitely far."""

    pull: Floats
    """Σ R_α."""
    widest: Floats
    """max R_α / c_α."""
    totals: Floats
    """ĉ_i."""

    @classmethod
    def of(cls, model: Model, inference: Inference) -> "_Reach":
        graph = model.graph
        members = graph.layout.slot_variable
        ranges = np.repeat(_ranges(model), np.diff(graph.layout.slot_start))
        weights = np.ones(len(members))
        totals = np.ones(graph.n_variables)
        if callable(counting_of := getattr(inference, "counting", None)):
            counting = counting_of(graph)
            weights = counting.slots
            totals = counting.totals
        widest = np.zeros(graph.n_variables)
        np.maximum.at(widest, members, ranges / weights)
        return cls(np.bincount(members, ranges, graph.n_variables).astype(float), widest, totals)


def is_built_in(inference: Inference) -> bool:
    """Whether the bounds here are known to hold. A subclass may be anything else."""
    return type(inference) in INFERENCES.values()


def _ranges(model: Model) -> Floats:
    """R_α for each factor."""
    graph = model.graph
    highest = np.maximum.reduceat(model.theta, graph.block_start[:-1])
    lowest = np.minimum.reduceat(model.theta, graph.block_start[:-1])
    if graph.structure and graph.structure.radius:  # the entries beyond a band are 0
        highest = np.maximum(highest, 0.0)
        lowest = np.minimum(lowest, 0.0)
    ranges = np.subtract(highest, lowest, np.full(len(lowest), math.inf), where=lowest > -math.inf)
    return np.asarray(ranges[graph.structure.block] if graph.structure else ranges)
