"""Checks the loss gradient g = ∂L/∂μ, and scales it to a size that the methods can square."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import TINY, Floats, float_vector, frozen
from gradmethods.backend.layout import node_entries
from gradmethods.backend.log_sums import NEGLIGIBLE
from gradmethods.backend.moments import marginalise
from gradmethods.backend.softmax import normalise
from gradmethods.backend.vectors import dot
from gradmethods.errors import ConvergenceError
from gradmethods.inference.base import Solution
from gradmethods.inference.messages import belief_sums
from gradmethods.methods.accuracy import ACCEPTED, SLACK
from gradmethods.model.conditioning import levelled

_SAFE_SIZE = 1e30  # numbers within this factor of 1 can be squared and summed with room to spare
_UNDERFLOW = 30 * TINY  # the mass that a row of a table can lose to underflow
_GLANCE = 64  # entries: a loss on the tables usually shows in the first few, which saves a pass


def support_of(solution: Solution, g: Floats) -> Floats:
    """`g`, cut short after the variables where it is zero on every factor."""
    split = solution.model.graph.node_size
    tables = g[split:]
    if tables[:_GLANCE].any() or dot(tables, tables):
        return g
    return g[:split]


def checked(solution: Solution, loss_gradient: ArrayLike, tol: float) -> tuple[Floats, float]:
    """g with finite entries and a safe size, and the power of two that it was divided by."""
    graph = solution.model.graph
    g = float_vector(loss_gradient, graph.size, "loss_gradient")
    if _has_safe_size(solution, g):
        return g, 1.0

    is_possible = solution.marginals > 0
    is_invalid = is_possible & ~np.isfinite(g)
    if is_invalid.any():
        entry = int(np.argmax(is_invalid))
        place = graph.describe_entry(entry)
        raise ValueError(f"loss_gradient is {g[entry]} at {place}, which is possible")
    g = np.where(is_possible, g, 0.0)

    largest_seed = np.abs(g * solution.marginals).max(initial=0.0)
    if largest_seed < _UNDERFLOW / tol:  # the gradient itself underflows
        return frozen(np.zeros(len(g))), 1.0
    if not solution.has_tape:  # a tape is reversed in logs, and need not have settled
        _require_within_range(solution, g, largest_seed, tol)
        if not graph.structure:
            _require_settled(solution, g * solution.marginals / largest_seed, tol)
    scale = 2.0 ** math.floor(math.log2(largest_seed))
    return frozen(g / scale), scale


def _has_safe_size(solution: Solution, g: Floats) -> bool:
    """Whether the squares of g and of μ·g are sure to neither overflow nor underflow."""
    if not dot(g, g) < _SAFE_SIZE**2:
        return False
    nodes = slice(solution.model.graph.node_size)
    if abs(dot(g[nodes], solution.marginals[nodes])) > 1 / _SAFE_SIZE:
        return True
    return abs(dot(g, solution.marginals)) > 1 / _SAFE_SIZE


def _require_within_range(solution: Solution, g: Floats, largest_seed: float, tol: float) -> None:
    """A seed μ·g on a very rare entry spreads through table entries that are rarer still."""
    entry = int(np.argmax(np.abs(g)))
    lost_share = abs(g[entry]) * _UNDERFLOW / largest_seed
    if lost_share > tol:
        raise ConvergenceError(
            f"the loss depends on {solution.model.graph.describe_entry(entry)}, whose probability "
            f"of {solution.marginals[entry]:.0e} is too near the end of float64's range: bound "
            "the log-potentials",
            lost_share,
        )


def _require_settled(solution: Solution, seeds: Floats, tol: float) -> None:
    """Inference does not wait for a negligible state, so check those that the loss depends on."""
    graph = solution.model.graph
    entries = node_entries(graph)
    weights = np.abs(seeds.take(entries)) + marginalise(graph, np.abs(seeds))
    is_needed = (solution.marginals.take(entries) < NEGLIGIBLE) & (weights > tol)
    if not is_needed.any():
        return
    entries = entries[is_needed]
    masses = np.maximum(solution.marginals.take(entries), TINY)

    # Such a state must agree with its tables, and with its messages.
    misfits = np.abs(marginalise(graph, solution.marginals)[is_needed] / masses - 1)
    if solution.counting and solution.fixed_point:
        model, _ = levelled(solution.model)
        beliefs = belief_sums(model, solution.counting, solution.fixed_point.logs)
        beliefs[solution.marginals[: graph.node_size] == 0] = -math.inf  # ruled out by masks
        normalise(graph, beliefs)
        misfits += np.abs(beliefs.take(entries) - np.log(masses))
    gaps = weights[is_needed] * misfits
    if gaps.max() > max(ACCEPTED * tol, SLACK * solution.error):
        raise ConvergenceError(
            f"the loss depends on {graph.describe_entry(entries[gaps.argmax()])}, whose "
            "probability is too small for inference to have settled it: use TreeReweighted(), or "
            "a loss without logs",
            float(gaps.max()),
        )
