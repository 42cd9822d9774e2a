import numpy as np
import pytest
from structured_models import GRAPHS, outcome, with_hard_zeros

import gradmethods as gm
from gradmethods.model.support import finite_tables, pruned_unaries


@pytest.mark.parametrize("name", GRAPHS)
def test_the_possible_states_are_those_of_the_dense_model(name):
    for seed in range(100):
        model = with_hard_zeros(GRAPHS[name], seed, 0.15, on_statistics=seed / 150)
        expected = outcome(pruned_unaries, model.dense())
        np.testing.assert_array_equal(outcome(pruned_unaries, model), expected)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_zero_between_possible_states_is_found_as_in_the_dense_model(name):
    graph = GRAPHS[name]
    for seed in range(100):
        model = with_hard_zeros(graph, seed, on_statistics=0.08)
        if outcome(pruned_unaries, model) is gm.InvalidModelError:
            continue
        found = outcome(finite_tables, model)
        if isinstance(found, np.ndarray):
            found = graph.expand(found)
        np.testing.assert_array_equal(found, outcome(finite_tables, model.dense()))


def test_evidence_travels_along_a_chain_of_bands_too_large_for_tables():
    graph = gm.FactorGraph([20_000, 20_000, 2], [(0, 1), (1, 2)], gm.Potts())
    theta = np.zeros(graph.size)
    theta[graph.node_size :] = -np.inf  # neighbours must differ
    model = gm.Model(graph, theta).with_evidence({0: 7, 2: 1})
    impossible = pruned_unaries(model)[20_000:40_000] == -np.inf
    assert np.flatnonzero(impossible).tolist() == [1, 7]
