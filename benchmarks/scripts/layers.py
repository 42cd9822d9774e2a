"""What the PyTorch and JAX layers add to the library, and a training step against unrolled BP."""

import functools
import itertools

import jax
import torch
from common import (
    TOLERANCES,
    best_times_in_turns,
    node_loss,
    print_environment,
    print_header,
    print_row,
    relative_error,
    theta_to_gradient,
)

import gradmethods as gm
import gradmethods.jax
import gradmethods.torch
from gradmethods.report.text import duration, scientific
from gradmethods.torch import GridCRF

SIZE = 128
STATES = 5
BATCH = 8
TARGET = 1e-6

# The search for the fewest unrolled iterations starts at the first. The second is several times
# what the target needs, and gives the true gradient.
MIN_ITERATIONS = 5
CONVERGED_ITERATIONS = 60

MODEL = gm.random_grid(SIZE, STATES)
GRAPH = MODEL.graph
METHOD = gm.BackBP(TARGET)
# Copied, as the frameworks' arrays are, since zeros that were never written are quicker to read.
G = node_loss(GRAPH).copy()


def torch_step(theta, g):
    marginals = gradmethods.torch.marginals(GRAPH, theta, method=METHOD)
    (gradient,) = torch.autograd.grad(marginals, theta, g)
    return gradient


def jax_step(theta, g):
    marginals = functools.partial(gradmethods.jax.marginals, GRAPH, method=METHOD)
    _, pull_back = jax.vjp(marginals, theta)
    (gradient,) = pull_back(g)
    return gradient


def overhead():
    jax.config.update("jax_enable_x64", True)
    on_jax = jax.device_put((MODEL.theta, G))
    jitted_step = jax.jit(jax_step)
    theta = torch.tensor(MODEL.theta, requires_grad=True)
    g = torch.tensor(G)
    theta_batch = theta.detach().repeat(BATCH, 1).requires_grad_()
    batch_step = functools.partial(torch_step, theta_batch, g.repeat(BATCH, 1))

    def batch_step_on_one_thread():
        with gm.threads(1):
            batch_step()

    calls = {
        "library": functools.partial(theta_to_gradient, GRAPH, MODEL.theta, G, METHOD),
        "PyTorch": functools.partial(torch_step, theta, g),
        "JAX": lambda: jax_step(*on_jax).block_until_ready(),
        "JAX under jit": lambda: jitted_step(*on_jax).block_until_ready(),
        f"PyTorch, a batch of {BATCH}": batch_step,
        f"PyTorch, a batch of {BATCH} on one thread": batch_step_on_one_thread,
    }
    title = f"Forward and backward at {SIZE}×{SIZE}, {STATES} states"
    print_header(title, "through", "time", "over the library")
    times = best_times_in_turns(calls.values())
    for name, seconds in zip(calls, times, strict=True):
        print_row(name, duration(seconds), f"{seconds / times[0]:.2f}")


def unrolled(logits, horizontal, vertical, iterations, in_logs=False):
    """Parallel BP. It is fastest on probabilities, and in logs it cannot overflow."""
    unary = logits[0].permute(1, 2, 0)
    if in_logs:
        join = torch.add
        neutral = 0.0
    else:
        join = torch.mul
        neutral = 1.0
        unary = unary.exp()
        horizontal = horizontal.exp()
        vertical = vertical.exp()

    def normalised(values):
        return values.log_softmax(-1) if in_logs else values / values.sum(-1, keepdim=True)

    def send(cavity, table, padding):
        """The messages, padded with a neutral one where a pixel has no such neighbour."""
        if in_logs:
            message = (cavity[..., None] + table).logsumexp(-2)
        elif table.ndim == 2:
            message = cavity @ table
        else:
            message = (cavity[..., None] * table).sum(-2)
        return torch.nn.functional.pad(normalised(message), (0, 0, *padding), value=neutral)

    # The messages that each pixel receives, by where they come from.
    left = right = above = below = torch.full_like(unary, neutral)
    for _ in range(iterations):
        with_column = join(unary, join(above, below))
        with_row = join(unary, join(left, right))
        left = send(join(with_column, left)[:, :-1], horizontal, (1, 0))
        right = send(join(with_column, right)[:, 1:], horizontal.mT, (0, 1))
        above = send(join(with_row, above)[:-1], vertical, (0, 0, 1, 0))
        below = send(join(with_row, below)[1:], vertical.mT, (0, 0, 0, 1))
    beliefs = normalised(functools.reduce(join, (left, right, above, below), unary))
    if in_logs:
        beliefs = beliefs.exp()
    return beliefs.permute(2, 0, 1)[None]


