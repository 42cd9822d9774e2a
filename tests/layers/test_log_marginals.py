"""Log-marginals far below float64's range, against enumeration in logs. No framework is needed."""

import itertools

import numpy as np
import pytest
import scipy.special
from helpers import assert_within_contract
from layer_cases import GRAPH, THETA
from precise import find_truth

import gradmethods as gm
from gradmethods.layers.batched import Layer

TREE = gm.FactorGraph([2, 3, 2], [(0, 1), (1, 2)])
PAIRS = [(0, 1), (1, 2), (1, 3)]
EXACT_ON_TREES = pytest.mark.parametrize("inference", [gm.Bethe(), gm.Exact()], ids=repr)


def evaluate(graph, theta, inference, outputs=None, method=None):
    layer = Layer.of(graph, outputs or graph.size, inference, method, None, log=True)
    return layer.evaluate(theta)


def enumerate_logs(graph, theta):
    """log E[f_k] for each statistic, and its Jacobian E[f_k f] / E[f_k] − E[f]."""
    dense = graph.dense()
    rows = []
    for states in itertools.product(*map(range, graph.cardinalities)):
        row = np.zeros(dense.size)
        for variable, state in enumerate(states):
            dense.variable_view(row, variable)[state] = 1
        for factor, scope in enumerate(dense.scopes):
            dense.factor_view(row, factor)[tuple(states[variable] for variable in scope)] = 1
        rows.append(graph.contract(row))
    counts = np.array(rows)
    log_p = scipy.special.log_softmax((np.where(counts > 0, theta, 0.0) * counts).sum(axis=1))
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = log_p + np.log(counts.T)
        logs = scipy.special.logsumexp(terms, axis=1)
        given = np.nan_to_num(scipy.special.softmax(terms, axis=1))
    jacobian = given @ counts - np.exp(log_p) @ counts
    return logs, np.where(logs[:, None] > -np.inf, jacobian, 0.0)


def assert_is_enumeration(graph, theta, inference, outputs=None):
    logs, jacobian = enumerate_logs(graph, theta)
    evaluation = evaluate(graph, theta, inference, outputs)
    count = len(evaluation.output)
    np.testing.assert_allclose(evaluation.output, logs[:count], rtol=1e-12, atol=3e-5)
    g = np.random.default_rng(0).normal(size=count)
    assert_within_contract(evaluation.pull_back(g), g @ jacobian[:count])


def with_gaps(graph, gap):
    theta = gm.random_model(graph, seed=1).theta.copy()
    graph.variable_view(theta, 0)[1] += gap
    graph.variable_view(theta, 1)[0] -= gap / 2
    return theta


@EXACT_ON_TREES
@pytest.mark.parametrize("gap", [0, 110, 1e4, 1e9])
def test_states_that_their_own_potentials_make_rare(inference, gap):
    assert_is_enumeration(TREE, with_gaps(TREE, gap), inference)


@EXACT_ON_TREES
@pytest.mark.parametrize("outputs", [TREE.node_size, TREE.size])
@pytest.mark.parametrize("strength", [20, 1000])
def test_entries_that_couplings_make_rare(inference, outputs, strength):
    theta = strength * np.random.default_rng(2).normal(size=TREE.size)
    assert_is_enumeration(TREE, theta, inference, outputs)


@EXACT_ON_TREES
def test_a_coupling_overrules_a_gap(inference):
    theta = np.zeros(TREE.size)
    TREE.variable_view(theta, 0)[1] = -100
    TREE.factor_view(theta, 0)[1] = [99, 98, 100]
    assert_is_enumeration(TREE, theta, inference)


@EXACT_ON_TREES
@pytest.mark.parametrize("gap", [0, 2000])
def test_impossible_entries_beside_rare_ones(inference, gap):
    theta = with_gaps(TREE, gap)
    TREE.variable_view(theta, 1)[2] = -np.inf
    TREE.factor_view(theta, 0)[1, 1] = -np.inf
    TREE.factor_view(theta, 1)[:2, 0] = -np.inf
    assert_is_enumeration(TREE, theta, inference)


def test_exact_gradients_of_rare_entries_that_the_method_cannot_resolve():
    class Coarse(gm.Perturbation):
        def compute(self, solution, g):
            if g[solution.marginals < 1e-9].any():
                raise gm.ConvergenceError("too rare")
            return super().compute(solution, g)

    theta = with_gaps(TREE, 110)
    g = np.random.default_rng(0).normal(size=TREE.size)
    gradient = evaluate(TREE, theta, gm.Exact(), method=Coarse()).pull_back(g)
    assert_within_contract(gradient, g @ enumerate_logs(TREE, theta)[1])


def test_a_state_that_only_a_whole_loop_rules_out():
    graph = gm.FactorGraph([3, 2, 2], [(0, 1), (1, 2), (2, 0)])
    theta = gm.random_model(graph).theta.copy()
    for factor in range(graph.n_factors):
        graph.factor_view(theta, factor)[[0, 1], [0, 1]] = -np.inf
    assert_is_enumeration(graph, theta, gm.Exact())


