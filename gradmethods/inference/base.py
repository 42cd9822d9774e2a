"""What every kind of inference takes and returns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, float_vector, frozen, require_tolerance
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference.expansion import dense_model
from gradmethods.inference.fixed_point import FixedPoint
from gradmethods.memo import Memoising, cache_of
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model

if TYPE_CHECKING:  # they need SciPy's sparse package, which is slow to import
    from gradmethods.inference.adjoint import AdjointIteration
    from gradmethods.lagrangian.full import FullSystem
    from gradmethods.lagrangian.protocol import DefiniteSystem

DEFAULT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Sampled:
    """A mean over independent chains."""

    values: Floats
    standard_errors: Floats
    r_hat: float
    """The largest split-R̂ of any entry's indicator: near 1 where the chains agree."""


@runtime_checkable
class Inference(Protocol):
    """A way from a model to its marginals, such as `Bethe()`. Any object with `solve` is one.

    It may set the attribute `has_symmetric_jacobian` to True if its marginals are the gradient of
    some function of θ. Otherwise `Perturbation` tests the symmetry for each gradient.

    It is given `model.dense()`, unless it sets the attribute `needs_tables` to False. Then it is
    given `Shared` and `Banded` factors as they are.
    """

    def solve(self, model: Model, tol: float, start: "Solution | None" = None) -> "Solution":
        """Find the marginals of a model. Call `infer`, which checks the arguments first.

        Args:
            model: The model to solve.
            tol: The largest error allowed in a marginal.
            start: A solution on the same graph to begin from. Where there are several fixed
                points, stay with its one.

        Returns:
            Marginals that are each within `tol` of the exact fixed point.

        Raises:
            ConvergenceError: The tolerance cannot be met.
        """
        ...


