"""The reference gradient, where only one method applies."""

import dataclasses

import numpy as np
import pytest
from helpers import random_g, relative_error

import gradmethods as gm
from gradmethods.study.cases import Case, Instance
from gradmethods.study.measure import CaseBenchmark
from gradmethods.study.oracles import enumerate_model
from gradmethods.study.reference import find_reference

TRUNCATED = "truncated[inference=trw,rho=0.5,sweeps=2]"
TOL = 1e-6


def benchmark(inference, strength=1.0):
    instance = Instance.generated("mixed", size=3, states=2, strength=strength)
    return CaseBenchmark(Case(instance, inference), TOL, on_run=lambda: None)


def test_the_reference_of_exact_inference_is_the_covariance():
    model = gm.random_grid(3, 2).with_evidence({0: 1})
    g = random_g(model)
    reference = find_reference(gm.infer(model, gm.Exact()), g, TOL)
    assert reference.methods == "perturbation[sides=4] and directional differences"
    assert reference.disagreement < TOL / 30
    assert relative_error(reference.values, enumerate_model(model)[2] @ g) < TOL / 30


@pytest.mark.parametrize("strength", [1.0, 8.0])
def test_differences_confirm_the_gradient_of_truncated_sweeps(strength):
    case = benchmark(TRUNCATED, strength)
    assert case.columns["reference"] == "unrolled and directional differences"
    assert case.columns["reference_error"] < TOL / 30
    assert case.measure("auto", TOL)["status"] == "ok"


@pytest.mark.parametrize("entry", [0, -1], ids=["a state", "a table"])
def test_a_reference_that_is_wrong_in_one_entry_confirms_nothing(entry, monkeypatch):
    compute = gm.Unrolled.compute
    error = 20 * TOL

    def wrong(self, solution, g):
        gradient = compute(self, solution, g)
        values = gradient.values.copy()
        values[entry] += error * np.linalg.norm(values)
        return dataclasses.replace(gradient, values=values)

    monkeypatch.setattr(gm.Unrolled, "compute", wrong)
    case = benchmark(TRUNCATED)
    assert error / 4 < case.columns["reference_error"] < 4 * error
    assert case.measure("unrolled", TOL)["status"] == "unverified"
