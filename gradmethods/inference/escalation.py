"""One solve by message passing: sweeps, then damped sweeps, then Newton's method, as needed."""

import contextlib
import dataclasses
import functools
import math
from typing import Protocol

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.moments import spread_onto_slots
from gradmethods.errors import ConvergenceError, NotApplicableError
from gradmethods.inference.confirmation import NEAR_EXACT, UnconfirmedError, confirm
from gradmethods.inference.driver import RESCUE_DAMPING, default_patience, with_damping_rescue
from gradmethods.inference.expansion import dense_model
from gradmethods.inference.fixed_point import FixedPoint, Stage
from gradmethods.inference.messages import edge_marginals
from gradmethods.inference.progress import Verdict
from gradmethods.inference.shortfall import shortfall
from gradmethods.inference.slow_modes import may_have_saddles, may_hide_slow_mode
from gradmethods.inference.sweeps import Outcome, pass_messages
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model
from gradmethods.model.support import pruned_unaries

_FAR = 1e-4  # Newton's method that ends further off than this has not found the solution's basin
_ROUNDING_ERROR = 1e-10  # sweeps that end on rounding further off than this have met a slow mode
_MAX_RESUMPTIONS = 2  # of a climb whose rare states have not settled, to bound a failure's cost
_SOFT_MASS_MARGIN = 10  # such a mass may still be on its way up or down, so it counts as an error


class Options(Protocol):
    @property
    def algorithm(self) -> str: ...
    @property
    def damping(self) -> float: ...
    @property
    def max_iterations(self) -> int: ...


class Escalation:
    """Keeps the count of iterations, and the list of stages, over all the attempts of one solve."""

    def __init__(
        self, options: Options, model: Model, counting: CountingNumbers, tol: float
    ) -> None:
        self.options = options
        self.model = model
        self.counting = counting
        self.tol = tol
        self.iterations = 0
        self._stages: list[Stage] = []

    @property
    def algorithms(self) -> tuple[str, ...]:
        return tuple(stage.value for stage in self._stages)

    @property
    def budget(self) -> int:
        return self.options.max_iterations - self.iterations

    def solve(self, start: FixedPoint | None) -> FixedPoint:
        """From the messages of `start`, which solves a nearby model, or from cold."""
        point = self._escalate(start)
        if point.stage is Stage.NEWTON and self.model.graph.structure:
            return self._contracted(point)
        return point

    @functools.cached_property
    def _dense_model(self) -> Model:
        return dense_model(self.model, "Newton's method")

    def _contracted(self, dense: FixedPoint) -> FixedPoint:
        graph = self.model.graph
        masses = dense.marginals[: graph.node_size]
        edges, _ = edge_marginals(self.model, self.counting.weights, dense.logs, masses)
        return dataclasses.replace(dense, marginals=graph.contract(dense.marginals), edges=edges)

    def _escalate(self, start: FixedPoint | None) -> FixedPoint:
        messages = start.logs if start else None
        damping = self.options.damping
        if self.options.algorithm == "newton":
            return self._by_newton(messages)
        if self.options.algorithm == "sweeps":
            return self._by_sweeps_alone(messages, start, damping)

        # What the start needed, a nearby model needs too. And sweeps that failed there could leave
        # its branch.
        if start and start.stage is Stage.NEWTON:
            return self._by_newton(messages)
        if start and start.stage is Stage.DAMPED_SWEEPS:
            damping = damping or RESCUE_DAMPING
        with contextlib.suppress(NotApplicableError):
            attempt = functools.partial(self._try_sweeps, messages, start)
            return with_damping_rescue(attempt, damping) or self._by_newton(messages)
        # Newton's factorisation does not fit in memory, so sweeps must do.
        return self._by_sweeps_alone(messages, start, damping or RESCUE_DAMPING)

    def failure(self, residual: float, is_rounded: bool) -> ConvergenceError:
        remedy = "ask for a larger tol" if is_rounded else "raise max_iterations"
        if self.options.algorithm != "auto":
            remedy += ", or use algorithm='auto'"
        work = f", after {self.iterations} iterations ({', '.join(self.algorithms)})"
        return shortfall(self.options, residual, self.tol, remedy, work)

    def _note(self, stage: Stage) -> None:
        if self._stages[-1:] != [stage]:
            self._stages.append(stage)

    def _try_sweeps(
        self, messages: Floats | None, start: FixedPoint | None, damping: float
    ) -> FixedPoint | None:
        """None where they stall. A point that they reach but cannot confirm goes to Newton."""
        sweeps = _SweepSolver(self, damping, default_patience(self.model.graph))
        try:
            return self._by_sweeps(sweeps, messages, start)
        except UnconfirmedError as doubt:
            stationary = doubt.point
        return self._by_stiff_newton(stationary.logs) if stationary else None

    def _by_sweeps_alone(
        self, messages: Floats | None, start: FixedPoint | None, damping: float
    ) -> FixedPoint:
        try:
            return self._by_sweeps(_SweepSolver(self, damping, math.inf), messages, start)
        except UnconfirmedError:
            raise ConvergenceError(
                f"{self.options!r} could not confirm its answer: along some mode, such as that of "
                "a tied loop, sweeps barely converge. Newton's method does, given "
                "algorithm='auto' and memory to factorise"
            ) from None

    def _by_sweeps(
        self, sweeps: "_SweepSolver", messages: Floats | None, start: FixedPoint | None
    ) -> FixedPoint:
        self._note(sweeps.stage)
        point = sweeps.solve(messages, self.tol, start.sweep_rate if start else None)
        if point is None:
            raise UnconfirmedError
        if not may_have_saddles(self.model.graph, self.counting):
            # Such sweeps are slow to make the tables agree, which does not make the marginals soft.
            point = dataclasses.replace(point, susceptibility=1.0)
        return confirm(sweeps, point, self.tol, messages, start)

    def _by_newton(self, start: Floats | None, resumptions: int = _MAX_RESUMPTIONS) -> FixedPoint:
        # SciPy's sparse solvers are slow to import.
        from gradmethods.inference.newton.double_loop import Newton

        newton = Newton(self._dense_model, self.counting, self.budget)
        has_converged = newton.run(self.tol, start)
        self.iterations += newton.iterations
        self._note(Stage.NEWTON)
        is_lost = not has_converged and newton.error > _FAR
        may_restart = start is not None and self.budget > 0
        if is_lost and may_restart and not may_have_saddles(self.model.graph, self.counting):
            return self._by_newton(None)  # the start was too far off, and there is no other branch
        marginals, messages = newton.finish()
        point = self._polished(marginals, messages, newton.error, newton.log_response)
        if point:
            return point
        if has_converged and resumptions and self.budget > 0:
            # A rare state can creep off a saddle for longer than one climb waits.
            return self._by_newton(messages, resumptions - 1)
        raise self.failure(newton.error, is_rounded=self.budget > 0)

    def _polished(
        self, marginals: Floats, messages: Floats, error: float, log_response: Floats | None
    ) -> FixedPoint | None:
        """Newton's result, finished on the message updates where the Hessian cannot resolve it.

        That is so along a soft mode, and at a rare state, which Newton's method can leave at any
        depth because it judges by the marginals. None where neither can vouch for the result.
        """
        from gradmethods.inference.newton.curvature import VANISHING
        from gradmethods.lagrangian.tied import SOFT

        masses = marginals[: self.model.graph.node_size]
        is_possible = pruned_unaries(self.model) > -math.inf
        has_rare_state = (is_possible & (masses < VANISHING)).any()
        if log_response is None or has_rare_state or (log_response > SOFT).any():
            point = self._by_stiff_newton(messages)
            if point:
                return point

        # Only hard zeros can drive a state to 0, at a maximum on the boundary.
        is_unexplained = has_rare_state and self.model.coupling < math.inf
        if log_response is None or is_unexplained:
            return None
        soft_mass = masses.max(where=log_response > SOFT, initial=0.0)
        error = max(error, _SOFT_MASS_MARGIN * soft_mass)
        if error > self.tol:
            raise self.failure(min(error, 1.0), is_rounded=self.budget > 0)
        return FixedPoint.of_newton(marginals, messages, error, log_response)

    def _by_stiff_newton(self, messages: Floats) -> FixedPoint | None:
        from gradmethods.inference.newton.stiff import StiffNewton

        newton = StiffNewton(self._dense_model, self.counting, self.budget)
        point = newton.run(messages, self.tol)
        self.iterations += newton.iterations
        if point is None:
            return None
        self._note(Stage.NEWTON)
        if point.error > self.tol:
            raise self.failure(point.error, is_rounded=True)
        return point


