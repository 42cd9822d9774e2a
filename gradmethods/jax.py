"""Inference as a JAX function for `grad`, `jit` and `vmap`, with a gradient method as its rule.

The work is done on the CPU in float64, and results have θ's dtype. Under `jit`, an error that is
raised while the program runs reaches the caller inside one of JAX's own.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradmethods.arrays import Floats
from gradmethods.errors import NotApplicableError
from gradmethods.inference.base import Inference
from gradmethods.layers.batched import SECOND_DERIVATIVE, Layer, outputs_of, stack_into, stacked
from gradmethods.layers.evaluation import Array, Evaluation
from gradmethods.methods.base import GradientMethod
from gradmethods.model.graph import FactorGraph

__all__ = ["log_partition", "marginals"]

Rows = list[Floats]
Shapes = tuple[tuple[int, ...], ...]
HostFunction = Callable[..., list[Rows]]

_MAX_PENDING = 8  # batches; a compiled loop may make any number of forward passes in a row
_KEY_COUNT = 2**24  # keys travel in θ's dtype, and float32 counts no further


def marginals(
    graph: FactorGraph,
    theta: jax.Array,
    inference: Inference | None = None,
    method: GradientMethod | None = None,
    tol: float | None = None,
    log: bool = False,
) -> jax.Array:
    """The marginals as a differentiable function of θ.

    Args:
        graph: The graph that all examples share.
        theta: The log-potentials in the flat layout, as a floating-point array of shape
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
    return _apply(Layer.of(graph, graph.size, inference, method, tol, log), theta)


