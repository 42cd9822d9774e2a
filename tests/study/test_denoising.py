"""The denoising experiment's data, and the order of its fits."""

import numpy as np
import pytest
from PIL import Image

import gradmethods as gm
from gradmethods.learning.images import add_noise, generate_images, read_images
from gradmethods.study.denoising import fit_order


@pytest.mark.parametrize(
    ("noise", "means", "deviation"),
    [
        ("uniform", [1 / 2.25, 1.25 / 2.25], np.sqrt(1 / 3.5 - 1 / 2.25**2)),
        ("gaussian", [0, 1], 0.3),
        ("bimodal", [0.27, 0.485], np.hypot(0.19, 0.03)),
    ],
)
def test_noise_has_the_stated_moments(noise, means, deviation):
    x = add_noise(np.repeat([[0], [1]], 200_000, axis=1), np.random.default_rng(0), noise)
    assert x.mean(axis=1) == pytest.approx(means, abs=3e-3)
    assert x[0].std() == pytest.approx(deviation, abs=3e-3)


def test_each_fit_comes_after_the_one_that_starts_it():
    losses = ["smooth", "clique"]
    assert fit_order(losses, gm.Bethe()) == ["surrogate", "univariate", "smooth", "clique"]
    assert fit_order(losses, gm.Truncated(gm.Bethe(), 2)) == ["univariate", "smooth", "clique"]


def test_images_as_people_save_them(tmp_path):
    binary = generate_images(3, (24, 32), np.random.default_rng(0))[0]
    grey = Image.fromarray((binary * 200 + 20).astype(np.uint8))
    black = Image.new("L", grey.size, 0)
    opacity = grey.point(lambda value: 255 if value < 100 else 0)
    files = {
        "a.png": grey,
        "b.BMP": grey.convert("RGB"),
        "c.gif": grey.convert("P"),
        "d.png": Image.fromarray((binary * 30_000 + 1000).astype(np.uint16)),
        "e.png": Image.merge("LA", [black, opacity]),
    }
    for name, image in files.items():
        image.save(tmp_path / name)
    for stray in ("notes.txt", ".DS_Store", "._a.png"):
        (tmp_path / stray).write_text("not an image")
    assert np.array_equal(read_images(tmp_path), [binary] * len(files))

    (tmp_path / "z.png").write_text("broken")
    with pytest.raises(ValueError, match=r"z\.png"):
        read_images(tmp_path)
