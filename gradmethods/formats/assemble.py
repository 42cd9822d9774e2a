"""From the factors that a file lists to a `Model`."""

import numpy as np

from gradmethods.arrays import Floats, Integers, expand_blocks
from gradmethods.errors import InvalidModelError
from gradmethods.formats.tokens import Tokens
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.scopes import ScopeError


def listed_graph(
    tokens: Tokens, cardinalities: Integers, arities: Integers, members: Integers, places: Integers
) -> FactorGraph:
    """The graph with every factor as the file lists it.

    `members` is all the scopes, one after the other, and `places` says where the file has each.
    """
    try:
        return FactorGraph.from_flat_scopes(cardinalities, arities, members)
    except ScopeError as error:
        raise tokens.error(places[error.slot], str(error)) from None
    except InvalidModelError as error:
        raise InvalidModelError(f"{tokens.path}: {error}") from None


def absorb_unaries(listed: FactorGraph, tables: Floats) -> Model:
    """Add each one-variable factor to its variable's entries, and keep the others in order."""
    layout = listed.layout
    arities = np.diff(layout.slot_start)
    sizes = np.diff(layout.table_start)
    is_unary = arities == 1
    owners = layout.slot_variable[layout.slot_start[:-1][is_unary]]
    targets = expand_blocks(layout.variable_start[owners], sizes[is_unary])
    in_unary = np.repeat(is_unary, sizes)
    unaries = np.bincount(targets, tables[in_unary], listed.node_size)
    members = layout.slot_variable[np.repeat(~is_unary, arities)]
    graph = FactorGraph.from_flat_scopes(layout.states, arities[~is_unary], members)
    return Model(graph, np.concatenate([unaries, tables[~in_unary]]))
