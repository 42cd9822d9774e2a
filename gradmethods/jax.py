"""JAX layers, for `grad`, `jit` and `vmap`. The work is done on the CPU in float64; results have θ's dtype."""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gradmethods.batched import SECOND_DERIVATIVE, Array, Layer
from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import Inference, Solution
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph

__all__ = ["log_partition", "marginals"]

_MAX_WAITING = 8


def marginals(
    graph: FactorGraph,
    theta: jax.Array,
    inference: Inference | None = None,
    method: GradientMethod | None = None,
    tol: float | None = None,
) -> jax.Array:
    """The marginals for θ of shape (..., `graph.size`), by default under `Bethe()`.

    `method`, by default `Auto()`, is the backward pass. `tol` is that of inference, by default what the method needs.
    """
    return _apply(Layer.of(graph, np.shape(theta), inference, method, tol), theta, is_marginals=True)


def log_partition(
    graph: FactorGraph, theta: jax.Array, inference: Inference | None = None, tol: float | None = None
) -> jax.Array:
    """The inference's log Z for θ of shape (..., `graph.size`). Its gradient is the marginals."""
    return _apply(Layer.of(graph, np.shape(theta), inference, None, tol), theta, is_marginals=False)


def _apply(layer: Layer, theta: jax.Array, is_marginals: bool) -> jax.Array:
    theta = jnp.asarray(theta)
    if not jnp.issubdtype(theta.dtype, jnp.floating):
        raise TypeError(f"theta must be a floating-point array, not {theta.dtype}")
    if theta.dtype.itemsize < 4:  # NumPy has no bfloat16
        return _apply(layer, theta.astype(jnp.float32), is_marginals).astype(theta.dtype)
    result: jax.Array = _inference(layer, is_marginals, theta)
    return result


class _Cloakroom:
    """JAX carries only arrays from the forward pass to the backward one, so solutions wait here under tickets.

    Only the latest few batches are kept, since a backward pass may never come. One that finds nothing solves again.
    """

    def __init__(self) -> None:
        self._batches: collections.deque[dict[int, Solution]] = collections.deque(maxlen=_MAX_WAITING)
        self._numbers, self._lock = itertools.count(), threading.Lock()

    def leave(self, solutions: list[Solution]) -> list[int]:
        with self._lock:
            self._batches.append({next(self._numbers) % 2**31: solution for solution in solutions})
            return list(self._batches[-1])

    def claim(self, tickets: list[int]) -> list[Solution] | None:
        with self._lock:
            for batch in self._batches:
                if batch.keys() >= set(tickets):
                    self._batches.remove(batch)
                    return [batch[ticket] for ticket in tickets]
        return None


_cloakroom = _Cloakroom()


def _on_host(function: Callable[..., Any], shapes: Any, *arguments: jax.Array) -> Any:
    """Call NumPy code. Outside any transformation that is a plain call, and its errors keep their types."""

    def with_numpy(*arrays: Any) -> Any:
        return function(*map(np.asarray, arrays))

    @jax.custom_jvp
    def call(*arrays: jax.Array) -> Any:
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return jax.pure_callback(with_numpy, shapes, *arrays, vmap_method="broadcast_all")
        return jax.device_put(with_numpy(*arrays), may_alias=True, device=next(iter(arrays[0].devices())))

    @call.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise NotApplicableError(SECOND_DERIVATIVE)

    return call(*arguments)


def _forward(layer: Layer, is_marginals: bool, theta: jax.Array, keep: bool = True) -> Any:
    def solve(values: Array) -> tuple[Array, Array]:
        solutions = layer.solve(values)
        tickets = _cloakroom.leave(solutions) if keep else [-1] * math.prod(values.shape[:-1])
        result = (layer.marginals if is_marginals else layer.log_partition)(solutions, values)
        return result, np.array(tickets, np.int32).reshape(values.shape[:-1])

    batch = theta.shape[:-1]
    shapes = (
        jax.ShapeDtypeStruct(theta.shape if is_marginals else batch, theta.dtype),
        jax.ShapeDtypeStruct(batch, jnp.int32),
    )
    result, tickets = _on_host(solve, shapes, theta)
    return result, (theta, tickets)


def _backward(layer: Layer, is_marginals: bool, saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array]:
    def pull_back(theta: Array, tickets: Array, g: Array) -> Array:
        solutions = _cloakroom.claim(tickets.ravel().tolist()) or layer.solve(theta)
        return (layer.marginals_backward if is_marginals else layer.log_partition_backward)(solutions, g)

    return (_on_host(pull_back, jax.ShapeDtypeStruct(saved[0].shape, saved[0].dtype), *saved, g),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _inference(layer: Layer, is_marginals: bool, theta: jax.Array) -> Any:
    return _forward(layer, is_marginals, theta, keep=False)[0]


_inference.defvjp(_forward, _backward)
