"""A CRF's inputs, and the linear map from its weights to θ."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gradmethods.arrays import Floats, Integers
from gradmethods.backend.features import affine, affine_transpose
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import FactorKind, Shared, edge_weights_shape

_SHARED_GRIDS = 16  # more would suit a set of many shapes, but each keeps its schedule in memory

shared_grid = functools.lru_cache(maxsize=_SHARED_GRIDS)(FactorGraph.grid)
"""Examples of one shape share a graph, and with it the schedule and the symbolic analysis."""


@dataclass(frozen=True, eq=False)
class Example:
    """The features of one graph, as an input to `CRF`.

    A grid without edge features needs no `Example`: pass its (height, width) or (height, width,
    features) array. For a grid with edge features, use `Example.grid`. The arrays are checked when
    the example is used.

    Args:
        nodes: The node features, as (variables, features). With only one feature, the last axis
            may be left out.
        edges: The two variables of each edge, as (edges, 2). Their order matters, because the
            learned tables need not be symmetric. Without `edges` the example is a grid, and `nodes`
            has the axes height and width in place of variables.
        edge_features: The edge features, if any, as (edges, features) or (edges,).
    """

    nodes: ArrayLike
    edges: ArrayLike | None = None
    edge_features: ArrayLike | None = None

    @classmethod
    def grid(cls, pixels: ArrayLike, horizontal: ArrayLike, vertical: ArrayLike) -> "Example":
        """A 4-connected grid with edge features.

        With only one feature, the last axis of an argument may be left out.

        Args:
            pixels: The node features, as (height, width, features).
            horizontal: The features of the edge from each pixel to the one on its right, as
                (height, width − 1, edge features).
            vertical: The features of the edge from each pixel to the one below it, as
                (height − 1, width, edge features).

        Returns:
            The example. Its labels and predictions have the shape (height, width).

        Raises:
            ValueError: The edge features do not have those shapes.
        """
        height, width = np.shape(pixels)[:2]
        across = np.atleast_3d(horizontal)
        down = np.atleast_3d(vertical)
        depth = across.shape[2]
        if across.shape != (height, width - 1, depth) or down.shape != (height - 1, width, depth):
            raise ValueError(
                f"a {height}×{width} grid needs edge features of shapes ({height}, {width - 1}, n) "
                f"and ({height - 1}, {width}, n), not {across.shape} and {down.shape}"
            )
        edge_features = np.concatenate([across.reshape(-1, depth), down.reshape(-1, depth)])
        return cls(pixels, edge_features=edge_features)


class Weights(NamedTuple):
    """The weights of a CRF, from which the features x give θ::

        θ_i(a) = Σ_f x_if node[f, a]
        θ_ij(a, b) = Σ_f x_ijf edge[f, a, b]

    The last feature f is the constant 1. With `Banded` factors the edges' weights are by distance:
    θ_ij(a, b) = Σ_f x_ijf edge[f, |a − b|] within the radius, and 0 beyond.

    Attributes:
        node: An array of shape (node features + 1, labels).
        edge: An array of shape (edge features + 1, labels, labels), or with `Banded` factors
            (edge features + 1, radius).
    """

    node: Floats
    edge: Floats

    @classmethod
    def zeros(cls, feature_counts: tuple[int, int], labels: int, factors: FactorKind) -> "Weights":
        """Weights that are all 0, for those numbers of node and edge features."""
        on_nodes, on_edges = feature_counts
        node = np.zeros((on_nodes + 1, labels))
        edge = np.zeros((on_edges + 1, *edge_weights_shape(factors, labels)))
        return cls(node, edge)

    def flat(self) -> Floats:
        """All weights as one vector: those of the nodes, and then those of the edges."""
        return np.append(self.node, self.edge)

    def like(self, flat: Floats) -> "Weights":
        """The inverse of `flat`: the weights in that vector, in the shapes that these have."""
        node, edge = np.split(flat, [self.node.size])
        return Weights(node.reshape(self.node.shape), edge.reshape(self.edge.shape))

    @property
    def n_labels(self) -> int:
        """How many labels a variable has."""
        return int(self.node.shape[1])

    @property
    def feature_counts(self) -> tuple[int, int]:
        """How many features a node and an edge have, without the constant."""
        return len(self.node) - 1, len(self.edge) - 1

    def require_kind(self, factors: FactorKind) -> None:
        """Raises `ValueError` if these are the weights of another kind of factor."""
        due = (len(self.edge), *edge_weights_shape(factors, self.n_labels))
        if self.edge.shape != due:
            raise ValueError(
                f"the fitted edge weights have shape {self.edge.shape}, but factors asks for "
                f"{due}: set factors as in that fit, or fit again without warm_start"
            )


class Features:
    """A checked example, with a row of features for each node and for each edge."""

    def __init__(self, example: Example | ArrayLike) -> None:
        if not isinstance(example, Example):
            example = Example(example)
        nodes = _finite(example.nodes, "node")
        self.shape = _label_shape(nodes, is_grid=example.edges is None)
        """The shape of the example's labels."""
        self.nodes = nodes.reshape(np.prod(self.shape), -1)
        self.pairs: Integers | None = None
        """The variables of each edge, or None on a grid."""
        if example.edges is None:
            height, width = self.shape
            n_edges = height * (width - 1) + (height - 1) * width
        else:
            self.pairs = _checked_pairs(example.edges)
            n_edges = len(self.pairs)
        self.edges = _checked_edge_features(example.edge_features, n_edges)

    @property
    def counts(self) -> tuple[int, int]:
        """How many features a node and an edge have."""
        return self.nodes.shape[1], self.edges.shape[1]

    def graph(self, labels: int, factors: FactorKind) -> FactorGraph:
        if self.pairs is None:
            return shared_grid(*self.shape, labels, factors)
        return FactorGraph(np.full(len(self.nodes), labels), self.pairs, factors)

    def theta(self, graph: FactorGraph, weights: Weights) -> Floats:
        theta = np.empty(graph.size)
        edge_weights = weights.edge.reshape(len(weights.edge), -1)
        affine(self.nodes, weights.node, graph.variables_view(theta))
        affine(self._block_features(graph), edge_weights, _block_rows(graph, theta))
        return theta

    def pull_back(self, graph: FactorGraph, theta_gradient: Floats) -> Floats:
        """dL/dweights, flat, from dL/dθ."""
        node = affine_transpose(self.nodes, graph.variables_view(theta_gradient))
        edge = affine_transpose(self._block_features(graph), _block_rows(graph, theta_gradient))
        return np.append(node, edge)

    def _block_features(self, graph: FactorGraph) -> Floats:
        """The features of each table or band. The one shared table has only the constant."""
        return np.empty((1, 0)) if isinstance(graph.factors, Shared) else self.edges


