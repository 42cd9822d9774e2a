"""Learns the three weights of a stereo model through truncated inference, on a whole image.

The pair is the motorcycle of Middlebury 2014, as scikit-image ships it. A pixel's label is its
disparity d. The log-potentials are −a · cost(d) for a pixel, and
−(b₀ + b₁ · similarity) · min(|d − d′|, 3) / 3 for two neighbours.

Needs the torch and examples extras.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from skimage.data import stereo_motorcycle
from torch import nn

import gradmethods as gm
from gradmethods.torch import GridCRF

SHRINK = 2.47  # gives 202×300 pixels and 26 disparities
LARGEST_DISPARITY = 64  # pixels of the full image
WHITE = 255
MISMATCH = 0.1  # colours that differ by more, as at an occlusion, are no worse a match
EDGE_CONTRAST = 0.1  # neighbours whose colours differ by this much may well lie on two objects
UNKNOWN = -1  # the label of a pixel whose disparity was not measured

RADIUS = 3  # a larger jump in disparity costs no more
SWEEPS = 4
LEARNING_RATE = 0.25


def load():
    """The matching costs, the neighbours' similarities in each direction, and the true labels."""
    left, right, disparity = stereo_motorcycle()
    height, width = disparity.shape
    size = int(width / SHRINK), int(height / SHRINK)
    labels = math.ceil(LARGEST_DISPARITY / SHRINK)

    def shrunk(image, resampling):
        return np.asarray(Image.fromarray(image).resize(size, resampling))

    left = shrunk(left, Image.BOX) / WHITE
    right = shrunk(right, Image.BOX) / WHITE
    differences = [np.abs(left - np.roll(right, d, axis=1)).mean(-1) for d in range(labels)]
    costs = np.minimum(np.stack(differences) / MISMATCH, 1)
    contrasts = [np.linalg.norm(np.diff(left, axis=axis), axis=-1) for axis in (1, 0)]
    similarities = [np.exp(-((contrast / EDGE_CONTRAST) ** 2)) for contrast in contrasts]

    disparity = shrunk(disparity, Image.NEAREST) / SHRINK
    truth = np.where(np.isfinite(disparity), disparity.round().clip(0, labels - 1), UNKNOWN)
    inputs = [torch.tensor(each[None], dtype=torch.float32) for each in (costs, *similarities)]
    return inputs, torch.tensor(truth[None], dtype=torch.long)


class Stereo(nn.Module):
    """From the costs and the similarities to the log-probability of each disparity."""

    def __init__(self, labels, sweeps):
        super().__init__()
        self.log_weights = nn.Parameter(torch.tensor([0.7, 0.0, 0.0]))
        inference = gm.Truncated(gm.TreeReweighted(0.5), sweeps)
        self.crf = GridCRF(labels, inference=inference, factors=gm.Banded(RADIUS))

    def forward(self, costs, horizontal, vertical):
        a, b0, b1 = self.log_weights.exp()
        # A band is measured from the distances beyond it, so a penalty there is a reward within.
        band = 1 - torch.arange(RADIUS) / RADIUS
        terms = [(b0 + b1 * similarity)[..., None] * band for similarity in (horizontal, vertical)]
        return self.crf(-a * costs, *terms, log=True)


def log_loss(log_probabilities, truth):
    return nn.functional.nll_loss(log_probabilities, truth, ignore_index=UNKNOWN)


def train(model, inputs, truth, steps):
    optimiser = torch.optim.Adam([model.log_weights], lr=LEARNING_RATE)
    start = time.perf_counter()
    for _ in range(steps):
        optimiser.zero_grad()
        log_loss(model(*inputs), truth).backward()
        optimiser.step()
    print(f"{steps} steps took {time.perf_counter() - start:.2f} s")


def share_wrong(disparities, truth):
    """The share of the known pixels that are off by more than one."""
    return ((disparities - truth).abs() > 1)[truth != UNKNOWN].float().mean()


def draw(pictures, labels, path):
    """The maps side by side, with unknown pixels left white."""
    figure = Figure((12, 2.9), layout="constrained")
    row = figure.subplots(ncols=len(pictures))
    for axes, (name, disparities) in zip(row, pictures.items(), strict=True):
        known = np.ma.masked_equal(disparities[0].numpy(), UNKNOWN)
        image = axes.imshow(known, vmin=0, vmax=labels - 1, interpolation="nearest")
        axes.set(title=name, xticks=[], yticks=[])
    figure.colorbar(image, ax=row, label="disparity, in pixels", pad=0.01)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Picture: {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
    parser.add_argument("--quick", action="store_true", help="train for a few steps only")
    parser.add_argument("--sweeps", type=int, default=SWEEPS, help="the sweeps of inference")
    options = parser.parse_args()
    steps = 3 if options.quick else 40

    torch.set_num_threads(1)  # PyTorch's idle threads would spin on the cores that the layer needs
    inputs, truth = load()
    costs = inputs[0]
    labels = costs.shape[1]
    model = Stereo(labels, options.sweeps)
    with torch.no_grad():
        untrained = model(*inputs)
    train(model, inputs, truth, steps)
    with torch.no_grad():
        trained = model(*inputs)

    print("Weights: a = {:.2f}, b₀ = {:.2f}, b₁ = {:.2f}".format(*model.log_weights.exp().tolist()))
    pictures = {}
    for name, log_probabilities in {"untrained": untrained, "trained": trained}.items():
        pictures[name] = log_probabilities.argmax(dim=1)
        loss = log_loss(log_probabilities, truth)
        wrong = share_wrong(pictures[name], truth)
        print(f"{name}: loss {loss:.3f}, {wrong:.1%} of the known pixels off by more than one")
    draw({**pictures, "true": truth}, labels, options.out / "stereo.png")


if __name__ == "__main__":
    main()
