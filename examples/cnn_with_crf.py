"""A small CNN with a GridCRF on top, trained end to end, against the same CNN alone.

Needs the torch extra.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import gradmethods as gm
from gradmethods.learning.images import add_noise, generate_images
from gradmethods.torch import GridCRF

GREY = 0.5  # halfway between black and white, and taken off the inputs to centre them
GRADIENT_TOL = 1e-3  # a minibatch's gradient is noisy anyway


def noisy_images(count, rng):
    """The network's inputs, as (images, 1, height, width), and the true images."""
    true = generate_images(count, (48, 48), rng)
    noisy = np.stack([add_noise(image, rng, exponent=1.5) for image in true])
    inputs = torch.tensor(noisy[:, None] - GREY, dtype=torch.float32)
    return inputs, torch.tensor(np.stack(true))


class LogGridCRF(GridCRF):
    """Gives log-probabilities inside `nn.Sequential`, which passes no options."""

    def forward(self, logits):
        return super().forward(logits, log=True)


def train(head, inputs, labels, steps, batch_size=8):
    """A CNN whose logits the `head` turns into log-probabilities."""
    torch.manual_seed(0)  # the same CNN and the same batches under either head
    cnn = nn.Sequential(
        nn.Conv2d(1, 8, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 8, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 2, kernel_size=1),
    )
    network = nn.Sequential(cnn, head)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        batch = torch.randint(len(inputs), (batch_size,))
        loss = nn.functional.nll_loss(network(inputs[batch]), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return network


def draw(pictures, path):
    """A column for each set of pictures, with the first three of each."""
    figure = Figure((7, 5.4), layout="constrained")
    columns = figure.subplots(nrows=3, ncols=len(pictures)).T
    for column, (name, images) in zip(columns, pictures.items(), strict=True):
        column[0].set_title(name)
        for axes, image in zip(column, images, strict=False):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Picture: {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the picture")
    parser.add_argument("--quick", action="store_true", help="train for a few steps only")
    options = parser.parse_args()
    steps = 5 if options.quick else 400

    torch.set_num_threads(1)  # PyTorch's idle threads would spin on the cores that the layer needs
    rng = np.random.default_rng(0)
    train_inputs, train_labels = noisy_images(200, rng)
    test_inputs, test_labels = noisy_images(50, rng)

    heads = {"CNN": nn.LogSoftmax(dim=1), "CNN + CRF": LogGridCRF(2, method=gm.Auto(GRADIENT_TOL))}
    pictures = {"true": test_labels, "noisy": test_inputs[:, 0] + GREY}
    for name, head in heads.items():
        network = train(head, train_inputs, train_labels, steps)
        with torch.no_grad():
            probabilities = network(test_inputs).exp()
        is_wrong = probabilities.argmax(dim=1) != test_labels
        print(f"{name}: held-out error {is_wrong.float().mean():.4f}")
        pictures[name] = probabilities[:, 1]
    draw(pictures, options.out / "cnn_with_crf.png")


if __name__ == "__main__":
    main()