class Solution(Memoising):
    """The marginals of a model, and what produced them.

    `infer` returns one. Build one yourself only inside an inference of your own. Its arrays are
    read-only, and no call changes its values.

    A solution also says what it offers to a gradient method: `has_symmetric_jacobian`,
    `has_adjoint`, `has_hessian`, `has_tape` and `is_sampled`. Methods ask for these, and never for
    its class.

    Args:
        model: The model that was solved.
        inference: The inference that solved it. `resolve` and `tightened` run it again.
        marginals: A vector in the flat layout. It is copied.
        log_partition: The inference's value of log Z.
        error: An estimate of the largest error in a marginal.
        iterations: How many sweeps or steps it took.
        algorithms: The names of what ran, in order.
        state: Whatever a warm start from this solution needs.

    Raises:
        ValueError: `marginals` has the wrong shape.
        ConvergenceError: `marginals` has an entry that is not finite.
    """

    rate: float = 1.0
    """The factor by which the last iterations shrank the error, or 1 where that is not known."""
    susceptibility: float = 1.0
    """About how much the softest mode magnifies a small field, or 1 where that is not known."""
    counting: CountingNumbers | None = None
    """The weights of a Bethe or tree-reweighted entropy, if the objective has one."""
    fixed_point: FixedPoint | None = None
    """How one of the package's own iterations converged: its stage, its rate and its state."""
    has_adjoint: bool = False
    """Whether `adjoint` works."""
    has_hessian: bool = False
    """Whether `hessians` works."""
    has_tape: bool = False
    """Whether it kept its sweeps, so that `pull_back` and `pull_back_logs` work."""
    is_sampled: bool = False
    """Whether the marginals are means over samples, so that `sampled_covariance` works."""

    def __init__(
        self,
        model: Model,
        inference: Inference,
        marginals: ArrayLike,
        log_partition: float,
        *,
        error: float = 0.0,
        iterations: int = 0,
        algorithms: tuple[str, ...] = (),
        state: object = None,
    ) -> None:
        super().__init__()
        self.model = model
        """The model that was solved."""
        self.inference = inference
        """The inference that solved it."""
        self.marginals = self._own(marginals)
        """The marginals of all variables and factors, in the flat layout."""
        self.error = error
        """An estimate of the largest error in a marginal."""
        self.iterations = iterations
        """How many sweeps and Newton steps it took."""
        self.algorithms = algorithms
        """The names of what ran, in order."""
        self.state = state
        """What the inference keeps for a warm start."""
        self._log_partition = log_partition

    def _own(self, marginals: ArrayLike) -> Floats:
        copy = float_vector(marginals, self.model.graph.size, "marginals").copy()
        if not np.isfinite(copy).all():
            raise ConvergenceError(f"{self.inference!r} gave marginals that are not finite")
        return frozen(copy)

    def __repr__(self) -> str:
        work = f"{self.iterations} iterations, error {self.error:.1e}"
        return f"<Solution of {self.inference!r}: {', '.join((*self.algorithms, work))}>"

    @property
    def log_partition(self) -> float:
        """log Z as this inference approximates it: the value of its objective."""
        return self._log_partition

    @property
    def log_marginals(self) -> Floats:
        """The logs of the marginals.

        With `has_tape` they are exact, also where a marginal underflows. Otherwise `error` bounds
        only the marginals, so the log of a rare one can be far off.
        """
        with np.errstate(divide="ignore"):
            return frozen(np.log(self.marginals))

    @property
    def has_symmetric_jacobian(self) -> bool | None:
        """What the inference declares of dμ/dθ, or None where it has not said."""
        return getattr(self.inference, "has_symmetric_jacobian", None)

    def resolve(self, theta: ArrayLike, tol: float = DEFAULT_TOLERANCE) -> "Solution":
        """Run the same inference at another θ, starting from this solution.

        Args:
            theta: New log-potentials on the same graph.
            tol: The largest error allowed in a marginal.

        Returns:
            A new solution. For a nearby θ it is on the same branch as this one.

        Raises:
            InvalidModelError: `theta` does not describe a distribution on this graph.
            ConvergenceError: The tolerance cannot be met.
        """
        require_tolerance(tol)
        return solve(self.inference, Model(self.model.graph, theta), tol, self)

    def tightened(self, tol: float) -> "Solution":
        """Bring the solution within a smaller tolerance, without changing this object.

        Args:
            tol: The largest error allowed in a marginal.

        Returns:
            This solution if it is within `tol` already, and otherwise a tighter one. The tightest
            is remembered, so asking again costs nothing.

        Raises:
            ConvergenceError: The tolerance cannot be met.
        """
        if self.error <= tol:
            return self
        copies: dict[str, Solution] = cache_of(self, Solution.tightened)
        tightest = copies.get("tightest", self)
        if tightest.error > tol:
            tightest = solve(self.inference, self.model, tol, tightest)
            copies["tightest"] = tightest
        return tightest

    def dense(self) -> "Solution":
        """Give each factor a table of its own, for the methods that need one.

        Returns:
            The same solution, of `model.dense()`. With `Dense` factors that is this one.

        Raises:
            NotApplicableError: The tables would not fit in memory, or the inference cannot give
                them.
        """
        if self.model.graph.structure:
            raise self._lacks("cannot give a table for each factor: solve model.dense()")
        return self

    def log_partition_gradient(self) -> Floats:
        """Differentiate `log_partition` by θ.

        Returns:
            A read-only vector in the flat layout. At a fixed point it is the marginals. After
            truncated sweeps it is not, and comes from the tape.

        Raises:
            ConvergenceError: The gradient through the sweeps overflows.
        """
        return self.marginals

    def pull_back(self, g: ArrayLike) -> Floats:
        """Run the tape in reverse from the marginals. `Unrolled` is built on this.

        Args:
            g: ∂L/∂μ in the flat layout. It may stop after the variables, and may be anything
                where a marginal is 0.

        Returns:
            dL/dθ in the flat layout.

        Raises:
            NotApplicableError: `has_tape` is false.
            ValueError: `g` has the wrong shape, or is not finite at a possible entry.
            ConvergenceError: The gradient overflows.
        """
        raise self._lacks("has no tape: use a gradient method")

    def pull_back_logs(self, g: ArrayLike) -> Floats:
        """Run the tape in reverse from `log_marginals`, also where the marginals underflow.

        Args:
            g: ∂L/∂log μ in the flat layout. It may stop after the variables, and may be anything
                where a log-marginal is −inf.

        Returns:
            dL/dθ in the flat layout.

        Raises:
            NotApplicableError: `has_tape` is false.
            ValueError: `g` has the wrong shape, or is not finite at a possible entry.
            ConvergenceError: The gradient overflows.
        """
        raise self._lacks("has no tape: use a gradient method")

    def adjoint(self, seeds: Floats) -> "AdjointIteration":
        """Start the inference's updates in reverse mode. `BackBP` is built on this.

        Args:
            seeds: μ·(g − E[g]) for a loss gradient g, with the mean taken in each block.

        Returns:
            An iteration whose fixed point gives dL/dθ.

        Raises:
            NotApplicableError: `has_adjoint` is false.
        """
        raise self._lacks("has no message updates to reverse")

    def hessians(self, shifts: tuple[float, ...]) -> Iterator["DefiniteSystem"]:
        """Build the objective's negative Hessian. `Cholesky` and `Symmlq` are built on this.

        Args:
            shifts: What to raise the pivots of singular blocks to, in the order to try.

        Returns:
            Versions of the linear system, each for the case that the one before it fails.

        Raises:
            NotApplicableError: `has_hessian` is false.
        """
        raise self._lacks("has no Hessian")

    def full_systems(self, shifts: tuple[float, ...]) -> Iterator["FullSystem"]:
        """Build the Lagrangian system in its published form.

        Args:
            shifts: What to add to the diagonal where it is singular, in the order to try.

        Returns:
            Versions of the linear system, each for the case that the one before it fails.

        Raises:
            NotApplicableError: `counting` is None, or a variable's counting number is 0.
        """
        raise self._lacks("has no Bethe or tree-reweighted objective")

    def sampled_covariance(self, g: Floats) -> Sampled:
        """Estimate the exact dL/dθ from samples. `SampleCovariance` is built on this.

        Args:
            g: The loss gradient ∂L/∂μ.

        Returns:
            Cov(f, g·f) for the indicator statistics f, from the same chains as the marginals.

        Raises:
            NotApplicableError: `is_sampled` is false.
        """
        raise self._lacks("has no samples")

    def _lacks(self, what: str) -> NotApplicableError:
        return NotApplicableError(f"a solution of {self.inference!r} {what}")


