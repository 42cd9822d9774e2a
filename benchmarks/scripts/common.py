"""What the speed scripts share: the timed job, and how results are printed."""

import time

import numpy as np

import gradmethods as gm
from gradmethods.study.environment import environment

TOLERANCES = (3e-5, 2e-5, 1e-5, 7e-6, 5e-6, 3e-6, 2e-6, 1.5e-6, 1e-6, 5e-7, 2e-7, 1e-7)
"""Tried in turn, for the loosest that reaches a target error."""


def node_loss(graph, seed=1):
    """The gradient of a random linear function of the node marginals."""
    g = np.zeros(graph.size)
    g[: graph.node_size] = np.random.default_rng(seed).normal(size=graph.node_size)
    return g


def theta_to_gradient(graph, theta, g, method):
    """The whole job. Only what depends on the graph alone carries over between calls.

    A method takes a solution within three times its own tolerance as it is, so that is what inference is asked for.
    """
    return method.gradient(gm.infer(gm.Model(graph, theta), gm.Bethe(), 3 * method.tol), g).values


def relative_error(values, truth):
    return float(np.sqrt(np.sum((values - truth) ** 2) / np.sum(truth**2)))


def best_time(call, budget=0.5, repeats=2):
    """The best of at least `repeats` calls, and of as many more as fit in `budget` seconds."""
    times = []
    while len(times) < repeats or sum(times) < budget:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def print_header(title, *columns):
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_environment():
    print(", ".join(f"{name} {value}" for name, value in environment().items()))
