"""Inference that makes a fixed number of sweeps (Domke, TPAMI 2013)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gradmethods.arrays import require_count
from gradmethods.backend.truncated.edges import Problem
from gradmethods.backend.truncated.lines.flat import line_tape
from gradmethods.backend.truncated.mean_field import CoordinateAscent
from gradmethods.backend.truncated.passing import MessagePassing
from gradmethods.backend.truncated.read_out import MessageReadOut, ProductReadOut
from gradmethods.backend.truncated.tape import Tape
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.mean_field import MeanField
from gradmethods.inference.truncated_solution import TruncatedSolution
from gradmethods.model.conditioning import levelled
from gradmethods.model.model import Model
from gradmethods.model.support import finite_tables, pruned_unaries


@dataclass(frozen=True)
class Truncated:
    """Exactly `sweeps` sweeps of an inference from a cold start, converged or not.

    Its marginals are a smooth function of θ at any coupling, and `Unrolled` gives their exact
    gradient. Their Jacobian is not symmetric, so the other methods decline. The order of the
    updates is fixed: on a grid, along each row and back, and then down each column and up.

    Args:
        inference: `Bethe`, `TreeReweighted`, `Counting` or `MeanField`. Its `max_iterations` is
            not used.
        sweeps: How many sweeps to make.

    Raises:
        TypeError: `inference` makes no sweeps that could be cut short.
        ValueError: `sweeps` is not a positive integer, or `inference` asks for damping or for
            Newton's method.
    """

    has_symmetric_jacobian: ClassVar[bool] = False
    needs_tables: ClassVar[bool] = False

    inference: Inference
    sweeps: int

    def __post_init__(self) -> None:
        if not has_sweeps(self.inference):
            raise TypeError(
                "Truncated needs Bethe(), TreeReweighted(), Counting(...) or MeanField(), not "
                f"{self.inference!r}"
            )
        require_count("sweeps", self.sweeps)
        object.__setattr__(self, "sweeps", int(self.sweeps))
        if getattr(self.inference, "damping", 0):
            raise ValueError(f"Truncated does not damp: take the damping off {self.inference!r}")
        if getattr(self.inference, "algorithm", None) == "newton":
            raise ValueError(f"Truncated only sweeps: take the algorithm off {self.inference!r}")

    def __repr__(self) -> str:
        return f"Truncated({self.inference!r}, sweeps={self.sweeps})"

    def solve(self, model: Model, tol: float, start: Solution | None = None) -> Solution:
        """Make the sweeps. Call `infer`, which checks the arguments first.

        Args:
            model: The model to solve.
            tol: Not used: the result is exact for this number of sweeps.
            start: Not used: the sweeps always start cold.

        Returns:
            A solution with a tape, to which `Unrolled` applies.

        Raises:
            InvalidModelError: The hard zeros and the evidence contradict each other.
            NotApplicableError: Mean field meets a hard zero between possible states.
        """
        return sweep_with_tape(self.inference, model, self.sweeps, self)


def sweep_with_tape(
    inference: Inference, model: Model, sweeps: int, owner: Inference
) -> TruncatedSolution:
    """That many sweeps of `inference`, as a solution that names `owner` as its inference."""
    level, offset = levelled(model)
    updates = recurrence(inference, level)
    problem = updates.problem
    if isinstance(updates, CoordinateAscent):
        ascent = Tape(updates, sweeps)
        product = ProductReadOut(problem, ascent.state)
        return TruncatedSolution(model, owner, sweeps, ascent, product, offset)
    tape = line_tape(level.graph, problem, sweeps) or Tape(updates, sweeps)
    read_out = MessageReadOut(level.graph, problem, tape.state)
    return TruncatedSolution(model, owner, sweeps, tape, read_out, offset)


def has_sweeps(inference: object) -> bool:
    """Whether it is mean field, or message passing under the counting numbers that it gives."""
    if isinstance(inference, type):
        return False
    return isinstance(inference, MeanField) or callable(getattr(inference, "counting", None))


def recurrence(inference: Inference, model: Model) -> MessagePassing | CoordinateAscent:
    """The sweeps of an inference for which `has_sweeps` holds, on a levelled model."""
    graph = model.graph
    unaries = pruned_unaries(model)
    if isinstance(inference, MeanField):
        totals = np.ones(graph.n_variables)
        factors = np.ones(graph.n_factors)
        problem = Problem.of(graph, finite_tables(model), unaries, factors, totals)
        return CoordinateAscent(graph, problem)
    counting = inference.counting(graph)  # type: ignore[attr-defined]
    problem = Problem.of(graph, model.theta, unaries, counting.factors, counting.totals)
    return MessagePassing(graph, problem)
