"""Losses that compare a model's marginals with true labels.

A *marginal loss* is any function `(graph, marginals, labels) -> (value, gradient)`, where the
gradient is in the marginals. There is a label for each variable: its true state, or −1 where that
is missing. A *univariate* loss sums over the labelled variables, and a *clique* loss sums over the
factors whose variables are all labelled.

A `Banded` edge has no marginal for a pair of states. There a clique loss scores the distance
between the two labels: each distance below the radius is one outcome, and all the others are one.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import (
    Floats,
    Integers,
    float_vector,
    frozen,
    require_choice,
    require_non_negative,
)
from gradmethods.backend.losses import MISSING, quadratic_loss, smoothed_error_loss
from gradmethods.learning.outcomes import Level, Outcomes, outcomes_of
from gradmethods.model.graph import FactorGraph

__all__ = ["LOSSES", "MISSING", "Likelihood", "Quadratic", "SmoothedError", "Surrogate"]

MarginalLoss: TypeAlias = Callable[[FactorGraph, Floats, Integers], tuple[float, Floats]]


def checked_labels(graph: FactorGraph, labels: ArrayLike) -> Integers:
    """The labels as a read-only vector, each of which is a state of its variable or is missing."""
    values = np.ravel(labels)
    if len(values) != graph.n_variables:
        raise ValueError(f"there are {len(values)} labels for {graph.n_variables} variables")
    if values.dtype.kind not in "biuf" or not np.array_equal(values, np.floor(values)):
        raise ValueError(f"labels must be whole numbers, with {MISSING} where one is missing")
    is_outside = (values < MISSING) | (values >= graph.cardinalities)
    if is_outside.any():
        bad = int(np.argmax(is_outside))
        raise ValueError(
            f"variable {bad} has the label {values[bad]}, but labels run from 0 to "
            f"{graph.cardinalities[bad] - 1}, with {MISSING} where one is missing"
        )
    return frozen(values.astype(np.int64))


@dataclass(frozen=True)
class _BlockLoss(abc.ABC):
    """A sum with a term for each block: each variable's states, or each factor's table."""

    level: Level = "univariate"

    def __post_init__(self) -> None:
        require_choice("level", self.level, get_args(Level))

    def __call__(
        self, graph: FactorGraph, marginals: ArrayLike, labels: ArrayLike
    ) -> tuple[float, Floats]:
        """Compare the marginals with the labels.

        Args:
            graph: The graph that the marginals belong to.
            marginals: A vector in the flat layout, such as `solution.marginals`.
            labels: The true state of each variable, or −1 where it is missing.

        Returns:
            The loss, and its gradient in the marginals, which is in the flat layout too.

        Raises:
            ValueError: The marginals or the labels do not fit the graph.
            ImpossibleLabelError: The loss is `Likelihood`, and a true label has probability 0.
                Beyond a band, rounding makes that any probability below 1e-9.
            NotApplicableError: The level is `"clique"`, and the factors are `Shared`.
        """
        known = checked_labels(graph, labels)
        vector = float_vector(marginals, graph.size, "marginals")
        outcomes = outcomes_of(graph, vector, known, self.level)
        gradient = np.zeros(len(outcomes.probabilities))
        value = self._evaluate(outcomes, gradient)
        return value, outcomes.in_flat_layout(gradient)

    @abc.abstractmethod
    def _evaluate(self, outcomes: Outcomes, gradient: Floats) -> float:
        """The loss. Its gradient in their probabilities goes into `gradient`, which holds zeros."""


@dataclass(frozen=True)
class Likelihood(_BlockLoss):
    """The log loss: −Σ log μ at the true labels.

    Call it as `loss(graph, marginals, labels)` for its value and its gradient in the marginals.

    Args:
        level: `"univariate"` sums over the variables, and `"clique"` over the factors.

    Raises:
        ValueError: `level` is neither of those.
    """

    def _evaluate(self, outcomes: Outcomes, gradient: Floats) -> float:
        entries = outcomes.truths[outcomes.truths != MISSING]
        outcomes.require_logarithms(entries)
        probabilities = outcomes.probabilities[entries]
        gradient[entries] = -1 / probabilities
        return -float(np.log(probabilities).sum())


@dataclass(frozen=True)
class Quadratic(_BlockLoss):
    """The squared distance from the truth: Σ (μ − the true labels' indicator)².

    Call it as `loss(graph, marginals, labels)` for its value and its gradient in the marginals.

    Args:
        level: `"univariate"` sums over the variables, and `"clique"` over the factors.

    Raises:
        ValueError: `level` is neither of those.
    """

    def _evaluate(self, outcomes: Outcomes, gradient: Floats) -> float:
        return quadratic_loss(outcomes.starts, outcomes.truths, outcomes.probabilities, gradient)


@dataclass(frozen=True)
class SmoothedError(_BlockLoss):
    """A smooth count of the mistakes: Σ sigmoid(sharpness · (largest wrong μ − true μ)).

    Call it as `loss(graph, marginals, labels)` for its value and its gradient in the marginals.

    Args:
        level: `"univariate"` sums over the variables, and `"clique"` over the factors.
        sharpness: A larger value follows the count of mistakes more closely, and leaves the loss
            flatter away from a tie between two labels.

    Raises:
        ValueError: `level` is neither of those, or `sharpness` is negative or not finite.
    """

    sharpness: float = 50.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative("sharpness", self.sharpness)

    def _evaluate(self, outcomes: Outcomes, gradient: Floats) -> float:
        return smoothed_error_loss(
            outcomes.starts,
            outcomes.truths,
            outcomes.probabilities,
            gradient,
            float(self.sharpness),
        )


@dataclass(frozen=True)
class Surrogate:
    """The surrogate likelihood: −log p(labels), with the inference's log Z for the true one.

    Where labels are missing, it is log Z less the log Z with the known labels clamped. Its gradient
    is a difference of marginals, or after `Truncated` sweeps of the exact gradients of their log Z,
    so it needs no gradient method. It depends on θ itself, and so cannot be called like the other
    losses: pass it to `CRF`.
    """


Loss: TypeAlias = MarginalLoss | Surrogate

LOSSES: dict[str, Loss] = {
    "surrogate": Surrogate(),
    "univariate": Likelihood("univariate"),
    "clique": Likelihood("clique"),
    "quadratic": Quadratic("univariate"),
    "clique-quadratic": Quadratic("clique"),
    "smooth": SmoothedError("univariate"),
    "clique-smooth": SmoothedError("clique"),
}
"""The built-in losses, by the names that `CRF` and the command line take."""
