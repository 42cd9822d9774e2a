"""`gradmethods denoise`."""

import numpy as np
import pandas as pd
from PIL import Image

import gradmethods as gm
from gradmethods.cli import main
from gradmethods.learning.images import generate_images


def test_the_command_writes_its_table_figure_and_models(tmp_path, capsys):
    for index, image in enumerate(generate_images(3, (24, 32), np.random.default_rng(0))):
        Image.fromarray(image.astype(bool)).save(tmp_path / f"{index}.png")
    out = tmp_path / "out"
    options = ["--exponent", "2", "--losses", "surrogate,univariate", "--out", str(out)]
    command = ["denoise", str(tmp_path), str(tmp_path), *options]
    assert main(command) == 0

    table = pd.read_csv(out / "results.csv").set_index("training_loss")
    assert table.index.tolist() == ["surrogate", "univariate"]
    assert [table[f"train_{loss}"].idxmin() for loss in table.index] == table.index.tolist()
    assert table.test_error.univariate < table.threshold_error.univariate / 2
    assert (out / "figures/denoised.svg").exists()
    assert gm.CRF.load(out / "models/univariate.npz").weights_.flat().size == 8

    assert main(command) == 2
    assert "would overwrite" in capsys.readouterr().err


def test_truncated_inference_is_fitted_without_the_surrogate(tmp_path, monkeypatch):
    monkeypatch.setattr("gradmethods.cli.denoise._GENERATED_SHAPE", (12, 16))
    monkeypatch.setattr("gradmethods.cli.denoise._PAPER_LOSSES", ("surrogate", "univariate"))
    options = [
        "--inference",
        "truncated[inference=trw,rho=0.5,sweeps=2]",
        "--images",
        "2",
        "--exponent",
        "2",
    ]
    assert main(["denoise", *options, "--out", str(tmp_path)]) == 0

    (fit,) = pd.read_csv(tmp_path / "results.csv").itertuples()
    assert fit.converged
    assert fit.test_error < fit.threshold_error
    saved = gm.CRF.load(tmp_path / "models/univariate.npz")
    assert saved.inference == gm.Truncated(gm.TreeReweighted(0.5), 2)
