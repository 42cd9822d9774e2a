"""Sweeps in float32 make the same updates as those in float64, and never decide a result."""

import numba
import numpy as np
import pytest
from helpers import assert_within_contract, ising, random_g

import gradmethods as gm
from gradmethods.backend.moments import covariance_with
from gradmethods.backend.plan import Plan, plan
from gradmethods.backend.runtime.transposition import gather_items, scatter_items
from gradmethods.backend.sweeps.adjoint import Adjoint, AdjointUpdate
from gradmethods.backend.sweeps.update import MessageUpdate
from gradmethods.inference.progress import Verdict
from gradmethods.inference.sweeps import log_sweeps, pass_messages, probability_sweeps


def plaquettes():
    index = np.arange(20 * 23).reshape(20, 23)
    corners = [index[:-1, :-1], index[:-1, 1:], index[1:, :-1], index[1:, 1:]]
    squares = np.stack(corners, axis=-1).reshape(-1, 4).tolist()
    states = np.append(np.where(index % 2, 2, 3), 1)
    return gm.FactorGraph(states, [*squares, (), (5,), (7, index.size, 8)])


GRAPHS = {
    "binary": gm.FactorGraph.grid(13, 17, 2),
    "five states": gm.FactorGraph.grid(17, 13, 5),
    "irregular": gm.random_regular_graph(302, 3),
    "higher order": plaquettes(),
}
each_graph = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
each_weight = pytest.mark.parametrize("rho", [1.0, 0.5, None])


def is_single(update):
    state = update.beliefs if isinstance(update, MessageUpdate) else update.belief_bars
    return state.dtype == np.float32


@pytest.fixture
def single_sweeps(monkeypatch):
    """The update of each sweep in float32 so far."""
    updates = []

    def recording(sweep):
        def record(update, damping):
            if is_single(update):
                updates.append(update)
            return sweep(update, damping)

        return record

    for kind in (MessageUpdate, AdjointUpdate):
        monkeypatch.setattr(kind, "sweep", recording(kind.sweep))
    return updates


def forbid_float32(monkeypatch):
    monkeypatch.setattr(Plan, "packing", property(lambda _: None))


@numba.njit
def there_and_back(source, starts, count, work, target, lanes):
    gather_items(source, starts, 0, count, work, 0, lanes)
    scatter_items(target, starts, 0, count, work, 0, lanes)


@pytest.mark.parametrize(("lanes", "dtype"), [(1, np.float64), (8, np.float64), (16, np.float32)])
def test_entries_move_into_lanes_and_back(lanes, dtype):
    source = np.arange(1.0, 1000)
    starts = np.random.default_rng(0).permutation(lanes) * 41
    for count in range(1, 34):
        work = np.zeros(count * lanes, dtype)
        target = np.zeros(999)
        places = starts + np.arange(count)[:, None]
        there_and_back(source, starts, count, work, target, (0,) * lanes)
        assert np.array_equal(work, source[places].ravel())
        assert np.array_equal(target, np.where(np.isin(np.arange(999), places), source, 0))


@each_graph
@each_weight
def test_float32_sweeps_follow_the_float64_ones(graph, rho):
    model = gm.random_model(graph).with_evidence({3: 1})
    counting = gm.TreeReweighted(rho).counting(graph)
    double = probability_sweeps(model, counting, None)
    adopting = probability_sweeps(model, counting, None)
    single = adopting.single_copy()
    for _ in range(3):
        assert single.sweep(0.0) == pytest.approx(double.sweep(0.0), rel=1e-4)
    adopting.adopt(single)
    double.sweep(0.0)
    adopting.sweep(0.0)
    assert np.allclose(double.finish()[0], adopting.finish()[0], rtol=2e-5, atol=0)


@each_graph
def test_sweeps_in_logs_can_adopt_a_float32_copy_too(graph):
    model = gm.random_model(graph).with_evidence({3: 1})
    counting = gm.Bethe().counting(graph)
    double = log_sweeps(model, counting, None)
    adopting = log_sweeps(model, counting, None)
    single = adopting.single_copy()
    for _ in range(3):
        single.sweep(0.0)
        double.sweep(0.0)
    adopting.adopt(single)
    double.sweep(0.0)
    adopting.sweep(0.0)
    assert np.allclose(double.finish()[0], adopting.finish()[0], rtol=2e-5, atol=0)


