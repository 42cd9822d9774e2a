"""Truncated inference against a plain rewrite, and its reverse against differences."""

import dataclasses
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import ising, random_g, relative_error
from plain_sweeps import PlainSweeps, order_of
from structured_models import GRAPHS, outcome, with_hard_zeros

import gradmethods as gm
from gradmethods.backend.layout import incidence
from gradmethods.backend.truncated import tape
from gradmethods.backend.truncated.order import update_order
from gradmethods.inference.registry import make_inference
from gradmethods.study.oracles import enumerate_model

MIXED = gm.FactorGraph(
    [2, 3, 4, 2, 5, 1, 3], [(0, 1, 2), (3, 1), (2,), (4, 3, 0, 5), (1, 4), (1, 4), (2, 0)]
)
GRID = gm.FactorGraph.grid(3, 2, 3)
ALL_GRAPHS = {"mixed arities": MIXED, "grid": GRID, **GRAPHS}
INFERENCES = {
    "bethe": gm.Bethe(),
    "trw": gm.TreeReweighted(),
    "counting": gm.Counting(factors=1.5, variables=0.25),
    "mean field": gm.MeanField(),
}
each_graph = pytest.mark.parametrize("graph", ALL_GRAPHS.values(), ids=ALL_GRAPHS)
each_kind = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
each_inference = pytest.mark.parametrize("inference", INFERENCES.values(), ids=INFERENCES)


def normal_model(graph, scale=1.0):
    return gm.Model(graph, scale * np.random.default_rng(5).normal(size=graph.size))


def truncate(model, inference, sweeps=3):
    return gm.infer(model, gm.Truncated(inference, sweeps))


def assert_close(values, truth, tol=1e-11):
    np.testing.assert_allclose(values, truth, rtol=tol, atol=tol)


# The order of the updates


def updates_of(graph):
    order = update_order(graph)
    factors = incidence(graph).slot_factor[order]
    return list(zip(factors.tolist(), graph.layout.slot_variable[order].tolist(), strict=True))


def test_a_grid_is_swept_along_each_row_and_back_and_then_down_each_column_and_up():
    rows = [(0, 1), (1, 2), (2, 4), (3, 5), (3, 4), (2, 3), (1, 1), (0, 0)]
    columns = [(4, 3), (5, 4), (6, 5), (6, 2), (5, 1), (4, 0)]
    grid = gm.FactorGraph.grid(2, 3, 2)
    assert updates_of(grid) == rows + columns
    assert updates_of(gm.FactorGraph(grid.cardinalities, grid.scopes)) == rows + columns


def test_any_other_graph_is_swept_by_forests_in_stored_order():
    graph = gm.FactorGraph([2] * 5, [(2, 0, 1), (1, 3), (0, 3), (2,), (3, 4), (4, 2)])
    first = [(3, 2), (0, 1), (1, 3), (4, 4), (4, 3), (1, 1), (0, 2), (0, 0)]
    second = [(2, 3), (5, 4), (5, 2), (2, 0)]
    assert updates_of(graph) == first + second
    assert sorted(order_of(graph)) == sorted(first + second)


def test_the_marginals_after_two_sweeps_are_frozen():
    theta = np.sin(np.arange(GRID.size)) * 2
    solution = truncate(gm.Model(GRID, theta), gm.TreeReweighted(0.5), sweeps=2)
    assert_close(solution.marginals[:3], [0.098833916274, 0.395725596554, 0.505440487172], 1e-10)


# Values and gradients


@each_inference
@each_graph
@pytest.mark.parametrize("scale", [1, 400])
def test_the_sweeps_are_the_plain_ones(graph, inference, scale):
    model = normal_model(graph, scale)
    solution = truncate(model, inference)
    plain = PlainSweeps(graph.dense(), model.dense().theta, solution.inference)
    assert_close(solution.marginals, graph.contract(np.exp(plain.logs)), 1e-10)
    assert_close(solution.dense().log_marginals, plain.logs, 1e-10)
    assert_close(solution.log_partition, plain.log_partition)

    # The log of each statistic, from its entries in logs.
    owners = graph.expand(np.arange(1, graph.size + 1)).astype(int)
    logs = np.full(graph.size + 1, -np.inf)
    np.logaddexp.at(logs, owners, plain.logs)
    assert_close(solution.log_marginals, logs[1:], 1e-10)
    assert solution.error == 0
    assert solution.iterations == 3


