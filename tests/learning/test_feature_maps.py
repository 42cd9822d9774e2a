"""The linear map from a CRF's weights to θ, and its transpose."""

import numpy as np
import pytest

import gradmethods as gm
from gradmethods.backend.features import affine, affine_transpose
from gradmethods.learning.examples import Features, Weights


@pytest.mark.parametrize(
    ("factors", "edge_shape"),
    [(gm.Dense(), (2, 3, 3)), (gm.Shared(), (1, 3, 3)), (gm.Banded(2), (2, 2))],
    ids=repr,
)
def test_theta_and_its_pull_back_are_adjoint(factors, edge_shape):
    rng = np.random.default_rng(0)
    depth = edge_shape[0] - 1
    pixels = rng.normal(size=(3, 4, 2))
    edge_features = rng.normal(size=(17, depth))
    example = Features(gm.Example(pixels, edge_features=edge_features))
    weights = Weights(rng.normal(size=(3, 3)), rng.normal(size=edge_shape))
    graph = example.graph(3, factors)
    g = rng.normal(size=graph.size)
    pulled_back = example.pull_back(graph, g)
    assert example.theta(graph, weights) @ g == pytest.approx(weights.flat() @ pulled_back)


@pytest.mark.parametrize("rows", [0, 3, 128, 301])
@pytest.mark.parametrize(("n_features", "outputs"), [(0, 4), (1, 2), (23, 9)])
def test_the_feature_products_are_those_of_numpy(rows, n_features, outputs):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, n_features))
    weights = rng.normal(size=(n_features + 1, outputs))
    gradient = rng.normal(size=(rows, outputs))
    padded = np.column_stack([features, np.ones(rows)])
    product = np.empty((rows, outputs))
    affine(features, weights, product)
    assert np.allclose(product, padded @ weights, rtol=0, atol=1e-12)
    pulled_back = affine_transpose(features, gradient)
    assert np.allclose(pulled_back, padded.T @ gradient, rtol=0, atol=1e-12)
