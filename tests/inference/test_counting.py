"""Any counting numbers, against the optimality conditions and a dense solve in the null space."""

import functools

import numpy as np
import precise
import pytest
import scipy.special
from helpers import (
    FOUR,
    assert_within_contract,
    ising,
    random_g,
    spin_glass,
    stationarity_gap,
)

import gradmethods as gm
from gradmethods.backend.moments import covariance_with
from gradmethods.inference.registry import make_inference
from gradmethods.inference.sweeps import log_sweeps, probability_sweeps
from gradmethods.study.oracles import dense_jacobian

ON_THE_FULL_SYSTEM = [functools.partial(kind, system="full") for kind in (gm.Cholesky, gm.Symmlq)]
EDGE = gm.FactorGraph([2, 2], [(0, 1)])


def with_totals(graph, factors, totals, **options):
    """The inference whose c_i + Σ c_α are `totals`."""
    variables = np.full(graph.n_variables, totals, float)
    for weight, scope in zip(np.full(graph.n_factors, factors), graph.scopes, strict=True):
        variables[list(scope)] -= weight
    return gm.Counting(factors, variables, **options)


def uneven(graph, **options):
    rng = np.random.default_rng(0)
    factors = rng.uniform(0.5, 2.5, graph.n_factors)
    return with_totals(graph, factors, rng.uniform(0.4, 4, graph.n_variables), **options)


def convex(_graph, **options):
    return gm.Counting(1.0, 0.5, **options)


def with_a_hard_zero(model):
    theta = model.theta.copy()
    theta[-2] = -np.inf
    return gm.Model(model.graph, theta)


def with_mixed_shapes():
    """The last variable is in no factor."""
    graph = gm.FactorGraph([2, 3, 2, 3, 2], [(0, 1, 2), (2, 3), (3, 0), (1,)])
    return gm.Model(graph, np.random.default_rng(0).uniform(-1, 1, graph.size))