@each_graph
@each_weight
@pytest.mark.parametrize("on_tables", [False, True])
def test_the_float32_adjoint_follows_the_float64_one(graph, rho, on_tables):
    solution = gm.infer(gm.random_model(graph).with_evidence({3: 1}), gm.TreeReweighted(rho))
    g = random_g(solution.model)[: None if on_tables else graph.node_size]
    seeds, _ = covariance_with(graph, solution.marginals, g)
    arguments = graph, solution.marginals, None, solution.counting.weights, seeds
    double = Adjoint(*arguments, is_consistent=True)
    adopting = Adjoint(*arguments, is_consistent=True)
    single = adopting.single_copy()
    for damping in (0.0, 0.5, 0.0):
        assert single.sweep(damping) == pytest.approx(double.sweep(damping), rel=1e-4)
    adopting.adopt(single)
    assert np.allclose(double.gradient()[0], adopting.gradient()[0], rtol=0, atol=1e-5)


@each_graph
@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-10])
def test_the_contract_holds_after_sweeps_in_float32(graph, tol, single_sweeps, monkeypatch):
    model = gm.random_model(graph, seed=1)
    solution = gm.infer(model, tol=tol)
    warm = solution.resolve(model.theta * 1.2, tol)
    gradient = gm.BackBP(tol).gradient(solution, random_g(model))
    assert {type(each) for each in single_sweeps} == {MessageUpdate, AdjointUpdate}
    assert len(single_sweeps) < solution.iterations + warm.iterations + gradient.work.sweeps

    forbid_float32(monkeypatch)
    exact = gm.infer(model, tol=1e-13)
    assert np.abs(solution.marginals - exact.marginals).max() <= tol
    assert np.abs(warm.marginals - exact.resolve(model.theta * 1.2, 1e-13).marginals).max() <= tol
    truth = gm.Cholesky(1e-11).gradient(exact, random_g(model)).values
    assert_within_contract(gradient.values, truth, tol)


def test_a_float32_sweep_that_overflows_is_discarded(monkeypatch):
    model = gm.random_model(GRAPHS["five states"])
    expected = gm.infer(model)
    sweep = MessageUpdate.sweep

    def overflowing(update, damping):
        if is_single(update):
            update.tables.values[7] = np.inf
        return sweep(update, damping)

    monkeypatch.setattr(MessageUpdate, "sweep", overflowing)
    assert np.allclose(gm.infer(model).marginals, expected.marginals, rtol=0, atol=2e-9)


def test_a_hub_whose_neighbours_pull_both_ways(monkeypatch):
    """The product of the first messages underflows at the state that the later ones favour."""
    grid = gm.FactorGraph.grid(40, 40, 2)
    spokes = np.arange(41) * 37
    graph = gm.FactorGraph([2] * 1601, [*grid.scopes, *((spoke, 1600) for spoke in spokes)])
    field = np.zeros(1601)
    field[spokes] = np.where(np.arange(41) < 20, 30.0, -30.0)
    model = ising(graph, np.append(np.full(grid.n_factors, 0.1), np.full(41, 20.0)), field)
    assert plan(graph).packing
    found = gm.infer(model).marginals
    forbid_float32(monkeypatch)
    assert np.allclose(found, gm.infer(model).marginals, rtol=0, atol=2e-9)


@pytest.mark.parametrize("scale", [1e-25, 1e-8, 1e8, 1e25])
def test_the_size_of_the_loss_does_not_matter(scale):
    model = gm.random_model(GRAPHS["binary"])
    solution = gm.infer(model)
    expected = gm.Cholesky().gradient(solution, random_g(model)).values
    scaled = gm.BackBP().gradient(solution, scale * random_g(model)).values
    assert_within_contract(scaled / scale, expected)


def test_rounding_does_not_disturb_a_start_that_is_the_solution():
    model = ising(GRAPHS["binary"], 3.0)
    counting = gm.TreeReweighted().counting(model.graph)
    outcome = pass_messages(model, counting, None, 1e-9, max_sweeps=3, damping=0.0, patience=3)
    assert outcome.verdict is Verdict.CONVERGED


def test_a_capped_solve_does_not_end_on_a_float32_sweep():
    model = gm.random_model(GRAPHS["binary"])
    with pytest.raises(gm.ConvergenceError, match="raise max_iterations"):
        gm.infer(model, gm.Bethe(max_iterations=4), 1e-6)
    with pytest.raises(gm.ConvergenceError, match="raise max_iterations"):
        gm.BackBP(max_iterations=4).gradient(gm.infer(model), random_g(model))


def test_forests_and_small_graphs_are_not_packed():
    assert plan(gm.FactorGraph.grid(1, 5000, 2)).packing is None
    assert plan(gm.FactorGraph.grid(8, 8, 2)).packing is None
