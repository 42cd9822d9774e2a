"""Message passing and its gradients on `Shared` and `Banded` edges, against the dense tables."""

import numpy as np
import pytest

import gradmethods as gm
from gradmethods.backend.kinds import structured
from gradmethods.backend.kinds.factored import LogFactoredMarginals
from gradmethods.backend.plan import plan

SIDE = 12  # enough edges for sweeps in float32
STATES = 5
EDGES = 2 * SIDE * (SIDE - 1)
KINDS = {
    "shared": gm.Shared(),
    "groups": gm.Shared(np.arange(EDGES) % 3),
    "banded": gm.Banded(3),
    "potts": gm.Potts(),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def grid_model(kind, seed=0):
    return gm.random_model(gm.FactorGraph.grid(SIDE, SIDE, STATES, kind), 0.7, seed)


def changed(model, change):
    """The model after `change(unaries, blocks)` has written to views of θ."""
    theta = model.theta.copy()
    change(model.graph.variables_view(theta), model.graph.factors_view(theta))
    return gm.Model(model.graph, theta)


def set_equal_states(blocks, value):
    if blocks.ndim == 2:
        blocks[:, 0] = value
    else:
        blocks[:, range(STATES), range(STATES)] = value


def without_tables(monkeypatch):
    monkeypatch.setattr(gm.FactorGraph, "dense", lambda _: pytest.fail("it expanded the tables"))


def assert_as_dense(model, inference, monkeypatch, methods=(gm.BackBP,), may_expand=False):
    graph = model.graph
    g = np.random.default_rng(1).normal(size=graph.size)
    dense = gm.infer(model.dense(), inference, 1e-11)
    marginals = graph.contract(dense.marginals)
    gradient = graph.contract(gm.Auto(1e-9).gradient(dense, graph.expand(g)).values)

    if not may_expand:
        without_tables(monkeypatch)
    solution = gm.infer(model, inference, 1e-11)
    assert np.allclose(solution.marginals, marginals, rtol=1e-9, atol=1e-10)
    assert solution.log_partition == pytest.approx(dense.log_partition, rel=1e-10)
    for method in methods:
        values = method(1e-7).gradient(solution, g).values
        assert np.linalg.norm(values - gradient) <= 1e-6 * np.linalg.norm(gradient)
        assert not values[model.theta == -np.inf].any()
    return solution


@each_kind
@pytest.mark.parametrize("inference", [gm.Bethe(), gm.TreeReweighted()], ids=repr)
def test_sweeps_and_their_gradients_need_no_tables(kind, inference, monkeypatch):
    model = grid_model(kind)
    assert plan(model.graph).packing
    assert_as_dense(model, inference, monkeypatch, (gm.BackBP, gm.Perturbation))


@each_kind
@pytest.mark.parametrize("equal", [-20.0, -45.0, -2000.0, -np.inf])
def test_a_strongly_repulsive_term_keeps_its_digits(kind, equal, monkeypatch):
    def repel(unaries, blocks):
        set_equal_states(blocks, equal)
        unaries[::7, 0] += 40  # a total less this state's share would be all rounding

    solution = assert_as_dense(changed(grid_model(kind), repel), gm.Bethe(), monkeypatch)
    if equal == -45:  # the state that a confident neighbour rules out is right in its own digits
        monkeypatch.undo()
        dense = gm.infer(solution.model.dense(), tol=1e-11).marginals[:100]
        assert dense.min() < 1e-15
        assert np.allclose(solution.marginals[:100], dense, rtol=1e-8, atol=0)


@each_kind
@pytest.mark.parametrize("mask", [-600.0, -1e9, -np.inf])
def test_masks(kind, mask, monkeypatch):
    def apply(unaries, blocks):
        unaries[::3, 1:3] = mask

    assert_as_dense(changed(grid_model(kind), apply), gm.TreeReweighted(0.5), monkeypatch)


@each_kind
def test_labels_that_all_but_contradict_their_edge_are_summed_in_logs(kind, monkeypatch):
    def clash(unaries, blocks):
        set_equal_states(blocks, -800.0)
        unaries[:2, 1:] -= 800  # neighbours that both want state 0, and so are torn

    solution = assert_as_dense(changed(grid_model(kind), clash), gm.Bethe(), monkeypatch)
    assert isinstance(solution.fixed_point.edges, LogFactoredMarginals)
    assert 0.01 < solution.marginals[0] < 0.99


@pytest.mark.parametrize("shares", [False, True])
def test_cardinalities_may_differ(shares, monkeypatch):
    states = np.random.default_rng(0).choice([1, 2, 7], SIDE**2)
    pairs = np.array(gm.FactorGraph.grid(SIDE, SIDE, 2).scopes)
    _, shapes = np.unique(states[pairs], axis=0, return_inverse=True)
    kind = gm.Shared(shapes.ravel()) if shares else gm.Banded(3)
    model = gm.random_model(gm.FactorGraph(states, pairs, kind))
    assert_as_dense(model, gm.TreeReweighted(), monkeypatch)


def test_many_counting_numbers_do_not_bring_back_a_table_for_each_edge(monkeypatch):
    monkeypatch.setattr(structured, "_SMALL_COPIES", 0)
    monkeypatch.setattr(structured, "_COPIES_PER_MESSAGE_ENTRY", 1)
    inference = gm.TreeReweighted(np.linspace(0.4, 0.6, EDGES))
    solution = assert_as_dense(grid_model(gm.Shared()), inference, monkeypatch)
    assert len(solution.fixed_point.edges.logs.values) == STATES**2


@each_kind
def test_newton_and_the_linear_methods_expand_the_tables(kind, monkeypatch):
    methods = gm.Cholesky, gm.Symmlq, gm.BackBP, lambda tol: gm.Cholesky(tol, system="full")
    inference = gm.Bethe(algorithm="newton")
    assert_as_dense(grid_model(kind), inference, monkeypatch, methods, may_expand=True)


def test_what_needs_tables_declines_before_it_allocates_them(monkeypatch):
    model = gm.random_model(gm.FactorGraph.grid(4, 4, 4000, gm.Potts()))
    without_tables(monkeypatch)
    solution = gm.infer(model)
    with pytest.raises(gm.NotApplicableError, match="a table for each edge"):
        gm.Cholesky().gradient(solution, model.theta)
    for inference in gm.Bethe(algorithm="newton"), gm.Gibbs():
        with pytest.raises(gm.NotApplicableError, match="a table for each edge"):
            gm.infer(model, inference)


@pytest.mark.parametrize("method", [gm.BackBP, gm.Symmlq])
def test_errors_that_add_up_over_a_shared_table_stay_within_the_tolerance(method):
    """On a uniform model every edge errs alike. Here their gradients cancel, as at an optimum."""
    graph = gm.FactorGraph.grid(90, 90, 2, gm.Shared())
    theta = np.append(np.tile([0.05, 0.0], graph.n_variables), [0.5, 0.0, 0.0, 0.5])
    tight = gm.infer(gm.Model(graph, theta), tol=1e-13)
    on_nodes = np.append(np.tile([1.0, 0.0], graph.n_variables), np.zeros(4))
    directions = [on_nodes, *np.eye(4, graph.size, graph.node_size)]
    responses = np.array([gm.Cholesky(1e-10).gradient(tight, g).values for g in directions])
    weights = np.linalg.lstsq(responses[1:, -4:].T, -responses[0, -4:], rcond=1e-8)[0]
    g = on_nodes + weights @ directions[1:]
    truth = responses[0] + weights @ responses[1:]
    assert np.linalg.norm(truth[-4:]) < 1e-3 * np.linalg.norm(truth)

    values = method(1e-5).gradient(gm.infer(tight.model, tol=3e-5), g).values
    assert np.linalg.norm(values - truth) <= 1e-4 * np.linalg.norm(truth)