MODELS = {
    "grid": spin_glass(3, 0.5),
    "hard zero": with_a_hard_zero(spin_glass(3, 0.5)),
    "mixed shapes": with_mixed_shapes(),
}
OPTIONS = {
    "sweeps": {"algorithm": "sweeps"},
    "damped": {"algorithm": "sweeps", "damping": 0.5},
    "newton": {"algorithm": "newton"},
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
each_entropy = pytest.mark.parametrize("entropy", [convex, uneven])


def assert_right_gradients(solution, methods):
    g = random_g(solution.model)
    truth = dense_jacobian(solution) @ g
    for method in methods:
        assert_within_contract(method(1e-6).gradient(solution, g).values, truth)


@each_model
@each_entropy
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_marginals_are_stationary_and_log_z_is_the_objective(model, entropy, options):
    solution = gm.infer(model, entropy(model.graph, **options), 1e-11)
    assert stationarity_gap(solution) < 1e-9
    counting = solution.counting
    objective = precise.objective(model, solution.marginals, counting.factors, counting.totals)
    assert solution.log_partition == pytest.approx(objective, abs=1e-9)


@each_model
@each_entropy
def test_every_method_gives_the_gradient(model, entropy):
    solution = gm.infer(model, entropy(model.graph), 1e-11)
    assert_right_gradients(solution, FOUR + ON_THE_FULL_SYSTEM)


@pytest.mark.parametrize("scale", [1e-6, 30])
@pytest.mark.parametrize("algorithm", ["sweeps", "newton"])
def test_scaling_the_numbers_with_the_potentials_changes_no_marginal(scale, algorithm):
    model = MODELS["grid"]
    scaled = gm.Model(model.graph, scale * model.theta)
    solution = gm.infer(scaled, with_totals(model.graph, scale, scale, algorithm=algorithm), 1e-11)
    bethe = gm.infer(model, gm.Bethe(), 1e-11)
    np.testing.assert_allclose(solution.marginals, bethe.marginals, rtol=0, atol=2e-11)
    assert_right_gradients(solution, FOUR + ON_THE_FULL_SYSTEM)


def test_the_numbers_of_bethe_give_its_very_marginals():
    model = MODELS["grid"]
    solution = gm.infer(model, with_totals(model.graph, 1.0, 1.0))
    np.testing.assert_array_equal(solution.marginals, gm.infer(model, gm.Bethe()).marginals)


def test_a_variable_in_no_factor_has_its_own_number_as_a_temperature():
    solution = gm.infer(gm.Model(gm.FactorGraph([2], []), [0.0, 1.0]), gm.Counting(1.0, 0.25))
    np.testing.assert_allclose(solution.marginals, scipy.special.softmax([0, 4]))
    assert solution.log_partition == pytest.approx(0.25 * scipy.special.logsumexp([0, 4]))


def test_a_warm_start_from_the_answer_needs_few_sweeps():
    model = MODELS["grid"]
    cold = gm.infer(model, uneven(model.graph), 1e-11)
    warm = gm.infer(model, uneven(model.graph), 1e-9, cold)
    assert warm.iterations < cold.iterations / 2
    np.testing.assert_allclose(warm.marginals, cold.marginals, rtol=0, atol=1e-9)


@pytest.mark.parametrize("make_sweeps", [probability_sweeps, log_sweeps])
def test_sweeps_converge_at_powers_above_two_and_float32_makes_the_same_ones(make_sweeps):
    model = spin_glass(12, 0.05)
    counting = uneven(model.graph).counting(model.graph)
    assert counting.largest_power > 2
    double = make_sweeps(model, counting, None)
    mixed = make_sweeps(model, counting, None)
    single = mixed.single_copy()
    for _ in range(2):
        assert single.sweep(0.0) == pytest.approx(double.sweep(0.0), rel=1e-3)
    mixed.adopt(single)
    np.testing.assert_allclose(mixed.beliefs(), double.beliefs(), atol=1e-5)
    assert min(mixed.sweep(0.0) for _ in range(30)) < 1e-13


def test_the_adjoint_in_float32_makes_the_same_sweeps():
    model = spin_glass(12, 0.2)
    solution = gm.infer(model, uneven(model.graph))
    seeds, _ = covariance_with(model.graph, solution.marginals, random_g(model))
    double = solution.adjoint(seeds)
    single = solution.adjoint(seeds).single_copy()
    for _ in range(2):
        assert single.sweep(0.0) == pytest.approx(double.sweep(0.0), rel=1e-3)


def test_a_belief_that_one_update_throws_out_of_range_is_not_lost():
    model = ising(EDGE, 0.2, [1.0, 0.0])
    solution = gm.infer(model, with_totals(EDGE, 1.0, [1.0, 1e-4]))
    np.testing.assert_allclose(solution.marginals[:2], scipy.special.softmax([1.2, -1.2]))
    np.testing.assert_array_equal(solution.marginals[2:4], [1, 0])


def test_newton_takes_over_where_sweeps_diverge():
    model = ising(EDGE, 0.2, [0.01, -0.002])
    solution = gm.infer(model, with_totals(EDGE, 1.0, [1e-2, 50.0]), 1e-11)
    assert stationarity_gap(solution) < 1e-9
    assert_right_gradients(solution, [gm.Auto, gm.Cholesky])


def test_a_saddle_on_a_tree_is_left():
    solution = gm.infer(ising(EDGE, 1.0), with_totals(EDGE, 1.0, 0.3))
    assert abs(solution.marginals[0] - 0.5) > 0.4
    assert stationarity_gap(solution) < 1e-7


def test_a_deep_potential_is_no_mask_under_a_heavy_entropy():
    model = gm.Model(EDGE, [0, -2000, 0, 0, 0, 0, 0, 0])
    solution = gm.infer(model, gm.Counting(1.0, 999.0), 1e-10)
    np.testing.assert_allclose(solution.marginals[:2], scipy.special.softmax([0, -2]))


def test_rounding_that_a_tiny_total_magnifies_is_an_error():
    model = gm.Model(EDGE, [0, 0.3, 0, 0, 0, 0, -0.3, -0.3])
    with pytest.raises(gm.ConvergenceError, match="larger tol"):
        gm.infer(model, with_totals(EDGE, 1.0, [2.0**-40, 1.0]), 1e-9)


@pytest.mark.parametrize(
    ("factors", "variables", "message"),
    [
        (0.0, 1.0, "c_α > 0, but every factor has 0"),
        ([1.0, -2.0, 1.0], 1.0, "c_α > 0, but factor 1 has -2"),
        (np.inf, 1.0, "finite c_α"),
        (1.0, [0.0, np.nan, 0.0, 0.0], "finite c_i, but variable 1 has nan"),
        (1.0, [-2.0, 0.0, -1.0, 0.0], r"c_i \+ Σ c_α > 0.* variable 2 has c_i = -1 and Σ c_α = 1"),
        (0.1, [-0.3, 0.0, 0.0, 0.0], "variable 0 has"),  # the sum is above 0 only by rounding
        ([1.0, 1.0], 1.0, "factors has shape"),
        (1.0, [1.0], "variables has shape"),
        ("one", 1.0, "factors must be"),
    ],
)
def test_numbers_outside_the_condition_are_refused(factors, variables, message):
    star = gm.FactorGraph([2] * 4, [(0, 1), (0, 2), (0, 3)])
    with pytest.raises(ValueError, match=message):
        gm.infer(ising(star, 0.5), gm.Counting(factors, variables))


def test_it_can_be_written_as_text():
    assert make_inference("counting[factors=2,variables=0.5]") == gm.Counting(2, 0.5)
