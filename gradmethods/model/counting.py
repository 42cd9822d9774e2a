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

    The totals ĉ_i are 1 unless `variables` gives the c_i. A log-belief is (θ_i + Σ ρ_α m_α) / ĉ_i.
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
        self.smallest = float(self.factors.min()) if graph.n_factors else 1.0
        self.largest = float(self.factors.max(initial=0.0))
        self.weights = Weights(self.factors, self.largest if self.smallest == self.largest else 0.0)
        """The ρ_α as the backend takes them."""
        self.smallest_total = 1.0 if variables is None else float(self.totals.min(initial=np.inf))
        self.largest_total = 1.0 if variables is None else float(self.totals.max(initial=0.0))
        self.lightest = min(self.smallest, self.smallest_total)
        """The least of the ρ_α and ĉ_i, by which log-potentials are divided in an exponent."""
        self.heaviest = max(self.largest, self.largest_total)
        """The greatest of them."""
        self.is_general = not self.smallest_total == self.heaviest == 1
        """False for the numbers of Bethe and TRW, where ĉ = 1 and ρ ≤ 1."""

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

    @functools.cached_property
    def state_totals(self) -> Floats:
        """ĉ_i at each of the variables' states."""
        return frozen(np.repeat(self.totals, self._layout.states))

    @functools.cached_property
    def inverse_totals(self) -> Floats | None:
        """1 / ĉ_i at each state, as the sweeps take it. None selects those of Bethe and TRW."""
        return frozen(1 / self.state_totals) if self.is_general else None

    @functools.cached_property
    def largest_power(self) -> float:
        """The largest ρ_α / ĉ_i, which is the power of a message in a belief."""
        if not self.is_general:
            return self.largest
        return float((self.slots / self.totals[self._layout.slot_variable]).max(initial=0.0))

    @property
    def gain(self) -> float:
        """How much more an error in a message can move a belief than it does under Bethe."""
        return max(1.0, self.largest_power)

    @functools.cached_property
    def temperature(self) -> float:
        """How far θ may have to fall to lower a log-probability by 1.

        States that hard zeros tie together fall as one, against the sum of their entropies.
        """
        if not self.is_general:
            return 1.0
        return float(self.factors.sum() + np.maximum(self.variables, 0.0).sum())


def any_counting(
    graph: FactorGraph, factors: float | Floats, variables: float | Floats
) -> CountingNumbers:
    """From c_α > 0 and c_i. Raises `ValueError` unless each ĉ_i is above 0."""
    layout = graph.layout
    by_variable = frozen(np.full(graph.n_variables, variables, dtype=float))
    counting = CountingNumbers(graph, factors, variables=by_variable)
    degrees = np.bincount(layout.slot_variable, minlength=graph.n_variables)
    rounding = EPSILON * degrees * counting.factor_sums
    is_positive = counting.totals > rounding
    if not is_positive.all():
        variable = int(np.argmin(is_positive))
        raise ValueError(
            f"each variable needs c_i + Σ c_α > 0, summed over its factors, but variable "
            f"{variable} has c_i = {by_variable[variable]:g} and Σ c_α = "
            f"{counting.factor_sums[variable]:g}: raise its number in variables"
        )

    # H(μ_α) − H(μ_i) is concave, so each factor can lend an equal share to each of its variables.
    arities = np.diff(layout.slot_start)
    shares = np.repeat(counting.factors / arities, arities)
    loans = np.bincount(layout.slot_variable, shares, graph.n_variables)
    counting.is_concave = bool((by_variable + loans >= 0).all())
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
