"""L-BFGS on a loss whose values are noisy."""

import numpy as np
import pytest

from gradmethods.learning.optimise import minimise


@pytest.mark.parametrize("seed", range(5))
def test_noise_in_the_values_does_not_end_the_search(seed):
    rng, curvatures, centre = np.random.default_rng(seed), np.geomspace(0.1, 300, 8), np.linspace(-0.5, 0.5, 8)

    def noisy(weights):
        offset = weights - centre
        return curvatures @ offset**2 / 2 + rng.uniform(-3e-7, 3e-7), curvatures * offset

    outcome = minimise(noisy, np.zeros(8), np.eye(8), 1e-4, 200)
    assert outcome.converged
    assert np.abs(curvatures * (outcome.weights - centre)).max() <= 1e-4


def test_a_small_gain_does_not_end_the_search():
    curvatures, centre = np.array([1e3, 1e-3]), np.array([3e-6, 0.5])
    outcome = minimise(
        lambda weights: (curvatures @ (weights - centre) ** 2 / 2, curvatures * (weights - centre)),
        np.zeros(2),
        np.eye(2),
        1e-4,
        200,
    )
    assert np.abs(curvatures * (outcome.weights - centre)).max() <= 1e-4
