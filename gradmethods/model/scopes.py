"""Checks a graph's cardinalities, scopes and size, and lays its entries out."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gradmethods.arrays import Integers, frozen, offsets_of
from gradmethods.backend.layout import Layout, Structure, measure_tables
from gradmethods.errors import InvalidModelError
from gradmethods.model.kinds import (
    Banded,
    Dense,
    FactorKind,
    Shared,
    banded_structure,
    checked_groups,
    shared_structure,
)

Scopes: TypeAlias = Sequence[Sequence[int]] | NDArray[np.integer[Any]]

MAX_SIZE = 2**28
"""The most entries that a model may have: 2 GiB for each vector in the flat layout.

Where the edges have no tables of their own, the entries of their messages count too.
"""


class ScopeError(InvalidModelError):
    """A scope with a bad variable. `slot` is its index among all the scopes' variables."""

    def __init__(self, message: str, slot: int = 0) -> None:
        super().__init__(message)
        self.slot = slot


def checked_layout(
    cardinalities: ArrayLike, arities: ArrayLike, variables: ArrayLike, kind: FactorKind
) -> tuple[Layout, Structure | None]:
    states = _integers(cardinalities, "cardinalities")
    members = _integers(variables, "scopes")
    lengths = _integers(arities, "arities")
    if (states < 1).any():
        bad = int(np.argmax(states < 1))
        raise InvalidModelError(f"variable {bad} has {states[bad]} states, but needs at least 1")
    if (lengths < 0).any() or lengths.sum() != len(members):
        raise InvalidModelError(f"the arities do not add up to the {len(members)} variables listed")
    slot_start = offsets_of(lengths)
    table_sizes, bad_slot = measure_tables(states, slot_start, members)
    if bad_slot >= 0:
        factor = np.searchsorted(slot_start, bad_slot, side="right") - 1
        variable = members[bad_slot]
        exists = 0 <= variable < len(states)
        fault = " twice" if exists else f", but there are {len(states)} variables"
        raise ScopeError(f"the scope of factor {factor} has variable {variable}{fault}", bad_slot)
    if isinstance(kind, Dense):
        _require_within_limit(states.sum(dtype=float) + table_sizes.sum(), kind)
        return Layout.of(states, slot_start, members, table_sizes), None

    if (lengths != 2).any():
        factor = np.argmax(lengths != 2)
        raise InvalidModelError(
            f"{type(kind).__name__} factors join two variables, but factor {factor} has "
            f"{lengths[factor]}: use Dense factors"
        )
    structure = _checked_structure(kind, states, members.reshape(-1, 2))
    return Layout.of(states, slot_start, members, np.zeros(len(lengths))), structure


def _checked_structure(kind: FactorKind, states: Integers, pairs: Integers) -> Structure:
    other_entries = states.sum(dtype=float) + states[pairs].sum(dtype=float)
    _require_within_limit(other_entries, kind)
    if isinstance(kind, Banded):
        structure = banded_structure(kind, len(pairs), int(states.sum()))
    else:
        assert isinstance(kind, Shared)
        groups = checked_groups(kind, len(pairs))
        _require_within_limit(float(groups.max(initial=0)), kind)
        structure = shared_structure(groups, states, pairs)
    block_entries = np.diff(structure.block_start).sum(dtype=float)
    _require_within_limit(other_entries + block_entries, kind)
    return structure


def require_grid_within_limit(height: int, width: int, states: int, kind: FactorKind) -> None:
    """A quick check, from before the edges are listed."""
    edges = 2 * height * width - height - width
    entries_per_edge = states**2 if isinstance(kind, Dense) else 2 * states
    _require_within_limit(height * width * states + edges * entries_per_edge, kind)


def _require_within_limit(entries: float, kind: FactorKind) -> None:
    if entries <= MAX_SIZE:
        return
    message = f"the model would have {entries:.3g} entries, over the limit of {MAX_SIZE:,}"
    if isinstance(kind, Dense):
        message += ". On a pairwise graph, Shared, Banded and Potts factors need far fewer"
    raise InvalidModelError(message)


def _integers(values: ArrayLike, name: str) -> Integers:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidModelError(
            f"{name} must hold integers, not {array.dtype} of shape {array.shape}"
        )
    return frozen(array.astype(np.int64))


def flatten(scopes: Scopes) -> tuple[ArrayLike, ArrayLike]:
    if isinstance(scopes, np.ndarray) and scopes.ndim == 2:
        return np.full(len(scopes), scopes.shape[1]), scopes.ravel()
    try:
        listed = list(scopes)
        return list(map(len, listed)), list(itertools.chain.from_iterable(listed))
    except TypeError:
        raise InvalidModelError(
            "scopes must be tuples of variables, or an (n, arity) array"
        ) from None
