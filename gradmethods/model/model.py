"""A factor graph together with its log-potentials."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import float_vector, frozen
from gradmethods.backend.vectors import measured_copy
from gradmethods.errors import InvalidModelError
from gradmethods.memo import Memoising
from gradmethods.model.graph import FactorGraph

MAX_LOG_POTENTIAL = 1e100
"""Finite log-potentials stay below this in magnitude, so that their sums cannot overflow."""


class Model(Memoising):
    """A distribution p(x) ∝ exp(Σ θ_i(x_i) + Σ θ_α(x_α)) on a factor graph.

    Args:
        graph: The variables and the scopes of the factors.
        theta: The log-potentials, as a vector of `graph.size` entries in the flat layout. −inf
            marks what is impossible. The model keeps a read-only copy.

    Raises:
        InvalidModelError: `theta` has the wrong shape, or an entry that is NaN, +inf, or 1e100 or
            more in magnitude.
    """

    def __init__(self, graph: FactorGraph, theta: ArrayLike) -> None:
        super().__init__()
        if not isinstance(graph, FactorGraph):
            raise InvalidModelError(f"a model needs a FactorGraph, not {type(graph).__name__}")
        source = float_vector(theta, graph.size, "theta", InvalidModelError)
        copy, node_peak, table_peak = measured_copy(source, graph.node_size)
        self.graph = graph
        """The factor graph."""
        self.theta = frozen(copy)
        """The log-potentials, in the flat layout."""
        self.coupling = table_peak
        """The largest magnitude in a factor's table: infinite where a table has a hard zero."""
        self.magnitude = max(1.0, node_peak, table_peak)
        """The largest finite magnitude in θ, or 1 if that is more."""
        if self.magnitude >= MAX_LOG_POTENTIAL:
            self.magnitude = self._checked_magnitude()

    def _checked_magnitude(self) -> float:
        magnitudes = np.where(self.theta == -np.inf, 0.0, np.abs(self.theta))
        is_valid = magnitudes < MAX_LOG_POTENTIAL
        if not is_valid.all():
            entry = int(np.argmin(is_valid))
            raise InvalidModelError(
                f"theta is {self.theta[entry]} at {self.graph.describe_entry(entry)}: a "
                f"log-potential must be below {MAX_LOG_POTENTIAL:g} in magnitude, or -inf for an "
                "impossible entry"
            )
        return float(magnitudes.max(initial=1.0))

    def __repr__(self) -> str:
        return f"<Model on {self.graph!r}>"

    def dense(self) -> "Model":
        """Give each factor a table of its own.

        Returns:
            The same distribution on `graph.dense()`. With `Dense` factors that is this model.

        Raises:
            InvalidModelError: It would have more than 2²⁸ entries.
        """
        if not self.graph.structure:
            return self
        return Model(self.graph.dense(), self.graph.expand(self.theta))

    def with_evidence(self, observed: Mapping[int, int]) -> "Model":
        """Condition on observed variables.

        Args:
            observed: The state of each observed variable, as `{variable: state}`.

        Returns:
            A new model on the same graph, with the other states of those variables at −inf.

        Raises:
            InvalidModelError: A variable or a state does not exist.
        """
        graph = self.graph
        theta = self.theta.copy()
        for variable, state in observed.items():
            if not 0 <= variable < graph.n_variables:
                raise InvalidModelError(
                    f"the evidence names variable {variable}, but there are {graph.n_variables} "
                    "variables"
                )
            entries = graph.variable_view(theta, variable)
            if not 0 <= state < len(entries):
                raise InvalidModelError(
                    f"the evidence gives variable {variable} state {state}, but it has "
                    f"{len(entries)} states"
                )
            entries[:state] = -np.inf
            entries[state + 1 :] = -np.inf
        return Model(graph, theta)
