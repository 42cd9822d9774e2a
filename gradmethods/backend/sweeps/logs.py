"""Message passing in logs. It is slower than on probabilities, but no model can overflow it."""

import math

import numpy as np

from gradmethods.arrays import Floats
from gradmethods.backend.batches.gathered import GatheredBatches
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.layout import FlatGraph
from gradmethods.backend.log_sums import NEGLIGIBLE, RISING
from gradmethods.backend.moments import spread_onto_slots, sum_onto_variables
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.jit import inline, kernel
from gradmethods.backend.runtime.rows import get_row, set_row, work_rows
from gradmethods.backend.runtime.simd import Width
from gradmethods.backend.runtime.vector_math import exp, log
from gradmethods.backend.softmax import exponentials, normalise
from gradmethods.backend.statistics import expected_statistics
from gradmethods.backend.sweeps.log_edges import evaluate_edges, prepare_edges
from gradmethods.backend.sweeps.log_factors import (
    Factors,
    evaluate_factors,
    new_workspace,
    prepare_factors,
    sum_onto_log_slots,
)
from gradmethods.backend.sweeps.probabilities import Finished, packed_update, unpack_messages
from gradmethods.backend.sweeps.update import MessageUpdate
from gradmethods.backend.tables import row_count, slot_rows

_LOG_NEGLIGIBLE = math.log(NEGLIGIBLE)
_LARGE_MOVE = 1e3  # it costs the running sum of a belief three digits
_RUNAWAY_MOVE = 1e200  # beyond any sum of log-potentials: the sweeps diverge, and will overflow


class LogSweeps:
    """`unaries` take the place of θ's own, and `log_messages` of None stands for uniform ones.

    No message falls below `floor`. `inverse_totals` are as in `MessageUpdate`.
    """

    def __init__(
        self,
        graph: FlatGraph,
        theta: Floats,
        unaries: Floats,
        rho: Weights,
        log_messages: Floats | None,
        floor: float,
        inverse_totals: Floats | None = None,
    ) -> None:
        self._inverse_totals = inverse_totals
        self._graph = graph
        self._unaries = unaries
        self._rho = rho
        self._floor = floor
        prepare = prepare_edges if graph.structure else prepare_factors
        self._factors = prepare(graph, theta, rho)
        if log_messages is None:
            self._messages = np.zeros(graph.message_size)
        else:
            self._messages = log_messages.copy()
        self._sum_beliefs()

    def _sum_beliefs(self) -> None:
        self._beliefs = sum_onto_variables(self._graph, self._messages, self._rho.by_factor)
        self._beliefs += self._unaries
        if self._inverse_totals is not None:
            self._beliefs *= self._inverse_totals
        normalise(self._graph, self._beliefs)
        self._has_lost_digits = False

    def beliefs(self) -> Floats:
        return exponentials(self._beliefs)

    def sweep(self, damping: float) -> float:
        """Update each factor's messages. Returns the largest undamped change in the log of one."""
        if self._has_lost_digits:
            self._sum_beliefs()
        arguments = self._factors, self._messages, self._beliefs, damping, self._floor
        order = plan(self._graph).gathered_passes.sweep
        results = order.run(_sweep, *arguments, self._inverse_totals)
        largest_move = max((move for _, move in results), default=0.0)
        if largest_move > _RUNAWAY_MOVE:
            return math.inf
        self._has_lost_digits = largest_move > _LARGE_MOVE
        return max((change for change, _ in results), default=0.0)

    def single_copy(self) -> MessageUpdate | None:
        """Sweeps on probabilities in float32, or None where the graph does not pack."""
        messages = exponentials(self._messages)
        state = messages, self.beliefs(), self._inverse_totals
        return packed_update(self._graph, self._factors.scaled, self._rho, *state)

    def adopt(self, copy: MessageUpdate) -> None:
        unpack_messages(self._graph, copy, self._messages)
        np.log(self._messages, out=self._messages)
        self._sum_beliefs()

    def finish(self) -> Finished:
        graph = self._graph
        if self._has_lost_digits:
            self._sum_beliefs()
        normalise(graph, self._beliefs)
        marginals = np.empty(graph.size)
        marginals[: graph.node_size] = self.beliefs()
        cavities = spread_onto_slots(graph, self._beliefs, self._messages, -1.0)
        if isinstance(self._factors, Factors):
            evaluate_factors(graph, self._factors, cavities, marginals)
            return Finished(marginals, self._messages, is_in_logs=True)
        edges, _ = evaluate_edges(graph, self._factors, cavities)
        marginals[graph.node_size :] = expected_statistics(graph, edges)
        return Finished(marginals, self._messages, is_in_logs=True, edges=edges)


