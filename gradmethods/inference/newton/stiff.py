"""Newton's method on the message updates, for modes too soft for the Hessian M to resolve.

The Jacobian J of the updates has no large entries, so I − J keeps an eigenvalue down to 1e-14,
where M loses it below 1e-8. Each step solves

    (I − J + σ) δm = the rise in the log-messages

by GMRES, with M on slightly loosened ties as the preconditioner. Taking σ as the size of the rise
(Levenberg and Marquardt) keeps a step along a flat mode below 1, and the convergence quadratic.
"""

import math

import numpy as np

from gradmethods.arrays import EPSILON, Booleans, Floats
from gradmethods.backend.layout import node_entries
from gradmethods.backend.log_sums import NEGLIGIBLE
from gradmethods.backend.sweeps.log_factors import prepare_factors
from gradmethods.inference.driver import RESCUE_DAMPING
from gradmethods.inference.fixed_point import FixedPoint
from gradmethods.inference.messages import message_floor
from gradmethods.inference.newton.curvature import worst_response
from gradmethods.inference.newton.linearisation import Linearisation, ShiftedSolve
from gradmethods.inference.progress import Milestones
from gradmethods.lagrangian.tied import STIFFENING
from gradmethods.model.counting import CountingNumbers
from gradmethods.model.model import Model

_MAX_STEPS = 400  # a tied loop travels up to 50 in its logs, and a step of 1 takes a few to settle
_MAX_PLAIN_UPDATES = 300  # a rare state takes two for each factor of a loop, and some never rest
_PATIENCE = 20  # steps without a gain; one mode may hold the others back for several
_OUT_OF_REACH = 50.0  # a rise that steps of 1 would take too long to remove

_SMALLEST_SIGMA = 1e-14  # a mode softer than this cannot be told from a line of maxima
_AT_ROUNDING = 10 * _SMALLEST_SIGMA  # a rise that the rounding of ordinary logs can leave
_SMALL_RISE = 1e-9  # the coarser rounding of deep logs can leave this much
_SHORT_STEP = 1e-8  # times a small rise, this is a push below rounding
_TOLERANCE_MARGIN = 10  # σ shortens a step, so the step understates the error
_INEXACT_HESSIAN = 100  # times the rise: how far M may be from its value at the fixed point

_FLAT_RESPONSE = 1e12  # a response above this may be limited by σ alone
_PROBE_SIGMA = 10 * _SMALLEST_SIGMA  # such a response falls to under half at this σ


