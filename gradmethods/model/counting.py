"""Counting numbers: the weights of the entropy H = Σ c_α H(μ_α) + Σ c_i H(μ_i)."""

import functools

import numpy as np

from gradmethods.arrays import EPSILON, Floats, frozen
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.forests import grow_forest
from gradmethods.memo import cache_of, memoised
from gradmethods.model.graph import FactorGraph

_MIN_FORESTS = 16  # enough to even out the weights of a grid
_MAX_FORESTS = 256  # bounds the work where one scope repeats very often


class CountingNumbers:
    """c_α = ρ_α for each factor, and c_i = ĉ_i − Σ ρ_α over the factors of each variable.

    The totals ĉ_i are 1 unless `variables` gives the c_i.
    """

    def __init__(
        self,
        graph: FactorGraph,
        rho: float | Floats,
        is_concave: bool = False,
        variables: Floats | None = None,
    ) -> None:
        self._layout = graph.layout
        self._given_variables = variables
        self.is_concave = is_concave
        """Whether the entropy is known to be concave on the local polytope."""
        self.factors = frozen(np.full(graph.n_factors, rho, dtype=float))
        self.smallest = float(self.factors.min(initial=1.0))
        self.largest = float(self.factors.max(initial=0.0))
        self.weights = Weights(self.factors, self.largest if self.smallest == self.largest else 0.0)
        """The ρ_α as the backend takes them."""

    @functools.cached_property
    def slots(self) -> Floats:
        """ρ_α at each slot."""
        return frozen(np.repeat(self.factors, np.diff(self._layout.slot_start)))

    @functools.cached_property
    def variables(self) -> Floats:
        """c_i for each variable."""
        if self._given_variables is None:
            return frozen(1.0 - self.factor_sums)
        return self._given_variables

    @functools.cached_property
    def factor_sums(self) -> Floats:
        """Σ ρ_α over the factors of each variable."""
        sums = np.bincount(self._layout.slot_variable, self.slots, len(self._layout.states))
        return frozen(np.asarray(sums, dtype=np.float64))

    @functools.cached_property
    def totals(self) -> Floats:
        """ĉ_i = c_i + Σ ρ_α for each variable."""
        if self._given_variables is None:
            return frozen(np.ones(len(self._layout.states)))
        return frozen(self._given_variables + self.factor_sums)


def any_counting(
    graph: FactorGraph, factors: float | Floats, variables: float | Floats
) -> CountingNumbers:
    """From c_α > 0 and c_i. Raises `ValueError` unless each ĉ_i is above 0."""
    by_variable = frozen(np.full(graph.n_variables, variables, dtype=float))
    is_concave = bool((by_variable >= 0).all())
    counting = CountingNumbers(graph, factors, is_concave, by_variable)
    degrees = np.bincount(graph.layout.slot_variable, minlength=graph.n_variables)
    rounding = EPSILON * degrees * counting.factor_sums
    is_positive = counting.totals > rounding
    if not is_positive.all():
        variable = int(np.argmin(is_positive))
        raise ValueError(
            f"each variable needs c_i + Σ c_α > 0, summed over its factors, but variable "
            f"{variable} has c_i = {by_variable[variable]:g} and Σ c_α = "
            f"{counting.factor_sums[variable]:g}: raise its number in variables"
        )
    return counting


def uniform_counting(graph: FactorGraph, rho: float) -> CountingNumbers:
    """The same weight on every factor. A graph remembers the last one asked for."""
    latest: dict[float, CountingNumbers] = cache_of(graph, uniform_counting)
    counting = latest.get(rho)
    if counting is None:
        counting = CountingNumbers(graph, rho)
        latest.clear()
        latest[rho] = counting
    return counting


@memoised
def spanning_forest_counting(graph: FactorGraph) -> CountingNumbers:
    """ρ_α = the share of a set of spanning forests that hold α, which makes the entropy concave.

    Each forest is grown greedily from the factors used least so far, which evens the weights out.
    """
    uses = np.zeros(graph.n_factors, np.int16)
    forests = 0
    while forests < _MIN_FORESTS or (forests < _MAX_FORESTS and not uses.all()):
        uses += grow_forest(graph.layout, np.argsort(uses, kind="stable"))
        forests += 1
    # A factor that is still uncovered is a forest by itself.
    forests += int(np.count_nonzero(uses == 0))
    return CountingNumbers(graph, np.maximum(uses, 1) / forests, is_concave=True)
