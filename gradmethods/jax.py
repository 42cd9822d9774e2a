"""JAX layers, for `grad`, `jit` and `vmap`. The work is done on the CPU in float64; results have θ's dtype."""

import collections
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from gradmethods.arrays import Floats
from gradmethods.batched import SECOND_DERIVATIVE, Array, Layer, stack_into, stacked
from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import Inference, Solution
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph

__all__ = ["log_partition", "marginals"]

Rows = list[Floats]

_MAX_WAITING = 8
_TICKETS = 2**24  # they travel in θ's dtype, and float32 counts no further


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
    return _apply(Layer.of(graph, graph.size, inference, method, tol), theta)


def log_partition(
    graph: FactorGraph, theta: jax.Array, inference: Inference | None = None, tol: float | None = None
) -> jax.Array:
    """The inference's log Z for θ of shape (..., `graph.size`). Its gradient is the marginals."""
    return _apply(Layer.of(graph, None, inference, None, tol), theta)


def _apply(layer: Layer, theta: jax.Array) -> jax.Array:
    theta = theta if isinstance(theta, jax.Array) else jnp.asarray(theta)  # under `grad`, asarray makes a copy
    if not jnp.issubdtype(theta.dtype, jnp.floating):
        raise TypeError(f"theta must be a floating-point array, not {theta.dtype}")
    if theta.dtype.itemsize < 4:  # NumPy has no bfloat16
        return _apply(layer, theta.astype(jnp.float32)).astype(theta.dtype)
    result: jax.Array = _inference(layer, theta)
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
            self._batches.append({next(self._numbers) % _TICKETS: solution for solution in solutions})
            return list(self._batches[-1])

    def claim(self, tickets: list[int]) -> list[Solution] | None:
        with self._lock:
            for batch in self._batches:
                if batch.keys() >= set(tickets):
                    self._batches.remove(batch)
                    return [batch[ticket] for ticket in tickets]
        return None


_cloakroom = _Cloakroom()


def _on_host(function: Callable[..., list[Rows]], outputs: list[jax.ShapeDtypeStruct], *arrays: jax.Array) -> Any:
    """Call NumPy code that gives the rows of each output. Outside any transformation its errors keep their types."""
    axes = arrays[0].ndim

    def returning(*given: Any) -> list[Array]:
        given = tuple(map(np.asarray, given))
        batch = given[0].shape[: given[0].ndim - axes]  # the axes that vmap has added
        pairs = zip(function(*given), outputs, strict=True)
        return [stacked(rows, batch + out.shape, out.dtype, is_immutable=True) for rows, out in pairs]

    def in_place(_: Any, targets: list[Any], *given: Any) -> None:
        for rows, target in zip(function(*map(np.asarray, given)), targets, strict=True):
            stack_into(np.asarray(target), rows)

    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        device = next(iter(jnp.asarray(arrays[0]).devices()))
        return jax.device_put(returning(*arrays), may_alias=True, device=device)

    @jax.custom_jvp
    def traced(*given: jax.Array) -> Any:
        if jax.default_backend() == "cpu":  # there XLA's own buffers can be read and written, which saves copies
            return buffer_callback(in_place, outputs, vmap_method="broadcast_all")(*given)
        return jax.pure_callback(returning, outputs, *given, vmap_method="broadcast_all")

    @traced.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise NotApplicableError(SECOND_DERIVATIVE)

    return traced(*arrays)


def _solve(layer: Layer, theta: Array) -> list[Solution]:
    return layer.solve(theta.reshape(-1, layer.graph.size))


def _forward(layer: Layer, theta: jax.Array, keep: bool = True) -> Any:
    def solve(values: Array) -> list[Rows]:
        solutions = _solve(layer, values)
        tickets = _cloakroom.leave(solutions) if keep else [-1] * len(solutions)
        return [layer.forward(solutions), list(np.array(tickets, float)[:, None])]

    shapes = layer.output_shape(theta.shape), theta.shape[:-1]
    result, tickets = _on_host(solve, [jax.ShapeDtypeStruct(shape, theta.dtype) for shape in shapes], theta)
    return result, (theta, tickets)


def _backward(layer: Layer, saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array]:
    def pull_back(theta: Array, tickets: Array, g: Array) -> list[Rows]:
        solutions = _cloakroom.claim(tickets.astype(int).ravel().tolist()) or _solve(layer, theta)
        return [layer.backward(solutions, g)]

    return (_on_host(pull_back, [jax.ShapeDtypeStruct(saved[0].shape, saved[0].dtype)], *saved, g)[0],)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _inference(layer: Layer, theta: jax.Array) -> Any:
    return _forward(layer, theta, keep=False)[0]


_inference.defvjp(_forward, _backward)
