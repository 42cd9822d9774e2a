"""Exact marginals by variable elimination, for models of small treewidth."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gradmethods.arrays import EPSILON, Booleans, Floats, Integers, offsets_of, require_count
from gradmethods.errors import InvalidModelError
from gradmethods.inference.base import ContractedSolution, Solution
from gradmethods.inference.expansion import dense_model
from gradmethods.inference.shortfall import rounding_error
from gradmethods.model.conditioning import levelled
from gradmethods.model.graph import FactorGraph
from gradmethods.model.model import Model
from gradmethods.model.support import pruned_unaries


@dataclass(frozen=True)
class Exact:
    """Finds the true marginals and log Z by variable elimination.

    Time and memory grow exponentially with the treewidth. Evidence and hard zeros shrink the
    tables. Of the gradient methods, `Perturbation` applies.

    Args:
        max_entries: The most entries that the tables of all the cliques may have between them. Each
            takes 8 bytes. A model that needs more is declined before any table is allocated.

    Raises:
        ValueError: `max_entries` is not a positive integer.
    """

    has_symmetric_jacobian: ClassVar[bool] = True
    needs_tables: ClassVar[bool] = False  # it expands them itself, once it knows that it can go on

    max_entries: int = 2**27

    def __post_init__(self) -> None:
        require_count("max_entries", self.max_entries)

    def solve(self, model: Model, tol: float, start: Solution | None = None) -> Solution:
        """Compute the marginals and log Z. `gradmethods.infer` calls this.

        Args:
            model: The model to solve.
            tol: The largest error allowed in a marginal. The only error here is rounding.
            start: A solution on the same graph. If `Exact` made it, and the same states are
                possible, its elimination order is used again.

        Returns:
            The solution, exact but for rounding.

        Raises:
            NotApplicableError: The tables would have more than `max_entries` entries, or those of
                `model.dense()` would not fit in memory.
            InvalidModelError: The hard zeros rule out every assignment.
            ConvergenceError: Huge log-potentials cancel, so that rounding alone is above `tol`.
        """
        possible = pruned_unaries(model) > -math.inf
        tree = None if start is None else start.state
        if not (isinstance(tree, _CliqueTree) and np.array_equal(tree.possible, possible)):
            tree = _CliqueTree(model.graph, possible, self.max_entries)
        dense = dense_model(model, repr(self))
        solution = self._eliminate(dense, tree, tol)
        return ContractedSolution(model, solution) if model.graph.structure else solution

    def _eliminate(self, model: Model, tree: "_CliqueTree", tol: float) -> Solution:
        level_model, offset = levelled(model)
        cliques, log_partition = _upward_pass(tree, level_model.theta)
        _downward_pass(cliques)

        marginals = np.zeros(model.graph.size)
        for variables, entries in tree.blocks:
            marginals[entries] = cliques[variables[0]].summed_onto(variables) if variables else 1.0
        return Solution(
            model,
            self,
            marginals,
            offset + log_partition,
            error=max(EPSILON, rounding_error(self, model, marginals, tol)),
            algorithms=("variable elimination",),
            state=tree,
        )


class _Table(NamedTuple):
    """Values with an axis for each of `variables`, which are in elimination order."""

    variables: tuple[int, ...]
    values: Floats

    def spread_over(self, variables: tuple[int, ...]) -> Floats:
        new_axes = [axis for axis, each in enumerate(variables) if each not in self.variables]
        return np.expand_dims(self.values, new_axes)

    def summed_onto(self, variables: tuple[int, ...]) -> Floats:
        axes = tuple(axis for axis, each in enumerate(self.variables) if each not in variables)
        return np.asarray(self.values.sum(axes))


class _Block(NamedTuple):
    """The possible entries of one variable or factor, as indices into the flat layout.

    They have an axis for each of `variables`: those with a choice of states, in elimination order.
    """

    variables: tuple[int, ...]
    entries: Integers


class _CliqueTree:
    """The cliques and the blocks, which depend on θ only through which states are possible.

    A clique lists its variables in elimination order. It eliminates the first, and its parent is
    the clique that eliminates the second.
    """

    def __init__(self, graph: FactorGraph, possible: Booleans, max_entries: int) -> None:
        from gradmethods.inference.elimination_order import find_cliques  # SciPy is slow to import

        layout = graph.layout
        self._graph = graph
        self.possible = possible
        self.states = np.diff(offsets_of(possible)[layout.variable_start])
        """How many possible states each variable has."""
        cliques = find_cliques(graph, self.states, max_entries)
        self._rank = {variable: k for k, (variable, _) in enumerate(cliques)}
        self.cliques = [
            (variable, *sorted(others, key=self._rank.__getitem__)) for variable, others in cliques
        ]

    @functools.cached_property
    def blocks(self) -> list[_Block]:
        """In the flat layout of the dense graph. They take as much room as its tables do."""
        graph = self._graph.dense()
        layout = graph.layout
        masks = np.split(self.possible, layout.variable_start[1:-1])
        allowed = [np.flatnonzero(mask) for mask in masks]
        scopes = [(variable,) for variable in range(graph.n_variables)] + graph.scopes
        starts = np.append(layout.variable_start[:-1], layout.table_start[:-1])
        blocks = []
        for scope, start in zip(scopes, starts, strict=True):
            shape = layout.states[list(scope)]
            all_entries = start + np.arange(shape.prod()).reshape(shape)
            entries = all_entries[np.ix_(*(allowed[variable] for variable in scope))]
            blocks.append(_in_elimination_order(scope, entries, self._rank))
        return blocks


def _in_elimination_order(
    scope: tuple[int, ...], entries: Integers, rank: dict[int, int]
) -> _Block:
    """Drop the axes of variables with one possible state, which have no rank, and sort the rest."""
    free = [variable for variable in scope if variable in rank]
    variables = sorted(free, key=rank.__getitem__)
    axes = [free.index(variable) for variable in variables]
    return _Block(tuple(variables), np.squeeze(entries).transpose(axes))


def _upward_pass(tree: _CliqueTree, theta: Floats) -> tuple[dict[int, _Table], float]:
    """For each variable, its distribution given the rest of its clique. And log Z."""
    buckets: dict[int, list[_Table]] = defaultdict(list)
    constants = []
    for variables, entries in tree.blocks:
        if variables:
            buckets[variables[0]].append(_Table(variables, theta[entries]))
        else:
            constants.append(float(theta[entries]))

    conditionals = {}
    for variables in tree.cliques:
        eliminated = variables[0]
        values = np.zeros([tree.states[variable] for variable in variables])
        for table in buckets.pop(eliminated, []):
            values += table.spread_over(variables)
        message = _condition(values)
        if not (message > -math.inf).any():
            raise InvalidModelError(
                f"the model is contradictory: variable {eliminated} has no possible state"
            )
        conditionals[eliminated] = _Table(variables, values)
        peak = message.max()  # set aside, or sums along a chain would lose digits as they grow
        constants.append(peak)
        if len(variables) > 1:
            buckets[variables[1]].append(_Table(variables[1:], message - peak))
    return conditionals, math.fsum(constants)


def _downward_pass(cliques: dict[int, _Table]) -> None:
    """Turn each conditional into its clique's marginal, in place, with that of its parent."""
    for variables, values in reversed(cliques.values()):
        if len(variables) > 1:
            values *= cliques[variables[1]].summed_onto(variables[1:])


def _condition(logs: Floats) -> Floats:
    """Turn `logs` into probabilities along its first axis, in place. Returns the log-sums."""
    peaks = np.maximum(logs.max(axis=0), -np.finfo(float).max)  # finite, as −inf less −inf is NaN
    logs -= peaks
    totals = np.exp(logs, out=logs).sum(axis=0)
    logs /= np.maximum(totals, 1.0)  # a total is at least 1, or else it is 0
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(totals) + peaks)