def as_image(flat):
    """The variables' part of a flat vector, as (batch, labels, height, width)."""
    return torch.tensor(GRAPH.pixels_view(flat)).permute(2, 0, 1)[None]


def against_unrolling():
    columns = ("tables", "contender", "error", "time", "PyTorch on one thread", "MB on the tape")
    print_header("A training step against unrolled BP", *columns)
    logits = as_image(MODEL.theta)
    per_edge = [
        torch.tensor(GRAPH.horizontal_view(MODEL.theta)),
        torch.tensor(GRAPH.vertical_view(MODEL.theta)),
    ]
    shared = [tables[0, 0].clone() for tables in per_edge]
    for name, tables in (("per edge", per_edge), ("shared", shared)):
        inputs = [tensor.requires_grad_() for tensor in (logits, *tables)]
        race(name, inputs, as_image(G))


def bytes_on_tape(forward, inputs):
    """What autograd saves for the backward pass."""
    saved = {}

    def record(tensor):
        return saved.setdefault(tensor.data_ptr(), tensor)

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward(*inputs)
    return sum(tensor.nbytes for tensor in saved.values())


def on_one_torch_thread(step):
    """PyTorch's other threads then do not spin on the cores that the layer needs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    step()
    torch.set_num_threads(threads)


def race(name, inputs, weights):
    def step(forward):
        return torch.autograd.grad((forward(*inputs) * weights).sum(), inputs)

    def flat_gradient(forward):
        return torch.cat([each.ravel() for each in step(forward)]).numpy()

    truth = flat_gradient(functools.partial(unrolled, iterations=CONVERGED_ITERATIONS))

    def error_of(forward):
        return relative_error(flat_gradient(forward), truth)

    def first_within_target(candidates):
        return next(forward for forward in candidates if error_of(forward) <= TARGET)

    theirs = first_within_target(
        functools.partial(unrolled, iterations=count) for count in itertools.count(MIN_ITERATIONS)
    )
    converged = first_within_target(
        GridCRF(STATES, inference=gm.Bethe(), method=gm.BackBP(tol)) for tol in TOLERANCES
    )
    truncated = first_within_target(
        GridCRF(STATES, inference=gm.Truncated(gm.Bethe(), count)) for count in itertools.count(1)
    )
    iterations = theirs.keywords["iterations"]
    peers = {
        f"unrolled on probabilities, {iterations} iterations": theirs,
        f"unrolled in logs, {iterations} iterations": functools.partial(theirs, in_logs=True),
    }
    layers = {
        f"GridCRF, tol {converged.method.tol:g}": converged,
        f"GridCRF, {truncated.inference.sweeps} sweeps": truncated,
    }
    contenders = peers | layers
    steps = [functools.partial(step, forward) for forward in contenders.values()]
    steps += [functools.partial(on_one_torch_thread, each) for each in steps[len(peers) :]]
    times = best_times_in_turns(steps)

    def lead(seconds):
        return f"{duration(seconds)}, {times[0] / seconds:.1f}×"

    on_one_thread = dict(zip(layers, map(lead, times[len(contenders) :]), strict=True))
    for (label, forward), seconds in zip(contenders.items(), times, strict=False):
        error = scientific(error_of(forward))
        megabytes = f"{bytes_on_tape(forward, inputs) / 1e6:.0f}" if label in peers else ""
        print_row(name, label, error, lead(seconds), on_one_thread.get(label, ""), megabytes)


if __name__ == "__main__":
    print_environment()
    overhead()
    against_unrolling()
