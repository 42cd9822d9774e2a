import numpy as np
import pytest
from helpers import random_g
from structured_models import GRAPHS, assert_right_gradient, forbid_tables, true_moments, variants

import gradmethods as gm


def with_first_statistic_forbidden(graph):
    theta = gm.random_model(graph).theta.copy()
    theta[graph.node_size : graph.node_size + 1] = -np.inf
    return gm.Model(graph, theta)


@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "banded"])
def test_exact_and_its_perturbation_agree_with_enumeration(name):
    graph = GRAPHS[name]
    for model in [*variants(graph), with_first_statistic_forbidden(graph)]:
        g = random_g(model)
        marginals, gradient, log_partition = true_moments(model, g)
        solution = gm.Exact().solve(model, 1e-9)
        np.testing.assert_allclose(solution.marginals, marginals, atol=1e-12)
        assert solution.log_partition == pytest.approx(log_partition, abs=1e-12)
        assert_right_gradient(gm.Perturbation().gradient(solution, g).values, gradient)


def test_exact_keeps_its_order_from_one_solve_to_the_next():
    model = gm.random_model(GRAPHS["potts"])
    solution = gm.infer(model, gm.Exact())
    assert solution.resolve(2 * model.theta).state is solution.state is not None


def test_exact_declines_a_wide_graph_before_it_expands_anything(monkeypatch):
    model = gm.random_model(gm.FactorGraph.grid(8, 8, 30, gm.Potts()))
    forbid_tables(monkeypatch)
    with pytest.raises(gm.NotApplicableError, match="exact inference would need tables"):
        gm.infer(model, gm.Exact())


@pytest.mark.parametrize("inference", [gm.Exact(max_entries=2**40), gm.Gibbs()])
def test_tables_that_cannot_fit_are_declined(inference, monkeypatch):
    model = gm.random_model(gm.FactorGraph([30_000, 30_000], [(0, 1)], gm.Potts()))
    forbid_tables(monkeypatch)
    with pytest.raises(gm.NotApplicableError, match="needs a table for each edge"):
        inference.solve(model, 1e-9)


def test_gibbs_counts_the_memory_of_all_its_chains(monkeypatch):
    model = gm.random_model(gm.FactorGraph([1000, 1000], [(0, 1)], gm.Potts()))
    forbid_tables(monkeypatch)
    with pytest.raises(gm.NotApplicableError, match="Use fewer chains"):
        gm.infer(model, gm.Gibbs(chains=10**6))


@pytest.mark.parametrize("name", GRAPHS)
def test_gibbs_draws_the_samples_of_the_dense_model(name):
    graph = GRAPHS[name]
    model = gm.random_model(graph, strength=0.5).with_evidence({0: 1})
    g = random_g(model)
    sampler = gm.Gibbs(sweeps=200, chains=4)
    solution = sampler.solve(model, 1e-9)
    dense = gm.infer(model.dense(), sampler)
    assert solution.is_sampled
    assert solution.r_hat == dense.r_hat
    np.testing.assert_array_equal(solution.dense().standard_errors, dense.standard_errors)
    np.testing.assert_allclose(solution.marginals, graph.contract(dense.marginals), atol=1e-12)

    gradient = gm.Auto().gradient(solution, g)
    of_dense = gm.SampleCovariance().gradient(dense, graph.expand(g))
    np.testing.assert_allclose(gradient.values, graph.contract(of_dense.values), atol=1e-10)
    assert gradient.standard_errors.shape == (graph.size,)


@pytest.mark.parametrize("name", ["banded, mixed states", "shared"])
def test_the_standard_errors_are_the_size_of_the_true_errors(name):
    model = gm.random_model(GRAPHS[name], strength=0.7)
    g = random_g(model)
    marginals, gradient, _ = true_moments(model, g)
    statistics = slice(model.graph.node_size, None)
    errors = []
    variances = []
    for seed in range(20):
        solution = gm.infer(model, gm.Gibbs(sweeps=300, chains=8, burn_in=20, seed=seed))
        sampled = gm.SampleCovariance().gradient(solution, g)
        errors.append([solution.marginals - marginals, sampled.values - gradient])
        variances.append([solution.standard_errors**2, sampled.standard_errors**2])
    squares = np.square(errors)[..., statistics].sum(axis=(0, 2))
    ratios = squares / np.array(variances)[..., statistics].sum(axis=(0, 2))
    assert ratios == pytest.approx([1, 1], abs=0.35)


def test_a_statistic_that_never_varies_has_no_standard_error():
    graph = gm.FactorGraph([2, 2], [(0, 1)], gm.Potts())
    theta = np.zeros(graph.size)
    theta[-1] = 40.0  # the two are always equal, and a chain stays where it starts
    solution = gm.infer(gm.Model(graph, theta), gm.Gibbs(sweeps=10, max_r_hat=np.inf))
    assert solution.dense().standard_errors[graph.node_size] > 0.05
    assert solution.standard_errors[-1] == 0
