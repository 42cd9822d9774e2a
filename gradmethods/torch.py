"""PyTorch layers. The work is done on the CPU in float64; results come back in θ's dtype, on its device."""

from typing import Any

import torch
from torch import Tensor, nn

from gradmethods.batched import SECOND_DERIVATIVE, Array, Layer
from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import Inference
from gradmethods.inference.reweighted import TreeReweighted
from gradmethods.learning.examples import shared_grid
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph

__all__ = ["GridCRF", "log_partition", "marginals"]


def marginals(
    graph: FactorGraph,
    theta: Tensor,
    inference: Inference | None = None,
    method: GradientMethod | None = None,
    tol: float | None = None,
) -> Tensor:
    """The marginals for θ of shape (..., `graph.size`), by default under `Bethe()`.

    `method`, by default `Auto()`, is the backward pass. `tol` is that of inference, by default what the method needs.
    """
    return _apply(Layer.of(graph, theta.shape, inference, method, tol), theta, is_marginals=True)


def log_partition(
    graph: FactorGraph, theta: Tensor, inference: Inference | None = None, tol: float | None = None
) -> Tensor:
    """The inference's log Z for θ of shape (..., `graph.size`). Its gradient is the marginals."""
    return _apply(Layer.of(graph, theta.shape, inference, None, tol), theta, is_marginals=False)


class GridCRF(nn.Module):
    """From (batch, labels, height, width) logits to the marginals of a 4-connected CRF, in the same shape.

    `pairwise` is a learned (2, labels, labels) parameter: the tables of the horizontal and the vertical edges.
    It starts at `smoothness` for equal labels. The default inference, `TreeReweighted(0.5)`, has one maximum
    on large grids, so the output follows the logits smoothly.
    """

    def __init__(
        self,
        labels: int,
        smoothness: float = 0.5,
        inference: Inference | None = None,
        method: GradientMethod | None = None,
        tol: float | None = None,
    ) -> None:
        super().__init__()
        self.pairwise = nn.Parameter(smoothness * torch.eye(labels).repeat(2, 1, 1))
        self.inference = TreeReweighted(0.5) if inference is None else inference
        self.method, self.tol = method, tol

    def forward(self, logits: Tensor, horizontal: Tensor | None = None, vertical: Tensor | None = None) -> Tensor:
        """Per-edge terms, if given, take the place of the learned ones.

        `horizontal` broadcasts to (batch, height, width − 1, labels, labels), and `vertical` to
        (batch, height − 1, width, labels, labels).
        """
        labels = self.pairwise.shape[-1]
        if logits.ndim != 4 or logits.shape[1] != labels:
            raise ValueError(f"the logits have shape {tuple(logits.shape)}, not (batch, {labels}, height, width)")
        batch, _, height, width = logits.shape
        parts = [logits.permute(0, 2, 3, 1)]
        for axis, (name, given) in enumerate((("horizontal", horizontal), ("vertical", vertical))):
            shape = (batch, height - axis, width - 1 + axis, labels, labels)
            terms = self.pairwise[axis] if given is None else given
            try:
                parts.append(terms.to(logits.dtype).expand(shape))
            except RuntimeError:
                raise ValueError(
                    f"{name} has shape {tuple(terms.shape)}, which does not broadcast to {shape}"
                ) from None
        graph, theta = shared_grid(height, width, labels), torch.cat([part.flatten(1) for part in parts], dim=1)
        nodes = marginals(graph, theta, self.inference, self.method, self.tol)[:, : graph.node_size]
        return nodes.reshape(batch, height, width, labels).permute(0, 3, 1, 2).contiguous()


def _apply(layer: Layer, theta: Tensor, is_marginals: bool) -> Tensor:
    if not theta.is_floating_point():
        raise TypeError(f"theta must be a floating-point tensor, not {theta.dtype}")
    result: Tensor = _Inference.apply(theta, layer, is_marginals)  # type: ignore[no-untyped-call, unused-ignore]
    return result


def _to_numpy(tensor: Tensor) -> Array:
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).numpy(force=True)  # NumPy has no bfloat16


class _Inference(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, theta: Tensor, layer: Layer, is_marginals: bool) -> Tensor:
        values = _to_numpy(theta)
        solutions = layer.solve(values)
        backward = layer.marginals_backward if is_marginals else layer.log_partition_backward
        context.pull_back = lambda g: backward(solutions, g)
        context.save_for_backward(theta)
        return torch.from_numpy((layer.marginals if is_marginals else layer.log_partition)(solutions, values)).to(theta)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Backward.apply(gradients[0], context.saved_tensors[0], context.pull_back), None, None  # type: ignore[no-untyped-call, unused-ignore]


class _Backward(torch.autograd.Function):
    """Takes θ as an input too, so that any second derivative comes here and raises, rather than count as zero."""

    @staticmethod
    def forward(_: Any, g: Tensor, theta: Tensor, pull_back: Any) -> Tensor:
        return torch.from_numpy(pull_back(_to_numpy(g))).to(theta)

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> None:
        raise NotApplicableError(SECOND_DERIVATIVE)
