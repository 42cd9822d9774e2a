"""What a loss scores: blocks of outcomes that exclude each other, of which one is true."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gradmethods.arrays import TINY, Floats, Integers, frozen
from gradmethods.backend.losses import MISSING, true_statistics, true_table_entries
from gradmethods.errors import ImpossibleLabelError, NotApplicableError
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Banded

Level: TypeAlias = Literal["univariate", "clique"]

_SMALLEST_REMAINDER = 1e-9  # 1 − Σ μ is off by a few times 1e-16, so this keeps six digits


def true_entries(graph: FactorGraph, labels: Integers, level: Level) -> Integers:
    """For each variable or factor, the index in the flat layout of its true entry, or −1.

    Labels that lie beyond a band have no entry either.
    """
    if level == "univariate":
        return np.where(labels == MISSING, MISSING, graph.layout.variable_start[:-1] + labels)
    if graph.structure:
        return true_statistics(graph.layout, graph.structure, labels)
    return true_table_entries(graph.layout, labels)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The states of each variable, or the entries of each table, as the flat layout has them."""

    graph: FactorGraph
    probabilities: Floats
    starts: Integers
    """Where each block begins."""
    truths: Integers
    """The index of each block's true outcome, or `MISSING`."""

    def in_flat_layout(self, gradient: Floats) -> Floats:
        """The gradient in the marginals, from that in the probabilities."""
        return gradient

    def require_logarithms(self, outcomes: Integers) -> None:
        """Raises unless each of these has a probability whose logarithm can be trusted."""
        probabilities = self.probabilities[outcomes]
        if probabilities.min(initial=1.0) < TINY:
            label = self._describe(outcomes[np.argmin(probabilities)])
            raise ImpossibleLabelError(
                f"the true label, {label}, has probability 0, so the log loss is infinite: "
                "check the label, or use a quadratic or smoothed loss"
            )

    def _describe(self, outcome: int) -> str:
        return self.graph.describe_entry(outcome)


@dataclass(frozen=True, eq=False)
class _Distances(Outcomes):
    """For each edge, the distances in its band and then all those beyond it as one outcome."""

    radius: int

    def in_flat_layout(self, gradient: Floats) -> Floats:
        by_edge = gradient.reshape(-1, self.radius + 1)
        in_marginals = np.zeros(self.graph.size)
        self.graph.factors_view(in_marginals)[:] = by_edge[:, :-1] - by_edge[:, -1:]
        return in_marginals

    def require_logarithms(self, outcomes: Integers) -> None:
        beyond = outcomes[outcomes % (self.radius + 1) == self.radius]
        remainders = self.probabilities[beyond]
        if remainders.min(initial=1.0) < _SMALLEST_REMAINDER:
            label = self._describe(beyond[np.argmin(remainders)])
            raise ImpossibleLabelError(
                f"the true label, {label}, has a probability below {_SMALLEST_REMAINDER:g}. That "
                "is 1 less the band's marginals, so rounding hides its log: use a univariate or "
                "quadratic loss, a larger radius, or Dense factors"
            )
        super().require_logarithms(outcomes)

    def _describe(self, outcome: int) -> str:
        edge, distance = divmod(int(outcome), self.radius + 1)
        amount = f"{distance} or more" if distance == self.radius else distance
        return f"a distance of {amount} on factor {edge}, over variables {self.graph.scope(edge)}"


def outcomes_of(graph: FactorGraph, marginals: Floats, labels: Integers, level: Level) -> Outcomes:
    if level == "clique" and isinstance(graph.factors, Banded):
        return _distances(graph, marginals, labels, graph.factors.radius)
    if level == "clique" and graph.structure:
        raise NotApplicableError(
            "a clique loss needs each edge's own marginals, and Shared factors have only their "
            "sums: use a univariate loss, or Dense factors"
        )
    starts = graph.block_start if level == "clique" else graph.layout.variable_start
    return Outcomes(graph, marginals, starts, true_entries(graph, labels, level))


def _distances(graph: FactorGraph, marginals: Floats, labels: Integers, radius: int) -> Outcomes:
    first, second = graph.layout.slot_variable.reshape(-1, 2).T
    longest = np.maximum(graph.cardinalities[first], graph.cardinalities[second]) - 1
    bands = graph.factors_view(marginals)
    remainders = np.maximum(1 - bands.sum(axis=1), 0.0)
    remainders[longest < radius] = 0.0
    probabilities = np.column_stack([bands, remainders]).ravel()

    starts = (radius + 1) * np.arange(graph.n_factors + 1)
    truths = starts[:-1] + np.minimum(np.abs(labels[first] - labels[second]), radius)
    is_labelled = (labels[first] != MISSING) & (labels[second] != MISSING)
    can_be_wrong = longest > 0
    truths = np.where(is_labelled & can_be_wrong, truths, MISSING)
    return _Distances(graph, frozen(probabilities), frozen(starts), truths, radius)
