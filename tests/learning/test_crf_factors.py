"""The estimator on each kind of factor, and through truncated inference."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from noisy_images import X, Y
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import gradmethods as gm
from gradmethods.study.oracles import enumerate_model

LABELS = 3
RIDGE = 0.05


@dataclass(frozen=True)
class Watched:
    """Tree-reweighted inference that takes any kind of factor, and records those it is given."""

    needs_tables: bool = False
    kinds: set = field(default_factory=set)

    def solve(self, model, tol, start=None):
        self.kinds.add(model.graph.factors)
        return gm.infer(model, gm.TreeReweighted(), tol, start)


def own_loss(graph, marginals, labels):
    return gm.losses.Likelihood()(graph, marginals, labels)


class OwnLikelihood(gm.losses.Likelihood):
    pass


def chains():
    """Short chains whose labels drift, with a noisy feature on each node and edge."""
    rng = np.random.default_rng(0)
    examples = []
    labels = []
    for _ in range(5):
        y = np.clip(1 + rng.integers(-1, 2, 4).cumsum(), 0, LABELS - 1)
        contrast = np.abs(np.diff(y)) + rng.normal(size=3)
        examples.append(gm.Example(y + rng.normal(size=4), [(0, 1), (1, 2), (2, 3)], contrast))
        labels.append(y)
    return examples, labels


def banded_chain(example, weights):
    """The model that the weights stand for, with its tables written out."""
    graph = gm.FactorGraph([LABELS] * 4, example.edges)
    theta = np.zeros(graph.size)
    graph.variables_view(theta)[:] = np.outer(example.nodes, weights.node[0]) + weights.node[1]
    bands = np.outer(example.edge_features, weights.edge[0]) + weights.edge[1]
    for a, b in np.ndindex(LABELS, LABELS):
        if abs(a - b) < bands.shape[1]:
            graph.factors_view(theta)[:, a, b] = bands[:, abs(a - b)]
    return gm.Model(graph, theta)


def slopes(function, weights, step=1e-5):
    flat = weights.flat()
    rises = [
        function(weights.like(flat + move)) - function(weights.like(flat - move))
        for move in step * np.eye(len(flat))
    ]
    return np.array(rises) / (2 * step)


@pytest.mark.parametrize(
    ("options", "fitted_on"),
    [
        ({"loss": "univariate", "n_labels": 2}, gm.Dense()),
        ({"loss": "univariate"}, gm.Shared()),
        ({"loss": "quadratic"}, gm.Shared()),
        ({"loss": "surrogate"}, gm.Shared()),
        ({"loss": "clique"}, gm.Dense()),
        ({"loss": own_loss}, gm.Dense()),
        ({"loss": OwnLikelihood()}, gm.Dense()),
        ({"method": gm.Cholesky()}, gm.Dense()),
    ],
)
def test_edges_share_their_table_where_nothing_reads_each_ones_own(options, fitted_on):
    inference = Watched()
    options = {"n_labels": LABELS} | options
    crf = gm.CRF(inference=inference, ridge=1, tol=1e-2, **options).fit(X[3:], Y[3:])
    assert inference.kinds == {fitted_on}

    inference.kinds.clear()
    (probabilities,) = crf.predict_proba(X[3:])
    assert inference.kinds == {gm.Shared()}
    (solution,) = crf.solutions(X[3:])
    assert solution.model.graph.factors == gm.Dense()
    assert np.allclose(
        solution.model.graph.pixels_view(solution.marginals), probabilities, atol=1e-5
    )


@pytest.mark.parametrize(
    "options", [{}, {"loss": "surrogate"}, {"loss": "surrogate", "optimizer": "em"}], ids=str
)
def test_a_shared_table_is_fitted_as_a_table_for_each_edge_is(options):
    rng = np.random.default_rng(0)
    labels = [np.where(rng.uniform(size=Y[2].shape) < 0.2, -1, Y[2]), Y[3]]
    dense, shared = (
        gm.CRF(factors=factors, ridge=RIDGE, **options).fit(X[2:], labels)
        for factors in (gm.Dense(), gm.Shared())
    )
    assert shared.loss_ == pytest.approx(dense.loss_, abs=1e-7)
    assert np.allclose(shared.weights_.flat(), dense.weights_.flat(), atol=1e-3)
    assert shared.solutions(X[3:])[0].model.graph.factors == gm.Shared()


@pytest.mark.parametrize(
    ("factors", "loss"),
    [(gm.Banded(2), "univariate"), (gm.Potts(), "surrogate"), (gm.Banded(2), "clique")],
    ids=str,
)
def test_edge_features_weight_the_band(factors, loss):
    """On a chain, inference is exact. So the fit is a minimum of the loss by enumeration."""
    examples, labels = chains()
    crf = gm.CRF(loss, factors=factors, ridge=0, tol=1e-7, inference_tol=1e-9).fit(examples, labels)
    assert crf.weights_.edge.shape == (2, factors.radius)

    def log_loss(example, y, weights):
        model = banded_chain(example, weights)
        log_partition, marginals, _ = enumerate_model(model)
        nodes = range(4), y
        if loss == "univariate":
            return -np.log(model.graph.variables_view(marginals)[nodes]).sum()
        if loss == "clique":
            tables = model.graph.factors_view(marginals)
            return -np.log(tables[range(3), y[:-1], y[1:]]).sum()
        score = model.graph.variables_view(model.theta)[nodes].sum()
        score += model.graph.factors_view(model.theta)[range(3), y[:-1], y[1:]].sum()
        return log_partition - score

    def objective(weights):
        return sum(log_loss(*pair, weights) for pair in zip(examples, labels, strict=True)) / 20

    assert objective(crf.weights_) == pytest.approx(crf.loss_, abs=1e-8)
    assert np.abs(slopes(objective, crf.weights_)).max() < 1e-5


def test_factors_is_a_parameter_like_any_other():
    crf = gm.CRF("quadratic", factors=gm.Banded(2))
    assert repr(crf) == "CRF(factors=Banded(radius=2), loss='quadratic')"
    assert clone(crf).get_params() == crf.get_params()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factors": gm.Shared()}, "they cannot have features"),
        ({"factors": gm.Shared([0, 1, 0])}, "without groups"),
    ],
)
def test_options_that_have_no_meaning_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gm.CRF(**options).fit(*chains())


def test_weights_are_not_read_as_those_of_another_kind(fitted):
    crf = gm.CRF(factors=gm.Potts(), warm_start=True)
    crf.weights_ = fitted.weights_
    with pytest.raises(ValueError, match="set factors as in that fit"):
        crf.predict(X)
    with pytest.raises(ValueError, match="without warm_start"):
        crf.fit(X, Y)


@pytest.mark.parametrize("factors", [None, gm.Potts()], ids=repr)
def test_a_fit_through_truncated_sweeps_minimises_the_loss_of_its_own_predictions(factors):
    """A warm start would make the fit's marginals differ from those of `predict_proba`."""
    inference = gm.Truncated(gm.TreeReweighted(0.5), sweeps=1)
    noisy = [X[3] + np.random.default_rng(0).normal(scale=0.5, size=X[3].shape)]
    crf = gm.CRF(factors=factors, inference=inference, ridge=0, tol=1e-6).fit(noisy, Y[3:])
    assert crf.converged_
    weights = crf.weights_

    def objective(weights):
        crf.weights_ = weights
        (probabilities,) = crf.predict_proba(noisy)
        return -np.log(np.take_along_axis(probabilities, Y[3][..., None], axis=-1)).mean()

    assert objective(weights) == pytest.approx(crf.loss_, abs=1e-9)
    assert np.abs(slopes(objective, weights)).max() < 1e-4


def test_a_surrogate_without_a_minimum_is_named_in_the_warning():
    crf = gm.CRF("surrogate", inference=gm.Truncated(gm.MeanField(), 1), ridge=0, max_iter=20)
    with pytest.warns(ConvergenceWarning, match="underestimates log Z"):
        crf.fit(X[3:], Y[3:])


@pytest.mark.parametrize("factors", ["potts", gm.Potts])
def test_factors_must_be_a_kind(factors):
    with pytest.raises(TypeError, match="factors must be Dense"):
        gm.CRF(factors=factors).fit(*chains())
