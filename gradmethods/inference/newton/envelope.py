"""The inner, convex problem of the double loop.

The objective F is not concave in μ, because of the variables with c_i < 0. But with
τ_i = max(−c_i, 0),

    G(y) = max over μ of  F(μ) − Σ τ_i KL(μ_i ‖ y_i)

is a concave problem. It is solved here by minimising its smooth dual over the cavities. G has the
same local maxima as F, with y = μ there. Unlike F, it is defined for every y whatever the zeros.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import Floats, frozen
from gradmethods.backend.layout import node_entries
from gradmethods.backend.moments import sum_onto_variables
from gradmethods.backend.softmax import exponentials, normalise
from gradmethods.backend.sweeps.log_factors import evaluate_factors, prepare_factors
from gradmethods.backend.sweeps.relaxation import relax_variables
from gradmethods.inference.messages import message_floor
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model
from gradmethods.model.support import pruned_unaries


@dataclass(frozen=True)
class Point:
    """A dual point for one y, in logs. Tables and beliefs agree only at the dual's minimum."""

    reference: Floats  # log y
    beliefs: Floats
    cavities: Floats
    marginals: Floats
    mismatch: Floats  # by slot: the variable's belief less the table's marginal
    value: float  # an upper bound on G(y)

    @functools.cached_property
    def inconsistency(self) -> float:
        return float(np.abs(self.mismatch).max(initial=0.0))


class Envelope:
    def __init__(self, model: Model, counting: CountingNumbers) -> None:
        self._graph = model.graph
        self._rho = counting.factors
        self._unaries = pruned_unaries(model)
        self._factors = prepare_factors(model.graph, model.theta, counting.weights)
        self.floor = message_floor(model, counting)
        self.possible = self._unaries > -math.inf
        weights = np.repeat(counting.variables, self._graph.cardinalities)
        self.tau = np.maximum(-weights, 0.0)
        self._concave_weights = np.maximum(weights, 0.0)
        self._totals = counting.state_totals + self.tau  # the ĉ of the concave problem

    def finite(self, logs: Floats) -> Floats:
        """`logs` with 0 at the impossible states."""
        return np.where(self.possible, logs, 0.0)

    def lag(self, point: Point) -> Floats:
        """τ (log μ − log y): what F's own stationarity equations still lack."""
        return self.tau * (self.finite(point.beliefs) - self.finite(point.reference))

    def evaluate(self, reference: Floats, beliefs: Floats, cavities: Floats) -> Point:
        """The dual, at a point where θ + τ log y = c⁺ log μ + Σ ρ n + a constant."""
        graph = self._graph
        normalise(graph, beliefs)
        masses = exponentials(beliefs)
        marginals = np.empty(graph.size)
        marginals[: graph.node_size] = masses
        log_sums, value = evaluate_factors(graph, self._factors, cavities, marginals)

        constants = self.finite(self._unaries) + self.tau * self.finite(reference)
        constants -= self._concave_weights * self.finite(beliefs)
        constants -= self.finite(sum_onto_variables(graph, cavities, self._rho))
        value += math.fsum(masses * constants)
        mismatch = masses.take(node_entries(graph)) - exponentials(log_sums)
        return Point(reference, beliefs, cavities, frozen(marginals), mismatch, value)

    def relax(self, reference: Floats, cavities: Floats) -> Point:
        """Minimise the dual exactly over each variable's cavities in turn, as rare states need."""
        normalise(self._graph, reference)
        field = self._unaries + self.tau * self.finite(reference)
        beliefs = np.empty(len(field))
        cavities = cavities.copy()
        fixed = self._factors, field, self._totals, self.floor
        relax_variables(self._graph, *fixed, beliefs, cavities)
        return self.evaluate(reference, beliefs, cavities)
