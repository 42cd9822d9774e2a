"""What the speed scripts share: the timed job, and how results are printed."""

import time

import numpy as np

import gradmethods as gm
from gradmethods.methods.accuracy import inference_tolerance
from gradmethods.study.environment import environment

_STEPS = (7, 5, 3, 2, 1.5, 1)
TOLERANCES = tuple(float(f"{step}e-{power}") for power in range(3, 8) for step in _STEPS)
"""Tried in turn, for the loosest that reaches a target error."""

ROUNDS = 5
"""How often each contender takes its turn. More rounds are likelier to find a quiet moment."""

TURN_SECONDS = 0.5
"""A quick call is repeated for this long in each turn."""


def node_loss(graph, seed=1):
    """The gradient of a random linear function of the node marginals."""
    g = np.zeros(graph.size)
    g[: graph.node_size] = np.random.default_rng(seed).normal(size=graph.node_size)
    return g


def theta_to_gradient(graph, theta, g, method):
    """The whole job. Only what depends on the graph alone carries over between calls."""
    solution = gm.infer(gm.Model(graph, theta), gm.Bethe(), inference_tolerance(graph, method.tol))
    return method.gradient(solution, g).values


def relative_error(values, truth):
    return float(np.sqrt(np.sum((values - truth) ** 2) / np.sum(truth**2)))


def best_time(call, budget=TURN_SECONDS, repeats=2):
    """The best of at least `repeats` calls, and of as many more as fit in `budget` seconds."""
    times = []
    while len(times) < repeats or sum(times) < budget:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def best_times_in_turns(calls):
    """The best time of each call. They take turns, so that all see the same machine."""
    for call in calls:
        call()
    rounds = [[best_time(call) for call in calls] for _ in range(ROUNDS)]
    return np.min(rounds, axis=0)


def print_header(title, *columns):
    """Starts a Markdown table."""
    print(f"\n## {title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns), flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_environment():
    print(", ".join(f"{name} {value}" for name, value in environment().items()))
