"""PGMax's half of the race. It runs in an environment of its own, and never imports gradmethods.

It prints one line of JSON once it has found its best settings. Then, for each line on its standard
input, it computes the gradient again and prints the seconds that this took.

Usage: python pgmax_side.py CASE.npz
"""

import json
import math
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup

jax.config.update("jax_enable_x64", True)

FIRST_GUESS = 12
"""Where the search for the fewest iterations starts. A poor guess only costs more compiling."""

MAX_ITERATIONS = 200
"""Where the search ends if the target is never reached."""


def build(case):
    """PGMax's variables and inferer, and where each of its log-potentials is in the flat layout."""
    states = case["cardinalities"]
    is_uniform = states.min() == states.max()
    num_states = int(states[0]) if is_uniform else states
    variables = vgroup.NDVarArray(num_states=num_states, shape=(len(states),))
    names = variables[:]

    scopes = np.split(case["slot_variable"], case["slot_start"][1:-1])
    factors_by_shape = {}
    for factor, scope in enumerate(scopes):
        factors_by_shape.setdefault(tuple(states[scope]), []).append(factor)

    graph = fgraph.FactorGraph(variable_groups=variables)
    entries = []
    for shape, factors in factors_by_shape.items():
        members = [[names[variable] for variable in scopes[factor]] for factor in factors]
        size = math.prod(shape)
        configurations = np.array(list(np.ndindex(shape)))
        log_potentials = np.zeros((len(factors), size))
        graph.add_factors(fgroup.EnumFactorGroup(members, configurations, log_potentials))
        starts = case["table_start"][factors]
        entries.append((starts[:, None] + np.arange(size)).ravel())
    return variables, infer.build_inferer(graph.bp_state, backend="bp"), np.concatenate(entries)


def fewest_iterations(error_after, target):
    """The fewest iterations that reach the target, and their error.

    The error falls geometrically, so each try predicts the answer.
    """
    errors = {0: 1.0}
    iterations = FIRST_GUESS
    while iterations not in errors:
        errors[iterations] = error_after(iterations)
        too_few = max(count for count, error in errors.items() if error > target)
        passing = [count for count, error in errors.items() if error <= target]
        enough = min(passing, default=MAX_ITERATIONS)
        if enough - too_few > 1:
            predicted = math.ceil(iterations * math.log(target) / math.log(errors[iterations]))
            iterations = min(max(predicted, too_few + 1), enough - 1)
        else:
            iterations = enough
    return iterations, errors[iterations]


def main():
    case = dict(np.load(sys.argv[1]))
    variables, inferer, entries = build(case)
    states = case["cardinalities"]
    node_size = case["table_start"][0]
    # PGMax pads each variable's beliefs to the largest number of states.
    weights = np.zeros((len(states), states.max()))
    weights[np.arange(states.max()) < states[:, None]] = case["g"]
    arguments = (
        jnp.asarray(case["theta"][:node_size]),
        jnp.asarray(case["theta"][entries]),
        jnp.asarray(weights),
        inferer.init().ftov_msgs,
    )
    reference = case["reference"]
    statistics = np.concatenate([case["statistics"][:node_size], case["statistics"][entries]])

    def compile_gradient(iterations):
        def loss(evidence, potentials, weights, messages):
            start = infer.BPArrays(log_potentials=potentials, ftov_msgs=messages, evidence=evidence)
            end = inferer.run(start, num_iters=iterations, damping=0.0, temperature=1.0)
            return jnp.sum(weights * jax.nn.softmax(inferer.get_beliefs(end)[variables]))

        gradient = jax.jit(jax.grad(loss, argnums=(0, 1)))
        return lambda: jax.block_until_ready(gradient(*arguments))

    def error_after(iterations):
        by_entry = np.concatenate(compile_gradient(iterations)())
        gradient = np.bincount(statistics, by_entry)[1:]  # not timed
        return np.linalg.norm(gradient - reference) / np.linalg.norm(reference)

    iterations, error = fewest_iterations(error_after, float(case["target"]))
    run = compile_gradient(iterations)
    run()
    settings = {"iterations": iterations, "error": error, "jax": jax.__version__}
    print(json.dumps(settings), flush=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        run()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
