"""Seeded small models that are built to mislead a solver, each with an inference and a loss."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from hostile_numbers import Numbers, random_numbers

import gradmethods as gm

MASKS = (-np.inf, -1e4, -1e9, -1e12, float(np.finfo(np.float32).min))
LOSSES = ("everywhere", "nodes", "one entry", "log", "log of tables")
PACKED_GRID = 12  # the side of a grid that is large enough for sweeps in float32
FIRST_COUNTING_SEED = 100_000_000  # from here on, the inference is `Counting`


class Builder:
    """Collects variables and factors with their log-potentials."""

    def __init__(self, rng, states):
        self.rng = rng
        self.states = states
        self.unaries = []
        self.scopes = []
        self.tables = []

    def add_variables(self, fields):
        first = len(self.unaries)
        self.unaries.extend(np.array(field, float) for field in fields)
        return list(range(first, len(self.unaries)))

    def add_factor(self, scope, table):
        self.scopes.append(tuple(scope))
        self.tables.append(np.array(table, float))

    def add_random_grid(self, side, strength):
        variables = self.add_variables(self.rng.uniform(-1, 1, (side * side, self.states)))
        for i, j in gm.FactorGraph.grid(side, side, 2).scopes:
            self.add_factor((variables[i], variables[j]), self.random_table(2, strength))
        return variables

    def random_table(self, arity, strength):
        return self.rng.uniform(-strength, strength, (self.states,) * arity)

    def model(self):
        graph = gm.FactorGraph([len(unary) for unary in self.unaries], self.scopes)
        blocks = [block.ravel() for block in self.unaries + self.tables]
        return gm.Model(graph, np.concatenate(blocks))


def pick(rng, options):
    return options[rng.integers(len(options))]


def block_edges(rng):
    """A small loopy graph."""
    length = int(rng.integers(3, 8))
    shapes = [
        [(k, (k + 1) % length) for k in range(length)],
        gm.FactorGraph.grid(2, 2, 2).scopes,
        gm.FactorGraph.grid(2, 3, 2).scopes,
        gm.FactorGraph.grid(3, 3, 2).scopes,
        list(itertools.combinations(range(4), 2)),
        list(itertools.combinations(range(5), 2)),
        [(0, 1), (0, 1)],
    ]
    return pick(rng, shapes)


def critical_coupling(edges, states, rho):
    """The Potts reward at which the uniform solution turns unstable, or None if it never does."""
    size = np.max(edges) + 1
    adjacency = np.zeros((size, size))
    for i, j in edges:
        adjacency[i, j] += 1
        adjacency[j, i] += 1
    if rho is None:
        return states / np.linalg.eigvalsh(adjacency)[-1]

    def is_stable(correlation):
        laplacian = correlation * np.diag(adjacency.sum(axis=1)) - adjacency
        hessian = np.eye(size) + rho * correlation / (1 - correlation**2) * laplacian
        return np.linalg.eigvalsh(hessian)[0] > 0

    low = 0.0
    high = 0.999
    if is_stable(high):
        return None
    for _ in range(50):  # bisection, down to the rounding of float64
        middle = (low + high) / 2
        if is_stable(middle):
            low = middle
        else:
            high = middle
    return rho * math.log((1 + (states - 1) * low) / (1 - low))


def add_block(builder, edges, reward):
    """Potts terms in a weak field or none, perhaps beside an easy grid or linked to it."""
    rng = builder.rng
    size = np.max(edges) + 1
    shape = pick(rng, [(size, builder.states), (1, builder.states)])
    strength = pick(rng, [0, 0, 0, 1e-12, 1e-9, 1e-6, 1e-4, 1e-2, 0.3])
    field = strength * rng.uniform(-1, 1, shape)
    easy = builder.add_random_grid(3, 0.5) if rng.random() < 0.7 else []
    # Renaming each variable's states hides the block's structure and changes nothing else.
    if rng.random() < 0.4:
        names = [rng.permutation(builder.states) for _ in range(size)]
    else:
        names = [np.arange(builder.states)] * size
    fields = np.broadcast_to(field, (size, builder.states))
    block = builder.add_variables([own[name] for own, name in zip(fields, names, strict=True)])
    for i, j in edges:
        builder.add_factor((block[i], block[j]), reward * np.equal.outer(names[i], names[j]))
    link = pick(rng, [0, 1e-8, 1e-5, 1e-3, 0.1])
    if easy and link:
        for _ in range(2):
            builder.add_factor((pick(rng, easy), pick(rng, block)), builder.random_table(2, link))


def tied(builder, _rho):
    add_block(builder, block_edges(builder.rng), builder.rng.uniform(3, 26))


def unevenly_tied(builder, rho):
    """A ring whose links differ, some of them hard, and which may tie groups of states."""
    rng = builder.rng
    length = rng.integers(3, 13)
    groups = pick(rng, [np.arange(builder.states), np.minimum(np.arange(builder.states), 1)])
    shares = -np.log(np.bincount(groups)[groups])
    shape = pick(rng, [(length, builder.states), (1, builder.states)])
    strength = 10 ** rng.uniform(-7, -1)
    fields = np.broadcast_to(strength * rng.uniform(-1, 1, shape), (length, builder.states))
    ring = builder.add_variables(shares + fields)
    weakest = rng.uniform(3, 26)
    choices = [weakest, 25.0, 40.0]
    if rho is not None:  # mean field takes no hard links
        choices += [1e9, np.inf]
    others = pick(rng, choices) * rng.uniform(1, 1.5, length - 1)
    is_same_group = np.equal.outer(groups, groups)
    for k, penalty in enumerate([weakest, *others]):
        builder.add_factor((ring[k - 1], ring[k]), np.where(is_same_group, 0, -penalty))


def near_critical(builder, rho):
    edges = block_edges(builder.rng)
    reward = critical_coupling(edges, builder.states, rho)
    if reward is None:
        reward = 4.0
    distance = pick(builder.rng, [-1, 1]) * 10 ** builder.rng.uniform(-5, -0.5)
    add_block(builder, edges, reward * (1 + distance))


def strong(builder, _rho):
    builder.add_random_grid(int(builder.rng.integers(3, 5)), builder.rng.uniform(1.5, 8))


def mixed_shapes(builder, _rho):
    """Cardinalities of 2 and 3 and scopes of up to four, from weak to near the limit of 60."""
    rng = builder.rng
    states = rng.integers(2, 4, rng.integers(4, 8))
    variables = builder.add_variables([rng.uniform(-1, 1, count) for count in states])
    strength = pick(rng, [1, 3, 8, 28, 58])
    for _ in range(rng.integers(2, 6)):
        scope = rng.permutation(variables)[: rng.integers(1, 5)]
        builder.add_factor(scope, rng.uniform(-strength, strength, states[scope]))


def masked(builder, rho):
    """Forbidden states and pairs, and wholly masked blocks. The labelling of all 0 is allowed."""
    rng = builder.rng
    builder.add_random_grid(3, pick(rng, [0.5, 2, 5]))
    mask = pick(rng, MASKS)
    blocks = builder.unaries if rho is None else builder.unaries + builder.tables
    for block in blocks:
        if rng.random() < 0.4:
            block.ravel()[1:][rng.random(block.size - 1) < 0.3] = mask
        elif rng.random() < 0.05 and mask > -np.inf:
            block += mask


def loops_of_zeros(builder, rho):
    """Hard constraints on a tangle of pairs and triples, which one labelling is sure to meet."""
    rng = builder.rng
    variables = builder.add_variables(rng.uniform(-1, 1, (rng.integers(3, 7), builder.states)))
    allowed = rng.integers(builder.states, size=len(variables))
    share = 0 if rho is None else pick(rng, [0.15, 0.3, 0.5])
    is_whole = rng.random() < 0.3  # weights of 1 and 2 make exact ties
    if is_whole:
        builder.unaries = [np.zeros(builder.states) for _ in variables]
    for _ in range(rng.integers(3, 9)):
        scope = rng.permutation(variables)[: pick(rng, [2, 2, 3])]
        table = builder.random_table(len(scope), 1.0)
        if is_whole:
            table = np.where(table > 0.3, math.log(2), 0.0)
        is_zero = rng.random(table.shape) < share
        is_zero[tuple(allowed[scope])] = False
        builder.add_factor(scope, np.where(is_zero, -np.inf, table))


def rare_states(builder, _rho):
    builder.add_random_grid(3, 1.0)
    stride = builder.rng.integers(2, 9)
    for unary in builder.unaries[::stride]:
        state = builder.rng.integers(builder.states)
        unary[state] -= pick(builder.rng, [10, 30, 100, 360, 500, 680])


def tied_tree(builder, _rho):
    """Under general counting numbers even a forest can have saddles and soft modes."""
    rng = builder.rng
    edges = [(int(rng.integers(k)), k) for k in range(1, rng.integers(2, 7))]
    add_block(builder, edges, pick(rng, [1, 3, 20]) * rng.uniform(0.3, 1.3))


FAMILIES = [tied, tied, near_critical, near_critical, strong, masked, loops_of_zeros, rare_states]


@dataclass
class Case:
    family: str
    model: gm.Model
    whole: gm.Model
    """`model`, perhaps followed by a large easy grid that has no link with it."""
    rho: float | None
    """None stands for mean field."""
    inference_tol: float
    method_tol: float
    loss: str
    algorithm: str
    start_scale: float | None
    """A warm start comes from the solution at this multiple of θ."""
    numbers: Numbers | None = None
    """Those of `whole`, which take the place of `rho`."""
    scale: float = 1.0
    """The solver gets θ and the numbers times this, which leaves the marginals as they are."""

    def weights(self, graph):
        """ρ and the totals ĉ on the graph of `model` or `whole`. Either may be None."""
        if self.numbers:
            return self.numbers.factors[: graph.n_factors], self.numbers.totals[: graph.n_variables]
        return None if self.rho is None else np.full(graph.n_factors, self.rho), None

    @property
    def inference(self):
        if self.numbers:
            return self.numbers.inference(self.whole.graph, self.scale, self.algorithm)
        if self.rho is None:
            return gm.MeanField()
        if self.rho == 1:
            return gm.Bethe(algorithm=self.algorithm)
        return gm.TreeReweighted(self.rho, algorithm=self.algorithm)

    def solve(self):
        model = gm.Model(self.whole.graph, self.scale * self.whole.theta)
        start = None
        if self.start_scale:
            scaled = gm.Model(model.graph, self.start_scale * model.theta)
            start = gm.infer(scaled, self.inference, 1e-6)
        return gm.infer(model, self.inference, self.inference_tol, start)

    def loss_gradient(self, marginals, rng):
        graph = self.model.graph
        g = np.zeros(graph.size)
        if self.loss == "everywhere":
            g[:] = rng.normal(size=graph.size)
        elif self.loss == "nodes":
            g[: graph.node_size] = rng.normal(size=graph.node_size)
        elif self.loss == "one entry":
            g[rng.integers(graph.node_size)] = 1.0
        else:
            layout = graph.layout
            starts = layout.table_start if self.loss == "log of tables" else layout.variable_start
            labels = rng.integers(starts[:-1], starts[1:])
            # A state that zeros drive out has no log to differentiate.
            least = 1e-300 if self.family == "rare_states" else 1e-9
            labels = labels[marginals[labels] > least]
            g[labels] = -1 / marginals[labels]
        return g


def make_case(seed):
    rng = np.random.default_rng(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    cycle = seed // len(FAMILIES)
    if family is tied and cycle % 5 in (2, 4):
        family = unevenly_tied
    if family is strong and cycle % 2:
        family = mixed_shapes
    is_counting = seed >= FIRST_COUNTING_SEED
    if is_counting and family in (tied, near_critical) and cycle % 3 == 0:
        family = tied_tree
    rho = pick(rng, [0.3, 0.7, 1, 1, 1.5, 3] if is_counting else [1.0, 1.0, 1.0, 0.8, 0.5, None])
    builder = Builder(rng, pick(rng, [2, 2, 3]))
    family(builder, rho)
    model = builder.model()
    if rng.random() < 0.25:
        builder.add_random_grid(PACKED_GRID, 0.5)
    case = Case(
        family.__name__,
        model,
        builder.model(),
        rho,
        inference_tol=pick(rng, [1e-2, 1e-3, 1e-6, 1e-9, 1e-9]),
        method_tol=pick(rng, [1e-2, 1e-4, 1e-6, 1e-6, 1e-8]),
        loss="log" if family is rare_states else pick(rng, LOSSES),
        algorithm=pick(rng, ["auto"] * 4 + ["newton"]),
        start_scale=pick(rng, [None] * 12 + [0.3, 0.99, 1.5]),
    )
    if is_counting:
        case.numbers = random_numbers(rng, model.graph, case.whole.graph, rho)
        case.scale = pick(rng, [1, 1, 1, 2**-12, 1 / 8, 4, 64])
    return case
