"""Marginals and gradients in 360-digit arithmetic. It shares no code with the package's solvers.

Newton's method polishes a fixed point x = T(x, θ) of the parallel updates, and the sign of the
objective's Hessian there says whether it is a maximum. All logs are measured from state 0.
"""

import itertools
import math
from dataclasses import dataclass

import gmpy2
import numpy as np
from precise_algebra import (
    UndecidedError,
    along,
    exact,
    factorise,
    inverse,
    log,
    smallest_pivot,
    softmax,
    summed_onto,
)

BITS = 1200  # 360 digits, which hold the soft zeros, of 1e-260 under ρ = ½, beside entries of 1
MASK_DEPTH = 1e3  # anything this far below the top of its block is meant as a hard zero
SOFT_ZERO = -300  # and takes this log-weight; a loop can give its states the fourth root of that
SETTLED = 1e-25  # a Newton step this short leaves an error that float64 cannot see
FLAT = 1e-20  # a curvature this small comes only from the soft zeros
MASSLESS = 1e-25  # a state below this is on the boundary, and is no direction of the Hessian
MOST_BITS = 8 * BITS  # for counting numbers far apart, whose soft zeros are deeper still
MAX_STEPS = 80  # of Newton's method; more would decide a few more cases, and slow the search
LONGEST_MOVE = 0.1  # of a marginal in one step, to stay where the linearisation holds


@dataclass
class Truth:
    marginals: np.ndarray
    gradient: np.ndarray
    curvature: float
    """The smallest pivot of the negative Hessian: positive at a strict maximum."""


def find_truth(solution, g, rho, sweeps=0, totals=None):
    """The fixed point next to `solution`, and dL/dθ there. `rho` is None for mean field.

    `totals` has c_i + Σ ρ_α for each variable, and is 1 by default.
    `sweeps` damped updates come first, which bring vanished states to the depth of the soft zeros.
    """
    graph = solution.model.graph
    largest = np.abs(g).max(initial=1.0)
    bits = BITS
    if totals is not None:
        spread = weight_of_zeros(rho, totals) / min(rho.min(), totals.min())
        bits = min(int(BITS * spread), MOST_BITS)
    # Converting a float to high precision can set the overflow flag, though nothing overflows.
    with gmpy2.context(precision=bits + int(math.log2(largest))), np.errstate(over="ignore"):
        updates = MeanFieldUpdates(graph) if rho is None else MessageUpdates(graph, rho, totals)
        theta = softened(solution.model, weight_of_zeros(rho, totals))
        x = updates.start(solution)
        for _ in range(sweeps):
            x = (x + updates.apply(x, theta)) / 2
        x, solve = polish(updates, x, theta)

        def marginals_at(moved):
            return updates.marginals(x + solve(updates.apply(x, moved) - x), moved)

        # dμ/dθ is symmetric, so dL/dθ is the derivative along g.
        step = gmpy2.mpfr("1e-50") / largest
        marginals = marginals_at(theta)
        gradient = (marginals_at(theta + step * exact(g)) - marginals) / step
        curvature = smallest_pivot(updates.negative_hessian(marginals, theta))
    return Truth(marginals.astype(float), gradient.astype(float), float(curvature))


def objective(model, marginals, rho, totals=None):
    """θ·μ + H(μ) at the given marginals. `rho` is None for mean field."""
    graph = model.graph
    rho = np.zeros(graph.n_factors) if rho is None else rho
    variables = np.ones(graph.n_variables) if totals is None else totals.copy()
    for weight, scope in zip(rho, graph.scopes, strict=True):
        variables[list(scope)] -= weight
    terms = []
    for count, block in zip([*variables, *rho], blocks_of(graph), strict=True):
        possible = block[marginals[block] > 0]
        masses = marginals[possible]
        terms.extend(masses * (model.theta[possible] - count * np.log(masses)))
    return math.fsum(terms)


def blocks_of(graph):
    """The indices of each variable's entries, and then of each factor's table."""
    indices = np.arange(graph.size)
    nodes = [graph.variable_view(indices, i) for i in range(graph.n_variables)]
    return nodes + [graph.factor_view(indices, f) for f in range(graph.n_factors)]


def weight_of_zeros(rho, totals):
    """A soft zero must be deeper in proportion to the entropy that pulls against it."""
    return 1.0 if totals is None else max(1.0, rho.max(), totals.max())


def softened(model, weight=1.0):
    theta = exact(model.theta)
    for block in blocks_of(model.graph):
        depths = theta[block] - theta[block].max()
        theta[block] = np.where(depths < -MASK_DEPTH, gmpy2.mpfr(SOFT_ZERO * weight), depths)
    return theta