@EXACT_ON_TREES
@pytest.mark.parametrize("kind", [gm.Shared(), gm.Banded(2)], ids=repr)
@pytest.mark.parametrize("gap", [0, 3000])
def test_statistics_that_sum_entries_of_different_depths(inference, kind, gap):
    graph = gm.FactorGraph([3] * 4, PAIRS, kind)
    theta = with_gaps(graph, gap)
    graph.variable_view(theta, 1)[1] += gap / 3
    graph.variable_view(theta, 2)[2] = -np.inf
    assert_is_enumeration(graph, theta, inference)


def test_statistics_that_no_deep_state_matters_to_need_no_tables(monkeypatch):
    monkeypatch.setattr("gradmethods.layers.logs.log_marginals.dense_model", None)
    graph = gm.FactorGraph([3] * 4, PAIRS, gm.Banded(2))
    theta = gm.random_model(graph).theta.copy()
    graph.variable_view(theta, 0)[:2] = -1e9, -np.inf
    graph.variable_view(theta, 2)[0] = -1000
    assert_is_enumeration(graph, theta, gm.Bethe())


@pytest.mark.parametrize(
    "inference", [gm.Bethe(), gm.TreeReweighted(0.5), gm.MeanField()], ids=repr
)
def test_on_a_loop_it_is_the_limit_of_truncated_sweeps(inference):
    theta = with_gaps(GRAPH, 1000)
    converged = evaluate(GRAPH, theta, inference)
    truncated = evaluate(GRAPH, theta, gm.Truncated(inference, 60))
    np.testing.assert_allclose(converged.output, truncated.output, rtol=0, atol=3e-5)
    g = np.random.default_rng(0).normal(size=GRAPH.size)
    assert_within_contract(converged.pull_back(g), truncated.pull_back(g))


@pytest.mark.parametrize("inference", [gm.Bethe(damping=0.3), gm.Bethe(algorithm="newton")])
def test_options_that_truncated_sweeps_refuse(inference):
    theta = gm.random_model(TREE).theta.copy()
    TREE.factor_view(theta, 0)[0, 0] = -1e4
    assert_is_enumeration(TREE, theta, inference)


def tied_ring(coupling):
    graph = gm.FactorGraph([2] * 3, [(0, 1), (1, 2), (2, 0)])
    theta = gm.random_model(graph, seed=1).theta.copy()
    graph.factors_view(theta)[:] += coupling * np.eye(2)
    return graph, theta


def test_rare_entries_of_a_tied_loop_are_settled():
    """The marginals are within tol while these logs are still off by 0.3."""
    graph, theta = tied_ring(8)
    inference = gm.TreeReweighted(0.5)
    solution = gm.infer(gm.Model(graph, theta), inference)
    truth = find_truth(solution, np.zeros(graph.size), np.full(graph.n_factors, 0.5))
    logs = evaluate(graph, theta, inference).output
    np.testing.assert_allclose(logs, np.log(truth.marginals), rtol=0, atol=3e-5)


@pytest.mark.parametrize("coupling", [40, 1000])
def test_rare_entries_that_cannot_be_settled_raise(coupling):
    graph, theta = tied_ring(coupling)
    inference = gm.TreeReweighted(0.5)
    with pytest.raises(gm.ConvergenceError, match="log=True cannot be met"):
        evaluate(graph, theta, inference)
    assert np.isfinite(evaluate(graph, theta, inference, graph.node_size).output).all()


class Tempered:
    """A user's inference: the exact marginals at θ over a temperature."""

    has_symmetric_jacobian = True

    def __init__(self, temperature):
        self.temperature = temperature

    def solve(self, model, tol, start=None):
        exact = gm.infer(gm.Model(model.graph, model.theta / self.temperature), gm.Exact())
        return gm.Solution(model, self, exact.marginals, self.temperature * exact.log_partition)


def test_a_users_inference_is_lifted_only_where_that_is_right():
    theta = with_gaps(TREE, 1000)
    assert_is_enumeration(TREE, theta, Tempered(1), TREE.node_size)
    with pytest.raises(gm.NotApplicableError, match="one to one"):
        evaluate(TREE, theta, Tempered(2))
    TREE.factor_view(theta, 0)[0, 0] = -1e4
    with pytest.raises(gm.NotApplicableError, match="a probability below"):
        evaluate(TREE, theta, Tempered(1))


def test_a_state_that_was_never_sampled_raises():
    with pytest.raises(gm.NotApplicableError, match="a probability below"):
        Layer.of(TREE, TREE.size, gm.Gibbs(), None, 0.1, log=True).evaluate(with_gaps(TREE, 110))


def test_a_users_method_on_truncated_sweeps():
    class Doubled(gm.Unrolled):
        def compute(self, solution, g):
            return super().compute(solution, g).scaled(2)

    inference = gm.Truncated(gm.Bethe(), 2)
    g = np.arange(GRAPH.size, dtype=float)
    theirs = evaluate(GRAPH, THETA[0], inference, method=Doubled()).pull_back(g)
    assert_within_contract(theirs, 2 * evaluate(GRAPH, THETA[0], inference).pull_back(g))
    with pytest.raises(gm.NotApplicableError, match="use Auto or Unrolled"):
        evaluate(GRAPH, with_gaps(GRAPH, 1000), inference, method=Doubled()).pull_back(g)
