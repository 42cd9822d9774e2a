"""Perturbation on bands and shared tables, where the loss or θ has very large entries."""

import contextlib

import numpy as np
import pytest
from helpers import assert_within_contract, random_g
from structured_models import GRAPHS, dense_gradient, forbid_tables, true_moments

import gradmethods as gm

STAR = [(0, 1), (0, 2), (0, 3)]


def lowered(graph, entries, depth=30.0):
    theta = gm.random_model(graph, strength=0.5).theta.copy()
    theta[entries] -= depth
    return gm.Model(graph, theta)


def log_loss_gradient(solution, entries):
    g = np.zeros(len(solution.marginals))
    g[entries] = -1 / solution.marginals[entries]
    return g


@pytest.mark.parametrize("name", ["potts", "banded, mixed states", "shared"])
def test_rare_states_need_no_tables(name, monkeypatch):
    model = lowered(GRAPHS[name], [1, 7])
    solution = gm.infer(model, gm.MeanField())
    g = log_loss_gradient(solution, [1, 7])
    truth = dense_gradient(model, gm.MeanField(), g, gm.Cholesky(1e-9))
    forbid_tables(monkeypatch)
    assert_within_contract(gm.Perturbation().gradient(solution, g).values, truth)


@pytest.mark.parametrize("kind", [gm.Potts(), gm.Shared()], ids=repr)
def test_a_rare_statistic_of_exact_marginals(kind):
    graph = gm.FactorGraph([3] * 4, STAR, kind)
    model = lowered(graph, [-2])
    solution = gm.infer(model, gm.Exact())
    g = log_loss_gradient(solution, [-2])
    assert_within_contract(
        gm.Perturbation().gradient(solution, g).values, true_moments(model, g)[1]
    )


@pytest.mark.parametrize("kind", [gm.Potts(), gm.Shared()], ids=repr)
def test_a_rare_statistic_is_lifted_by_its_own_weight_in_the_entropy(kind):
    graph = gm.FactorGraph([3] * 4, [*STAR, (1, 2)], kind)
    model = lowered(graph, [-2], depth=15.0)
    inference = gm.TreeReweighted(0.5 if kind == gm.Shared() else [0.9, 0.8, 0.5, 0.7])
    solution = gm.infer(model, inference)
    g = log_loss_gradient(solution, [-2])
    truth = dense_gradient(model, inference, g, gm.Cholesky(1e-9))
    assert_within_contract(gm.Perturbation().gradient(solution, g).values, truth)


def test_a_shared_entry_that_would_rise_on_several_edges_at_once_is_right_or_refused():
    """The entry needs the hub's rare state. A lift makes the other edges take the entry too."""
    graph = gm.FactorGraph([3] * 4, STAR, gm.Shared())
    entry = graph.node_size + 1
    for depth in [0.0, 10.0, 20.0]:
        model = lowered(graph, [0, entry], depth=np.array([30.0, depth]))
        solution = gm.infer(model, gm.Exact())
        g = log_loss_gradient(solution, [entry])
        _, truth, _ = true_moments(model, g)
        with contextlib.suppress(gm.ConvergenceError):
            assert_within_contract(gm.Perturbation().gradient(solution, g).values, truth)


@pytest.mark.parametrize("inference", [gm.Exact(), gm.TreeReweighted(0.5)], ids=repr)
def test_a_step_that_is_lost_in_the_huge_weights_of_a_band_is_not_trusted(inference):
    graph = gm.FactorGraph([5] * 4, STAR, gm.Banded(3))
    model = lowered(graph, slice(graph.node_size, None), depth=-1e16)
    with pytest.raises(gm.ConvergenceError):
        gm.Perturbation().gradient(gm.infer(model, inference), random_g(model))


def test_one_lifted_statistic_is_checked_for_distortion():
    """Without that check, the gradient here is returned with twice the error that is allowed."""
    graph = gm.FactorGraph([2] * 3, [(0, 1), (1, 2)], gm.Shared())
    model = gm.Model(graph, [5, 16, 14, -29, 2, 24, 17, 10, -12, -19])
    solution = gm.infer(model, gm.MeanField())
    g = log_loss_gradient(solution, [9])
    truth = dense_gradient(model, gm.MeanField(), g, gm.Cholesky(1e-8))
    with contextlib.suppress(gm.ConvergenceError):
        assert_within_contract(gm.Perturbation().gradient(solution, g).values, truth)
