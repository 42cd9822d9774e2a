"""Trains the three weights of `examples/stereo.py` through each inference, and in plain PyTorch.

Each contender takes the example's 40 steps on the whole image, after one that is not timed.
Converged inference stops at the first step that it cannot finish in `MAX_SWEEPS` sweeps.
"""

import contextlib
import sys
import time
from pathlib import Path

import torch
import unrolled_trw
from common import print_environment, print_header, print_row

import gradmethods as gm
from gradmethods.report.text import duration

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import stereo

STEPS = 40
MAX_SWEEPS = 2000
LOOSE_TOL = 1e-2  # of the gradient: Adam needs no more


def through_layer(labels, inference, method=None):
    model = stereo.Stereo(labels, sweeps=1)
    model.crf.inference = inference
    model.crf.method = method
    return model


class Unrolled(stereo.Stereo):
    """The same model, with the labels innermost as the peer wants them."""

    def __init__(self, labels, send):
        super().__init__(labels, sweeps=1)
        self.send = send

    def forward(self, costs_by_pixel, horizontal, vertical):
        a, b0, b1 = self.log_weights.exp()
        weights = [b0 + b1 * similarity[0] for similarity in (horizontal, vertical)]
        return unrolled_trw.log_beliefs(-a * costs_by_pixel, *weights, send=self.send).flatten(0, 1)


def train(model, inputs, truth):
    """The time and the number of the steps that ended, and the last loss and error."""
    stereo.log_loss(model(*inputs), truth).backward()
    optimiser = torch.optim.Adam([model.log_weights], lr=stereo.LEARNING_RATE)
    start = time.perf_counter()
    steps = 0
    with contextlib.suppress(gm.ConvergenceError):
        while steps < STEPS:
            optimiser.zero_grad()
            log_probabilities = model(*inputs)
            loss = stereo.log_loss(log_probabilities, truth)
            loss.backward()
            optimiser.step()
            steps += 1
            seconds = time.perf_counter() - start
    wrong = stereo.share_wrong(log_probabilities.argmax(dim=1), truth)
    return duration(seconds), steps, f"{loss.item():.3f}", f"{wrong:.1%}"


def main():
    inputs, truth = stereo.load()
    costs, *similarities = inputs
    labels = costs.shape[1]
    print_header("Training on stereo", "through", "time", "steps", "loss", "off by more than one")

    by_pixel = [costs[0].permute(1, 2, 0).contiguous(), *similarities]
    sends = {
        "eager": unrolled_trw.send,
        "compiled": torch.compile(unrolled_trw.send, dynamic=False),
    }
    for name, send in sends.items():
        results = train(Unrolled(labels, send), by_pixel, truth.ravel())
        print_row(f"{name} PyTorch, 10 iterations", *results)

    torch.set_num_threads(1)  # as the example does
    for sweeps in (2, stereo.SWEEPS, 10, 30):
        model = through_layer(labels, gm.Truncated(gm.TreeReweighted(0.5), sweeps))
        print_row(f"Truncated, {sweeps} sweeps", *train(model, inputs, truth))
    converged = gm.TreeReweighted(0.5, algorithm="sweeps", max_iterations=MAX_SWEEPS)
    model = through_layer(labels, converged, gm.BackBP(LOOSE_TOL, MAX_SWEEPS))
    print_row(f"converged, tol {LOOSE_TOL:g}", *train(model, inputs, truth))


if __name__ == "__main__":
    print_environment()
    main()
