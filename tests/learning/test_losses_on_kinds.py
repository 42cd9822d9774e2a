import numpy as np
import pytest
from helpers import assert_within_contract, random_g
from structured_models import GRAPHS, forbid_tables, true_moments

import gradmethods as gm
from gradmethods.learning.losses import LOSSES, Likelihood, Quadratic, SmoothedError, Surrogate
from gradmethods.learning.objective import Objective

BANDED = [name for name, graph in GRAPHS.items() if isinstance(graph.factors, gm.Banded)]
CLIQUE_LOSSES = ["clique", "clique-quadratic", "clique-smooth"]


def labelings(graph):
    """Labels for all the variables, and the same with one missing. Some lie beyond any band."""
    labels = np.where(np.arange(graph.n_variables) % 2, 0, graph.cardinalities - 1)
    labels[-1] = 0
    return labels, np.append(labels[:-1], -1)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("loss", ["surrogate", "univariate", "quadratic", "smooth"])
def test_a_loss_on_the_variables_is_that_of_the_dense_model(name, loss):
    graph = GRAPHS[name]
    model = gm.random_model(graph, strength=0.3)
    for labels in labelings(graph):
        dense = Objective(graph.dense(), labels, LOSSES[loss], gm.MeanField())
        expected, of_dense = dense(model.dense().theta)
        value, gradient = Objective(graph, labels, LOSSES[loss], gm.MeanField())(model.theta)
        assert value == pytest.approx(expected, rel=1e-8)
        assert_within_contract(gradient, graph.contract(of_dense))


def test_the_surrogate_counts_the_observed_pairs_without_tables(monkeypatch):
    graph = gm.FactorGraph([2] * 4, [(0, 1), (1, 2), (2, 3)], gm.Shared())
    forbid_tables(monkeypatch)
    value, gradient = Objective(graph, [0, 0, 0, 1], Surrogate(), gm.MeanField())(np.zeros(12))
    assert value == pytest.approx(4 * np.log(2))
    assert gradient[8:] == pytest.approx(0.75 - np.array([2, 1, 0, 0]))


def test_the_surrogate_refuses_a_forbidden_distance_and_no_other():
    graph = gm.FactorGraph([3, 3], [(0, 1)], gm.Potts())
    theta = np.append(np.zeros(6), -np.inf)
    assert Objective(graph, [0, 2], Surrogate(), gm.Exact())(theta)[0] == pytest.approx(np.log(6))
    with pytest.raises(gm.ImpossibleLabelError, match="entry 0 of factor 0"):
        Objective(graph, [1, 1], Surrogate(), gm.Exact())(theta)


def test_clique_losses_score_the_distance():
    graph = gm.FactorGraph([4, 4], [(0, 1)], gm.Banded(2))
    marginals = np.append(np.full(8, 0.25), [0.5, 0.2])

    def values(labels):
        losses = [Likelihood("clique"), Quadratic("clique"), SmoothedError("clique", 1)]
        return [loss(graph, marginals, labels)[0] for loss in losses]

    within = [-np.log(0.2), 0.5**2 + 0.8**2 + 0.3**2, 1 / (1 + np.exp(0.2 - 0.5))]
    beyond = [-np.log(0.3), 0.5**2 + 0.2**2 + 0.7**2, 1 / (1 + np.exp(0.3 - 0.5))]
    assert values([2, 1]) == pytest.approx(within)
    assert values([0, 2]) == values([3, 0]) == pytest.approx(beyond)
    assert values([-1, 0]) == [0, 0, 0]


def test_an_edge_with_one_possible_distance_makes_no_mistake():
    graph = gm.FactorGraph([1, 1], [(0, 1)], gm.Potts())
    assert SmoothedError("clique", 1)(graph, np.ones(3), [0, 0])[0] == 0


@pytest.mark.parametrize("name", BANDED)
@pytest.mark.parametrize("loss", CLIQUE_LOSSES)
def test_the_gradient_of_a_clique_loss_matches_differences(name, loss):
    graph = GRAPHS[name]
    model = gm.random_model(graph, strength=0.3)
    step = 1e-6 * random_g(model)
    for labels in labelings(graph):
        objective = Objective(graph, labels, LOSSES[loss], gm.MeanField(), gm.Auto(1e-8), 1e-13)
        difference = (objective(model.theta + step)[0] - objective(model.theta - step)[0]) / 2
        assert objective(model.theta)[1] @ step == pytest.approx(difference, rel=1e-5)


def test_labels_beyond_the_band_are_scored_until_rounding_hides_them():
    graph = gm.FactorGraph([3, 3], [(0, 1)], gm.Potts())
    objective = Objective(graph, [0, 1], Likelihood("clique"), gm.Exact())
    unaries = gm.random_model(graph).theta[:6]
    model = gm.Model(graph, np.append(unaries, 12.0))
    marginals, _, log_partition = true_moments(model, np.zeros(7))
    unequal, _, log_unequal = true_moments(
        gm.Model(graph, np.append(unaries, -np.inf)), np.zeros(7)
    )
    value, gradient = objective(model.theta)
    assert value == pytest.approx(log_partition - log_unequal, rel=1e-10)
    assert_within_contract(gradient, marginals - unequal)
    with pytest.raises(gm.ImpossibleLabelError, match="distance of 1 or more on factor 0"):
        objective(np.append(unaries, 30.0))


@pytest.mark.parametrize("loss", CLIQUE_LOSSES)
def test_a_clique_loss_declines_shared_tables(loss):
    graph = GRAPHS["shared"]
    with pytest.raises(gm.NotApplicableError, match="each edge's own marginals"):
        LOSSES[loss](graph, np.ones(graph.size), np.zeros(6))
