"""Message passing on probabilities: the fast way, for as long as the numbers stay in range."""

import math

import numpy as np

from gradmethods.arrays import TINY, Floats, Integers, frozen
from gradmethods.backend.batches.protocol import Batches, Weights
from gradmethods.backend.kinds.protocol import Tables
from gradmethods.backend.layout import FlatGraph
from gradmethods.backend.moments import add_onto_variables
from gradmethods.backend.plan import plan
from gradmethods.backend.runtime import buffers, simd
from gradmethods.backend.runtime.jit import kernel
from gradmethods.backend.runtime.rows import get_row, set_row, work_rows
from gradmethods.backend.runtime.threads import run_spans, spans
from gradmethods.backend.runtime.vector_math import exp_range
from gradmethods.backend.softmax import exponentials, normalise_masses, softmax
from gradmethods.backend.sweeps.update import MIN_BELIEF, MessageUpdate, multiply_by_powers, rarer
from gradmethods.backend.tables import row_count

MAX_EXPONENT = 60.0
"""The largest |θ_α / ρ_α| for which probabilities are safe. A message then spans e¹²⁰."""


class OutOfRangeError(ArithmeticError):
    """The numbers have come near the end of float64's range, so logs must take over."""


class ProbabilitySweeps:
    """One array holds the beliefs and exp(θ_α / ρ_α), and becomes the marginals at the end.

    `unaries` take the place of θ's own, and `log_messages` of None stands for uniform ones.
    """

    def __init__(
        self,
        graph: FlatGraph,
        theta: Floats,
        unaries: Floats,
        rho: Weights,
        log_messages: Floats | None,
        inverse_totals: Floats | None = None,
    ) -> None:
        self._inverse_totals = inverse_totals
        self._graph = graph
        self._plan = plan(graph)
        self._unaries = unaries
        self._rho = rho
        self._values = buffers.empty(graph.size)
        self._beliefs = self._values[: graph.node_size]
        self._is_uniform = log_messages is None
        """Whether all messages are 1. They are not written out until a float64 sweep needs them."""
        if log_messages is None:
            self._messages = buffers.empty(graph.message_size)
            self._set_beliefs(unaries)
        else:
            self._start_from(log_messages)

        parts = spans(graph.n_factors, graph.size)
        run_spans(_exponentiate_tables, parts, graph.layout.table_start, theta, rho, self._values)
        self._tables = self._plan.tables(frozen(self._values))
        order = self._plan.passes.sweep
        state = self._messages, self._beliefs, inverse_totals
        self._update = MessageUpdate(order, self._tables, rho, *state)

    def _start_from(self, log_messages: Floats) -> None:
        depth = max(log_messages.max(initial=0.0), -log_messages.min(initial=0.0))
        if depth > 2 * MAX_EXPONENT:
            raise OutOfRangeError
        self._messages = exponentials(log_messages)
        log_beliefs = self._unaries.copy()
        add_onto_variables(self._graph, log_messages, self._rho, log_beliefs)
        self._set_beliefs(log_beliefs)

    def _set_beliefs(self, logs: Floats) -> None:
        if self._inverse_totals is not None:
            logs = logs * self._inverse_totals
        if softmax(self._graph, logs, self._beliefs) < math.log(MIN_BELIEF):
            raise OutOfRangeError

    def beliefs(self) -> Floats:
        return self._beliefs.copy()

    def sweep(self, damping: float) -> float:
        """Update each factor's messages. Returns the largest undamped change in the log of one."""
        if self._is_uniform:
            buffers.fill(self._messages, 1.0)
            self._is_uniform = False
        change = self._update.sweep(damping)
        if change == math.inf:
            raise OutOfRangeError
        return change

    def single_copy(self) -> MessageUpdate | None:
        """The same sweeps in float32, or None where the graph does not pack."""
        messages = None if self._is_uniform else self._messages
        state = messages, self._beliefs, self._inverse_totals
        return packed_update(self._graph, self._values, self._rho, *state)

    def adopt(self, copy: MessageUpdate) -> None:
        """Take its messages. Its beliefs have drifted from them, so they are formed anew."""
        unpack_messages(self._graph, copy, self._messages)
        if self._inverse_totals is not None:
            self._is_uniform = False
            self._start_from(np.log(np.maximum(self._messages, TINY)))
            self._update = self._update._replace(messages=self._messages)
            return
        if not self._is_uniform:
            self._set_beliefs(self._unaries)
        self._is_uniform = False
        arguments = self._rho, self._messages, self._beliefs
        if min(self._plan.passes.scatter.run(_absorb_messages, *arguments)) < MIN_BELIEF:
            raise OutOfRangeError
        normalise_masses(self._graph, self._beliefs)

    def finish(self) -> tuple[Floats, Floats, bool]:
        """The marginals, the messages, and whether those are logs. No sweep may follow."""
        arguments = self._tables, self._messages, self._beliefs, self._values
        self._plan.passes.independent.run(_store_table_marginals, *arguments)
        normalise_masses(self._graph, self._beliefs)
        return self._values, frozen(self._messages), False


