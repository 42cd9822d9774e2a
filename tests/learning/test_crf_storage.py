"""Saved models and checkpoints."""

import json
import shutil

import numpy as np
import pytest
from helpers import DATA
from noisy_images import X, Y
from sklearn.base import clone

import gradmethods as gm


def test_saving_and_loading(tmp_path):
    crf = gm.CRF(
        gm.losses.Quadratic("clique"),
        inference=gm.TreeReweighted(0.4),
        method=gm.Symmlq(1e-5),
        tol=1e-3,
    )
    crf.fit(X, Y).save(tmp_path / "model")
    loaded = gm.CRF.load(tmp_path / "model")
    assert loaded.get_params() == crf.get_params()
    assert np.array_equal(loaded.predict_proba(X)[0], crf.predict_proba(X)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"factors": gm.Dense(), "inference": gm.Counting(1.0, 0.5, damping=0.1)},
        {"factors": gm.Shared(), "inference": gm.Truncated(gm.MeanField(), 2)},
        {"factors": gm.Banded(2), "inference": gm.Truncated(gm.Counting(0.8, 0.1), 3)},
        {
            "factors": gm.Potts(),
            "inference": gm.Truncated(gm.Bethe(), 1),
            "method": gm.Unrolled(1e-5),
        },
    ],
    ids=lambda options: repr(options["factors"]),
)
def test_factors_and_inference_come_back_whole(options, tmp_path):
    crf = gm.CRF(ridge=1, tol=1e-2, checkpoint=tmp_path / "checkpoint", **options)
    crf.fit(X[3:], Y[3:]).save(tmp_path / "model")
    for name in ("model", "checkpoint"):
        loaded = gm.CRF.load(tmp_path / name)
        assert loaded.get_params() == crf.get_params() | {"checkpoint": None}
        assert np.array_equal(loaded.predict_proba(X)[0], crf.predict_proba(X)[0])


def test_arrays_of_counting_numbers_come_back_whole(tmp_path):
    graph = gm.FactorGraph.grid(*Y[3].shape, 2)
    rng = np.random.default_rng(0)
    counting = gm.Counting(
        rng.uniform(0.5, 1, graph.n_factors), rng.uniform(size=graph.n_variables)
    )
    crf = gm.CRF(inference=gm.Truncated(counting, 2), ridge=1, tol=1e-2)
    clone(crf).fit(X[3:], Y[3:]).save(tmp_path / "model")
    loaded = gm.CRF.load(tmp_path / "model").inference
    assert loaded.sweeps == 2
    assert np.array_equal(loaded.inference.factors, counting.factors)
    assert np.array_equal(loaded.inference.variables, counting.variables)


@pytest.mark.parametrize(
    "change", [{"factors": gm.Banded(2)}, {"inference": gm.Truncated(gm.Bethe(), 2)}], ids=str
)
def test_a_checkpoint_is_tied_to_its_band_and_its_sweeps(change, tmp_path):
    inference = gm.Truncated(gm.Bethe(), 1)
    crf = gm.CRF(factors=gm.Potts(), inference=inference, tol=1e-2, checkpoint=tmp_path / "fit")
    curve = crf.fit(X[3:], Y[3:]).loss_curve_
    assert clone(crf).fit(X[3:], Y[3:]).loss_curve_ == curve
    with pytest.raises(ValueError, match="not a checkpoint of this fit"):
        crf.set_params(**change).fit(X[3:], Y[3:])


def test_a_loss_of_ones_own_must_be_passed_to_load(tmp_path):
    def mine(*arguments):
        return gm.losses.Likelihood()(*arguments)

    gm.CRF(mine, ridge=1, tol=1e-2).fit(X[:1], Y[:1]).save(tmp_path / "model")
    with pytest.raises(gm.InvalidModelError, match="custom loss, mine, and code is not stored"):
        gm.CRF.load(tmp_path / "model")
    assert gm.CRF.load(tmp_path / "model", loss=mine).loss is mine


def test_a_failed_save_leaves_the_old_file(fitted, tmp_path, monkeypatch):
    fitted.save(tmp_path / "model")
    before = (tmp_path / "model").read_bytes()
    monkeypatch.setattr(np, "savez", lambda file, **_: file.write(b"half") / 0)
    with pytest.raises(ZeroDivisionError):
        fitted.save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_the_frozen_model_of_format_1_opens():
    crf = gm.CRF.load(DATA / "crf-v1.npz")
    assert crf.loss == gm.losses.Likelihood("clique")
    assert crf.inference == gm.TreeReweighted(0.5)
    assert crf.method == gm.BackBP(1e-5)
    assert crf.factors is None
    expected = json.loads((DATA / "crf-v1-predictions.json").read_text())
    assert np.allclose(crf.predict_proba([expected["x"]])[0], expected["marginals"], atol=1e-5)


def test_the_frozen_model_of_format_2_opens():
    crf = gm.CRF.load(DATA / "crf-v2.npz")
    assert crf.factors == gm.Banded(2)
    assert crf.inference == gm.Truncated(gm.Counting(0.8, 0.1), sweeps=2)
    assert crf.method == gm.Unrolled(1e-5)
    expected = json.loads((DATA / "crf-v2-predictions.json").read_text())
    assert np.allclose(crf.predict_proba([expected["x"]])[0], expected["marginals"], atol=1e-5)


def test_files_that_are_not_models_are_refused(tmp_path):
    (tmp_path / "cut").write_bytes((DATA / "crf-v1.npz").read_bytes()[:300])
    header = json.dumps({"format": "gradmethods-crf", "version": 99})
    np.savez(tmp_path / "future", header=header, other_weights=[])
    for name, message in (("cut", "damaged"), ("future.npz", "upgrade")):
        with pytest.raises(gm.InvalidModelError, match=message):
            gm.CRF.load(tmp_path / name)


def test_an_interrupted_fit_resumes(fitted, tmp_path):
    calls = []

    def likelihood(*arguments):
        calls.append(None)
        if len(calls) == 8 * len(X):
            raise KeyboardInterrupt
        return gm.losses.Likelihood()(*arguments)

    crf = gm.CRF(likelihood, ridge=1e-2, checkpoint=tmp_path / "fit", n_jobs=1)
    with pytest.raises(KeyboardInterrupt):
        crf.fit(X, Y)
    before = gm.CRF.load(tmp_path / "fit", loss=likelihood).loss_curve_
    resumed = clone(crf).fit(X, Y)
    assert resumed.loss_curve_[: len(before)] == before
    assert resumed.loss_curve_[len(before)] < before[-1]
    assert resumed.loss_ == pytest.approx(fitted.loss_, abs=1e-7)
    with pytest.raises(ValueError, match="not a checkpoint of this fit"):
        crf.fit(X[:2], Y[:2])


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    """It was written after three iterations, when the ridge acted on the raw weights."""
    example = json.loads((DATA / "checkpoint-v1-example.json").read_text())
    data = [example["x"]], [example["y"]]
    checkpoint = shutil.copy(DATA / "checkpoint-v1.npz", tmp_path)
    before = gm.CRF.load(checkpoint).loss_curve_
    resumed = gm.CRF(ridge=1e-2, checkpoint=checkpoint).fit(*data)
    assert resumed.loss_curve_[:3] == before
    assert resumed.loss_ == pytest.approx(gm.CRF(ridge=1e-2).fit(*data).loss_, abs=1e-7)