@each_inference
@each_graph
@pytest.mark.parametrize("scale", [1, 400])
def test_the_reverse_agrees_with_finite_differences(graph, inference, scale):
    model = normal_model(graph, scale)
    solution = truncate(model, inference)
    g = random_g(model)
    direction = random_g(model, 1)
    step = 1e-5
    ahead = solution.resolve(model.theta + step * direction)
    behind = solution.resolve(model.theta - step * direction)
    is_possible = solution.log_marginals > -np.inf
    nodes = slice(graph.node_size)

    def check(gradient, loss):
        slope = (loss(ahead) - loss(behind)) / (2 * step)
        assert_close(gradient @ direction, slope, 1e-7 * scale)

    check(gm.Unrolled().gradient(solution, g).values, lambda at: g @ at.marginals)
    check(solution.pull_back(g[nodes]), lambda at: g[nodes] @ at.marginals[nodes])
    check(solution.pull_back_logs(g), lambda at: g[is_possible] @ at.log_marginals[is_possible])
    check(solution.pull_back_logs(g[nodes]), lambda at: g[nodes] @ at.log_marginals[nodes])
    check(solution.log_partition_gradient(), lambda at: at.log_partition)


@each_inference
@pytest.mark.parametrize("scale", [1, 400])
def test_the_reverse_agrees_with_autograd(inference, scale):
    torch = pytest.importorskip("torch")
    model = normal_model(MIXED, scale)
    solution = truncate(model, inference)
    g = random_g(model)
    theta = torch.tensor(model.theta, requires_grad=True)
    plain = PlainSweeps(MIXED, theta, solution.inference, torch)

    def autograd(loss):
        return torch.autograd.grad(loss, theta, retain_graph=True)[0].numpy()

    assert_close(solution.pull_back(g), autograd(plain.logs.exp() @ torch.tensor(g)), 1e-9)
    assert_close(solution.pull_back_logs(g), autograd(plain.logs @ torch.tensor(g)), 1e-9)
    assert_close(solution.log_partition_gradient(), autograd(plain.log_partition), 1e-9)


@each_inference
@each_kind
@pytest.mark.parametrize("zero", [-np.inf, -1e9, -800.0])
def test_each_kind_agrees_with_its_dense_form_under_zeros_and_masks(graph, inference, zero):
    for seed in range(4):
        hard = with_hard_zeros(graph, seed, on_states=0.15, on_statistics=0.15)
        if outcome(truncate, hard, gm.Bethe()) is gm.InvalidModelError and zero > -np.inf:
            continue  # masks that contradict each other cost digits
        model = gm.Model(graph, np.maximum(hard.theta, zero))
        solution = outcome(truncate, model, inference)
        dense = outcome(truncate, model.dense(), inference)
        if isinstance(dense, type):
            assert solution is dense
            continue
        g = random_g(model)
        gradient = solution.pull_back(g)
        tol = 1e-6 if zero == -1e9 else 1e-10
        assert_close(solution.marginals, graph.contract(dense.marginals), tol)
        assert_close(solution.log_partition, dense.log_partition, tol)
        assert_close(gradient, graph.contract(dense.pull_back(graph.expand(g))), tol)
        assert not gradient[model.theta == -np.inf].any()


def test_one_sweep_of_bethe_is_exact_on_a_forest():
    scopes = [(0, 1), (2, 1), (1, 3, 4), (4,), (), (7, 5), (1, 6)]
    graph = gm.FactorGraph([2, 3, 4, 2, 3, 2, 3, 2, 2], scopes)
    theta = normal_model(graph, 2.0).theta.copy()
    graph.factor_view(theta, 0)[:, 2] = -np.inf
    graph.factor_view(theta, 2)[0, 1] = -np.inf
    model = gm.Model(graph, theta)
    log_partition, marginals, jacobian = enumerate_model(model)
    solution = truncate(model, gm.Bethe(), sweeps=1)
    g = random_g(model)
    assert_close(solution.marginals, marginals)
    assert_close(solution.log_partition, log_partition)
    assert_close(solution.log_partition_gradient(), marginals)
    assert_close(solution.pull_back(np.where(marginals > 0, g, np.nan)), jacobian @ g)
    assert_close(
        solution.pull_back_logs(np.where(marginals > 0, g * marginals, np.nan)), jacobian @ g
    )