def polish(updates, x, theta):
    for _ in range(MAX_STEPS):
        solve = factorise(np.eye(len(x), dtype=int) - updates.jacobian(x, theta))
        step = solve(updates.apply(x, theta) - x)
        if np.abs(step).max(initial=0) < SETTLED:
            return x + step, solve
        before = updates.marginals(x, theta)
        step = step / max(1, np.abs(step).max() / abs(SOFT_ZERO))
        while np.abs(updates.marginals(x + step, theta) - before).max() > LONGEST_MOVE:
            step = step / 4
        x = x + step
    raise UndecidedError


class Updates:
    """The unknowns are the log-odds of some variables, or slots, against their state 0."""

    def __init__(self, graph, owners):
        self.graph = graph
        self.scopes = graph.scopes
        blocks = blocks_of(graph)
        self.nodes = blocks[: graph.n_variables]
        self.tables = blocks[graph.n_variables :]
        stops = np.cumsum([0, *(graph.cardinalities[owner] - 1 for owner in owners)])
        self.places = [slice(start, stop) for start, stop in itertools.pairwise(stops)]
        self.size = stops[-1]

    def logs(self, x, index):
        return np.append(gmpy2.mpfr(0), x[self.places[index]])

    def statistics(self, marginals):
        """By variable: the states that count as directions, and their rows in the Hessian."""
        states = []
        for node in self.nodes:
            likeliest = marginals[node].argmax()
            with_mass = [state for state, at in enumerate(node) if marginals[at] > MASSLESS]
            states.append([state for state in with_mass if state != likeliest])
        stops = np.cumsum([0, *map(len, states)])
        return states, [np.arange(start, stop) for start, stop in itertools.pairwise(stops)]

    def node_curvatures(self, marginals, counts):
        """The part of the negative Hessian that comes from Σ c_i H(μ_i)."""
        states, rows = self.statistics(marginals)
        size = sum(map(len, rows))
        hessian = exact(np.zeros((size, size)))
        for node, own_states, own_rows, count in zip(self.nodes, states, rows, counts, strict=True):
            masses = marginals[node][own_states]
            curvature = np.diag(1 / masses) + 1 / (1 - masses.sum())
            hessian[np.ix_(own_rows, own_rows)] = count * curvature
        return hessian


class MessageUpdates(Updates):
    """Belief propagation with the weights ρ and the totals ĉ. The unknowns are the messages."""

    def __init__(self, graph, rho, totals=None):
        self.rho = exact(rho)
        self.totals = exact(np.ones(graph.n_variables) if totals is None else totals)
        self.slots = []  # (factor, axis, variable) for each message
        self.of_factor = [[] for _ in range(graph.n_factors)]
        self.of_variable = [[] for _ in range(graph.n_variables)]
        for f, scope in enumerate(graph.scopes):
            for axis, i in enumerate(scope):
                self.of_factor[f].append(len(self.slots))
                self.of_variable[i].append(len(self.slots))
                self.slots.append((f, axis, i))
        super().__init__(graph, [i for _, _, i in self.slots])

    def start(self, solution):
        """The solution's own messages, which only choose the branch."""
        stops = np.cumsum([self.graph.cardinalities[i] for _, _, i in self.slots])
        messages = np.split(solution.messages, stops[:-1])
        odds = []
        for message, (_, _, i) in zip(messages, self.slots, strict=True):
            masses = solution.marginals[self.nodes[i]]
            message = np.clip(message - message[masses.argmax()], SOFT_ZERO, -SOFT_ZERO)
            message[masses == 0] = SOFT_ZERO
            odds.extend(message[1:] - message[0])
        return exact(odds)

    def beliefs(self, x, theta):
        logs = [theta[node] for node in self.nodes]
        for s, (f, _, i) in enumerate(self.slots):
            logs[i] = logs[i] + self.rho[f] * self.logs(x, s)
        return [each / total for each, total in zip(logs, self.totals, strict=True)]

    def marginals(self, x, theta):
        beliefs = self.beliefs(x, theta)
        blocks = [softmax(belief) for belief in beliefs]
        for f, scope in enumerate(self.scopes):
            logs = theta[self.tables[f]] / self.rho[f]
            for axis, s in enumerate(self.of_factor[f]):
                logs = logs + along(beliefs[scope[axis]] - self.logs(x, s), axis, len(scope))
            blocks.append(softmax(logs).ravel())
        return np.concatenate(blocks)

    def apply(self, x, theta):
        marginals = self.marginals(x, theta)
        new = x.copy()
        for s, (f, axis, i) in enumerate(self.slots):
            rise = log(summed_onto(marginals[self.tables[f]], axis) / marginals[self.nodes[i]])
            new[self.places[s]] += rise[1:] - rise[0]
        return new

    def jacobian(self, x, theta):
        marginals = self.marginals(x, theta)
        jacobian = np.zeros((self.size, self.size), object)
        for f, slots in enumerate(self.of_factor):
            for (axis, s), (other_axis, other) in itertools.permutations(enumerate(slots), 2):
                joint = summed_onto(marginals[self.tables[f]], axis, other_axis)
                conditional = joint / joint.sum(axis=1, keepdims=True)
                by_cavity = (conditional[1:] - conditional[0])[:, 1:]
                variable = self.slots[other][2]
                for source in self.of_variable[variable]:
                    weight = self.rho[self.slots[source][0]] / self.totals[variable]
                    if source == other:
                        weight = weight - 1  # a cavity leaves out the factor's own message
                    jacobian[self.places[s], self.places[source]] += weight * by_cavity
        return jacobian

    def negative_hessian(self, marginals, _theta):
        sums = [sum(self.rho[self.slots[s][0]] for s in slots) for slots in self.of_variable]
        hessian = self.node_curvatures(marginals, self.totals - sums)
        states, rows = self.statistics(marginals)
        for f, scope in enumerate(self.scopes):
            table = marginals[self.tables[f]]
            grid = np.indices(table.shape).reshape(len(scope), -1)
            indicators = [grid[axis] == a for axis, i in enumerate(scope) for a in states[i]]
            if not indicators:
                continue
            indicators = np.array(indicators, int).astype(object)
            means = indicators @ table.ravel()
            covariance = (indicators * table.ravel()) @ indicators.T - np.outer(means, means)
            own_rows = np.concatenate([rows[i] for i in scope])
            hessian[np.ix_(own_rows, own_rows)] += self.rho[f] * inverse(covariance)
        return hessian