@inline
def _normalise_rows(logs: Floats, first: int, count: int, lanes: Width) -> None:
    peak = simd.fill(-math.inf, lanes)
    for row in range(first, first + count):
        peak = simd.maximum(peak, get_row(logs, row, lanes))
    total = simd.fill(0.0, lanes)
    for row in range(first, first + count):
        total += exp(get_row(logs, row, lanes) - peak)
    log_total = log(total)
    for row in range(first, first + count):
        set_row(logs, row, (get_row(logs, row, lanes) - peak) - log_total, lanes)


@kernel
def _sweep(
    start: int,
    stop: int,
    batches: GatheredBatches,
    factors: Factors,
    messages: Floats,
    beliefs: Floats,
    damping: float,
    floor: float,
    inverse_totals: Floats | None,
) -> tuple[float, float]:
    """Returns the largest undamped change at a state that counts, and the largest move of all."""
    lanes = batches.lanes
    work = new_workspace(batches, beliefs)
    message_room = work_rows(beliefs, batches.slot_room, lanes)
    own_beliefs = work_rows(beliefs, batches.slot_room, lanes)
    own_inverses = work_rows(beliefs, batches.slot_room, lanes)
    largest_change = simd.fill(0.0, lanes)
    largest_move = simd.fill(0.0, lanes)
    for batch in range(start, stop):
        shape = batches.shape(batch)
        rho, _ = batches.weights(batch, factors.rho)
        own_messages = batches.slots(batch, messages, message_room)
        batches.load_nodes(batch, beliefs, own_beliefs)
        for row in range(row_count(shape)):
            cavity = get_row(own_beliefs, row, lanes) - get_row(own_messages, row, lanes)
            set_row(work.log_cavities, row, cavity, lanes)
        sum_onto_log_slots(batches, batch, factors, work)
        if inverse_totals is not None:
            batches.load_nodes(batch, inverse_totals, own_inverses)

        for position in range(len(shape) - 1):
            first, states = slot_rows(shape, position)
            peak = simd.fill(-math.inf, lanes)
            for row in range(first, first + states):
                belief = get_row(own_beliefs, row, lanes)
                message = get_row(own_messages, row, lanes)
                rise = get_row(work.log_sums, row, lanes) - belief
                rise = simd.if_above(belief, -math.inf, rise, 0.0)  # an impossible state stays so

                # A negligible state counts only while it rises.
                growth = simd.if_above(rise, RISING, rise, 0.0)
                change = simd.if_above(belief, _LOG_NEGLIGIBLE, simd.absolute(rise), growth)
                largest_change = simd.maximum(largest_change, change)

                move = simd.maximum(rise * (1 - damping), floor - message)
                largest_move = simd.maximum(simd.absolute(move), largest_move)  # passes over NaN
                message += move
                set_row(own_messages, row, message, lanes)
                belief_move = rho * move
                if inverse_totals is not None:
                    belief_move *= get_row(own_inverses, row, lanes)
                    largest_move = simd.maximum(largest_move, simd.absolute(belief_move))
                set_row(own_beliefs, row, belief + belief_move, lanes)
                peak = simd.maximum(peak, simd.if_above(belief, -math.inf, message, -math.inf))

            # A message's scale means nothing, so keep it from drifting.
            for row in range(first, first + states):
                shifted = get_row(own_messages, row, lanes) - peak
                set_row(own_messages, row, simd.minimum(shifted, 0.0), lanes)
            if inverse_totals is not None:  # at powers above 2, a belief's scale would diverge
                _normalise_rows(own_beliefs, first, states, lanes)
        batches.store_slots(batch, messages, own_messages)
        batches.store_nodes(batch, beliefs, own_beliefs)
    return simd.largest(largest_change), simd.largest(largest_move)