@each_inference
@pytest.mark.parametrize("name", ["mixed arities", "grid", "banded, mixed states", "shared"])
def test_many_sweeps_agree_with_converged_inference(name, inference):
    model = normal_model(ALL_GRAPHS[name], 0.4)
    g = random_g(model)
    converged = gm.infer(model, inference, 1e-12)
    solution = truncate(model, inference, sweeps=300)
    assert_close(solution.marginals, converged.marginals, 1e-10)
    assert_close(solution.log_partition, converged.log_partition, 1e-10)
    assert_close(solution.log_partition_gradient(), converged.marginals, 1e-10)
    truth = gm.Cholesky(1e-10).gradient(converged, g).values
    assert relative_error(solution.pull_back(g), truth) < 1e-8


# Extremes


@pytest.mark.parametrize("inference", [gm.Bethe(), gm.TreeReweighted(0.3)], ids=repr)
@pytest.mark.parametrize("mask", [-1e9, -1e30, -1e99])
def test_a_mask_of_any_depth_costs_the_other_states_no_digits(inference, mask):
    def solve(depth):
        theta = normal_model(GRID).theta.copy()
        GRID.factor_view(theta, 0)[0] = depth
        GRID.factor_view(theta, 3)[~np.eye(3, dtype=bool)] = depth
        GRID.variable_view(theta, 2)[1] = depth
        return truncate(gm.Model(GRID, theta), inference)

    solution = solve(mask)
    shallow = solve(-200.0)
    g = random_g(solution.model)
    assert_close(solution.marginals, shallow.marginals)
    assert_close(solution.pull_back(g), shallow.pull_back(g))


@each_inference
@each_graph
@pytest.mark.parametrize("scale", [1e4, 1e30, 1e98])
def test_no_coupling_is_too_strong(graph, inference, scale):
    solution = truncate(normal_model(graph, scale), inference)
    g = random_g(solution.model)
    sums = np.add.reduceat(solution.marginals[: graph.node_size], graph.layout.variable_start[:-1])
    assert_close(sums, 1.0)
    assert math.isfinite(solution.log_partition)
    assert np.isfinite(gm.Auto().gradient(solution, g).values).all()
    assert np.isfinite(solution.pull_back_logs(g)).all()


@each_inference
def test_a_log_loss_is_exact_where_the_marginal_underflows(inference):
    graph = gm.FactorGraph([2, 2], [(0, 1)], gm.Potts())
    solution = truncate(gm.Model(graph, [0, -3000, 0, 0, 0]), inference)
    temperature = 1.75 if isinstance(inference, gm.Counting) else 1.0
    assert solution.marginals[1] == 0
    assert solution.log_marginals[1] == pytest.approx(-3000 / temperature)
    assert_close(solution.pull_back_logs([0, 1, 0, 0])[:2], np.array([-1, 1]) / temperature)


def test_a_loss_on_a_rare_state_needs_no_convergence():
    theta = normal_model(GRID, 3.0).theta.copy()
    theta[0] = -690
    solution = truncate(gm.Model(GRID, theta), gm.TreeReweighted(0.5), sweeps=1)
    on_logs = np.eye(GRID.size)[0]
    gradient = gm.Unrolled(1e-12).gradient(solution, on_logs / solution.marginals[0])
    assert_close(gradient.values, solution.pull_back_logs(on_logs))


def test_messages_that_double_with_each_sweep_stay_finite():
    graph = gm.FactorGraph([2, 2], [(0, 1)] * 4, gm.Shared())
    model = gm.Model(graph, [1, 0, 0, 0, 0, -np.inf, -np.inf, 0])
    solution = truncate(model, gm.Bethe(), sweeps=1000)
    assert_close(solution.marginals, [1, 0, 1, 0, 4, 0, 0, 0])
    assert -np.inf < solution.log_marginals[1] < -1e100
    assert not solution.pull_back(random_g(model)).any()


def test_a_gradient_that_overflows_is_an_error():
    unstable = ising(gm.FactorGraph([2, 2], [(0, 1)] * 4), coupling=3.0)
    solution = truncate(unstable, gm.Bethe(), sweeps=1000)
    with pytest.raises(gm.ConvergenceError, match=r"overflows.*fewer sweeps"):
        solution.pull_back([1, 0, 0, 0])


def test_many_labels_cost_no_table_for_each_edge():
    states = 50_000
    graph = gm.FactorGraph([states] * 4, [(0, 1), (0, 2), (3, 0)], gm.Potts())
    theta = np.zeros(graph.size)
    graph.factors_view(theta)[:] = math.log(states - 1)
    solution = truncate(gm.Model(graph, theta), gm.Bethe(), sweeps=1)
    assert_close(graph.factors_view(solution.marginals), 0.5, 1e-9)
    assert_close(solution.log_partition_gradient(), solution.marginals, 1e-9)


# The tape


