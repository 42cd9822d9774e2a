"""The suite that every gradient method must pass. `gradmethods check` runs it on yours.

Each check is a small model whose true gradient comes from enumeration or from dense linear algebra.
For `Shared` and `Banded` factors, that is the gradient of `model.dense()`, summed by statistic.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import DEFAULT_TOLERANCE, Inference
from gradmethods.inference.infer import infer
from gradmethods.inference.reweighted import Bethe, Counting, TreeReweighted
from gradmethods.methods.accuracy import SLACK
from gradmethods.methods.base import GradientMethod
from gradmethods.model.generators import random_grid
from gradmethods.model.kinds import Banded
from gradmethods.model.model import Model
from gradmethods.study import conformance_models as models
from gradmethods.study.oracles import dense_jacobian, enumerate_model
from gradmethods.study.reference import relative_error

TOLERANCES = (1e-4, 1e-7)
"""Each check runs at a loose and at a tight tolerance."""

_TRUTH_TOLERANCE = 1e-12
"""For the solution behind a true gradient, whose error must not show at the tight tolerance."""

_LOOSE_SOLUTION = 1e-2
"""Far looser than either tolerance, so that the solution has to be tightened first."""

_CONSTANT_WEIGHT = 3.0
"""Any value but 0 would do: marginals sum to 1, so a constant g has a gradient of 0."""

_MIN_SHARE_PASSED = 0.5
"""A method may decline some models, but it does not conform by declining them all."""

MethodFactory: TypeAlias = Callable[[float], GradientMethod]


class Result(enum.StrEnum):
    """How a check ended.

    Attributes:
        PASSED: The gradient was within 10 times the tolerance, and exactly 0 at impossible entries.
        DECLINED: The method raised `NotApplicableError`.
        FAILED: The gradient was wrong, or the method changed g or raised any other error.
    """

    PASSED = "passed"
    DECLINED = "declined"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    """The outcome of one check at one tolerance.

    Attributes:
        check: The name of the check, which describes its model and its entropy.
        tol: The tolerance that the method was asked for.
        result: Whether the method passed, declined or failed.
        detail: The error that the method reached, or why it declined or failed.
    """

    check: str
    tol: float
    result: Result
    detail: str


def check_method(make_method: MethodFactory) -> Iterator[Outcome]:
    """Run every check on a gradient method, at the tolerances 1e-4 and 1e-7.

    An exception in the method does not end the suite. It becomes the outcome of that check.

    Args:
        make_method: Builds the method from a tolerance. A subclass of `GradientMethod` does that,
            so you can pass the class itself.

    Returns:
        An iterator with one `Outcome` for each check and tolerance. Each check runs as the iterator
        reaches it.
    """
    return (check.run(make_method, tol) for check in _CHECKS for tol in TOLERANCES)


def conforms(outcomes: Sequence[Outcome]) -> bool:
    """Decide whether a method has passed the suite.

    Args:
        outcomes: All that `check_method` gave for the method.

    Returns:
        True if no check failed, and the method declined at most half of them.
    """
    results = [outcome.result for outcome in outcomes]
    if Result.FAILED in results:
        return False
    return results.count(Result.PASSED) >= _MIN_SHARE_PASSED * len(results)


@dataclass(frozen=True)
class _Check:
    """One model and one kind of loss. On a tree under Bethe, the truth comes from enumeration."""

    name: str
    make_model: Callable[[], Model]
    inference: Inference
    loss: Literal["everywhere", "nodes", "zero", "constant"] = "everywhere"
    is_tree: bool = False
    solution_tol: float = DEFAULT_TOLERANCE

    def run(self, make_method: MethodFactory, tol: float) -> Outcome:
        outcome = functools.partial(Outcome, self.name, tol)
        solution = infer(self._model, self.inference, self.solution_tol)
        given = self._g.copy()
        try:
            values = np.asarray(make_method(tol).gradient(solution, given).values, dtype=float)
        except NotApplicableError as refusal:
            return outcome(Result.DECLINED, str(refusal))
        except Exception as exception:
            return outcome(Result.FAILED, f"{type(exception).__name__}: {exception}")

        if not np.isfinite(values).all():
            return outcome(Result.FAILED, "the gradient is not finite")
        if values[self._model.theta == -np.inf].any():
            return outcome(Result.FAILED, "the gradient is not exactly 0 at impossible entries")
        error = relative_error(values, self._truth, solution, self._g, tol)
        if error > SLACK * tol:
            return outcome(Result.FAILED, f"error {error:.1e}, over the {SLACK * tol:.0e} allowed")
        if not np.array_equal(given, self._g):
            return outcome(Result.FAILED, "it changed g")
        return outcome(Result.PASSED, f"error {error:.1e}")

    @functools.cached_property
    def _model(self) -> Model:
        return self.make_model()

    @functools.cached_property
    def _g(self) -> Floats:
        graph = self._model.graph
        if self.loss == "zero":
            return np.zeros(graph.size)
        if self.loss == "constant":
            return np.full(graph.size, _CONSTANT_WEIGHT)
        g = np.random.default_rng(1).normal(size=graph.size)
        if self.loss == "nodes":
            g[graph.node_size :] = 0
        return g

    @functools.cached_property
    def _truth(self) -> Floats:
        if self.loss in ("zero", "constant"):
            return np.zeros(len(self._g))
        dense = self._model.dense()
        if self.is_tree:
            _, _, jacobian = enumerate_model(dense)
        else:
            jacobian = dense_jacobian(infer(dense, self.inference, _TRUTH_TOLERANCE))
        graph = self._model.graph
        return graph.contract(jacobian @ graph.expand(self._g))


def _dense_checks() -> Iterator[_Check]:
    small_grid = functools.partial(random_grid, size=4, states=3)
    for entropy, inference in (("Bethe", Bethe()), ("ρ = 0.49", TreeReweighted(0.49))):
        for size, states, strength in ((3, 2, 0.5), (4, 3, 1.0), (6, 3, 2.0), (4, 5, 3.0)):
            name = f"{size}×{size} grid, {states} states, strength {strength:g}, {entropy}"
            yield _Check(name, functools.partial(random_grid, size, states, strength), inference)
        yield _Check(f"loss on nodes only, {entropy}", small_grid, inference, loss="nodes")
        name = f"loose solution, {entropy}"
        yield _Check(name, small_grid, inference, solution_tol=_LOOSE_SOLUTION)
    for entropy, inference in (("Bethe", Bethe()), ("derived ρ", TreeReweighted())):
        for seed in range(3):
            name = f"random factor graph {seed}, {entropy}"
            yield _Check(name, functools.partial(models.factor_graph, seed), inference)
        yield _Check(f"hard zeros, {entropy}", models.hard_zeros, inference)
    yield _Check("tree with leaves and an isolated variable", models.tree, Bethe(), is_tree=True)
    yield _Check("grid corners at ρ = 0.5", small_grid, TreeReweighted(0.5))
    yield _Check("g = 0", small_grid, Bethe(), loss="zero")
    yield _Check("constant g", small_grid, Bethe(), loss="constant")


def _kind_checks() -> Iterator[_Check]:
    trw = TreeReweighted(0.49)
    hardships = {
        "hard zeros, masks and evidence": models.ruled_out,
        f"terms of {models.CANCELLING:g}": models.cancelling,
        f"terms of {models.UNDERFLOWING:g}": models.underflowing,
    }
    for name, kind in models.KINDS.items():
        yield _Check(f"{name}, Bethe", functools.partial(models.grid_of, kind), Bethe())
        for hardship, make_model in hardships.items():
            title = f"{name} with {hardship}, ρ = 0.49"
            yield _Check(title, functools.partial(make_model, kind), trw)
    yield _Check("band over mixed cardinalities, derived ρ", models.mixed_band, TreeReweighted())


def _counting_checks() -> Iterator[_Check]:
    """In neither does c_i + Σ c_α come to 1, as it does under Bethe and TRW."""
    concave = Counting(factors=1.0, variables=0.5)
    yield _Check("hard zeros, c_α = 1 and c_i = 0.5", models.hard_zeros, concave)
    band = functools.partial(models.grid_of, Banded(2))
    yield _Check("Banded(2), c_α = 0.7 and c_i = −0.6", band, Counting(0.7, -0.6))


_CHECKS = (*_dense_checks(), *_kind_checks(), *_counting_checks())
