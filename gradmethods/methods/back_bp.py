"""Back belief propagation: reverse-mode differentiation of the message updates, iterated at the fixed point.

Forwards, a cavity is n_{α,i} = log μ_i − m_{α→i}, a belief is log μ_i = θ_i + Σ ρ_α m_{α→i}, and the derivative of
m_{α→i}(a) by n_{α,j}(b) is μ_α(x_j = b | x_i = a). Writing a bar for dL/d·, the reverse of each is

    m̄_{α→i} = ρ_α b̄_i − n̄_{α,i}        b̄_i = seed_i + Σ_α n̄_{α,i}
    n̄_{α,j}(b) = seed_{α,j}(b) + Σ_{i≠j} Σ_a μ_α(b | a) m̄_{α→i}(a)

with the seeds μ·(g − E[g]). Then dL/dθ_i = b̄_i, and ρ_α dL/dθ_α = seed_α + Σ_i μ_α(· | x_i) m̄_{α→i}.
The conditionals come from the marginals, so there is no tape.
"""

import math
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import Floats, frozen, require_count
from gradmethods.compiled import simd
from gradmethods.compiled.jit import inline, kernel
from gradmethods.compiled.simd import Vector, Width, load, store
from gradmethods.compiled.threads import run_spans, spans
from gradmethods.compiled.vector_math import contract
from gradmethods.inference.base import Solution
from gradmethods.inference.progress import Progress, Verdict
from gradmethods.inference.reweighted import ReweightedSolution
from gradmethods.inference.sweeps import default_patience
from gradmethods.linalg.vectors import norm
from gradmethods.methods.base import Accuracy, Gradient, GradientMethod, Work, require_messages, support_of
from gradmethods.model.graph import Layout
from gradmethods.model.moments import covariance_with, marginalise, sum_onto_variables, tilt_tables
from gradmethods.model.schedule import PREFETCH_DISTANCE, Steps, schedule
from gradmethods.model.tables import fold, messages_of, outer, slot_entries, slots_of, table_of

_TINY = 1e-290
_RESCUE_DAMPING = 0.5


@dataclass(frozen=True)
class BackBP(GradientMethod):
    """The adjoint of message passing (Eaton and Ghahramani, 2009), under Bethe or tree-reweighted entropies.

    Usually the fastest method. It converges as fast as message passing does, so it raises `ConvergenceError`
    where that is unstable or too slow: there, use `Cholesky` or `Symmlq`.
    """

    max_iterations: int = 20_000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("max_iterations", self.max_iterations)

    def compute(self, solution: Solution, g: Floats) -> Gradient:
        solution = require_messages(self, solution)
        graph = solution.model.graph
        seeds, scale = covariance_with(graph, solution.marginals, support_of(solution, g))
        accuracy, sweeps = Accuracy(self.tol, scale), 0
        for damping in (0.0, _RESCUE_DAMPING):
            adjoint, progress = _Adjoint(solution, seeds), Progress(4 * default_patience(graph))
            # The gradient's norm is not known until the end: start from the seeds', and check.
            size = unit = norm(seeds) or 1.0
            while True:
                verdict = Verdict.RUNNING
                while verdict is Verdict.RUNNING and sweeps < self.max_iterations:
                    verdict = progress.record(adjoint.sweep(damping) / unit, accuracy.target(size) / unit)
                    sweeps += 1
                values, size, sensitivity = adjoint.gradient()
                error = progress.error * unit
                if accuracy.allows(error, size):
                    algorithm = "damped sweeps" if damping else "sweeps"
                    return Gradient(values, accuracy.relative(error, size), Work(sweeps=sweeps), algorithm, sensitivity)
                if verdict is not Verdict.CONVERGED or not size < math.inf:
                    break
            if verdict is not Verdict.STALLED:
                break
        remedy = (
            "raise max_iterations"
            if verdict is Verdict.RUNNING
            else ("message passing is unstable or too slow at this solution, or it is no maximum; use Cholesky")
        )
        raise accuracy.failure(self, progress.residual * unit, min(unit, size), remedy)


class _Adjoint:
    def __init__(self, solution: ReweightedSolution, seeds: Floats) -> None:
        graph = self._graph = solution.model.graph
        self._marginals, self._rho, self._seeds = solution.marginals, solution.counting.factors, seeds
        self._beliefs = seeds[: graph.node_size].copy()
        if len(seeds) > graph.node_size:
            self._slot_seeds = marginalise(graph, seeds)
            self._cavities = self._slot_seeds.copy()
            self._beliefs += sum_onto_variables(graph, self._cavities, frozen(np.ones(graph.n_factors)))
        else:
            self._slot_seeds, self._cavities = np.empty(0), np.zeros(graph.message_size)
        self._state = self._marginals, self._rho, self._beliefs, self._cavities

    def sweep(self, damping: float) -> float:
        """Returns the 2-norm of the undamped changes."""
        graph, arguments = self._graph, (*self._state, self._slot_seeds, 1 - damping)
        if graph.lanes:
            squares = schedule(graph).sweep(_sweep_pairwise, *arguments, graph.node_size, graph.lanes)
        else:
            squares = schedule(graph).sweep(_sweep, *arguments, graph.layout)
        return math.sqrt(sum(squares))

    def gradient(self) -> tuple[Floats, float, float]:
        """dL/dθ, its norm, and how much larger than that the terms were that it was summed from."""
        graph = self._graph
        values, weights = np.empty(graph.size), np.empty(graph.message_size)
        parts = spans(graph.n_factors, graph.size)
        if graph.lanes:
            squares = run_spans(_weigh_pairwise, parts, *self._state, weights, graph.layout, graph.lanes)
        else:
            squares = run_spans(_weigh, parts, *self._state, weights, graph.layout)
        values[: graph.node_size] = self._beliefs
        table_squares = tilt_tables(graph, self._marginals, weights, self._seeds, self._rho, values)
        size = math.hypot(math.sqrt(table_squares), norm(self._beliefs))
        return values, size, size and math.sqrt(sum(squares)) / size


