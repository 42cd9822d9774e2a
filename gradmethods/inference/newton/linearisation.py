"""The message updates to first order: their residual, their Jacobian J, and solves with I − J.

The *rise* is the change that one update would make to the log-messages. It is 0 at a fixed point.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gradmethods.arrays import EPSILON, TINY, Booleans, Floats, Integers, frozen
from gradmethods.backend.layout import node_entries
from gradmethods.backend.log_sums import NEGLIGIBLE, RISING
from gradmethods.backend.moments import (
    covariance_with,
    expand_onto_tables,
    marginalise,
    sum_onto_variables,
)
from gradmethods.backend.softmax import exponentials, normalise
from gradmethods.backend.sweeps.log_factors import Factors, evaluate_factors
from gradmethods.inference.messages import belief_sums
from gradmethods.inference.newton.curvature import Curvature
from gradmethods.inference.newton.steps import RARE
from gradmethods.linalg.gmres import flexible_gmres
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model

_TIE = 1e-12  # relative: two probabilities this close differ only by rounding
_NOISE = 4  # roundings of a belief, which a rise can be off by
_SMALLEST_MASS = 1e-300  # a state whose table entries float64 still holds
_FAR = 1.0  # a rise that the linearisation does not cover

ShiftedSolve: TypeAlias = Callable[[Floats, float], Floats]
"""From a rise and σ to the step (I − J + σ)⁻¹ rise."""


class Linearisation:
    """The updates at given messages. A message is measured from its variable's likeliest state."""

    def __init__(
        self, model: Model, counting: CountingNumbers, factors: Factors, messages: Floats
    ) -> None:
        graph = model.graph
        self._graph = graph
        self._counting = counting
        self._entries = node_entries(graph)
        beliefs = belief_sums(model, counting, messages)
        normalise(graph, beliefs)
        self._origins = self._likeliest_entries(beliefs)
        self.messages = messages - messages[self._origins]

        marginals = np.empty(graph.size)
        marginals[: graph.node_size] = exponentials(beliefs)
        slot_beliefs = beliefs.take(self._entries)
        log_sums, _ = evaluate_factors(graph, factors, slot_beliefs - self.messages, marginals)
        self.marginals = frozen(marginals)
        self._masses = marginals.take(self._entries)
        sums = exponentials(log_sums)
        self._sums = np.maximum(sums, TINY)

        rise = np.zeros(len(log_sums))
        np.subtract(log_sums, slot_beliefs, out=rise, where=slot_beliefs > -math.inf)
        # A rare state that is far off would hold every step back, so it takes plain updates.
        masses = np.maximum(self._masses, sums)
        is_far = (masses < RARE) & (np.abs(rise) > _FAR)
        smallest_mass = NEGLIGIBLE if model.coupling == math.inf else _SMALLEST_MASS
        self._is_in_system = (masses > smallest_mass) & ~is_far
        is_growing_outside = ~self._is_in_system & (rise > RISING)
        self.rise = self._anchored(rise)
        """The rise of the entries that take Newton's steps, and 0 elsewhere."""
        self.plain_rise = np.where(is_far | is_growing_outside, rise, 0.0)
        """The rise of the entries that take plain updates, and 0 elsewhere."""

        sizes = self._onto_beliefs(np.abs(self.messages)) + np.abs(beliefs)
        self.rounding = EPSILON * (1 + np.where(beliefs > -math.inf, sizes, 0.0))
        """The rounding of each log-belief, from the sizes of the logs that add up to it."""
        is_clear = np.abs(self.rise) > _NOISE * self.rounding.take(self._entries)
        self.clear_rise = np.where(is_clear, self.rise, 0.0)
        """`rise` where it is more than rounding."""
        self.largest_rise = float(np.abs(self.clear_rise).max(initial=0.0))

    def _likeliest_entries(self, beliefs: Floats) -> Integers:
        """For each entry of a message, that of the same message at the likeliest state."""
        layout = self._graph.layout
        first_states = layout.variable_start[:-1]
        owners = np.repeat(np.arange(self._graph.n_variables), layout.states)
        likeliest = np.lexsort((-beliefs, owners))[first_states] - first_states
        entries = layout.message_start[:-1] + likeliest[layout.slot_variable]
        return np.repeat(entries, np.diff(layout.message_start))

    def _anchored(self, slots: Floats) -> Floats:
        """Measured from the likeliest states, and 0 outside the system."""
        return np.where(self._is_in_system, slots - slots[self._origins], 0.0)

    def _change_in_rise(self, beliefs: Floats, messages: Floats | float) -> Floats:
        """To first order, for the given changes in the log-beliefs and the log-messages."""
        graph = self._graph
        slot_beliefs = beliefs.take(self._entries)
        cavities = slot_beliefs - messages
        tables = np.empty(graph.size)
        no_seeds = frozen(np.empty(0))
        rho = self._counting.factors
        expand_onto_tables(graph, self.marginals, cavities, no_seeds, rho, tables)
        return self._anchored(marginalise(graph, tables) / self._sums - slot_beliefs)

    def _onto_beliefs(self, messages: Floats) -> Floats:
        counting = self._counting
        return sum_onto_variables(self._graph, messages, counting.factors) / counting.state_totals

    def pushed_by(self, field: Floats) -> Floats:
        """The rise that a change of ĉ · `field` in the variables' log-potentials would cause."""
        return self._change_in_rise(field, 0.0)

    def response(self, messages: Floats, field: Floats | float) -> Floats:
        """The change in the variables' marginals, for changes in the messages and the field."""
        beliefs = self._onto_beliefs(messages) + field
        return covariance_with(self._graph, self.marginals, frozen(beliefs))[0]

    def largest_log_move(self, step: Floats) -> float:
        """That of a log-belief, since under hard zeros messages can move far and change nothing."""
        moves = self._anchored(self._onto_beliefs(step).take(self._entries))
        return float(np.abs(moves).max(initial=0.0))

    def is_tied(self) -> Booleans:
        """For each state, whether another of its variable is as likely, but for rounding."""
        graph = self._graph
        owners = np.repeat(np.arange(graph.n_variables), graph.cardinalities)
        order = np.lexsort((self.marginals[: graph.node_size], owners))
        masses = self.marginals[order]
        equals_next = (np.diff(masses) < _TIE * masses[1:]) & (np.diff(owners) == 0)
        is_tied = np.zeros(graph.node_size, bool)
        is_tied[order[:-1][equals_next]] = True
        is_tied[order[1:][equals_next]] = True
        return is_tied

    def solver(self, sigma: float) -> ShiftedSolve | None:
        """Applies (I − J + σ)⁻¹, for this σ or one near it. None on a saddle."""
        graph = self._graph
        correct = Curvature(graph, self.marginals, self._counting).solver(sigma)
        if correct is None:
            return None

        def precondition(rise: Floats) -> Floats:
            starts = graph.layout.message_start
            means = np.repeat(np.add.reduceat(self._masses * rise, starts[:-1]), np.diff(starts))
            mismatch = self._masses * (means - rise)
            beliefs, cavities = correct(np.zeros(graph.node_size), mismatch)
            step = self._anchored(beliefs.take(self._entries) - cavities)
            return np.where(step == 0, rise, step)  # a state outside M takes its plain update

        def solve(rise: Floats, sigma: float) -> Floats:
            def multiply(step: Floats) -> Floats:
                return sigma * step - self._change_in_rise(self._onto_beliefs(step), step)

            return flexible_gmres(multiply, precondition, rise)

        return solve
