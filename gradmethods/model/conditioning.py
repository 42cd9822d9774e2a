"""The same distribution with smaller numbers, for models that hold huge log-potentials.

A mask written as −1e9, or a constant added to a whole table, changes no marginal. But sums that
hold it lose their other digits, so solvers take it out first.
"""

import math

import numpy as np

from gradmethods.arrays import EPSILON, Floats, Integers
from gradmethods.backend.structure import block_uses
from gradmethods.memo import memoised
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Banded
from gradmethods.model.model import MAX_LOG_POTENTIAL, Model

LARGE = 500.0
"""Log-potentials below this cost no more than 1e-13 in rounding, and are left as they are."""

UNDERFLOW_DEPTH = 1000.0
"""e⁻¹⁰⁰⁰ is 0 in float64, with room to spare."""

_SMALL = 30.0  # the floor on gradients has room for this much, which saves a pass over θ


def levelled(model: Model) -> tuple[Model, float]:
    """The model with each block's largest entry at 0, and what that takes off log Z."""
    if model.magnitude <= LARGE:
        return model, 0.0
    return _levelled(model)


@memoised
def _levelled(model: Model) -> tuple[Model, float]:
    graph = model.graph
    starts = _block_starts(model)
    peaks = np.maximum.reduceat(model.theta, starts[:-1])
    peaks[peaks == -math.inf] = 0.0  # inference will name the contradiction
    if isinstance(graph.factors, Banded):
        peaks[graph.n_variables :] = 0.0  # a band is measured from the entries beyond it
    theta = model.theta - np.repeat(peaks, np.diff(starts))
    # Two entries within the limit on magnitudes can differ by more than it.
    is_too_deep = (theta > -math.inf) & (theta < -MAX_LOG_POTENTIAL / 10)
    np.maximum(theta, -model.magnitude, out=theta, where=is_too_deep)
    return Model(graph, theta), math.fsum(peaks * _uses(graph))


def with_hard_masks(model: Model) -> Model:
    """A levelled model with −inf at each entry that all the other entries together cannot lift."""
    if model.magnitude <= UNDERFLOW_DEPTH:
        return model
    starts = _block_starts(model)
    graph = model.graph
    uses = _uses(graph)
    depths = -model.theta

    # A block can shift the odds by its own range, and by its entropy. Only a band rises above 0.
    heights = np.maximum(np.maximum.reduceat(model.theta, starts[:-1]), 0.0)
    log_states = np.log(graph.cardinalities)
    entropy = log_states.sum() + log_states[graph.layout.slot_variable].sum()
    reach = 0.0
    while True:
        ordinary = np.where(depths <= reach + UNDERFLOW_DEPTH, np.maximum(depths, 0.0), 0.0)
        ranges = heights + np.maximum.reduceat(ordinary, starts[:-1])
        pull = np.sum(ranges * uses) + entropy
        if pull <= reach:
            break
        reach = pull
    is_mask = (depths > reach + UNDERFLOW_DEPTH) & (depths < math.inf)
    if not is_mask.any():
        return model
    return Model(model.graph, np.where(is_mask, -math.inf, model.theta))


def felt_magnitude(model: Model, marginals: Floats) -> float:
    """The size of the log-potentials whose rounding reaches the marginals: not that of masks."""
    model, _ = levelled(model)
    if model.magnitude <= _SMALL:
        return 1.0
    return float(np.abs(model.theta).max(where=marginals > EPSILON, initial=1.0))


def _block_starts(model: Model) -> Integers:
    graph = model.graph
    return np.append(graph.layout.variable_start[:-1], graph.block_start)


def _uses(graph: FactorGraph) -> Integers:
    """How often each block counts in a configuration's score: a shared table once for each edge."""
    return np.append(np.ones(graph.n_variables, np.int64), block_uses(graph))
