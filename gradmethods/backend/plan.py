"""The one place that chooses, for a graph, how its factors are batched and contracted.

The kernels take what the plan gives them, and the compiler specialises them for it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradmethods.arrays import Reals, frozen
from gradmethods.backend.batches.edges import EdgeBatches
from gradmethods.backend.batches.gathered import (
    GatheredBatches,
    gathered_batches,
    with_constant_sizes,
)
from gradmethods.backend.batches.protocol import Pass
from gradmethods.backend.kinds.dense import DenseTables
from gradmethods.backend.kinds.protocol import Tables
from gradmethods.backend.kinds.square import SquareTables
from gradmethods.backend.layout import FlatGraph
from gradmethods.backend.packing import Packing
from gradmethods.backend.runtime import simd
from gradmethods.backend.runtime.simd import SINGLE, STREAM, Width
from gradmethods.backend.runtime.threads import spans
from gradmethods.backend.schedule import FACTOR, MAX_BATCH, in_batches, schedule
from gradmethods.memo import memoised

_MAX_STATE_LANES = 64  # wider vectors take long to compile, and no longer fit in the registers
_MOST_UNROLLED_STATES = 8  # without dense tables, loops over more run as fast as they are
_MAX_GATHERED_TABLE = 4096  # a batch of larger tables would not stay in cache
_MAX_THIN_BATCHES = 10_000  # batches of one or two factors; more would waste megabytes on indices
_MIN_PACKED_FACTORS = 200  # fewer do not repay the copying
_MAX_PACKED_TABLE = 1024  # a batch of larger tables would not stay in cache
_MAX_PACKED_GROWTH = 2.0  # from spare lanes: beyond it float32 moves more bytes than float64


class Passes(NamedTuple):
    sweep: Pass
    """The schedule's whole sweep."""
    scatter: Pass
    """Each factor once, for kernels that write to the factor's variables."""
    independent: Pass
    """Each factor once, for kernels that do not. It needs no phases."""


class Plan:
    """It holds no reference to its graph, so both are freed without a garbage collection."""

    def __init__(self, graph: FlatGraph) -> None:
        self._layout = graph.layout
        self._schedule = schedule(graph)
        self._n_factors = graph.n_factors
        self._structure = graph.structure
        self._size = graph.sweep_size
        self._node_size = graph.node_size

        self._edge_states: Width | None = None
        if graph.arity == 2 and graph.states and 2 <= graph.states <= _MAX_STATE_LANES:
            self._edge_states = simd.width(graph.states)
        self.block_lanes = self._edge_states or SINGLE
        """A width that divides the size of every variable and every dense table."""
        self.state_lanes = None if graph.structure else self._edge_states
        """On dense edges with one cardinality, the width that holds a variable's states."""
        self.tables: Callable[[Reals], Tables]
        """Makes the dense tables that `passes` can contract, from a vector in the flat layout."""
        if self.state_lanes:
            self.tables = SquareTables
            self.passes = self._edge_passes(self.state_lanes)
        else:
            self.tables = DenseTables
            self.passes = self._passes_over(self.batches)

    @functools.cached_property
    def batches(self) -> GatheredBatches:
        """The gathered batches, unrolled where edges without tables have few states."""
        if self._structure and self._unrolled_states:
            return with_constant_sizes(self.gathered_batches, self._unrolled_states)
        return self.gathered_batches

    @property
    def _unrolled_states(self) -> Width | None:
        states = self._edge_states
        if self._structure and states and len(states) > _MOST_UNROLLED_STATES:
            return None
        return states

    def _edge_passes(self, lanes: Width) -> Passes:
        scheduled = EdgeBatches(self._schedule.steps, self._node_size, lanes)
        ends = self._layout.slot_variable.reshape(-1, 2)
        as_stored = np.column_stack([np.arange(self._n_factors), ends]).astype(np.int32)
        return Passes(
            sweep=Pass(scheduled, self._schedule.phases),
            scatter=Pass(scheduled, self._schedule.covering_phases),
            independent=Pass(
                EdgeBatches(frozen(as_stored), self._node_size, lanes),
                [spans(self._n_factors, self._size)],
            ),
        )

    @functools.cached_property
    def gathered_batches(self) -> GatheredBatches:
        """With a factor in each lane. They suit any graph, and any kind of factor."""
        order = self._schedule
        phases = order.phases + order.covering_phases
        lanes = STREAM
        first_step = order.batch_starts(phases, len(lanes))
        is_thin = len(first_step) > max(_MAX_THIN_BATCHES, len(order.steps) / 2)
        if is_thin or self._layout.largest_table > _MAX_GATHERED_TABLE:
            lanes = SINGLE
            first_step = order.batch_starts(phases, len(lanes))
        factors = order.steps[:, FACTOR]
        return gathered_batches(self._layout, self._structure, factors, first_step, lanes)

    @functools.cached_property
    def covering_batches(self) -> int:
        """So many of the gathered batches hold each factor once."""
        return int(np.searchsorted(self.gathered_batches.first_step, self._n_factors))

    @functools.cached_property
    def gathered_passes(self) -> Passes:
        return self._passes_over(self.gathered_batches)

    def _passes_over(self, batches: GatheredBatches) -> Passes:
        order = self._schedule
        return Passes(
            sweep=Pass(batches, in_batches(order.phases, batches.first_step)),
            scatter=Pass(batches, in_batches(order.covering_phases, batches.first_step)),
            independent=Pass(batches, [spans(self.covering_batches, self._size)]),
        )

    @functools.cached_property
    def single_factors(self) -> GatheredBatches:
        """Batch f is factor f, for kernels that choose their own order."""
        factors = np.arange(self._n_factors + 1)
        return gathered_batches(self._layout, self._structure, factors, factors, SINGLE)

    @functools.cached_property
    def packing(self) -> Packing | None:
        """For sweeps in float32. None on a graph that is small, mostly a forest, or too tangled."""
        layout = self._layout
        order = self._schedule
        branch_factors = len(order.steps) - self._n_factors  # a sweep has each of them twice
        core_factors = self._n_factors - branch_factors
        if core_factors < max(_MIN_PACKED_FACTORS, branch_factors):
            return None
        if layout.largest_table > _MAX_PACKED_TABLE:
            return None

        first_step = order.batch_starts(order.covering_phases, MAX_BATCH)
        sizes = np.diff(layout.message_start[::2] if self._structure else layout.table_start)
        packed_entries = MAX_BATCH * sizes[order.steps[first_step[:-1], FACTOR]].sum()
        if packed_entries > _MAX_PACKED_GROWTH * sizes.sum():
            return None
        return Packing(layout, self._structure, order, first_step, self._unrolled_states)


@memoised
def plan(graph: FlatGraph) -> Plan:
    return Plan(graph)


KEPT_FOR_INFERENCE = schedule, plan
"""What a graph remembers from inference, and so is no part of a gradient's own set-up."""
