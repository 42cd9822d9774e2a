"""Log losses on labels that are very unlikely, on trees, where enumeration has the answer."""

import numpy as np
import pytest
from helpers import assert_within_contract, each_method

import gradmethods as gm
from gradmethods.methods.differences.quotients import Quotient
from gradmethods.methods.differences.rare_entries import RareEntries
from gradmethods.study.oracles import enumerate_model

CHAIN = gm.FactorGraph([2, 2, 2], [(0, 1), (1, 2)])


def log_loss_and_its_gradient(model, entries):
    _, marginals, covariance = enumerate_model(model)
    g = np.zeros(model.graph.size)
    g[entries] = -1 / marginals[entries]
    return g, covariance @ g


@each_method
def test_rare_entries_that_depend_on_each_other(method):
    """Lifting one of them changes the distribution given another, however small the lift."""
    model = gm.Model(CHAIN, [37, -295, 32, -28, 33, -26, 15, 38, 18, -28, -19, 34, -6, 10])
    g, truth = log_loss_and_its_gradient(model, [1, 3, 7, 13])
    assert_within_contract(method().gradient(gm.infer(model), g).values, truth)


@each_method
def test_an_entry_that_underflows_before_its_table_is_normalised(method):
    graph = gm.FactorGraph([2, 3, 2], [(1, 0), (1, 2)])
    unaries = [0, 0, -264, 1, 1, 0, 0]
    tables = [167, -199, -233, 256, -149, -159, 212, -44, -122, -187, 169, -188]
    model = gm.Model(graph, np.append(unaries, tables))
    solution = gm.infer(model)
    assert np.allclose(solution.marginals, enumerate_model(model)[1], rtol=1e-9, atol=1e-300)
    g, truth = log_loss_and_its_gradient(model, [18])
    assert_within_contract(method().gradient(solution, g).values, truth)


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_a_favoured_state_that_a_mask_rules_out_does_not_unsettle_a_rare_one(mask):
    graph = gm.FactorGraph([3, 2], [(0, 1)])
    model = gm.Model(graph, [0, -150, 40, 0, 0, 0, 1, 1, 0, mask, mask])
    g, truth = log_loss_and_its_gradient(model, [1])
    assert_within_contract(gm.Auto().gradient(gm.infer(model), g).values, truth)


def test_the_splitting_ends_once_one_entry_is_hopeless(monkeypatch):
    """Each group costs many runs of inference, so trying them all would look like a hang."""
    groups = []

    def unresolved(_, entries):
        groups.append(len(entries))
        return Quotient(np.zeros(1), error=float(len(entries)))

    monkeypatch.setattr(RareEntries, "_together", unresolved)
    RareEntries(None, None, None, allowance=1e-6).gradient(np.arange(16))
    assert groups == [16, 8, 4, 2, 1]
