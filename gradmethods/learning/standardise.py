"""The change of units under which a CRF is fitted, so that no feature's scale or offset matters.

A fit sees each feature as (x − mean) / unit. The unit is the standard deviation, except for a
feature with only two values, where it is the gap between them. Dividing a rare indicator by its
small deviation would all but free it from the ridge, however few times it was seen.
"""

import copy
from collections.abc import Sequence

import numpy as np

from gradmethods.arrays import EPSILON, Floats
from gradmethods.learning.examples import Features, Weights

_ROUNDING = 2 * EPSILON
"""A unit under this share of the mean is only the rounding of a constant, as in 0.1 + 0.2 ≠ 0.3."""


class Standardisation:
    """Takes examples and weights to the units of a training set, and weights back again."""

    def __init__(self, examples: Sequence[Features]) -> None:
        self._nodes = _Columns([example.nodes for example in examples])
        self._edges = _Columns([example.edges for example in examples])

    def features(self, raw: Features) -> Features:
        standard = copy.copy(raw)
        standard.nodes = self._nodes.features(raw.nodes)
        standard.edges = self._edges.features(raw.edges)
        return standard

    def weights(self, raw: Weights) -> Weights:
        """The weights that give the same θ on the standardised features."""
        return Weights(self._nodes.weights(raw.node), self._edges.weights(raw.edge))

    def raw_weights(self, standard: Weights) -> Weights:
        node = self._nodes.raw_weights(standard.node)
        edge = self._edges.raw_weights(standard.edge)
        return Weights(node, edge)

    def step_sizes(self, weights: Weights) -> Floats:
        """For each entry of the flat weights, the change that moves θ by 1 in root mean square."""
        node = np.repeat(self._nodes.step_sizes, weights.node[0].size)
        edge = np.repeat(self._edges.step_sizes, weights.edge[0].size)
        return np.append(node, edge)


class _Columns:
    """The mean and the unit of each node feature, or of each edge feature.

    A constant feature has the unit 0. It is standardised to 0, and so gets no weight.
    """

    def __init__(self, arrays: Sequence[Floats]) -> None:
        statistics = np.zeros((arrays[0].shape[1], 3))
        for feature in range(len(statistics)):
            values = np.concatenate([array[:, feature] for array in arrays])
            statistics[feature] = _mean_deviation_and_unit(values)
        self._mean, deviation, unit = statistics.T
        varies = unit > _ROUNDING * np.abs(self._mean)
        self._unit = np.where(varies, unit, 0.0)
        self._inverse_unit = np.divide(1, unit, out=np.zeros_like(unit), where=varies)
        step_sizes = np.divide(unit, deviation, out=np.ones_like(unit), where=varies)
        self.step_sizes = np.append(step_sizes, 1.0)  # the last is the constant's

    def features(self, raw: Floats) -> Floats:
        standard: Floats = (raw - self._mean) * self._inverse_unit
        return standard

    # Both directions follow from x·w + b = ((x − mean) / unit) · (unit w) + (b + mean·w).

    def weights(self, raw: Floats) -> Floats:
        slopes = _scale_rows(self._unit, raw[:-1])
        constant = raw[-1] + _scale_rows(self._mean, raw[:-1]).sum(axis=0)
        return np.concatenate([slopes, [constant]])

    def raw_weights(self, standard: Floats) -> Floats:
        slopes = _scale_rows(self._inverse_unit, standard[:-1])
        constant = standard[-1] - _scale_rows(self._mean, slopes).sum(axis=0)
        return np.concatenate([slopes, [constant]])


def _mean_deviation_and_unit(values: Floats) -> tuple[float, float, float]:
    if not len(values):  # the graphs have no edges
        return 0.0, 0.0, 0.0
    lowest = values.min()
    highest = values.max()
    gap = highest - lowest
    if gap == 0:
        return lowest, 0.0, 0.0
    # Within [0, 1], no square overflows or vanishes, and a large offset costs the sums no digits.
    shares = (values - lowest) / gap
    mean = lowest + gap * shares.mean()
    deviation = gap * shares.std()
    has_two_values = ((values == lowest) | (values == highest)).all()
    return mean, deviation, gap if has_two_values else deviation


def _scale_rows(factors: Floats, weights: Floats) -> Floats:
    """Each feature's weights times its factor."""
    return (weights.T * factors).T
