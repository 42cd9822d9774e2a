"""Log-messages m, the state that sweeps and Newton's method share, and what follows from them.

belief:  log μ_i = (θ_i + Σ_α ρ_α m_{α→i}) / ĉ_i − log Z_i
cavity:  n_{α,i} = log μ_i − m_{α→i}
table:   log μ_α = θ_α / ρ_α + Σ_i n_{α,i} − log Z_α
in all:  log Z = Σ ĉ_i log Z_i + Σ ρ_α log Z_α
"""

import math

import numpy as np

from gradmethods.arrays import EPSILON, Floats
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.kinds.protocol import EdgeMarginals
from gradmethods.backend.moments import spread_onto_slots, sum_onto_variables
from gradmethods.backend.structure import block_uses
from gradmethods.backend.sweeps.log_edges import evaluate_edges, prepare_edges
from gradmethods.backend.sweeps.log_factors import sum_log_partitions
from gradmethods.model.conditioning import UNDERFLOW_DEPTH
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model
from gradmethods.model.support import pruned_unaries


def belief_sums(model: Model, counting: CountingNumbers, messages: Floats | None) -> Floats:
    """(θ_i + Σ ρ_α m_{α→i}) / ĉ_i, in a new array. No messages stands for uniform ones."""
    unaries = pruned_unaries(model)
    if messages is None:
        return unaries / counting.state_totals
    sums = sum_onto_variables(model.graph, messages, counting.factors)
    sums += unaries
    sums /= counting.state_totals
    return sums


def belief_rounding(
    model: Model, counting: CountingNumbers, messages: Floats, marginals: Floats
) -> float:
    """The error that rounding leaves in a marginal, where a small ĉ_i divides terms that cancel."""
    graph = model.graph
    masses = marginals[: graph.node_size]
    sizes = sum_onto_variables(graph, 1 + np.abs(messages), counting.factors)
    sizes += np.where(masses > 0, np.abs(model.theta[: graph.node_size]), 0.0)
    return EPSILON * float((masses * (1 - masses) * sizes / counting.state_totals).max(initial=0.0))


def message_floor(model: Model, counting: CountingNumbers) -> float:
    """A log-message below which a state has probability 0 in float64, whatever else holds.

    At a maximum on the boundary, messages run off to −inf, and often double with each sweep.
    """
    theta = model.theta
    largest_lift = 2 * float(np.abs(theta).sum(where=theta > -math.inf))
    largest_lift *= int(block_uses(model.graph).max(initial=1))
    return -(UNDERFLOW_DEPTH * counting.temperature + largest_lift) / counting.smallest


def log_partition(
    model: Model, counting: CountingNumbers, messages: Floats, marginals: Floats
) -> float:
    """The Lagrangian at the marginals, whose error is of second order in theirs.

    Each variable adds E[θ_i + Σ ρ m − ĉ_i log μ_i]. So a state without mass adds nothing, whatever
    its messages are.
    """
    graph = model.graph
    masses = marginals[: graph.node_size]
    has_mass = masses > 0
    beliefs = np.log(masses, np.zeros(len(masses)), where=has_mass)
    sums = np.where(has_mass, belief_sums(model, counting, messages), 0.0)
    if graph.structure:
        _, of_factors = edge_marginals(model, counting.weights, messages, masses)
    else:
        cavities = spread_onto_slots(graph, beliefs, messages, -1.0)
        of_factors = sum_log_partitions(graph, model.theta, counting.factors, cavities, marginals)
    return float(np.sum(counting.state_totals * masses * (sums - beliefs))) + of_factors


def edge_marginals(
    model: Model, rho: Weights, messages: Floats, masses: Floats
) -> tuple[EdgeMarginals, float]:
    """On `Shared` or `Banded` edges, given the variables' marginals. Also Σ ρ_α log Z_α."""
    graph = model.graph
    beliefs = np.log(masses, np.full(len(masses), -math.inf), where=masses > 0)
    cavities = spread_onto_slots(graph, beliefs, messages, -1.0)
    return evaluate_edges(graph, prepare_edges(graph, model.theta, rho), cavities)