@inline
def _slot_weights(
    layout: Layout,
    factor: int,
    marginals: Floats,
    rho: float,
    beliefs: Floats,
    cavities: Floats,
    weights: Floats,
) -> float:
    """m̄ / μ_i for each slot, less Σ m̄: the reverse of normalising a message. Returns Σ m̄²."""
    first, _ = messages_of(layout, factor)
    squares = 0.0
    for slot in slots_of(layout, factor):
        message, node, states = slot_entries(layout, slot)
        total = 0.0
        for a in range(states):
            bar = rho * beliefs[node + a] - cavities[message + a]
            weights[message - first + a] = bar / marginals[node + a] if marginals[node + a] > _TINY else 0.0
            total, squares = total + bar, squares + bar * bar
        for a in range(states):
            weights[message - first + a] -= total
    return squares


@kernel
def _sweep(
    start: int,
    stop: int,
    steps: Steps,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    seeds: Floats,
    pace: float,
    layout: Layout,
) -> float:
    table, squares = np.empty(layout.largest_table), 0.0
    weights, sums, masses = np.empty((3, layout.widest_factor))
    for factor in steps[start:stop, 0]:
        _slot_weights(layout, factor, marginals, rho[factor], beliefs, cavities, weights)
        first, size = table_of(layout, factor)
        outer(layout, factor, weights, table, False)
        for entry in range(size):
            table[entry] *= marginals[first + entry]
        fold(layout, factor, table, sums, False)
        for entry in range(size):
            table[entry] = marginals[first + entry]
        fold(layout, factor, table, masses, False)
        origin, _ = messages_of(layout, factor)
        for slot in slots_of(layout, factor):
            message, node, states = slot_entries(layout, slot)
            for at in range(message, message + states):
                # The sum ran over every slot, so take this slot's own term out again.
                new = sums[at - origin] - masses[at - origin] * weights[at - origin]
                change = new + (seeds[at] if len(seeds) else 0.0) - cavities[at]
                cavities[at] += pace * change
                beliefs[node + at - message] += pace * change
                squares += change * change
    return squares


@kernel
def _weigh(
    start: int,
    stop: int,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    weights: Floats,
    layout: Layout,
) -> float:
    squares = 0.0
    for factor in range(start, stop):
        first, count = messages_of(layout, factor)
        squares += _slot_weights(layout, factor, marginals, rho[factor], beliefs, cavities, weights[first:])
        for at in range(first, first + count):
            weights[at] /= rho[factor]
    return squares


@inline
def _vector_weights(bar: Vector, marginal: Vector) -> Vector:
    return bar / simd.maximum(marginal, _TINY) - simd.total(bar)


@kernel
def _sweep_pairwise(
    start: int,
    stop: int,
    steps: Steps,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    seeds: Floats,
    pace: float,
    first_table: int,
    lanes: Width,
) -> float:
    states, squares = len(lanes), simd.fill(0.0, lanes)
    for step in range(np.uint64(start), np.uint64(stop)):
        if states > 2:
            ahead = steps[min(step + np.uint64(PREFETCH_DISTANCE), np.uint64(stop - 1)), 0]
            simd.prefetch_table(marginals, first_table + ahead * states * states, lanes)
        edge, i, j = steps[step, 0], steps[step, 1] * states, steps[step, 2] * states
        at_i, at_j, weight = 2 * edge * states, (2 * edge + 1) * states, rho[np.uint64(edge)]
        belief_i, belief_j = load(beliefs, i, lanes), load(beliefs, j, lanes)
        old_i, old_j = load(cavities, at_i, lanes), load(cavities, at_j, lanes)
        from_i = _vector_weights(belief_i * weight - old_i, load(marginals, i, lanes))
        from_j = _vector_weights(belief_j * weight - old_j, load(marginals, j, lanes))
        new_i, new_j = contract(marginals, first_table + edge * states * states, from_i, from_j, lanes)
        if len(seeds):
            new_i, new_j = new_i + load(seeds, at_i, lanes), new_j + load(seeds, at_j, lanes)
        change_i, change_j = new_i - old_i, new_j - old_j
        store(cavities, at_i, change_i * pace + old_i)
        store(cavities, at_j, change_j * pace + old_j)
        store(beliefs, i, change_i * pace + belief_i)
        store(beliefs, j, change_j * pace + belief_j)
        squares += change_i * change_i + change_j * change_j
    total: float = simd.total(squares)
    return total


@kernel
def _weigh_pairwise(
    start: int,
    stop: int,
    marginals: Floats,
    rho: Floats,
    beliefs: Floats,
    cavities: Floats,
    weights: Floats,
    layout: Layout,
    lanes: Width,
) -> float:
    states, squares = len(lanes), simd.fill(0.0, lanes)
    for slot in range(np.uint64(2 * start), np.uint64(2 * stop)):
        node, weight = layout.slot_variable[slot] * states, rho[slot >> np.uint64(1)]
        bar = load(beliefs, node, lanes) * weight - load(cavities, slot * np.uint64(states), lanes)
        store(
            weights,
            slot * np.uint64(states),
            _vector_weights(bar, load(marginals, node, lanes)) * (1 / weight),
        )
        squares += bar * bar
    total: float = simd.total(squares)
    return total
