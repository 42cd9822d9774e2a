"""`gradmethods denoise`."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gradmethods.arrays import Floats, require_count, require_tolerance
from gradmethods.cli.terminal import AddParser, ListOption, note, print_table
from gradmethods.inference.base import Inference
from gradmethods.inference.offers import is_asymmetric, is_sampler
from gradmethods.inference.registry import make_inference
from gradmethods.learning.losses import LOSSES
from gradmethods.methods.registry import make_method
from gradmethods.report.text import duration
from gradmethods.specs import look_up

if TYPE_CHECKING:
    from gradmethods.study.denoising import Images

_PAPER_LOSSES = ("surrogate", "clique", "univariate", "smooth")

_PAPER_INFERENCE = "trw[rho=0.5]"
"""Each edge of a grid lies in one of two forests: the rows or the columns."""

# Without folders, each set has a few small images, so that a first try is quick.
_GENERATED_COUNT = 8
_GENERATED_SHAPE = (64, 96)

_PICTURED_IMAGES = 3
"""The rows of the report's figure."""


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "denoise",
        help="train a CRF to denoise binary images under several losses, and compare the results",
        description=(
            "Make images black and white, add noise, and train a conditional random field to "
            "remove it, once for each loss. The command prints each fit's error on the test "
            "images, writes a report to DIR/index.html, and saves the models in DIR/models."
        ),
    )
    parser.set_defaults(run=denoise)
    parser.add_argument(
        "train",
        nargs="?",
        type=Path,
        metavar="TRAIN_DIR",
        help="a folder of training images; without any folder, small images are generated",
    )
    parser.add_argument(
        "test", nargs="?", type=Path, metavar="TEST_DIR", help="a folder of test images"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the report and the models",
    )
    parser.add_argument(
        "--losses",
        action=ListOption,
        metavar="LOSS",
        help=f"the losses to train with, separated by commas or spaces, from {', '.join(LOSSES)} "
        f"(default: {', '.join(_PAPER_LOSSES)}, but no surrogate under truncated inference)",
    )
    parser.add_argument(
        "--inference",
        default=_PAPER_INFERENCE,
        metavar="INFERENCE",
        help="the inference to train and predict with, written as for 'gradmethods compare' "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--methods",
        action=ListOption,
        metavar="METHOD",
        help="repeat every fit with each of these gradient methods (default: auto)",
    )
    parser.add_argument(
        "--noise",
        choices=("uniform", "gaussian", "bimodal"),
        default="uniform",
        help="the kind of noise (default: %(default)s)",
    )
    parser.add_argument(
        "--exponent",
        type=float,
        default=1.25,
        metavar="N",
        help="uniform noise moves a pixel by a uniform random number to the power N, so a larger N "
        "means less noise (default: %(default)s)",
    )
    parser.add_argument(
        "--images",
        type=int,
        metavar="COUNT",
        help="use only the first COUNT images of each folder, or generate that many",
    )
    parser.add_argument(
        "--tol",
        type=float,
        default=1e-4,
        help="the tolerance of inference, of the gradients and of each fit (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        help="the seed of the noise, and of generated images (default: %(default)s)",
    )


def denoise(options: argparse.Namespace) -> int:
    import pandas as pd

    from gradmethods.report.denoising import loss_table, write_denoising
    from gradmethods.study.denoising import fit_models, result_row
    from gradmethods.study.store import require_unused

    inference = _checked_inference(options.inference)
    losses = _checked_losses(options.losses, inference)
    methods = options.methods or ["auto"]
    _check(options, methods)
    require_unused(options.out)
    train_rng, test_rng = np.random.default_rng(options.seed).spawn(2)
    train = _noisy_images(options.train, train_rng, options)
    test = _noisy_images(options.test, test_rng, options)
    models = options.out / "models"
    models.mkdir(parents=True, exist_ok=True)
    note(f"fitting on {len(train.true)} images")

    rows = []
    pictures: dict[str, Sequence[Floats]] = {
        "true": [image.astype(float) for image in test.true[:_PICTURED_IMAGES]],
        "noisy": test.noisy[:_PICTURED_IMAGES],
    }
    for method in methods:
        for fit in fit_models(train, losses, inference, method, options.tol):
            row = result_row(fit, train, test, losses)
            rows.append(row)
            outcome = f"{duration(fit.seconds)}, test error {row['test_error']:.4f}"
            note(f"{fit.loss} with {method}: {outcome}")
            if fit.loss not in pictures:  # the first method's fit is the one shown and saved
                probabilities = fit.crf.predict_proba(pictures["noisy"])
                pictures[fit.loss] = [image[..., 1] for image in probabilities]
                fit.crf.save(models / f"{fit.loss}.npz")

    write_denoising(rows, _describe_data(train, test, options), pictures, options.out)
    print_table(loss_table(pd.DataFrame(rows), "test"))
    print(f"\nLosses per pixel on the test images. Report: {options.out / 'index.html'}")
    return 0


def _checked_inference(spec: str) -> Inference:
    inference = make_inference(spec)
    if is_sampler(inference):
        raise ValueError("a sampler is too noisy to fit with here: choose another --inference")
    return inference


def _checked_losses(names: Sequence[str] | None, inference: Inference) -> list[str]:
    """In lower case, and without repeats."""
    if not names and is_asymmetric(inference):  # with few sweeps, the surrogate has no minimum
        return [name for name in _PAPER_LOSSES if name != "surrogate"]
    known = {name: name for name in LOSSES}
    return list(dict.fromkeys(look_up("loss", name, known) for name in names or _PAPER_LOSSES))


def _check(options: argparse.Namespace, methods: list[str]) -> None:
    if options.train and not options.test:
        raise ValueError("give a folder of test images after the training one")
    if not 0 < options.exponent < math.inf:
        raise ValueError(f"--exponent must be above 0, not {options.exponent}")
    if options.images is not None:
        require_count("--images", options.images)
    require_count("--seed", options.seed, minimum=0)
    require_tolerance(options.tol)
    for method in methods:
        make_method(method)


def _noisy_images(
    folder: Path | None, rng: np.random.Generator, options: argparse.Namespace
) -> "Images":
    from gradmethods.learning.images import add_noise, generate_images, read_images
    from gradmethods.study.denoising import Images

    if folder is None:
        true = generate_images(options.images or _GENERATED_COUNT, _GENERATED_SHAPE, rng)
    else:
        true = read_images(folder, options.images)
    noisy = [add_noise(image, rng, options.noise, options.exponent) for image in true]
    return Images(noisy, true)


def _describe_data(train: "Images", test: "Images", options: argparse.Namespace) -> str:
    images = "images" if options.train else "generated images"
    noise = f"{options.noise} noise"
    if options.noise == "uniform":
        noise += f" with n = {options.exponent:g}"
    counts = f"{len(train.true)} training and {len(test.true)} test"
    data = f"{counts} {images}, with {noise} and seed {options.seed}."
    return f"{data} The inference is {options.inference}."
