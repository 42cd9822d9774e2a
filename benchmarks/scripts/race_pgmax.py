"""Races gradmethods against PGMax from θ to gradient, at a relative error of at most 1e-6.

PGMax gets the fewest iterations that reach that error, and each of our methods the loosest `tol`
that does. The two sides take turns, so that both see the same machine.

Usage: python race_pgmax.py [CASE ...]
"""

import functools
import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
from common import (
    ROUNDS,
    TOLERANCES,
    TURN_SECONDS,
    best_time,
    node_loss,
    print_environment,
    print_header,
    print_row,
    relative_error,
    theta_to_gradient,
)

import gradmethods as gm
from gradmethods.report.text import duration, scientific

TARGET = 1e-6
PEER = ("pgmax==0.6.1", "jax==0.6.2")  # the newest JAX on which this PGMax runs unchanged
HERE = Path(__file__).parent
METHODS = (gm.BackBP, gm.Perturbation, gm.Symmlq)

# The reference is so much more accurate than the target that its own error does not count.
REFERENCE_SOLUTION_TOL = 1e-12
REFERENCE_TOL = 1e-10
REFERENCE_AGREEMENT = TARGET / 100


def mixed_cardinalities(size=128):
    """A grid whose variables have from 2 to 8 states."""
    states = np.random.default_rng(0).integers(2, 9, size**2)
    return gm.FactorGraph(states, gm.FactorGraph.grid(size, size, 2).scopes)


def plaquettes(size=128):
    """A binary grid with a factor on each square of four neighbours."""
    index = np.arange(size**2).reshape(size, size)
    corners = [index[:-1, :-1], index[:-1, 1:], index[1:, :-1], index[1:, 1:]]
    return gm.FactorGraph(np.full(index.size, 2), np.stack(corners, axis=-1).reshape(-1, 4))


def random_higher_order():
    return gm.random_factor_graph(20_000, 20_000, max_states=4, max_arity=3)


CASES = {
    "32x32x5": lambda: gm.FactorGraph.grid(32, 32, 5),
    "128x128x2": lambda: gm.FactorGraph.grid(128, 128, 2),
    "128x128x5": lambda: gm.FactorGraph.grid(128, 128, 5),
    "512x512x5": lambda: gm.FactorGraph.grid(512, 512, 5),
    "64x64x21": lambda: gm.FactorGraph.grid(64, 64, 21),
    "24x24x64": lambda: gm.FactorGraph.grid(24, 24, 64),
    "64x64x21-potts": lambda: gm.FactorGraph.grid(64, 64, 21, gm.Potts()),
    "24x24x64-potts": lambda: gm.FactorGraph.grid(24, 24, 64, gm.Potts()),
    "mixed-cardinalities": mixed_cardinalities,
    "plaquettes": plaquettes,
    "random-higher-order": random_higher_order,
}


def peer_python():
    """The interpreter of an environment with PGMax, which is made on first use."""
    home = HERE.parents[1] / ".venv-pgmax"
    python = home / "bin" / "python"
    if not python.exists():
        venv.create(home, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", *PEER]
    subprocess.run(install, check=True, stdout=sys.stderr)
    return python


def confirmed_reference(model, g):
    """The gradient, from one method and confirmed by another."""
    solution = gm.infer(model, tol=REFERENCE_SOLUTION_TOL)
    reference = gm.Symmlq(REFERENCE_TOL).gradient(solution, g).values
    confirmation = gm.BackBP(REFERENCE_TOL).gradient(solution, g).values
    if relative_error(confirmation, reference) > REFERENCE_AGREEMENT:
        raise RuntimeError("two independent methods disagree on the reference")
    return reference


def save_case(path, model, g, reference):
    """Writes what `pgmax_side.py` reads. PGMax has only dense tables, so it is given those."""
    dense = model.dense()
    graph = dense.graph
    statistics = model.graph.expand(np.arange(1, model.graph.size + 1)).astype(int)
    np.savez(
        path,
        cardinalities=graph.cardinalities,
        table_start=graph.layout.table_start,
        slot_start=graph.layout.slot_start,
        slot_variable=graph.layout.slot_variable,
        theta=dense.theta,
        statistics=statistics,  # of each dense entry, counted from 1; it is 0 beyond a band
        g=g[: graph.node_size],
        reference=reference,
        target=TARGET,
    )


def peer_turn(peer):
    """PGMax's best time in one turn."""
    times = []
    while sum(times) < TURN_SECONDS:
        print(file=peer.stdin, flush=True)
        times.append(float(peer.stdout.readline()))
    return min(times)


def race(name, python, scratch):
    model = gm.random_model(CASES[name]())
    g = node_loss(model.graph)
    reference = confirmed_reference(model, g)
    gradient_by = functools.partial(theta_to_gradient, model.graph, model.theta, g)

    def error_of(method):
        return relative_error(gradient_by(method), reference)

    def loosest(kind):
        return next(method for method in map(kind, TOLERANCES) if error_of(method) <= TARGET)

    methods = [*map(loosest, METHODS), gm.Auto(TARGET)]
    case_file = scratch / "case.npz"
    save_case(case_file, model, g, reference)

    command = [python, HERE / "pgmax_side.py", case_file]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer:
        settings = json.loads(peer.stdout.readline())
        peer_times = []
        our_times = []
        for _ in range(ROUNDS):
            peer_times.append(peer_turn(peer))
            our_times.append([best_time(functools.partial(gradient_by, each)) for each in methods])

    peer_seconds = min(peer_times)
    label = f"PGMax, {settings['iterations']} iterations"
    print_row(name, label, scientific(settings["error"]), duration(peer_seconds), "1")
    for method, seconds in zip(methods, np.min(our_times, axis=0), strict=True):
        label = f"{type(method).__name__}({method.tol:g})"
        speed_up = f"{peer_seconds / seconds:.1f}"
        print_row("", label, scientific(error_of(method)), duration(seconds), speed_up)


if __name__ == "__main__":
    interpreter = peer_python()
    print_environment()
    print_header("Against PGMax", "case", "contender", "error", "time", "speed-up")
    with tempfile.TemporaryDirectory() as folder:
        for case in sys.argv[1:] or CASES:
            race(case, interpreter, Path(folder))