class ContractedSolution(Solution):
    """A solution of `model.dense()`, with its tables summed into the model's own statistics."""

    def __init__(self, model: Model, dense: Solution) -> None:
        super().__init__(
            model,
            dense.inference,
            model.graph.contract(dense.marginals),
            log_partition=math.nan,  # the dense solution has it
            error=dense.error,
            iterations=dense.iterations,
            algorithms=dense.algorithms,
            state=dense.state,
        )
        self._dense = dense
        self.rate = dense.rate
        self.susceptibility = dense.susceptibility
        self.counting = dense.counting
        self.has_hessian = dense.has_hessian
        self.has_adjoint = dense.has_adjoint

    @property
    def log_partition(self) -> float:
        return self._dense.log_partition

    def log_partition_gradient(self) -> Floats:
        return frozen(self.model.graph.contract(self._dense.log_partition_gradient()))

    def dense(self) -> Solution:
        return self._dense


def needs_tables(inference: object) -> bool:
    """Whether an inference must be given a dense table for each factor."""
    return bool(getattr(inference, "needs_tables", True))


def solve(inference: Inference, model: Model, tol: float, start: Solution | None) -> Solution:
    """`inference.solve`, on the dense form of the model where the inference needs that."""
    if not (model.graph.structure and needs_tables(inference)):
        return inference.solve(model, tol, start)
    dense = dense_model(model, repr(inference))
    return ContractedSolution(model, inference.solve(dense, tol, start and start.dense()))
