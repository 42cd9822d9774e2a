import gc
import weakref

import numpy as np
import pytest
from helpers import random_g
from structured_models import GRAPHS

import gradmethods as gm
from gradmethods.learning.losses import LOSSES
from gradmethods.learning.objective import Objective

TRUNCATED = [gm.Truncated(gm.TreeReweighted(0.5), 1), gm.Truncated(gm.MeanField(), 2)]
COMPLETE = [0, 2, 1, 1, 2, 0]
SOME_MISSING = [-1, -1, 1, -1, -1, 0]


def assert_matches_differences(objective, model):
    step = 1e-6 * random_g(model)
    difference = (objective(model.theta + step)[0] - objective(model.theta - step)[0]) / 2
    assert objective(model.theta)[1] @ step == pytest.approx(difference, rel=1e-6)


@pytest.mark.parametrize("inference", TRUNCATED, ids=repr)
@pytest.mark.parametrize("labels", [COMPLETE, SOME_MISSING], ids=["complete", "missing"])
@pytest.mark.parametrize("loss", ["surrogate", "univariate", "clique"])
def test_the_gradient_is_that_of_the_truncated_loss(inference, labels, loss):
    potts = GRAPHS["potts"]
    graphs = (
        [potts, potts.dense()] if loss == "clique" else [potts, GRAPHS["shared"], potts.dense()]
    )
    for graph in graphs:
        theta = gm.random_model(graph, strength=2).theta.copy()
        theta[1] = -np.inf
        objective = Objective(graph, labels, LOSSES[loss], inference)
        assert_matches_differences(objective, gm.Model(graph, theta))


@pytest.mark.parametrize("inference", TRUNCATED, ids=repr)
def test_the_clamped_term_is_the_truncated_log_partition_and_em_takes_its_tangent(inference):
    model = gm.random_model(GRAPHS["potts"].dense(), strength=2)
    objective = Objective(model.graph, SOME_MISSING, LOSSES["surrogate"], inference)
    value, gradient = objective(model.theta)
    clamped = gm.infer(model.with_evidence({2: 1, 5: 0}), inference)
    assert value == pytest.approx(gm.infer(model, inference).log_partition - clamped.log_partition)

    objective.expect(model.theta)
    assert objective(model.theta)[0] == pytest.approx(value)
    np.testing.assert_allclose(objective(model.theta)[1], gradient)
    assert_matches_differences(objective, gm.random_model(model.graph, seed=1))


def test_no_tape_is_kept_between_calls():
    solutions = []

    class Watched(gm.Truncated):
        def solve(self, model, tol, start=None):
            solution = super().solve(model, tol, start)
            solutions.append(weakref.ref(solution))
            return solution

    model = gm.random_model(GRAPHS["potts"])
    objective = Objective(model.graph, COMPLETE, LOSSES["univariate"], Watched(gm.MeanField(), 2))
    objective(model.theta)
    gc.collect()
    assert [solution() for solution in solutions] == [None]
