"""Hunts for wrong numbers: holds `infer` and every method against answers in high precision.

Usage: python tests/search.py [--minutes 10] [--first SEED] [--counting] [SEED ...]
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import sys
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import precise
from hostile_models import FIRST_COUNTING_SEED, make_case
from precise_algebra import UndecidedError

import gradmethods as gm

METHODS = (gm.Auto, gm.Perturbation, gm.BackBP, gm.Cholesky, gm.Symmlq)
ON_THE_FULL_SYSTEM = {
    f"{method.__name__} in full": functools.partial(method, system="full")
    for method in (gm.Cholesky, gm.Symmlq)
}
SLACK = 10  # the contract allows a gradient's error to be this multiple of `tol`
FLOOR = 1e-11  # or this much of ‖μ·g‖ times the size of θ
OBJECTIVE_MARGIN = 0.01  # more than marginals that are slightly off the polytope can gain


@dataclass
class Findings:
    faults: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    """What raised a clear error, which is no wrong number."""
    checked: list = field(default_factory=list)


def examine(seed, **changes):
    case = dataclasses.replace(make_case(seed), **changes)
    findings = Findings()
    try:
        solution = case.solve()
    except gm.ConvergenceError:
        findings.refusals.append("infer")
        return findings
    entries = entries_of_part(case)
    part = SimpleNamespace(model=case.model, marginals=solution.marginals[entries])
    if case.rho is not None:
        part.messages = solution.messages[: case.model.graph.message_size]
    check_log_partition(case, solution, findings)

    g = case.loss_gradient(part.marginals, np.random.default_rng(seed))
    truth = nearby_truth(case, part, g)
    if truth is None:
        findings.refusals.append("the oracle")
        return findings
    if abs(truth.curvature) < precise.FLAT:
        findings.checked.append("flat maximum")  # no one point is the answer
        return findings
    check_marginals(case, part, truth, findings)
    if not findings.faults:
        check_gradients(case, solution, g, truth, findings)
    return findings


def nearby_truth(case, part, g):
    """None where Newton's method finds nothing, or strays to a saddle or to a lower maximum."""
    rho, totals = case.weights(case.model.graph)
    for sweeps in (0, 100):
        with contextlib.suppress(UndecidedError):
            truth = precise.find_truth(part, g, rho, sweeps, totals)
            if np.abs(part.marginals - truth.marginals).max() <= case.inference_tol:
                return truth
            if truth.curvature > 0 and not is_lower(case.model, truth, part, rho, totals):
                return truth
    return None


def is_lower(model, first, second, rho, totals):
    """Whether the objective is clearly lower at the marginals of `first` than at `second`'s."""
    theta = precise.softened(model, precise.weight_of_zeros(rho, totals))
    softened = gm.Model(model.graph, theta.astype(float))
    at_first = precise.objective(softened, first.marginals, rho, totals)
    at_second = precise.objective(softened, second.marginals, rho, totals)
    return at_first < at_second - OBJECTIVE_MARGIN


def entries_of_part(case):
    """Where the entries of the hostile part lie in the whole model."""
    part = case.model.graph
    tables = case.whole.graph.node_size + np.arange(part.size - part.node_size)
    return np.append(np.arange(part.node_size), tables)


def check_log_partition(case, solution, findings):
    graph = case.whole.graph
    # Offsets of whole blocks are set aside, since they would magnify the marginals' rounding.
    theta = case.whole.theta.copy()
    offset = 0.0
    for block in precise.blocks_of(graph):
        offset += theta[block].max()
        theta[block] -= theta[block].max()
    value = offset + precise.objective(
        gm.Model(graph, theta), solution.marginals, *case.weights(graph)
    )
    # The objective is off the polytope to first order, with multipliers of up to about 100.
    allowed = 100 * max(solution.error, 1e-11) + 1e-14 * abs(offset)
    findings.checked.append("log_partition")
    log_partition = solution.log_partition / case.scale
    if not abs(log_partition - value) <= allowed:
        findings.faults.append(f"log Z is {log_partition:.12g}, the objective {value:.12g}")


def check_marginals(case, part, truth, findings):
    error = np.abs(part.marginals - truth.marginals).max()
    findings.checked.append("infer")
    if truth.curvature < 0:
        findings.faults.append(f"infer stopped on a saddle, of curvature {truth.curvature:.1e}")
    elif error > case.inference_tol:
        findings.faults.append(f"a marginal is off by {error:.1e} at tol={case.inference_tol:g}")


def check_gradients(case, solution, g, truth, findings):
    entries = entries_of_part(case)
    whole_g = np.zeros(case.whole.graph.size)
    whole_g[entries] = g
    right = np.zeros(len(whole_g))
    right[entries] = truth.gradient / case.scale
    size = np.linalg.norm(right)
    has_mass = (truth.marginals > 1e-16) & (np.abs(case.model.theta) < precise.MASK_DEPTH)
    magnitude = np.abs(case.scale * case.model.theta[has_mass]).max(initial=1.0)
    floor = FLOOR * magnitude * np.linalg.norm(solution.marginals * whole_g)
    methods = {method.__name__: method for method in METHODS}
    if case.numbers:
        methods |= ON_THE_FULL_SYSTEM
    for name, method in methods.items():
        try:
            gradient = method(case.method_tol).gradient(solution, whole_g)
        except gm.NotApplicableError:
            continue
        except gm.ConvergenceError:
            findings.refusals.append(name)
            continue
        findings.checked.append(name)
        error = np.linalg.norm(gradient.values - right)
        if not error <= max(SLACK * case.method_tol * size, floor, precise.MASSLESS):
            findings.faults.append(
                f"{name}({case.method_tol:g}) is off by {error / size:.1e}, "
                f"and estimates {gradient.error_estimate:.1e}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="examine only these")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--refusals", action="store_true", help="list what raised, too")
    parser.add_argument("--counting", action="store_true", help="go through the seeds of Counting")
    options = parser.parse_args()
    first = options.first + (FIRST_COUNTING_SEED if options.counting else 0)

    deadline = time.monotonic() + 60 * options.minutes
    checked = collections.Counter()
    refused = collections.Counter()
    models = 0
    faults = 0
    for seed in options.seeds or itertools.count(first):
        if time.monotonic() > deadline:
            break
        findings = examine(seed)
        models += 1
        faults += len(findings.faults)
        checked.update(findings.checked)
        refused.update(findings.refusals)
        lines = findings.faults
        if options.refusals and findings.refusals:
            lines = [*lines, f"refused by {', '.join(findings.refusals)}"]
        for line in lines:
            case = make_case(seed)
            entropy = f"rho={case.rho}"
            if case.numbers:
                entropy += f", {case.numbers.style}, scale={case.scale:g}"
            print(f"seed {seed}, {case.family}, {entropy}, {case.loss}: {line}", flush=True)
    print(f"{models} models, {faults} wrong numbers")
    print(f"checked: {dict(checked)}")
    print(f"raised: {dict(refused)}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