def log_partition(
    graph: FactorGraph,
    theta: jax.Array,
    inference: Inference | None = None,
    tol: float | None = None,
) -> jax.Array:
    """The inference's log Z as a differentiable function of θ.

    Where the inference converges, its gradient is the marginals.

    Args:
        graph: The graph that all examples share.
        theta: The log-potentials in the flat layout, as a floating-point array of shape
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
    return _apply(Layer.of(graph, None, inference, None, tol), theta)


def _apply(layer: Layer, theta: jax.Array) -> jax.Array:
    if not isinstance(theta, jax.Array):  # under `grad`, asarray would make a copy
        theta = jnp.asarray(theta)
    if not jnp.issubdtype(theta.dtype, jnp.floating):
        raise TypeError(f"theta must be a floating-point array, not {theta.dtype}")
    if theta.dtype.itemsize < np.float32().itemsize:  # NumPy has no bfloat16
        return _apply(layer, theta.astype(jnp.float32)).astype(theta.dtype)
    result: jax.Array = _inference(layer, _PendingEvaluations(), theta)
    return result


class _PendingEvaluations:
    """The evaluations of one call of a layer, from its forward pass until its backward one.

    JAX carries only arrays between the two, so it carries their keys. This object is freed with
    the call's pullback, or with the compiled function. That one can run again and again with no
    backward pass, so only the latest batches are kept.
    """

    def __init__(self) -> None:
        self._batches = collections.deque[dict[int, Evaluation]](maxlen=_MAX_PENDING)
        self._counter = itertools.count()
        self._lock = threading.Lock()

    def put(self, evaluations: list[Evaluation]) -> list[int]:
        """Keep a batch, and return a key for each evaluation."""
        with self._lock:
            batch = {next(self._counter) % _KEY_COUNT: evaluation for evaluation in evaluations}
            self._batches.append(batch)
        return list(batch)

    def take(self, keys: list[int]) -> list[Evaluation] | None:
        """Remove the batch with these keys, and return their evaluations. None if it is gone."""
        with self._lock:
            for batch in self._batches:
                if batch.keys() >= set(keys):
                    self._batches.remove(batch)
                    return [batch[key] for key in keys]
        return None


def _example_shape(layer: Layer, theta: jax.Array) -> tuple[int, ...]:
    """The shape of the output, less the batch axes."""
    return layer.output_shape(theta.shape)[theta.ndim - 1 :]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _inference(layer: Layer, _: _PendingEvaluations, theta: jax.Array) -> Any:
    """The layer where no gradient is taken, so that no evaluation is kept."""

    def solve(values: Array) -> list[Rows]:
        return [outputs_of(layer.forward(values))]

    (result,) = _host_call.bind(theta, function=solve, shapes=(_example_shape(layer, theta),))
    return result


def _forward(layer: Layer, pending: _PendingEvaluations, theta: jax.Array) -> Any:
    """The output, and what `_backward` needs: θ, and the keys of the evaluations."""

    def solve(values: Array) -> list[Rows]:
        evaluations = layer.forward(values)
        keys = [np.array([key], float) for key in pending.put(evaluations)]
        return [outputs_of(evaluations), keys]

    key_shape = ()
    shapes = (_example_shape(layer, theta), key_shape)
    result, keys = _host_call.bind(theta, function=solve, shapes=shapes)
    return result, (theta, keys)


def _backward(
    layer: Layer, pending: _PendingEvaluations, saved: tuple[jax.Array, jax.Array], g: jax.Array
) -> tuple[jax.Array]:
    def pull_back(theta: Array, keys: Array, g: Array) -> list[Rows]:
        evaluations = pending.take(keys.astype(int).ravel().tolist())
        if evaluations is None:
            evaluations = layer.forward(theta)
        return [layer.backward(evaluations, g)]

    (gradient,) = _host_call.bind(*saved, g, function=pull_back, shapes=((layer.graph.size,),))
    return (gradient,)


_inference.defvjp(_forward, _backward)


# `_host_call.bind(theta, *others, function=, shapes=)` calls NumPy code. All inputs start with θ's
# batch axes. `function` gives a row per example for each output, and `shapes` the shape of a row.
# JAX's own callbacks compile a program even outside `jit`, and cache it with all that it refers to.
# This primitive becomes a callback only where JAX is compiling anyway.
_host_call = Primitive("gradmethods_host_call")
_host_call.multiple_results = True


def _output_types(theta: Any, *_: Any, shapes: Shapes, **__: Any) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(theta.shape[:-1] + shape, theta.dtype) for shape in shapes]


def _call_on_numpy(*arrays: Any, function: HostFunction, shapes: Shapes) -> list[Array]:
    outputs = function(*map(np.asarray, arrays))
    return [
        stacked(rows, kind.shape, kind.dtype, is_immutable=True)
        for rows, kind in zip(outputs, _output_types(*arrays, shapes=shapes), strict=True)
    ]


def _call_eagerly(*arrays: jax.Array, function: HostFunction, shapes: Shapes) -> Any:
    """Nothing is compiled, and errors keep their types."""
    device = next(iter(jnp.asarray(arrays[0]).devices()))
    outputs = _call_on_numpy(*arrays, function=function, shapes=shapes)
    return jax.device_put(outputs, may_alias=True, device=device)


def _call_back(*arrays: jax.Array, function: HostFunction, shapes: Shapes) -> Any:
    """What stands for the call in a compiled program."""

    def in_place(_: Any, targets: list[Any], *buffers: Any) -> None:
        for rows, target in zip(function(*map(np.asarray, buffers)), targets, strict=True):
            stack_into(np.asarray(target), rows)

    outputs = _output_types(*arrays, shapes=shapes)
    if jax.default_backend() == "cpu":  # there XLA lends its own buffers, which saves copies
        return buffer_callback(in_place, outputs)(*arrays)
    returning = functools.partial(_call_on_numpy, function=function, shapes=shapes)
    return jax.pure_callback(returning, outputs, *arrays)


def _call_batched(
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    **parameters: Any,
) -> tuple[Any, list[int]]:
    """The rule for `vmap`: its axis becomes the first batch axis of every input and output."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    batched = [_with_axis_first(array, axis, size) for array, axis in pairs]
    outputs = _host_call.bind(*batched, **parameters)
    return outputs, [0] * len(outputs)


def _with_axis_first(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    if axis is None:
        return jnp.broadcast_to(array, (size, *array.shape))
    return jnp.moveaxis(array, axis, 0)


def _refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotApplicableError(SECOND_DERIVATIVE)


_host_call.def_impl(_call_eagerly)
_host_call.def_abstract_eval(_output_types)
mlir.register_lowering(_host_call, mlir.lower_fun(_call_back, multiple_results=True))
batching.primitive_batchers[_host_call] = _call_batched
ad.primitive_jvps[_host_call] = _refuse_derivative
