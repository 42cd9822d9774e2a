"""The denoising experiment of Domke (2010): an eight-weight CRF, fitted under several losses."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradmethods.arrays import Floats, Integers
from gradmethods.backend.runtime.threads import thread_map
from gradmethods.errors import ImpossibleLabelError
from gradmethods.inference.base import Inference, Solution
from gradmethods.inference.offers import is_asymmetric
from gradmethods.learning.crf import CRF
from gradmethods.learning.losses import LOSSES, Surrogate
from gradmethods.learning.outcomes import true_entries
from gradmethods.methods.registry import make_method
from gradmethods.study.rows import Row
from gradmethods.study.timing import seconds_less_compilation

_LABELS = 2

_THRESHOLD = 0.5
"""Halfway between a black pixel and a white one."""

_RIDGE = 1e-6
"""Weak, since eight weights cannot overfit thousands of pixels."""


@dataclass(frozen=True)
class Images:
    """Binary images, and a noisy version of each."""

    noisy: Sequence[Floats]
    true: Sequence[Integers]

    @property
    def pixels(self) -> int:
        return sum(image.size for image in self.true)

    @property
    def threshold_error(self) -> float:
        """The error of calling each pixel by whether it is above ½."""
        pairs = zip(self.noisy, self.true, strict=True)
        wrong = sum(np.count_nonzero((noisy > _THRESHOLD) != true) for noisy, true in pairs)
        return wrong / self.pixels


@dataclass(frozen=True)
class Fit:
    """A fitted model, and the seconds that it took from the weights that it started with."""

    loss: str
    method: str
    crf: CRF
    seconds: float


def fit_order(losses: Sequence[str], inference: Inference) -> list[str]:
    """The losses asked for, each after the fits that it starts from."""
    order: list[str] = []
    for loss in losses:
        start = _starting_loss(loss, inference)
        if start is not None:
            order += fit_order([start], inference)
        order.append(loss)
    return list(dict.fromkeys(order))


def fit_models(
    train: Images, losses: Sequence[str], inference: Inference, method: str, tol: float
) -> Iterator[Fit]:
    """A fit for each loss asked for. Those that only start another fit are made, but left out."""
    fitted: dict[str, CRF] = {}
    for loss in fit_order(losses, inference):
        crf = CRF(
            loss,
            inference=inference,
            method=make_method(method, tol),
            n_labels=_LABELS,
            ridge=_RIDGE,
            tol=tol,
            inference_tol=tol,
            warm_start=True,
        )
        start = _starting_loss(loss, inference)
        if start is not None:
            crf.weights_ = fitted[start].weights_
            crf.classes_ = np.arange(_LABELS)
        seconds = seconds_less_compilation(functools.partial(crf.fit, train.noisy, train.true))
        fitted[loss] = crf
        if loss in losses:
            yield Fit(loss, method, crf, seconds)


def result_row(fit: Fit, train: Images, test: Images, losses: Sequence[str]) -> Row:
    """How the fit went, and its error and each of the `losses` on both sets of images."""
    row = {
        "training_loss": fit.loss,
        "method": fit.method,
        "seconds": fit.seconds,
        "iterations": fit.crf.n_iter_,
        "objective": fit.crf.loss_,
        "converged": fit.crf.converged_,
        "threshold_error": test.threshold_error,
    }
    for part, images in (("test", test), ("train", train)):
        for name, value in _evaluate(fit.crf, images, losses).items():
            row[f"{part}_{name}"] = value
    return row


def _starting_loss(loss: str, inference: Inference) -> str | None:
    """The loss whose fit gives this one its first weights.

    The surrogate loss is convex, so it needs none. A smooth loss is flat far from a good fit, so it
    starts from the likelihood of the same marginals. After truncated sweeps the surrogate loss is
    not convex, and may have no minimum, so no fit starts from it.
    """
    if loss == "surrogate":
        return None
    first = None if is_asymmetric(inference) else "surrogate"
    return {"smooth": "univariate", "clique-smooth": "clique"}.get(loss, first)


def _evaluate(crf: CRF, images: Images, losses: Sequence[str]) -> Row:
    """The share of wrong pixels, and each loss per pixel."""

    def totals(index: int) -> list[float]:
        (solution,) = crf.solutions([images.noisy[index]])
        labels = images.true[index].ravel()
        predicted = solution.model.graph.variables_view(solution.marginals).argmax(axis=1)
        wrong = float(np.sum(predicted != labels))
        return [wrong, *(_loss_value(name, solution, labels) for name in losses)]

    per_image = thread_map(totals, range(len(images.true)))
    per_pixel = np.sum(per_image, axis=0) / images.pixels
    return dict(zip(("error", *losses), per_pixel.tolist(), strict=True))


def _loss_value(name: str, solution: Solution, labels: Integers) -> float:
    loss = LOSSES[name]
    model = solution.model
    if isinstance(loss, Surrogate):
        # With every label known, the clamped log Z is just the score of the true image.
        nodes = true_entries(model.graph, labels, "univariate")
        edges = true_entries(model.graph, labels, "clique")
        score = model.theta[np.concatenate([nodes, edges])].sum()
        return float(solution.log_partition - score)
    try:
        value, _ = loss(model.graph, solution.marginals, labels)
    except ImpossibleLabelError:
        return np.inf
    return value