class StiffNewton:
    def __init__(self, model: Model, counting: CountingNumbers, max_iterations: int) -> None:
        self._model = model
        self._graph = model.graph
        self._counting = counting
        self._has_hard_zeros = model.coupling == math.inf
        self._factors = prepare_factors(model.graph, model.theta, counting.weights)
        self._max_iterations = min(max_iterations, _MAX_STEPS)
        self._floor = message_floor(model, counting)
        self.iterations = 0

    def run(self, messages: Floats, tol: float) -> FixedPoint | None:
        """The maximum near `messages`, with the error that rounding leaves, or None.

        It succeeds at a maximum where the rare states have settled, the messages are stationary and
        the step is within `tol`. It gives up on a rise that is out of reach, on a stall, on a
        saddle, and at the end of its budget.
        """
        plain_updates_left = _MAX_PLAIN_UPDATES
        progress = _StallRule(self._graph.node_size)
        while self.iterations < self._max_iterations:
            # States that Newton's steps leave out take plain updates first.
            state = self._linearised(messages)
            messages = np.maximum(state.messages + RESCUE_DAMPING * state.plain_rise, self._floor)
            is_settled = self._have_rare_states_settled(state, plain_updates_left)
            if not is_settled and plain_updates_left > 0:
                plain_updates_left -= 1
                continue

            self.iterations += 1
            sigma = max(state.largest_rise, _SMALLEST_SIGMA)
            masses = state.marginals[: self._graph.node_size]
            if sigma > _OUT_OF_REACH or progress.has_stalled(sigma, masses):
                return None
            solve = state.solver(sigma)
            is_maximum = solve is not None
            if solve is None:
                solve = _stiffened_solver(state, sigma)
            if solve is None:
                return None  # a saddle

            step = solve(state.clear_rise, sigma)
            is_stationary = _is_stationary(state, step, sigma)
            if is_maximum and is_settled and is_stationary and _is_within(state, step, tol):
                return self._fixed_point(state, solve)
            length = np.abs(step).max()
            if self._counting.gain > 1:  # a belief can then move much further than its messages
                length = max(length, state.largest_log_move(step))
            messages += step / max(1.0, length)
        return None

    def _linearised(self, messages: Floats) -> Linearisation:
        return Linearisation(self._model, self._counting, self._factors, messages)

    def _have_rare_states_settled(self, state: Linearisation, plain_updates_left: int) -> bool:
        """Hard zeros can send a state to 0 for good, but without them each one comes to rest."""
        if self._has_hard_zeros:
            return bool(state.plain_rise.max(initial=0.0) <= 0) or plain_updates_left == 0
        return not state.plain_rise.any()

    def _fixed_point(self, state: Linearisation, solve: ShiftedSolve) -> FixedPoint:
        """The answer after one last step. Its error is rounding, as the soft modes magnify it."""
        graph = self._graph
        masses = np.maximum(state.marginals[: graph.node_size], NEGLIGIBLE)
        log_response, is_held = self._soft_modes(state, solve, masses)
        error = (state.rounding * masses * log_response).max(where=~is_held, initial=EPSILON)

        # Where no state is held, even a rise that may be rounding is the best guess at the truth.
        has_held_state = np.logical_or.reduceat(is_held, graph.layout.variable_start[:-1])
        stays = np.repeat(has_held_state, graph.cardinalities).take(node_entries(graph))
        step = np.where(stays, 0.0, solve(state.rise, _SMALLEST_SIGMA))
        last = self._linearised(state.messages + step)
        if last.largest_rise > _AT_ROUNDING:
            last = state  # the mode is so soft that the step left its linear range
            error = max(error, np.abs(state.response(step, 0.0)).max())
        return FixedPoint.of_newton(last.marginals, last.messages, float(error), log_response)

    def _soft_modes(
        self, state: Linearisation, solve: ShiftedSolve, masses: Floats
    ) -> tuple[Floats, Booleans]:
        """How far each log-belief moves under a unit field, and where that causes no error.

        It causes none where symmetry holds a tie between states. Nor does it on a line of maxima,
        which hard zeros can leave, since any of them is right.
        """

        def respond(field: Floats, sigma: float = _SMALLEST_SIGMA) -> Floats:
            return state.response(solve(state.pushed_by(field), sigma), field) / masses

        field, log_response = worst_response(self._graph, respond)
        is_held = state.is_tied()
        if self._has_hard_zeros:
            is_limited_by_sigma = log_response > 2 * np.abs(respond(field, _PROBE_SIGMA))
            is_held |= (log_response > _FLAT_RESPONSE) & is_limited_by_sigma
        return log_response, is_held


def _stiffened_solver(state: Linearisation, sigma: float) -> ShiftedSolve | None:
    """M is only as exact as the point, so short of rounding a slightly indefinite one may do."""
    if sigma > _AT_ROUNDING:
        return state.solver(max(_INEXACT_HESSIAN * sigma, STIFFENING))
    return None


def _is_stationary(state: Linearisation, step: Floats, rise: float) -> bool:
    """The rise is rounding. Or it is small, and a short step shows that it pushes no soft mode."""
    if rise <= _AT_ROUNDING:
        return True
    return rise <= _SMALL_RISE and state.largest_log_move(step) <= _SHORT_STEP


def _is_within(state: Linearisation, step: Floats, tol: float) -> bool:
    """The step moves every marginal by well under `tol`."""
    distance = float(np.abs(state.response(step, 0.0)).max(initial=0.0))
    return distance <= max(tol / _TOLERANCE_MARGIN, EPSILON)


class _StallRule:
    """A stall is a long run of steps without a gain.

    A step gains if it halves the residual. Along a flat mode the residual stays as it is, so a step
    gains too if it doubles a marginal's highest value so far, or halves its lowest.
    """

    def __init__(self, size: int) -> None:
        self._residuals = Milestones()
        self._lowest = np.ones(size)
        self._highest = np.zeros(size)

    def has_stalled(self, residual: float, masses: Floats) -> bool:
        """Take note of a step, and judge the run so far."""
        masses = np.maximum(masses, NEGLIGIBLE)
        if (masses > 2 * self._highest).any() or (masses < self._lowest / 2).any():
            self._lowest = np.minimum(self._lowest, masses)
            self._highest = np.maximum(self._highest, masses)
            self._residuals = Milestones()
        return self._residuals.record(residual) > _PATIENCE