def packed_update(
    graph: FlatGraph,
    tables: Floats,
    rho: Weights,
    messages: Floats | None,
    beliefs: Floats,
    inverse_totals: Floats | None,
) -> MessageUpdate | None:
    """Float32 copies of these probabilities. No messages stands for uniform ones."""
    packing = plan(graph).packing
    if packing is None:
        return None
    return MessageUpdate(
        order=packing.sweep,
        tables=packing.pack_tables(tables),
        rho=rho,
        beliefs=packing.pack_nodes(beliefs),
        messages=packing.constant_slots(1.0) if messages is None else packing.pack_slots(messages),
        inverse_totals=None if inverse_totals is None else packing.pack_nodes(inverse_totals),
    )


def unpack_messages(graph: FlatGraph, copy: MessageUpdate, messages: Floats) -> None:
    packing = plan(graph).packing
    assert packing is not None
    packing.unpack_slots(copy.messages, messages)


@kernel
def _exponentiate_tables(
    start: int, stop: int, table_start: Integers, theta: Floats, rho: Weights, out: Floats
) -> None:
    if rho.common:
        exp_range(theta, 1 / rho.common, out, table_start[start], table_start[stop])
        return
    for factor in range(start, stop):
        scale = 1 / rho.by_factor[factor]
        exp_range(theta, scale, out, table_start[factor], table_start[factor + 1])


@kernel
def _absorb_messages(
    start: int, stop: int, batches: Batches, rho: Weights, messages: Floats, beliefs: Floats
) -> float:
    """Multiply the beliefs by m^ρ. Returns the smallest belief of a possible state on the way."""
    lanes = batches.lanes
    own_beliefs = work_rows(beliefs, batches.slot_room, lanes)
    work = work_rows(beliefs, batches.slot_room, lanes)
    rarest = simd.fill(1.0, lanes)
    for batch in range(start, stop):
        own_messages = batches.slots(batch, messages, work)
        batches.load_nodes(batch, beliefs, own_beliefs)
        for row in range(row_count(batches.shape(batch))):
            rarest = rarer(rarest, get_row(own_beliefs, row, lanes))
        multiply_by_powers(batches, batch, rho, own_beliefs, own_messages)
        batches.store_nodes(batch, beliefs, own_beliefs)
    return float(simd.smallest(rarest))


@kernel
def _store_table_marginals(
    start: int,
    stop: int,
    batches: Batches,
    tables: Tables,
    messages: Floats,
    beliefs: Floats,
    marginals: Floats,
) -> None:
    lanes = batches.lanes
    cavities = work_rows(beliefs, batches.slot_room, lanes)
    work = work_rows(beliefs, batches.slot_room, lanes)
    scratch = work_rows(beliefs, batches.scratch_room, lanes)
    for batch in range(start, stop):
        own_messages = batches.slots(batch, messages, work)
        batches.load_nodes(batch, beliefs, cavities)
        for row in range(row_count(batches.shape(batch))):
            cavity = get_row(cavities, row, lanes) / get_row(own_messages, row, lanes)
            set_row(cavities, row, cavity, lanes)
        tables.store_marginals(batches, batch, cavities, marginals, scratch)
