"""The kinds of factor: which statistics a factor has, and so which weights θ holds for it."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Integers, frozen, offsets_of, require_count
from gradmethods.backend.layout import Structure
from gradmethods.errors import InvalidModelError

MAX_RADIUS = 256
"""A kernel unrolls the band. A wider one is no cheaper than a table."""


class FactorKind:
    """What `Dense`, `Shared`, `Banded` and `Potts` have in common.

    A kind says which statistics a factor has. θ holds their weights, and the marginals hold their
    expectations, after the entries of the variables.
    """


@dataclass(frozen=True)
class Dense(FactorKind):
    """Each factor has a table of its own. This is the default, and suits factors of any arity."""


@dataclass(frozen=True, eq=False)
class Shared(FactorKind):
    """Edges share their tables, so θ has one table for each group of edges.

    A table's marginals are the sums over its edges: how often each pair of states is expected.

    Args:
        groups: The group of each edge, counted from 0. By default all edges are in one group.

    Raises:
        InvalidModelError: `groups` is not a vector of integers of at least 0.
    """

    groups: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.groups is None:
            return
        groups = np.asarray(self.groups)
        if groups.ndim != 1 or (groups.size and groups.dtype.kind not in "iu"):
            raise InvalidModelError(
                f"groups must have an integer for each edge, not {groups.dtype} of shape "
                f"{groups.shape}"
            )
        is_outside = (groups < 0) | (groups > np.iinfo(np.int64).max)
        if is_outside.any():
            raise InvalidModelError(
                f"groups are counted from 0, but one is {groups[is_outside][0]}"
            )
        object.__setattr__(self, "groups", frozen(groups.astype(np.int64)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shared) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> bytes | None:
        return None if self.groups is None else np.asarray(self.groups).tobytes()


@dataclass(frozen=True)
class Banded(FactorKind):
    """Each edge has a weight for each distance between its two states, up to a radius.

    Its log-potential is `p[abs(a - b)]` where that distance is below `radius`, and 0 beyond. The
    marginals hold the probability of each of those distances. Truncated-linear,
    truncated-quadratic and contrast-sensitive terms all have this form.

    Args:
        radius: How many distances have a weight, from 1 to 256.

    Raises:
        ValueError: `radius` is out of its range.
    """

    radius: int

    def __post_init__(self) -> None:
        require_count("radius", self.radius)
        if self.radius > MAX_RADIUS:
            raise ValueError(f"radius must be at most {MAX_RADIUS}, not {self.radius}")
        object.__setattr__(self, "radius", int(self.radius))


@dataclass(frozen=True)
class Potts(Banded):
    """Each edge has one weight, which it adds where its two states are equal: `Banded(1)`."""

    radius: int = field(default=1, init=False, repr=False)


def checked_kind(factors: object) -> FactorKind:
    """The argument `factors`, where None stands for `Dense()`."""
    if factors is None:
        return Dense()
    if not isinstance(factors, Dense | Shared | Banded):
        raise TypeError(
            f"factors must be Dense(), Shared(), Banded(radius) or Potts(), not {factors!r}"
        )
    return factors


def edge_weights_shape(kind: FactorKind, states: int) -> tuple[int, ...]:
    """The shape of the weights of one edge between variables of that many states."""
    return (kind.radius,) if isinstance(kind, Banded) else (states, states)


def banded_structure(kind: Banded, n_edges: int, node_size: int) -> Structure:
    starts = node_size + kind.radius * np.arange(n_edges + 1)
    return Structure(frozen(np.arange(n_edges)), frozen(starts), kind.radius)


def checked_groups(kind: Shared, n_edges: int) -> Integers:
    if kind.groups is None:
        return frozen(np.zeros(n_edges, np.int64))
    groups = frozen(np.asarray(kind.groups))
    if len(groups) != n_edges:
        raise InvalidModelError(f"groups has {len(groups)} entries, but there are {n_edges} edges")
    return groups


def shared_structure(groups: Integers, states: Integers, pairs: Integers) -> Structure:
    """A group without edges has a table too: a square one, for the largest cardinality."""
    shapes = states[pairs]
    group_shapes = np.full((groups.max(initial=0) + 1, 2), states.max(initial=0))
    group_shapes[groups] = shapes
    is_misfit = (group_shapes[groups] != shapes).any(axis=1)
    if is_misfit.any():
        edge = int(np.argmax(is_misfit))
        raise InvalidModelError(
            f"edge {edge} needs a table of shape {tuple(shapes[edge].tolist())}, but another edge "
            f"of its group needs {tuple(group_shapes[groups[edge]].tolist())}: give each shape a "
            "group of its own"
        )
    return Structure(groups, offsets_of(group_shapes.prod(axis=1), states.sum()), radius=0)
