"""A training step through truncated inference, against the same model unrolled in PyTorch.

Both sides take float32 logits and a weight for each edge to log-marginals, then to the log loss,
and then back. Each has its input in the layout that suits it, and makes ten passes over the edges.

Usage: python training.py [HEIGHTxWIDTHxLABELS ...]
"""

import concurrent.futures
import functools
import multiprocessing
import resource
import sys

import psutil
import torch
import unrolled_trw
from common import best_times_in_turns, print_environment, print_header, print_row
from torch.nn.functional import nll_loss

import gradmethods as gm
from gradmethods.report.text import duration
from gradmethods.torch import GridCRF

SHAPES = ("202x300x26", "64x64x5", "128x128x21", "100x150x64", "375x450x12")
SWEEPS = 10
RADIUS = 3
WARM_UP = 4, 4  # pixels: enough to load the code, which is no part of a step's memory
KILOBYTE = 1024  # the unit of ru_maxrss on Linux


def problem(height, width, labels):
    """Logits by pixel, the edges' weights in each direction, and the true labels."""
    torch.manual_seed(0)
    logits = 2 * torch.randn(height, width, labels)
    weights = [1 + 3 * torch.rand(shape) for shape in ((height, width - 1), (height - 1, width))]
    return logits, weights, torch.randint(labels, (height, width))


def layer_step(shape):
    by_pixel, weights, truth = problem(*shape)
    logits = by_pixel.permute(2, 0, 1)[None].contiguous()
    inputs = [each.requires_grad_() for each in (logits, *weights)]
    inference = gm.Truncated(gm.TreeReweighted(unrolled_trw.RHO), SWEEPS)
    crf = GridCRF(shape[-1], inference=inference, factors=gm.Banded(RADIUS))
    band = 1 - torch.arange(RADIUS) / RADIUS

    def step():
        terms = [each[..., None] * band for each in weights]
        return torch.autograd.grad(nll_loss(crf(logits, *terms, log=True), truth[None]), inputs)

    return step


def unrolled_step(shape, is_compiled=False):
    logits, weights, truth = problem(*shape)
    inputs = [each.requires_grad_() for each in (logits, *weights)]
    send = unrolled_trw.send
    if is_compiled:
        torch.compiler.reset()  # or each new shape would get kernels for shapes of any size
        send = torch.compile(send, dynamic=False)

    def step():
        log_beliefs = unrolled_trw.log_beliefs(*inputs, SWEEPS, send)
        return torch.autograd.grad(nll_loss(log_beliefs.flatten(0, 1), truth.ravel()), inputs)

    return step


CONTENDERS = {
    "GridCRF": layer_step,
    "eager": unrolled_step,
    "compiled": functools.partial(unrolled_step, is_compiled=True),
}


def added_bytes(name, shape):
    """How far two steps raise the resident memory of this process, which must be a new one."""
    CONTENDERS[name]((*WARM_UP, shape[-1]))()
    step = CONTENDERS[name](shape)
    before = psutil.Process().memory_info().rss
    step()
    step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KILOBYTE - before


def added_megabytes(name, shape):
    context = multiprocessing.get_context("forkserver")  # a child of this one inherits its peak
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(added_bytes, name, shape).result() / 1e6


def race(shape):
    ours, eager, compiled = best_times_in_turns([make(shape) for make in CONTENDERS.values()])
    our_memory = added_megabytes("GridCRF", shape)
    their_memory = added_megabytes("eager", shape)
    print_row(
        "×".join(map(str, shape)),
        duration(ours),
        f"{duration(eager)}, {eager / ours:.1f}×",
        f"{duration(compiled)}, {compiled / ours:.1f}×",
        f"{our_memory:.0f} and {their_memory:.0f}",
    )


if __name__ == "__main__":
    print_environment()
    columns = "pixels and labels", "GridCRF", "eager", "compiled", "MB added by GridCRF and eager"
    print_header("A training step through truncated inference", *columns)
    for text in sys.argv[1:] or SHAPES:
        race(tuple(map(int, text.split("x"))))