class MeanFieldUpdates(Updates):
    """Mean field. The unknowns are the beliefs."""

    def __init__(self, graph):
        super().__init__(graph, range(graph.n_variables))

    def start(self, solution):
        logs = [np.log(np.maximum(solution.marginals[node], 1e-308)) for node in self.nodes]
        return exact(np.concatenate([each[1:] - each[0] for each in logs]))

    def marginals(self, x, _theta):
        beliefs = [softmax(self.logs(x, i)) for i in range(len(self.nodes))]
        products = [
            math.prod(along(beliefs[i], axis, len(scope)) for axis, i in enumerate(scope)).ravel()
            for scope in self.scopes
        ]
        return np.concatenate(beliefs + products)

    def expected(self, marginals, theta, f, *axes):
        """E[θ_α | the variables on `axes`]."""
        table = marginals[self.tables[f]]
        return summed_onto(table * theta[self.tables[f]], *axes) / summed_onto(table, *axes)

    def apply(self, x, theta):
        marginals = self.marginals(x, theta)
        fields = [theta[node] for node in self.nodes]
        for f, scope in enumerate(self.scopes):
            for axis, i in enumerate(scope):
                fields[i] = fields[i] + self.expected(marginals, theta, f, axis)
        return np.concatenate([field[1:] - field[0] for field in fields])

    def interactions(self, marginals, theta):
        for f, scope in enumerate(self.scopes):
            for (axis, i), (other_axis, j) in itertools.permutations(enumerate(scope), 2):
                yield i, j, self.expected(marginals, theta, f, axis, other_axis)

    def jacobian(self, x, theta):
        marginals = self.marginals(x, theta)
        jacobian = np.zeros((self.size, self.size), object)
        for i, j, table in self.interactions(marginals, theta):
            belief = marginals[self.nodes[j]]
            covariance = np.diag(belief) - np.outer(belief, belief)
            jacobian[self.places[i], self.places[j]] += ((table[1:] - table[0]) @ covariance)[:, 1:]
        return jacobian

    def negative_hessian(self, marginals, theta):
        hessian = self.node_curvatures(marginals, [1] * len(self.nodes))
        states, rows = self.statistics(marginals)
        for i, j, table in self.interactions(marginals, theta):
            table = table - table[marginals[self.nodes[i]].argmax()]
            table = table - table[:, [marginals[self.nodes[j]].argmax()]]
            hessian[np.ix_(rows[i], rows[j])] -= table[np.ix_(states[i], states[j])]
        return hessian
