"""Makes the tables of `Shared` and `Banded` edges from a vector in the flat layout."""

from typing import TypeAlias

import numpy as np

from gradmethods.arrays import Floats, Indices, Integers, expand_blocks, frozen, offsets_of
from gradmethods.backend.batches.protocol import Weights
from gradmethods.backend.kinds.banded import BandedTables
from gradmethods.backend.kinds.shared import SharedTables
from gradmethods.backend.layout import FlatGraph, Structure
from gradmethods.backend.runtime import simd
from gradmethods.memo import memoised

AnyTables: TypeAlias = BandedTables | SharedTables

# A shared table is exponentiated once for each counting number among its edges. The copies may
# take as much room as the larger of these two.
_COPIES_PER_MESSAGE_ENTRY = 4
_SMALL_COPIES = 2**22  # entries


def structure_of(graph: FlatGraph) -> Structure:
    assert graph.structure is not None
    return graph.structure


def tables_of(graph: FlatGraph, vector: Floats, beyond: float = 0.0) -> AnyTables:
    """The vector's statistics as tables, with the value `beyond` outside a band."""
    radius = structure_of(graph).radius
    statistics = vector[graph.node_size :]
    if not radius:
        return SharedTables(frozen(statistics), _table_starts(graph))
    bands = np.empty((radius + 1, graph.n_factors))
    bands[:radius] = statistics.reshape(graph.n_factors, radius).T
    bands[radius] = beyond
    return BandedTables(frozen(bands.ravel()), graph.n_factors, simd.width(radius))


def less_peaks(graph: FlatGraph, tables: AnyTables) -> tuple[AnyTables, Floats]:
    """The tables with their largest entries at 0, and those entries by edge."""
    if isinstance(tables, BandedTables):
        bands = _bands(tables)
        peaks = bands.max(axis=0)
        return tables._replace(values=frozen((bands - peaks).ravel())), peaks
    structure = structure_of(graph)
    peaks = np.maximum.reduceat(tables.values, structure.block_start[:-1] - graph.node_size)
    peaks[peaks == -np.inf] = 0.0  # a group without edges may be all hard zeros
    shifted = tables.values - np.repeat(peaks, np.diff(structure.block_start))
    return tables._replace(values=frozen(shifted)), peaks[structure.block]


def exponentiated(graph: FlatGraph, logs: AnyTables, rho: Weights) -> AnyTables | None:
    """exp(logs / ρ_α). None where that would take about a table for each edge."""
    if rho.common:
        return logs._replace(values=frozen(np.exp(logs.values / rho.common)))
    if isinstance(logs, BandedTables):
        return logs._replace(values=frozen(np.exp(_bands(logs) / rho.by_factor).ravel()))

    structure = structure_of(graph)
    distinct, rank = np.unique(rho.by_factor, return_inverse=True)
    pairs, copy_of_edge = np.unique(structure.block * len(distinct) + rank, return_inverse=True)
    groups, ranks = np.divmod(pairs, len(distinct))
    sizes = np.diff(structure.block_start)[groups]
    if sizes.sum() > max(_SMALL_COPIES, _COPIES_PER_MESSAGE_ENTRY * graph.message_size, graph.size):
        return None
    entries = expand_blocks(structure.block_start[groups] - graph.node_size, sizes)
    copies = np.exp(logs.values[entries] / np.repeat(distinct[ranks], sizes))
    return SharedTables(frozen(copies), _indices(offsets_of(sizes)[copy_of_edge]))


def multiplied(graph: FlatGraph, tables: AnyTables, vector: Floats) -> AnyTables:
    """Each entry of `tables` times its statistic's entry of the vector. Beyond a band that is 0."""
    factors = tables_of(graph, vector)
    if isinstance(tables, BandedTables):
        return tables._replace(values=frozen(tables.values * factors.values))
    structure = structure_of(graph)
    starts, edges = np.unique(tables.first, return_index=True)
    groups = structure.block[edges]
    sizes = np.diff(structure.block_start)[groups]
    products = np.array(tables.values, np.float64)
    sources = expand_blocks(structure.block_start[groups], sizes)
    products[expand_blocks(starts.astype(np.int64), sizes)] *= vector[sources]
    return tables._replace(values=frozen(products))


def in_single(tables: AnyTables) -> AnyTables:
    """For sweeps in float32. A band is read once for all its states, so it is rounded then."""
    if isinstance(tables, BandedTables):
        return tables
    return tables._replace(values=frozen(tables.values.astype(np.float32)))


def _bands(tables: BandedTables) -> Floats:
    return tables.values.reshape(len(tables.radius) + 1, tables.edges)


@memoised
def _table_starts(graph: FlatGraph) -> Indices:
    structure = structure_of(graph)
    return _indices(structure.block_start[structure.block] - graph.node_size)


def _indices(places: Integers) -> Indices:
    return frozen(places.astype(np.int32))
