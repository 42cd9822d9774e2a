"""Which states are possible at all, by constraint propagation over the hard zeros."""

import math

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.arc_consistency import (
    enforce_arc_consistency,
    zero_between_possible_states,
)
from gradmethods.backend.layout import node_entries
from gradmethods.backend.moments import product_tables
from gradmethods.errors import InvalidModelError, NotApplicableError
from gradmethods.memo import memoised
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model


@memoised
def pruned_unaries(model: Model) -> Floats:
    """The variables' log-potentials, with −inf at each state that a factor cannot complete.

    Raises `InvalidModelError` where that leaves a variable without a state.
    """
    graph = model.graph
    unaries = model.theta[: graph.node_size]
    if model.coupling < math.inf and unaries.min(initial=0.0) > -math.inf:
        return unaries
    possible = (unaries > -math.inf).astype(float)
    _require_a_state_each(graph, possible)
    if model.coupling == math.inf:
        factor = enforce_arc_consistency(graph, model.theta, possible)
        if factor >= 0:
            names = ", ".join(f"variable {variable}" for variable in graph.scope(factor))
            raise InvalidModelError(
                f"the model is contradictory: factor {factor}, over {names or 'no variable'}, has "
                "no entry that the other hard zeros and the evidence allow"
            )
    return frozen(np.where(possible > 0, unaries, -math.inf))


def _require_a_state_each(graph: FactorGraph, possible: Floats) -> None:
    counts = np.add.reduceat(possible, graph.layout.variable_start[:-1])
    if not counts.all():
        raise InvalidModelError(
            f"variable {np.argmin(counts)} has no possible state: its own log-potentials and the "
            "evidence contradict each other"
        )


def finite_tables(model: Model) -> Floats:
    """θ with 0 in place of −inf, for inference that takes hard zeros only at impossible states."""
    if model.coupling == math.inf:
        entry = _zero_between_possible_states(model)
        if entry >= 0:
            raise NotApplicableError(
                f"{model.graph.describe_entry(entry)}, is a hard zero between possible states, "
                "which this inference cannot cross: use Bethe, TreeReweighted or Exact"
            )
    return frozen(np.where(model.theta == -math.inf, 0.0, model.theta))


def _zero_between_possible_states(model: Model) -> int:
    """Such an entry of the flat layout, or −1."""
    graph = model.graph
    possible = (pruned_unaries(model) > -math.inf).astype(float)
    if graph.structure:
        return zero_between_possible_states(graph, model.theta, possible)
    has_possible_states = product_tables(graph, possible.take(node_entries(graph))) > 0
    conflicts = (model.theta[graph.node_size :] == -math.inf) & has_possible_states
    return graph.node_size + int(np.argmax(conflicts)) if conflicts.any() else -1
