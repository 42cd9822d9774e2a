import numpy as np
import pytest
from helpers import random_g
from structured_models import GRAPHS, assert_right_gradient, dense_gradient, forbid_tables, variants

import gradmethods as gm

each_graph = pytest.mark.parametrize("name", GRAPHS)


def assert_same_as_dense(model, solution, tol=1e-8):
    dense = gm.infer(model.dense(), gm.MeanField(), tol=1e-11)
    np.testing.assert_allclose(solution.marginals, model.graph.contract(dense.marginals), atol=tol)
    np.testing.assert_allclose(solution.dense().marginals, dense.marginals, atol=tol)
    assert solution.log_partition == pytest.approx(dense.log_partition, abs=tol, rel=1e-14)


@each_graph
def test_the_marginals_and_the_bound_are_those_of_the_dense_model(name):
    for model in variants(GRAPHS[name]):
        assert_same_as_dense(model, gm.infer(model, gm.MeanField()))


@each_graph
@pytest.mark.parametrize("method", [gm.Perturbation, gm.Cholesky, gm.Symmlq])
def test_the_gradient_is_that_of_the_dense_model(name, method):
    for model in variants(GRAPHS[name]):
        g = random_g(model)
        truth = dense_gradient(model, gm.MeanField(), g, gm.Cholesky(1e-9))
        solution = gm.infer(model, gm.MeanField())
        assert_right_gradient(method().gradient(solution, g).values, truth)


@pytest.mark.parametrize("name", ["banded", "shared"])
def test_neither_the_sweeps_nor_perturbation_expand_the_tables(name, monkeypatch):
    model = gm.random_model(GRAPHS[name])
    g = random_g(model)
    truth = dense_gradient(model, gm.MeanField(), g, gm.Cholesky(1e-9))
    forbid_tables(monkeypatch)
    solution = gm.infer(model, gm.MeanField())
    assert_right_gradient(gm.Perturbation().gradient(solution, g).values, truth)


def test_a_model_too_large_for_tables_gets_its_gradient_from_auto():
    graph = gm.FactorGraph([30_000, 30_000], [(0, 1)], gm.Potts())
    solution = gm.infer(gm.random_model(graph), gm.MeanField())
    first, second = graph.variables_view(solution.marginals)
    assert solution.marginals[-1] == pytest.approx(first @ second, rel=1e-12)
    g = np.append(random_g(solution.model)[:-1], 0.0)
    with pytest.raises(gm.NotApplicableError, match="needs a table for each edge"):
        gm.Cholesky().gradient(solution, g)
    assert gm.Auto().gradient(solution, g).algorithm.startswith("Perturbation")


def test_hard_zeros_are_taken_only_at_impossible_states():
    graph = gm.FactorGraph([3, 3, 3], [(0, 1), (1, 2)], gm.Potts())
    theta = gm.random_model(graph).theta.copy()
    graph.factor_view(theta, 0)[:] = -np.inf
    with pytest.raises(gm.NotApplicableError, match=r"entry 0 of factor 0.*is a hard zero"):
        gm.infer(gm.Model(graph, theta), gm.MeanField())
    observed = gm.Model(graph, theta).with_evidence({0: 2})
    assert_same_as_dense(observed, gm.infer(observed, gm.MeanField()))


def test_a_huge_reward_on_the_whole_band_costs_the_marginals_no_digits():
    graph = gm.FactorGraph([5, 5], [(0, 1)], gm.Banded(3))
    theta = gm.random_model(graph).theta.copy()
    theta[graph.node_size :] += 1e9
    model = gm.Model(graph, theta)
    solution = gm.infer(model, gm.MeanField(), tol=1e-6).tightened(1e-7)
    dense = gm.infer(model.dense(), gm.MeanField(), tol=1e-12)
    np.testing.assert_allclose(solution.marginals, graph.contract(dense.marginals), atol=1e-8)


def test_a_huge_weight_at_a_distance_that_cannot_occur_changes_nothing():
    graph = GRAPHS["band wider than the states"]
    model = gm.random_model(graph)
    theta = model.theta.copy()
    graph.factors_view(theta)[:, 2] = 1e30
    assert_same_as_dense(model, gm.infer(gm.Model(graph, theta), gm.MeanField()))


def test_the_dense_form_is_kept_and_alone_has_the_hessian():
    solution = gm.infer(gm.random_model(GRAPHS["potts"]), gm.MeanField())
    assert solution.dense() is solution.dense() is solution.dense().dense()
    with pytest.raises(gm.NotApplicableError, match=r"call dense\(\) first"):
        next(solution.hessians((1e-8,)))
