"""The time and the peak memory from θ to gradient on large grids whose edges have no tables."""

import concurrent.futures
import multiprocessing
import resource
import time

from common import node_loss, print_environment, print_header, print_row

import gradmethods as gm
from gradmethods.report.text import duration

TRW = gm.TreeReweighted(0.5)
CASES = [
    ((200, 300, 64), gm.Banded(3), gm.Bethe(), "mixed"),
    ((512, 1024, 19), gm.Potts(), gm.Bethe(), "mixed"),
    ((512, 1024, 19), gm.Potts(), TRW, "attractive"),
    ((512, 1024, 19), gm.Potts(), gm.Truncated(TRW, 10), "attractive"),
]
WARM_UP = 100, 100  # pixels: enough to load the kernels, threaded ones too
KILOBYTE = 1024  # the unit of ru_maxrss on Linux


def seconds_for(shape, kind, inference, couplings):
    model = gm.random_model(gm.FactorGraph.grid(*shape, kind), couplings=couplings)
    g = node_loss(model.graph)
    started = time.perf_counter()
    gm.Auto().gradient(gm.infer(model, inference), g)
    return time.perf_counter() - started


def measure(shape, *options):
    """In a new process, whose peak is then this case's own."""
    seconds_for((*WARM_UP, shape[-1]), *options)
    seconds = seconds_for(shape, *options)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KILOBYTE


if __name__ == "__main__":
    print_environment()
    print_header("Many labels", "grid", "kind", "inference", "couplings", "θ to gradient", "memory")
    for case in CASES:
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            seconds, peak = pool.submit(measure, *case).result()
        print_row(*case, duration(seconds), f"{peak / 1e9:.1f} GB")
