"""Inference under the Bethe entropy, the tree-reweighted one, or any counting numbers."""

import abc
import contextlib
import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, float_vector, frozen, require_choice, require_count
from gradmethods.errors import ConvergenceError, InvalidModelError
from gradmethods.inference.base import Solution
from gradmethods.inference.escalation import Escalation
from gradmethods.inference.messages import belief_rounding
from gradmethods.inference.reweighted_solution import ReweightedSolution
from gradmethods.inference.shortfall import rounding_error
from gradmethods.model.conditioning import UNDERFLOW_DEPTH, levelled, with_hard_masks
from gradmethods.model.counting import (
    CountingNumbers,
    any_counting,
    spanning_forest_counting,
    uniform_counting,
)
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model

Algorithm: TypeAlias = Literal["auto", "sweeps", "newton"]


@dataclass(frozen=True, kw_only=True, repr=False)
class _Reweighted(abc.ABC):
    has_symmetric_jacobian: ClassVar[bool] = True
    needs_tables: ClassVar[bool] = False

    algorithm: Algorithm = "auto"
    damping: float = 0.0
    max_iterations: int = 20_000

    def __post_init__(self) -> None:
        require_choice("algorithm", self.algorithm, get_args(Algorithm))
        require_count("max_iterations", self.max_iterations)
        if not (isinstance(self.damping, numbers.Real) and 0 <= self.damping < 1):
            raise ValueError(f"damping must be at least 0 and below 1, not {self.damping!r}")

    def __repr__(self) -> str:
        changed = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if np.ndim(value) or value != field.default:
                changed.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(changed)})"

    @abc.abstractmethod
    def counting(self, graph: FactorGraph) -> CountingNumbers:
        """Find the weights of this entropy.

        Args:
            graph: The graph to weigh.

        Returns:
            Its counting numbers: `factors` has c_α for each factor, `variables` has c_i, and
            `totals` has c_i + Σ c_α over the factors of each variable.
        """

    def solve(self, model: Model, tol: float, start: Solution | None = None) -> ReweightedSolution:
        """Find a local maximum of the objective. Call `infer`, which checks the arguments first.

        Args:
            model: The model to solve.
            tol: The largest error allowed in a marginal.
            start: A solution on the same graph. Its messages are the start, if it has any.

        Returns:
            A solution to which all four gradient methods apply.

        Raises:
            InvalidModelError: The hard zeros and the evidence contradict each other.
            ConvergenceError: The tolerance cannot be met.
        """
        counting = self.counting(model.graph)
        level, _ = levelled(model)
        hardened = _with_hard_masks(level, counting.temperature)
        if hardened is not level:
            # Masks that contradict each other are only very large penalties.
            with contextlib.suppress(InvalidModelError):
                return self._solve_as(hardened, model, counting, tol, start)
        return self._solve_as(level, model, counting, tol, start)

    def _solve_as(
        self,
        equivalent: Model,
        model: Model,
        counting: CountingNumbers,
        tol: float,
        start: Solution | None,
    ) -> ReweightedSolution:
        escalation = Escalation(self, equivalent, counting, tol)
        has_messages = start is not None and start.counting is not None
        point = escalation.solve(start.fixed_point if start and has_messages else None)
        rounding = rounding_error(self, model, point.marginals, tol)
        if counting.is_general:
            rounding = max(
                rounding, belief_rounding(equivalent, counting, point.logs, point.marginals)
            )
        if rounding > tol:
            raise ConvergenceError(
                f"{self!r} cannot get the marginals closer than {rounding:.1e}, because rounding "
                "is divided by c_i + Σ c_α: ask for a larger tol, or raise the smallest such sum",
                rounding,
            )
        return ReweightedSolution(
            model,
            self,
            counting,
            point,
            error=max(point.error, rounding),
            iterations=escalation.iterations,
            algorithms=escalation.algorithms,
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Bethe(_Reweighted):
    """Loopy belief propagation. It is exact on trees, and may have several maxima elsewhere.

    Args:
        algorithm: `"auto"` starts with sweeps, and goes on to damped sweeps and Newton's method
            if they stall. `"sweeps"` or `"newton"` runs only that one.
        damping: The share of the old message that an update keeps, from 0 up to below 1.
        max_iterations: The most sweeps and Newton steps together.

    Raises:
        ValueError: An option is out of its range.
    """

    def counting(self, graph: FactorGraph) -> CountingNumbers:
        return uniform_counting(graph, 1.0)


@dataclass(frozen=True, repr=False)
class TreeReweighted(_Reweighted):
    """Tree-reweighted belief propagation. With valid weights it has one maximum, and bounds log Z.

    Args:
        rho: One weight in (0, 1] for all factors, or one for each. By default the weights come
            from spanning forests, and are valid on any graph.
        algorithm: As for `Bethe`.
        damping: As for `Bethe`.
        max_iterations: As for `Bethe`.

    Raises:
        ValueError: An option is out of its range.
    """

    rho: float | ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rho is None:
            return
        weights = _number_or_vector(self.rho, "rho")
        if not np.all((weights > 0) & (weights <= 1)):
            raise ValueError(f"rho must be above 0 and at most 1, not {self.rho!r}")
        object.__setattr__(self, "rho", weights)

    def counting(self, graph: FactorGraph) -> CountingNumbers:
        if self.rho is None:
            return spanning_forest_counting(graph)
        if isinstance(self.rho, float):
            return uniform_counting(graph, self.rho)
        return CountingNumbers(graph, float_vector(self.rho, graph.n_factors, "rho"))


@dataclass(frozen=True, repr=False)
class Counting(_Reweighted):
    """Message passing under the entropy Σ c_α H(μ_α) + Σ c_i H(μ_i), for any counting numbers.

    Each variable needs c_i + Σ c_α > 0, summed over its factors. `Bethe` and `TreeReweighted` make
    that sum 1. If no c_i is negative, the entropy is concave and there is one maximum.

    Args:
        factors: c_α, above 0: one number for all factors, or one for each.
        variables: c_i: one number for all variables, or one for each.
        algorithm: As for `Bethe`.
        damping: As for `Bethe`.
        max_iterations: As for `Bethe`.

    Raises:
        ValueError: An option is out of its range. The sums and the lengths depend on the graph,
            so `infer` raises this for them.
    """

    factors: float | ArrayLike
    variables: float | ArrayLike

    def __post_init__(self) -> None:
        super().__post_init__()
        factors = _number_or_vector(self.factors, "factors")
        variables = _number_or_vector(self.variables, "variables")
        is_positive = np.isfinite(factors) & (factors > 0)
        _require_each("factor", factors, is_positive, "a finite c_α > 0")
        _require_each("variable", variables, np.isfinite(variables), "a finite c_i")
        object.__setattr__(self, "factors", factors)
        object.__setattr__(self, "variables", variables)

    def counting(self, graph: FactorGraph) -> CountingNumbers:
        factors = _one_for_each(self.factors, graph.n_factors, "factors")
        variables = _one_for_each(self.variables, graph.n_variables, "variables")
        return any_counting(graph, factors, variables)


def _with_hard_masks(model: Model, temperature: float) -> Model:
    """The same as `with_hard_masks`, for an entropy under which a mask must be so much deeper."""
    if temperature <= 1 or model.magnitude <= UNDERFLOW_DEPTH:
        return with_hard_masks(model)
    scaled = Model(model.graph, model.theta / temperature)
    hardened = with_hard_masks(scaled)
    if hardened is scaled:
        return model
    return Model(model.graph, np.where(hardened.theta > -math.inf, model.theta, -math.inf))


def _number_or_vector(values: ArrayLike, name: str) -> float | Floats:
    """A float, or a flat copy that nobody can change."""
    vector = float_vector(np.ravel(values), np.size(values), name)
    return frozen(vector.copy()) if np.ndim(values) else float(vector[0])


def _one_for_each(values: ArrayLike, size: int, name: str) -> float | Floats:
    return values if isinstance(values, float) else float_vector(values, size, name)


def _require_each(kind: str, values: float | Floats, is_valid: ArrayLike, need: str) -> None:
    if np.all(is_valid):
        return
    first = int(np.argmin(is_valid))
    culprit = f"{kind} {first}" if np.ndim(values) else f"every {kind}"
    raise ValueError(f"each {kind} needs {need}, but {culprit} has {np.ravel(values)[first]:g}")
