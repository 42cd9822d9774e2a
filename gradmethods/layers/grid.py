"""A CRF on a batch of images, with the labels outermost as a network has them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradmethods.backend.runtime import buffers
from gradmethods.backend.runtime.threads import thread_map
from gradmethods.backend.truncated.lines.image import sweep_grid
from gradmethods.inference.base import Inference, needs_tables
from gradmethods.inference.reweighted import Bethe, TreeReweighted
from gradmethods.inference.truncated import Truncated
from gradmethods.layers.batched import Layer, new_array
from gradmethods.layers.evaluation import Array, unrolls
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Banded, Dense, FactorKind, Shared, edge_weights_shape

_KEPT_GRAPHS = 16  # more would suit images of many shapes, but each keeps its schedule in memory
_DIRECTIONS = "horizontal", "vertical"


class ImageEvaluation(NamedTuple):
    """What the layer makes of one image."""

    output: Array
    """As (labels, height, width)."""
    pull_back: Callable[[Array], Sequence[Array]]
    """From the gradient in the output to those in the logits and in the edges of each direction."""


@dataclass(frozen=True, eq=False)
class GridLayer:
    """A map from the logits, the horizontal terms and the vertical terms to the pixels' marginals.

    The terms come in any shape that broadcasts. `factors` of None shares the tables where it can.
    """

    factors: FactorKind | None
    inference: Inference
    method: GradientMethod
    tol: float | None
    log: bool
    needs_gradient: bool

    def evaluate(self, inputs: Sequence[Array]) -> list[ImageEvaluation]:
        """Run inference on a batch. Its images run in parallel, each on one thread."""
        logits, *terms = inputs
        kind, edges = self._edges(logits.shape, terms)
        images = list(zip(logits, *edges, strict=True))
        return thread_map(lambda image: self._evaluate_image(kind, *image), images)

    def output(self, evaluations: list[ImageEvaluation], inputs: Sequence[Array]) -> Array:
        return _stacked_like(inputs[0], [evaluation.output for evaluation in evaluations])

    def gradients(
        self, evaluations: list[ImageEvaluation], inputs: Sequence[Array], g: Array
    ) -> list[Array]:
        """The gradient in each input, from the gradient `g` in the output."""
        logits, *terms = inputs
        shapes = [self._padded_shape(logits.shape, each) for each in terms]

        def of_image(k: int) -> list[Array]:
            in_logits, *in_edges = evaluations[k].pull_back(g[k])
            pairs = zip(in_edges, shapes, strict=True)
            return [in_logits, *(_summed_to(shape[1:], values) for values, shape in pairs)]

        by_image = thread_map(of_image, range(len(evaluations)))
        gradients = [_stacked_like(logits, [each[0] for each in by_image])]
        for position, (given, shape) in enumerate(zip(terms, shapes, strict=True), 1):
            parts = [each[position] for each in by_image]
            if shape[0] != len(parts):  # the images share these terms
                parts = [sum(parts, np.zeros(shape[1:]))]
            gradients.append(_stacked_like(given.reshape(shape), parts).reshape(given.shape))
        return gradients

    def _weights_shape(self, labels: int) -> tuple[int, ...]:
        return edge_weights_shape(self.factors or Dense(), labels)

    def _padded_shape(self, logits_shape: Sequence[int], terms: Array) -> tuple[int, ...]:
        """The shape of the terms, with an axis each for the batch, the rows and the columns."""
        axes = 3 + len(self._weights_shape(logits_shape[1]))
        return (1,) * (axes - terms.ndim) + terms.shape

    def _edges(
        self, logits_shape: Sequence[int], terms: Sequence[Array]
    ) -> tuple[FactorKind, list[Array]]:
        """The kind of factor, and each direction's terms as (batch, rows, columns, ...) views.

        Shared tables have one row and one column, or none where the image has no such edge.
        """
        batch, labels, height, width = logits_shape
        places = (height, width - 1), (height - 1, width)
        edges = [
            _broadcast(name, given, (batch, *place, *self._weights_shape(labels)))
            for name, given, place in zip(_DIRECTIONS, terms, places, strict=True)
        ]
        if isinstance(self.factors, Dense | Banded):
            return self.factors, edges
        if self.factors is None and needs_tables(self.inference):
            return Dense(), edges  # it would expand shared tables anyway
        for name, given in zip(_DIRECTIONS, terms, strict=True):
            if max(self._padded_shape(logits_shape, given)[1:3]) == 1:
                continue
            if self.factors is None:
                return Dense(), edges
            raise ValueError(
                f"{name} has shape {given.shape}, but Shared factors have one table for a whole "
                "image: give (labels, labels) or (batch, 1, 1, labels, labels), or leave `factors` "
                "out"
            )
        return Shared(), [each[:, :1, :1] for each in edges]

    def _evaluate_image(
        self, kind: FactorKind, logits: Array, horizontal: Array, vertical: Array
    ) -> ImageEvaluation:
        by_lines = self._by_lines(kind, logits, horizontal, vertical)
        return by_lines or self._on_graph(kind, logits, horizontal, vertical)

    def _by_lines(
        self, kind: FactorKind, logits: Array, horizontal: Array, vertical: Array
    ) -> ImageEvaluation | None:
        """Truncated sweeps on the image as it lies, in its own precision, unless they decline."""
        if type(self.inference) is not Truncated or not unrolls(self.method):
            return None
        rho = _common_weight(self.inference.inference)
        if rho is None or not (horizontal.size and vertical.size):
            return None
        is_shared = isinstance(kind, Shared)
        if is_shared:
            horizontal = horizontal[0, 0]
            vertical = vertical[0, 0]
        is_banded = isinstance(kind, Banded)
        count = self.inference.sweeps
        sweeps = sweep_grid(
            logits, horizontal, vertical, is_banded, rho, count, self.log, self.needs_gradient
        )
        if sweeps is None:
            return None

        def pull_back(g: Array) -> list[Array]:
            in_logits, *in_edges = sweeps.pull_back(g)
            return [in_logits, *(each[None, None] if is_shared else each for each in in_edges)]

        return ImageEvaluation(sweeps.output, pull_back)

    def _on_graph(
        self, kind: FactorKind, logits: Array, horizontal: Array, vertical: Array
    ) -> ImageEvaluation:
        """Any inference and any method, in the graph's flat layout."""
        labels, height, width = logits.shape
        graph = _graph(height, width, labels, kind)
        blocks = [np.moveaxis(logits, 0, -1), horizontal, vertical]
        shapes = [block.shape for block in blocks]
        stops = list(itertools.accumulate(block.size for block in blocks))

        def split(flat: Array) -> list[Array]:
            return list(map(np.reshape, np.split(flat, stops[:-1]), shapes))

        theta = buffers.empty(graph.size)
        for target, block in zip(split(theta), blocks, strict=True):
            np.copyto(target, block)
        layer = Layer.of(graph, graph.node_size, self.inference, self.method, self.tol, self.log)
        flat = layer.evaluate(theta)

        def pull_back(g: Array) -> list[Array]:
            in_pixels, *in_edges = split(flat.pull_back(np.moveaxis(g, 0, -1).ravel()))
            return [np.moveaxis(in_pixels, -1, 0), *in_edges]

        return ImageEvaluation(np.moveaxis(flat.output.reshape(shapes[0]), -1, 0), pull_back)


