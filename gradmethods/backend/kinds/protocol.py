"""The operations on a batch's tables T that all sweeps and passes are written over.

`slots` and `out` have the rows of the batch's slots. `scratch` has `batches.scratch_room` rows.
"""

from typing import Any, Protocol

from gradmethods.arrays import Floats, Reals
from gradmethods.backend.layout import Structure
from gradmethods.backend.runtime.simd import Vector


class Tables(Protocol):
    @property
    def values(self) -> Reals:
        """The tables of all factors, laid out as their batches expect."""

    def contract(
        self, batches: Any, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> Vector:
        """out_i(a) = Σ T(x) Π_{j≠i} slots_j(x_j) over x with x_i = a. Returns Σ T Π slots."""

    def contract_sums(
        self, batches: Any, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> None:
        """out_i(a) = Σ T(x) Σ_{j≠i} slots_j(x_j): the transposed derivative of `contract`."""

    def marginalise(self, batches: Any, batch: int, out: Reals, scratch: Reals) -> None:
        """out_i(a) = Σ T(x)."""

    def store_marginals(
        self, batches: Any, batch: int, slots: Reals, flat: Floats, scratch: Floats
    ) -> None:
        """Write T Π slots, normalised, to the batch's tables in `flat`, which may be `values`."""

    def store_expansion(
        self,
        batches: Any,
        batch: int,
        slots: Reals,
        offsets: Floats,
        scale: Vector | float,
        flat: Floats,
        scratch: Floats,
    ) -> Vector:
        """Write T Σ slots + `scale` · `offsets` to `flat`. Returns the squares, summed by lane.

        Offsets that are shorter than `flat` count as 0.
        """


class StructuredTables(Protocol):
    """The tables of edges that hold fewer numbers than entries: bands, or shared tables."""

    @property
    def values(self) -> Reals: ...

    def at(self, factor: int, a: int, b: int, columns: int) -> float:
        """T(a, b) on one edge, whose second variable has `columns` states."""

    def contract(
        self, batches: Any, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> Vector:
        """As for `Tables`."""

    def add_statistics(
        self,
        batches: Any,
        batch: int,
        structure: Structure,
        left: Floats,
        right: Floats,
        sums: Floats,
        scratch: Floats,
    ) -> None:
        """Add left(a) T(a, b) right(b) to the statistic of each entry, counted from the first."""


class EdgeMarginals(Protocol):
    """The marginals μ(a, b) of such edges, which are never written out."""

    @property
    def values(self) -> Reals: ...

    def mass(self, factor: int, first: int, rows: int, columns: int, a: int, b: int) -> float:
        """μ(a, b) on one edge of that shape, whose slots start at `first` in a message vector."""

    def contract_sums(
        self, batches: Any, batch: int, slots: Reals, out: Reals, scratch: Reals
    ) -> None:
        """As for `Tables`."""

    def marginalise(self, batches: Any, batch: int, out: Reals, scratch: Reals) -> None:
        """As for `Tables`."""

    def add_statistics(
        self,
        batches: Any,
        batch: int,
        structure: Structure,
        terms: Floats,
        sums: Floats,
        scratch: Floats,
    ) -> None:
        """Add μ(a, b) (terms₁(a) + terms₂(b)) to each entry's statistic, or μ(a, b) for no terms.

        `terms` is a message vector.
        """
