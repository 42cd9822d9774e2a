"""Inference as a PyTorch layer, whose backward pass is a gradient method.

The work is done on the CPU, and in float64 except for truncated sweeps in `GridCRF`. Results come
back in θ's dtype, on its device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import Inference
from gradmethods.inference.reweighted import TreeReweighted
from gradmethods.layers.batched import SECOND_DERIVATIVE, Layer, outputs_of, stacked
from gradmethods.layers.evaluation import Array, Evaluation
from gradmethods.layers.grid import GridLayer
from gradmethods.methods.auto import Auto
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph
from gradmethods.model.kinds import Banded, FactorKind, Shared, checked_kind

__all__ = ["GridCRF", "log_partition", "marginals"]


def marginals(
    graph: FactorGraph,
    theta: Tensor,
    inference: Inference | None = None,
    method: GradientMethod | None = None,
    tol: float | None = None,
    log: bool = False,
) -> Tensor:
    """The marginals as a differentiable function of θ.

    Args:
        graph: The graph that all examples share.
        theta: The log-potentials in the flat layout, as a floating-point tensor of shape
            `(..., graph.size)`. Any leading axes are batch axes.
        inference: By default `Bethe()`.
        method: The gradient method of the backward pass. By default `Auto()`.
        tol: The tolerance of inference. By default it is as tight as the method needs.
        log: Whether to return the logs of the marginals. They are finite however unlikely an entry
            is, and −inf where it is impossible.

    Returns:
        The marginals in the flat layout, with the shape and the dtype of `theta`.

    Raises:
        TypeError: `theta` is not floating-point.
        InvalidModelError: `theta` has the wrong shape, or does not describe a distribution.
        ConvergenceError: Inference, or the method in the backward pass, cannot meet its tolerance.
        NotApplicableError: One of those declines the model, or a second derivative is taken.
    """
    return _apply_flat(Layer.of(graph, graph.size, inference, method, tol, log), theta)


def log_partition(
    graph: FactorGraph, theta: Tensor, inference: Inference | None = None, tol: float | None = None
) -> Tensor:
    """The inference's log Z as a differentiable function of θ.

    Where the inference converges, its gradient is the marginals.

    Args:
        graph: The graph that all examples share.
        theta: The log-potentials in the flat layout, as a floating-point tensor of shape
            `(..., graph.size)`. Any leading axes are batch axes.
        inference: By default `Bethe()`.
        tol: The tolerance of inference. By default it is the same as in `marginals`.

    Returns:
        log Z for each example, with the batch axes and the dtype of `theta`.

    Raises:
        TypeError: `theta` is not floating-point.
        InvalidModelError: `theta` has the wrong shape, or does not describe a distribution.
        ConvergenceError: Inference cannot meet its tolerance.
        NotApplicableError: The inference declines the model, or a second derivative is taken.
    """
    return _apply_flat(Layer.of(graph, None, inference, None, tol), theta)


class GridCRF(nn.Module):
    """A 4-connected CRF that turns a network's logits into the marginals of each pixel.

    Args:
        labels: The number of labels.
        smoothness: The starting value of `pairwise` for equal labels. The rest of it starts at 0.
        inference: By default `TreeReweighted(0.5)`. That has one maximum on large grids, so the
            output follows the logits smoothly.
        method: The gradient method of the backward pass. By default `Auto()`.
        tol: The tolerance of inference. By default it is as tight as the method needs.
        factors: The kind of the edges. `Banded(radius)` and `Potts()` have a weight for each
            distance between labels. `Shared()` has one table for each direction, and `Dense()` a
            copy for each edge. By default tables are shared unless the terms vary along the image.

    Attributes:
        pairwise: The learned log-potentials of all horizontal edges, and of all vertical edges. Its
            shape is (2, labels, labels), or (2, radius) with `Banded` or `Potts` factors.

    Raises:
        TypeError: `factors` is no kind of factor.
        ValueError: `factors` is `Shared` with groups of its own.
    """

    def __init__(
        self,
        labels: int,
        smoothness: float = 0.5,
        inference: Inference | None = None,
        method: GradientMethod | None = None,
        tol: float | None = None,
        factors: FactorKind | None = None,
    ) -> None:
        super().__init__()
        kind = checked_kind(factors)
        if isinstance(kind, Shared) and kind.groups is not None:
            raise ValueError("GridCRF has one group for each direction: give Shared() no groups")
        if isinstance(kind, Banded):
            is_equal = torch.eye(1, kind.radius).repeat(2, 1)
        else:
            is_equal = torch.eye(labels).repeat(2, 1, 1)
        self.pairwise = nn.Parameter(smoothness * is_equal)
        self.labels = labels
        self.factors = factors
        self.inference = TreeReweighted(0.5) if inference is None else inference
        self.method = method
        self.tol = tol

    def forward(
        self,
        logits: Tensor,
        horizontal: Tensor | None = None,
        vertical: Tensor | None = None,
        log: bool = False,
    ) -> Tensor:
        """Run inference on a batch of images.

        Args:
            logits: Each pixel's log-potentials, as (batch, labels, height, width).
            horizontal: Log-potentials that take the place of `pairwise[0]`. They must broadcast to
                (batch, height, width − 1, labels, labels), with the left pixel's label first. With
                `Banded` or `Potts` factors that is (batch, height, width − 1, radius).
            vertical: Log-potentials that take the place of `pairwise[1]`. They must broadcast to
                (batch, height − 1, width, labels, labels), with the upper pixel's label first. With
                `Banded` or `Potts` factors that is (batch, height − 1, width, radius).
            log: Whether to return log-probabilities, as `nll_loss` takes them. They are finite
                however unlikely a label is, and −inf where it is impossible.

        Returns:
            The probability of each label at each pixel, in the shape and dtype of `logits`.

        Raises:
            ValueError: An argument has the wrong shape. The other errors are those of `marginals`.
        """
        if logits.ndim != 4 or logits.shape[1] != self.labels or 0 in logits.shape[2:]:
            raise ValueError(
                f"the logits have shape {tuple(logits.shape)}, not (batch, {self.labels}, height, "
                "width) with at least one pixel"
            )
        if horizontal is None:
            horizontal = self.pairwise[0]
        if vertical is None:
            vertical = self.pairwise[1]
        terms = [torch.as_tensor(each, dtype=logits.dtype) for each in (horizontal, vertical)]
        inputs = logits, *terms
        needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
        method = self.method or Auto()
        layer = GridLayer(self.factors, self.inference, method, self.tol, log, needs_gradient)
        return _apply(layer, *inputs)


class _FlatLayer(NamedTuple):
    """A `Layer`, with the methods of `GridLayer`. Its one input is θ."""

    layer: Layer
    shape: tuple[int, ...]
    """Of the output."""

    def evaluate(self, inputs: Sequence[Array]) -> list[Evaluation]:
        return self.layer.forward(inputs[0])

    def output(self, evaluations: list[Evaluation], inputs: Sequence[Array]) -> Array:
        return stacked(outputs_of(evaluations), self.shape, inputs[0].dtype)

    def gradients(
        self, evaluations: list[Evaluation], inputs: Sequence[Array], g: Array
    ) -> list[Array]:
        rows = self.layer.backward(evaluations, g)
        return [stacked(rows, inputs[0].shape, inputs[0].dtype)]


_AnyLayer: TypeAlias = _FlatLayer | GridLayer


def _apply_flat(layer: Layer, theta: Tensor) -> Tensor:
    return _apply(_FlatLayer(layer, layer.output_shape(theta.shape)), theta)


def _apply(layer: _AnyLayer, *inputs: Tensor) -> Tensor:
    if not inputs[0].is_floating_point():
        raise TypeError(f"theta must be a floating-point tensor, not {inputs[0].dtype}")
    result: Tensor = _Inference.apply(layer, *inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return result


def _to_numpy(tensor: Tensor) -> Array:
    if tensor.dtype != torch.float64:
        tensor = tensor.float()  # NumPy has no bfloat16
    return tensor.numpy(force=True)


def _tensor_holding(evaluations: list[Any]) -> Tensor:
    """An empty tensor that keeps the solutions and tapes alive for as long as autograd saves it.

    An attribute of the context would live as long as the output. They hang on the storage because
    checkpointing hands back another tensor on the same storage.
    """
    holder = torch.empty(0, device="cpu")
    vars(holder.untyped_storage())["evaluations"] = evaluations
    return holder


def _held_evaluations(holder: Tensor) -> list[Any] | None:
    """None where a hook on saved tensors has replaced the holder by a copy."""
    return getattr(holder.untyped_storage(), "evaluations", None)


class _Inference(torch.autograd.Function):
    """The layer, as autograd sees it."""

    @staticmethod
    def forward(context: Any, layer: _AnyLayer, *inputs: Tensor) -> Tensor:
        arrays = list(map(_to_numpy, inputs))
        evaluations: list[Any] = layer.evaluate(arrays)
        context.layer = layer
        context.save_for_backward(_tensor_holding(evaluations), *inputs)
        return torch.from_numpy(layer.output(evaluations, arrays)).to(inputs[0])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        holder, *inputs = context.saved_tensors
        arguments = context.layer, _held_evaluations(holder), gradients[0], *inputs
        results = _Backward.apply(*arguments)  # type: ignore[no-untyped-call, unused-ignore]
        return None, *results  # the layer has no gradient


class _Backward(torch.autograd.Function):
    """The backward pass. θ is among its inputs, so that a second derivative raises and is not 0."""

    @staticmethod
    def forward(
        _: Any, layer: _AnyLayer, evaluations: list[Any] | None, g: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        arrays = list(map(_to_numpy, inputs))
        kept: list[Any] = layer.evaluate(arrays) if evaluations is None else evaluations
        gradients = layer.gradients(kept, arrays, np.ascontiguousarray(_to_numpy(g)))
        pairs = zip(gradients, inputs, strict=True)
        return tuple(torch.from_numpy(gradient).to(tensor) for gradient, tensor in pairs)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> None:
        raise NotApplicableError(SECOND_DERIVATIVE)