class _SweepSolver:
    """The `Solver` of message passing at one damping. It draws on the escalation's budget."""

    def __init__(self, escalation: Escalation, damping: float, patience: float) -> None:
        self.graph = escalation.model.graph
        self.stage = Stage.of_sweeps(damping)
        self._escalation = escalation
        self._damping = damping
        self._patience = patience

    def solve(self, logs: Floats | None, tol: float, rate: float | None) -> FixedPoint | None:
        verdict, progress, sweeps = self._run(logs, tol, rate, allows_single=True)
        if verdict is Verdict.ROUNDED and progress.residual < _ROUNDING_ERROR:
            raise self._escalation.failure(progress.residual, is_rounded=True)
        if verdict is not Verdict.CONVERGED:
            return None
        return FixedPoint.of_sweeps(self.stage, progress, *sweeps.finish())

    def solve_to_rounding(self, logs: Floats | None) -> FixedPoint | None:
        _, progress, sweeps = self._run(logs, NEAR_EXACT, None, allows_single=False)
        if not progress.change < _ROUNDING_ERROR:
            return None
        return FixedPoint.of_sweeps(self.stage, progress, *sweeps.finish())

    def nudged(self, logs: Floats, nudge: Floats) -> Floats:
        return spread_onto_slots(self.graph, nudge / self._total_weights, logs, 1.0)

    def may_hide_slow_mode(self, point: FixedPoint) -> bool:
        return may_hide_slow_mode(self._escalation.model, self._escalation.counting, point)

    @functools.cached_property
    def _total_weights(self) -> Floats:
        """Σ ρ_α / ĉ_i over the factors of each state's variable."""
        counting = self._escalation.counting
        powers = counting.factor_sums / counting.totals
        if counting.is_general:
            powers = np.maximum(powers, 1.0)  # or the messages could leave their linear range
        powers = np.where(powers > 0, powers, 1.0)  # a variable without factors has no messages
        return np.repeat(powers, self.graph.cardinalities)

    def _run(
        self, logs: Floats | None, tol: float, rate: float | None, allows_single: bool
    ) -> Outcome:
        escalation = self._escalation
        outcome = pass_messages(
            escalation.model,
            escalation.counting,
            logs,
            tol,
            max_sweeps=escalation.budget,
            damping=self._damping,
            patience=self._patience,
            known_rate=rate,
            allows_single=allows_single,
        )
        escalation.iterations += outcome.progress.iterations
        if outcome.verdict is not Verdict.CONVERGED and escalation.budget <= 0:
            raise escalation.failure(outcome.progress.residual, is_rounded=False)
        return outcome
