"""The structure of a graphical model, held in a few integer arrays."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, float_vector, require_count
from gradmethods.backend.layout import FlatGraph
from gradmethods.backend.structure import contract, expand
from gradmethods.memo import memoised
from gradmethods.model.kinds import Banded, Dense, FactorKind, Shared, checked_kind
from gradmethods.model.scopes import Scopes, checked_layout, flatten, require_grid_within_limit


class FactorGraph(FlatGraph):
    """Discrete variables, and the scopes of the factors that join them.

    Vectors over the graph follow the *flat layout*: each variable's states in order, and then each
    factor's table in C order. With another kind of factor than `Dense`, the kind's statistics take
    the place of the tables. The views give such a vector its shape, without a copy.

    Reuse a graph where you can, because the work that depends on it alone is kept with it.

    Args:
        cardinalities: The number of states of each variable.
        scopes: The variables of each factor, as tuples of indices or an (n, arity) integer array.
        factors: The kind of the factors: `Dense()` by default, or on a pairwise graph `Shared()`,
            `Banded(radius)` or `Potts()`.

    Raises:
        InvalidModelError: A variable has no state, a scope has a variable twice or one that does
            not exist, the kind does not fit the scopes, or the model would have more than 2²⁸
            entries.
    """

    factors: FactorKind = Dense()
    """The kind of the factors."""

    def __init__(
        self, cardinalities: ArrayLike, scopes: Scopes = (), factors: FactorKind | None = None
    ) -> None:
        self.factors = checked_kind(factors)
        super().__init__(*checked_layout(cardinalities, *flatten(scopes), self.factors))

    @classmethod
    def from_flat_scopes(
        cls, cardinalities: ArrayLike, arities: ArrayLike, variables: ArrayLike
    ) -> "FactorGraph":
        """Build a graph of mixed arities from arrays, with no Python object for each factor.

        Args:
            cardinalities: The number of states of each variable.
            arities: The number of variables of each factor.
            variables: All the scopes, one after the other.

        Returns:
            The graph.

        Raises:
            InvalidModelError: As for the constructor, or the arities do not add up.
        """
        graph = cls.__new__(cls)
        FlatGraph.__init__(graph, *checked_layout(cardinalities, arities, variables, Dense()))
        return graph

    @staticmethod
    def grid(height: int, width: int, states: int, factors: FactorKind | None = None) -> "Grid":
        """Build a 4-connected grid.

        Args:
            height: The number of rows.
            width: The number of columns.
            states: The cardinality of every variable.
            factors: The kind of the edges. The default is `Dense()`.

        Returns:
            A graph with the variables row by row. Its horizontal edges come before the vertical.

        Raises:
            ValueError: An argument is not a positive integer.
            InvalidModelError: The model would have more than 2²⁸ entries.
        """
        return Grid(height, width, states, factors)

    def __repr__(self) -> str:
        kind = f"{type(self.factors).__name__} " if self.structure else ""
        counts = f"{self.n_variables} variables, {self.n_factors} {kind}factors"
        return f"<FactorGraph: {counts}, size {self.size}>"

    def same_structure(self, other: "FactorGraph") -> bool:
        """Compare two graphs.

        Args:
            other: Another graph.

        Returns:
            Whether they have the same cardinalities, the same scopes in the same order, and the
            same statistics.
        """
        if other is self:
            return True
        if isinstance(self.factors, Banded) != isinstance(other.factors, Banded):
            return False
        return all(map(np.array_equal, self._arrays(), other._arrays()))

    def dense(self) -> "FactorGraph":
        """Give each factor a table of its own.

        Returns:
            The graph with the same variables and scopes and `Dense` factors. That may be this one.

        Raises:
            InvalidModelError: It would have more than 2²⁸ entries.
        """
        return _dense(self) if self.structure else self

    def expand(self, vector: ArrayLike) -> Floats:
        """Carry weights over to `dense()`: each entry of a table gets that of its statistic.

        Args:
            vector: Log-potentials or a loss gradient, in this graph's flat layout.

        Returns:
            The same in the flat layout of `dense()`. Entries beyond a band are 0.

        Raises:
            ValueError: `vector` does not have `size` entries.
        """
        checked = float_vector(vector, self.size, "vector")
        return expand(self, self.dense(), checked) if self.structure else checked.copy()

    def contract(self, vector: ArrayLike) -> Floats:
        """Carry expectations back from `dense()`: each statistic gets the sum of its entries.

        Args:
            vector: Marginals or a gradient dL/dθ, in the flat layout of `dense()`.

        Returns:
            The same in this graph's flat layout.

        Raises:
            ValueError: `vector` does not have `dense().size` entries.
        """
        checked = float_vector(vector, self.dense().size, "vector")
        return contract(self, self.dense(), checked) if self.structure else checked.copy()

    def _with_dense_factors(self) -> "FactorGraph":
        return FactorGraph(self.cardinalities, self.layout.slot_variable.reshape(-1, 2))

    def scope(self, factor: int) -> tuple[int, ...]:
        """Look up the variables of one factor.

        Args:
            factor: Its index. A negative one counts from the end.

        Returns:
            Its variables, in the order of its table's axes.

        Raises:
            IndexError: There is no such factor.
        """
        factor = range(self.n_factors)[factor]
        first, last = self.layout.slot_start[factor : factor + 2]
        return tuple(self.layout.slot_variable[first:last].tolist())

    @property
    def scopes(self) -> list[tuple[int, ...]]:
        """The variables of every factor."""
        return [self.scope(factor) for factor in range(self.n_factors)]

    def variable_view(self, vector: Floats, variable: int) -> Floats:
        """View one variable's part of a vector.

        Args:
            vector: A vector in the flat layout.
            variable: The variable's index.

        Returns:
            A view with an entry for each state.

        Raises:
            ValueError: `vector` does not have `size` entries.
            IndexError: There is no such variable.
        """
        variable = range(self.n_variables)[variable]
        start, stop = self.layout.variable_start[variable : variable + 2]
        return self._checked(vector)[start:stop]

    def factor_view(self, vector: Floats, factor: int) -> Floats:
        """View one factor's table in a vector.

        Args:
            vector: A vector in the flat layout.
            factor: The factor's index.

        Returns:
            A view with an axis for each variable of the factor's scope. With `Shared` factors it
            is the table of the factor's group. With `Banded` ones it is the band.

        Raises:
            ValueError: `vector` does not have `size` entries.
            IndexError: There is no such factor.
        """
        factor = range(self.n_factors)[factor]
        block = self.structure.block[factor] if self.structure else factor
        start, stop = self.block_start[block : block + 2]
        entries = self._checked(vector)[start:stop]
        if isinstance(self.factors, Banded):
            return entries
        return entries.reshape(self.cardinalities[list(self.scope(factor))])

    def variables_view(self, vector: Floats) -> Floats:
        """View all the variables' entries of a vector.

        Args:
            vector: A vector in the flat layout.

        Returns:
            A view of shape (variables, states).

        Raises:
            ValueError: The cardinalities differ, or `vector` does not have `size` entries.
        """
        if self.states is None:
            raise ValueError("the variables differ in cardinality: use variable_view for each")
        return self._checked(vector)[: self.node_size].reshape(self.n_variables, self.states)

    def factors_view(self, vector: Floats) -> Floats:
        """View all the tables of a vector.

        Args:
            vector: A vector in the flat layout.

        Returns:
            A view of shape (factors, states, ..., states). With `Shared` factors it is (groups,
            states, states), and with `Banded` ones (factors, radius).

        Raises:
            ValueError: The tables differ in shape, or `vector` does not have `size` entries.
        """
        entries = self._checked(vector)[self.node_size :]
        if isinstance(self.factors, Banded):
            return entries.reshape(self.n_factors, self.factors.radius)
        arity = self.arity if self.n_factors else 2  # a grid of one pixel has no edge
        if self.states is None or arity is None:
            raise ValueError("the tables differ in shape: use factor_view for each")
        return entries.reshape(len(self.block_start) - 1, *[self.states] * arity)

    def describe_entry(self, entry: int) -> str:
        """Say what an entry of the flat layout stands for.

        Args:
            entry: An index into the flat layout.

        Returns:
            Words such as "state 1 of variable 4".
        """
        is_node = entry < self.node_size
        starts = self.layout.variable_start if is_node else self.block_start
        owner = int(np.searchsorted(starts, entry, side="right")) - 1
        offset = entry - starts[owner]
        if is_node:
            return f"state {offset} of variable {owner}"
        if isinstance(self.factors, Shared):
            return f"entry {offset} of shared table {owner}"
        return f"entry {offset} of factor {owner}, over variables {self.scope(owner)}"

    def _checked(self, vector: Floats) -> Floats:
        if np.shape(vector) != (self.size,):
            raise ValueError(
                f"the vector has shape {np.shape(vector)}, but the graph has {self.size} entries"
            )
        return np.asarray(vector)


@memoised
def _dense(graph: FactorGraph) -> FactorGraph:
    return graph._with_dense_factors()


class Grid(FactorGraph):
    """A 4-connected grid, with views in the shape of an image. `FactorGraph.grid` makes one.

    Args:
        height: The number of rows.
        width: The number of columns.
        states: The cardinality of every variable.
        factors: The kind of the edges. The default is `Dense()`.
    """

    def __init__(
        self, height: int, width: int, states: int, factors: FactorKind | None = None
    ) -> None:
        require_count("height", height)
        require_count("width", width)
        require_count("states", states)
        self.shape = int(height), int(width), int(states)
        """The height, the width and the number of states."""
        require_grid_within_limit(*self.shape, checked_kind(factors))
        index = np.arange(math.prod(self.shape[:2])).reshape(height, width)
        horizontal = np.stack([index[:, :-1], index[:, 1:]], axis=-1).reshape(-1, 2)
        vertical = np.stack([index[:-1], index[1:]], axis=-1).reshape(-1, 2)
        edges = np.concatenate([horizontal, vertical])
        super().__init__(np.full(index.size, states), edges, factors)

    def _with_dense_factors(self) -> "Grid":
        return Grid(*self.shape)

    def _edges_view(self, vector: Floats) -> Floats:
        if isinstance(self.factors, Shared):
            raise ValueError("Shared factors have no table for each edge: use factors_view")
        return self.factors_view(vector)

    def pixels_view(self, vector: Floats) -> Floats:
        """View the variables' entries of a vector as an image.

        Args:
            vector: A vector in the flat layout.

        Returns:
            A view of shape (height, width, states).
        """
        return self.variables_view(vector).reshape(self.shape)

    def horizontal_view(self, vector: Floats) -> Floats:
        """View the tables of the horizontal edges.

        Args:
            vector: A vector in the flat layout.

        Returns:
            A view of shape (height, width − 1, left state, right state). With `Banded` factors
            it is (height, width − 1, radius).

        Raises:
            ValueError: The factors are `Shared`.
        """
        height, width, _ = self.shape
        tables = self._edges_view(vector)[: height * (width - 1)]
        return tables.reshape(height, width - 1, *tables.shape[1:])

    def vertical_view(self, vector: Floats) -> Floats:
        """View the tables of the vertical edges.

        Args:
            vector: A vector in the flat layout.

        Returns:
            A view of shape (height − 1, width, upper state, lower state). With `Banded` factors
            it is (height − 1, width, radius).

        Raises:
            ValueError: The factors are `Shared`.
        """
        height, width, _ = self.shape
        tables = self._edges_view(vector)[height * (width - 1) :]
        return tables.reshape(height - 1, width, *tables.shape[1:])