@functools.lru_cache(maxsize=_KEPT_GRAPHS)
def _graph(height: int, width: int, labels: int, kind: FactorKind) -> FactorGraph:
    """`Shared()` stands for a group for each direction that has edges."""
    if isinstance(kind, Shared):
        counts = [count for count in (height * (width - 1), (height - 1) * width) if count]
        kind = Shared(np.repeat(np.arange(len(counts)), counts)) if counts else Dense()
    return FactorGraph.grid(height, width, labels, kind)


def _common_weight(inference: Inference) -> float | None:
    """The ρ that all edges have, under Bethe or TRW. None under any other inference."""
    if type(inference) is Bethe:
        return 1.0
    if type(inference) is TreeReweighted and isinstance(inference.rho, float):
        return inference.rho
    return None


def _broadcast(name: str, terms: Array, shape: tuple[int, ...]) -> Array:
    try:
        return np.broadcast_to(terms, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {terms.shape}, which does not broadcast to {shape}"
        ) from None


def _summed_to(shape: Sequence[int], values: Array) -> Array:
    """The transpose of broadcasting from `shape`. It goes axis by axis, which NumPy does faster."""
    for axis, length in enumerate(shape):
        if values.shape[axis] != length:
            values = values.sum(axis, np.float64, keepdims=True)
    return values


def _stacked_like(like: Array, parts: list[Array]) -> Array:
    """A contiguous array with the shape and dtype of `like`. One part that fits is not copied."""
    if len(parts) == 1 and parts[0].dtype == like.dtype:
        flags = parts[0].flags
        if flags.c_contiguous and flags.writeable:
            return parts[0][None]
    out = new_array(like.shape, like.dtype)
    thread_map(lambda k: np.copyto(out[k], parts[k]), range(len(parts)))
    return out