@each_inference
@pytest.mark.parametrize("sweeps", [1, 11])
def test_checkpoints_change_no_bit(inference, sweeps, monkeypatch):
    model = normal_model(MIXED)
    g = random_g(model)
    whole = truncate(model, inference, sweeps)
    monkeypatch.setattr(tape, "TAPE_BYTES", 0)
    solution = truncate(model, inference, sweeps)
    assert np.array_equal(solution.marginals, whole.marginals)
    for _ in range(2):
        assert np.array_equal(solution.pull_back(g), whole.pull_back(g))


def test_a_tape_over_its_budget_grows_like_the_root_of_the_sweeps(monkeypatch):
    monkeypatch.setattr(tape, "TAPE_BYTES", 2**18)
    model = gm.random_model(gm.FactorGraph([50] * 3, [(0, 1), (1, 2), (2, 0)], gm.Potts()))
    g = random_g(model)
    truncate(model, gm.Bethe()).pull_back(g)  # so that the compiler is not measured
    tracemalloc.start()
    truncate(model, gm.Bethe(), sweeps=400).pull_back(g)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 * 8 * model.graph.message_size


def test_no_result_depends_on_the_threads():
    model = gm.random_model(gm.FactorGraph.grid(50, 50, 26, gm.Banded(3)))
    g = random_g(model)
    results = []
    for count in (1, 2):
        with gm.threads(count):
            solution = truncate(model, gm.TreeReweighted(0.5), sweeps=1)
            results.append([solution.marginals, gm.Auto().gradient(solution, g).values])
    assert np.array_equal(*results)


@pytest.mark.parametrize("graph", [GRID, gm.FactorGraph.grid(8, 8, 3, gm.Potts())], ids=repr)
def test_a_solution_survives_a_pickle(graph):
    solution = truncate(normal_model(graph), gm.Bethe())
    g = random_g(solution.model)
    assert np.array_equal(pickle.loads(pickle.dumps(solution)).pull_back(g), solution.pull_back(g))


# Arguments


def test_the_tolerance_and_the_start_are_not_used():
    model = normal_model(GRID)
    solution = truncate(model, gm.Bethe())
    again = gm.infer(model, solution.inference, tol=0.5, start=solution)
    assert np.array_equal(again.marginals, solution.marginals)
    assert_close(gm.infer(model, start=solution).marginals, gm.infer(model).marginals)


@pytest.mark.parametrize(
    "wrong", [gm.Exact(), gm.Gibbs(), gm.Truncated(gm.Bethe(), 1), gm.Bethe, "bethe"], ids=repr
)
def test_an_inference_without_sweeps_is_refused(wrong):
    with pytest.raises(TypeError, match=r"Truncated needs Bethe\(\)"):
        gm.Truncated(wrong, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inference": gm.Bethe(damping=0.5)}, "does not damp"),
        ({"inference": gm.Bethe(algorithm="newton")}, "only sweeps"),
        ({"sweeps": 0}, "sweeps must be"),
        ({"sweeps": 2.0}, "sweeps must be"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(gm.Truncated(gm.Bethe(), 3), **change)


def test_a_bad_cotangent_is_refused():
    solution = truncate(normal_model(GRID), gm.Bethe())
    with pytest.raises(ValueError, match="g has shape"):
        solution.pull_back(np.ones(GRID.size - 1))
    with pytest.raises(ValueError, match="g is inf at state 0 of variable 0"):
        solution.pull_back_logs(np.full(GRID.node_size, np.inf))


def test_a_converged_solution_has_no_tape():
    solution = gm.infer(normal_model(GRID).with_evidence({0: 0}))
    assert not solution.has_tape
    assert solution.log_partition_gradient() is solution.marginals
    assert_close(np.exp(solution.log_marginals), solution.marginals)
    for pull_back in (solution.pull_back, solution.pull_back_logs):
        with pytest.raises(gm.NotApplicableError, match="has no tape"):
            pull_back(random_g(solution.model))


def test_the_command_line_names_the_inference_and_its_options():
    spec = "truncated[inference=trw,rho=0.5,sweeps=10]"
    assert make_inference(spec) == gm.Truncated(gm.TreeReweighted(0.5), 10)
    assert make_inference("truncated[sweeps=2]") == gm.Truncated(gm.Bethe(), 2)
    for wrong, message in [
        ("truncated", "needs a number of sweeps"),
        ("truncated[inference=exact,sweeps=2]", "Truncated needs Bethe"),
        ("truncated[rho=0.5,sweeps=2]", "Bethe has no option 'rho'"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_inference(wrong)