def _block_rows(graph: FactorGraph, vector: Floats) -> Floats:
    """A view of a vector in the flat layout, with a row for each table or band."""
    blocks = graph.factors_view(vector)
    return blocks.reshape(len(blocks), math.prod(blocks.shape[1:]))


def _label_shape(nodes: Floats, is_grid: bool) -> tuple[int, ...]:
    """The shape of the node features, without their optional last axis."""
    axes = ("height", "width") if is_grid else ("variables",)
    shape = nodes.shape[: len(axes)]
    if nodes.ndim not in (len(axes), len(axes) + 1) or 0 in shape:
        due = f"({', '.join(axes)}[, features])"
        raise ValueError(f"the node features have shape {nodes.shape}, not {due}")
    return shape


def _checked_pairs(edges: ArrayLike) -> Integers:
    if not np.size(edges):
        return np.empty((0, 2), np.int64)
    pairs = np.asarray(edges)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(f"the edges have shape {pairs.shape}, not (edges, 2)")
    return pairs


def _checked_edge_features(values: ArrayLike | None, n_edges: int) -> Floats:
    if values is None:
        return np.empty((n_edges, 0))
    features = _finite(values, "edge")
    if features.ndim not in (1, 2) or len(features) != n_edges:
        raise ValueError(
            f"the edge features have shape {features.shape}, but there are {n_edges} edges"
        )
    return features if features.ndim == 2 else features[:, None]


def _finite(values: ArrayLike, kind: str) -> Floats:
    array = np.asarray(values, dtype=float, order="C")
    if not np.isfinite(array).all():
        place = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise ValueError(f"the {kind} features hold {array[place]} at index {place}")
    return array
