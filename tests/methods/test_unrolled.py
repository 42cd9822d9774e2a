"""`Unrolled` on truncated solutions, which only it takes, and on converged ones."""

import numpy as np
import pytest
from helpers import FOUR, assert_within_contract, ising, random_g, spin_glass
from structured_models import GRAPHS

import gradmethods as gm
from gradmethods.study.oracles import dense_jacobian

MODEL = gm.random_grid(4, 3)
G = random_g(MODEL)


@pytest.mark.parametrize("method", FOUR)
@pytest.mark.parametrize("graph", [MODEL.graph, GRAPHS["potts"]], ids=["dense", "potts"])
def test_the_four_methods_decline_a_truncated_solution_and_name_unrolled(method, graph):
    model = gm.random_model(graph)
    solution = gm.infer(model, gm.Truncated(gm.Bethe(), 2))
    with pytest.raises(gm.NotApplicableError, match="Unrolled"):
        method().gradient(solution, random_g(model))


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_auto_reverses_the_tape(scale):
    solution = gm.infer(MODEL, gm.Truncated(gm.Bethe(), 2))
    gradient = gm.Auto().gradient(solution, scale * G)
    assert gradient.algorithm == "Unrolled: tape"
    assert gradient.error_estimate == 0
    assert_within_contract(gradient.values / scale, solution.pull_back(G), 1e-14)


@pytest.mark.parametrize(
    "inference", [gm.TreeReweighted(), gm.Counting(1.0, 0.5), gm.MeanField()], ids=repr
)
@pytest.mark.parametrize("name", ["banded, mixed states", "shared"])
@pytest.mark.parametrize("tol", [1e-3, 1e-9])
def test_a_converged_solution_of_any_kind_gets_its_gradient(inference, name, tol):
    model = gm.random_model(GRAPHS[name])
    solution = gm.infer(model, inference)
    g = random_g(model)
    gradient = gm.Unrolled(tol).gradient(solution, g)
    assert_within_contract(gradient.values, gm.Cholesky(1e-10).gradient(solution, g).values, tol)
    assert gradient.error_estimate <= 10 * tol


@pytest.mark.parametrize("coupling", [0.3, 0.54])
def test_a_symmetric_model_is_unrolled_until_its_gradient_settles(coupling):
    """Its marginals are right from the start. The critical coupling is 0.549."""
    model = ising(gm.FactorGraph([2, 2], [(0, 1)] * 3), coupling)
    solution = gm.infer(model)
    g = random_g(model)
    gradient = gm.Unrolled(1e-3).gradient(solution, g)
    assert_within_contract(gradient.values, dense_jacobian(solution) @ g, 1e-3)


def test_a_slow_mode_that_each_sweep_adds_little_to_is_not_missed():
    """A tight loop beside a free variable, which has nearly all of a shallow gradient."""
    model = ising(gm.FactorGraph([2] * 3, [(0, 1)] * 2), 4.0)
    solution = gm.infer(model)
    solution = gm.Solution(model, gm.Bethe(), solution.marginals, 0.0)  # which tells of no rate
    g = np.zeros(model.graph.size)
    g[[0, 4]] = 1e-4, 1.0
    gradient = gm.Unrolled(1e-3).gradient(solution, g)
    assert_within_contract(gradient.values, dense_jacobian(gm.infer(model)) @ g, 1e-3)


def test_it_declines_a_solution_on_another_branch():
    graph = gm.FactorGraph.grid(4, 4, 2)
    against_the_field = gm.infer(ising(graph, 1.0, -1.0)).resolve(ising(graph, 1.0, 0.01).theta)
    with pytest.raises(gm.NotApplicableError, match="another branch"):
        gm.Unrolled().gradient(against_the_field, random_g(against_the_field.model))


def test_it_raises_where_the_sweeps_do_not_settle():
    glass = spin_glass(8, 10)
    with pytest.raises(gm.ConvergenceError, match="unstable or too slow"):
        gm.Unrolled().gradient(gm.infer(glass), random_g(glass))


@pytest.mark.parametrize(
    "model", [MODEL, ising(gm.FactorGraph.grid(4, 4, 2), 0.3)], ids=["any", "tied"]
)
def test_it_raises_with_its_residual_when_it_is_capped(model):
    with pytest.raises(gm.ConvergenceError, match="max_iterations") as caught:
        gm.Unrolled(max_iterations=3).gradient(gm.infer(model), random_g(model))
    assert 1e-5 < caught.value.residual < np.inf


def test_it_declines_an_inference_without_sweeps():
    with pytest.raises(gm.NotApplicableError, match="no sweeps to reverse"):
        gm.Unrolled().gradient(gm.infer(MODEL, gm.Exact()), G)


def test_it_leans_on_no_other_method(monkeypatch):
    solution = gm.infer(MODEL)
    for name in ("resolve", "adjoint", "hessians"):
        monkeypatch.setattr(solution, name, None)
    assert_within_contract(gm.Unrolled().gradient(solution, G).values, dense_jacobian(solution) @ G)
