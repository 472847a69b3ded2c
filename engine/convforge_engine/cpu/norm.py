"""Batch norm of NHWC maps, each channel by itself.

Both passes need sums over the whole batch. They are taken apart from their use, so that the chunks
of a batch can add theirs together in between.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.network import NORM_EPSILON, Floats, Layer, Norm

Sums = NDArray[np.float64]  # [3, channel]: the number of values, then two sums over them


class Statistics(NamedTuple):
    means: NDArray[np.float64]
    variances: NDArray[np.float64]  # biased

    @classmethod
    def of(cls, sums: Sums) -> "Statistics":
        means, squares = sums[1:] / sums[0]
        return cls(means, np.maximum(squares - means**2, 0))

    @property
    def deviations(self) -> NDArray[np.float64]:
        return np.sqrt(self.variances + NORM_EPSILON)


def sums(values: Floats, factors: Floats) -> Sums:
    """Of the values, and of their products with the factors.

    A map with itself gives its `Statistics`. The gradient of the norm's output with the
    standardised map gives the gradients of the biases and of the scales.
    """
    first = np.einsum("nhwc->c", values, dtype=np.float64)
    second = np.einsum("nhwc,nhwc->c", values, factors, dtype=np.float64)
    return np.stack([np.full_like(first, values[..., 0].size), first, second])


def standardised(values: Floats, statistics: Statistics) -> Floats:
    centred = values - statistics.means.astype(values.dtype)
    centred *= (1 / statistics.deviations).astype(values.dtype)
    return centred


def norm_gradient(
    gradient: Floats, standard: Floats, scales: Floats, statistics: Statistics, totals: Sums
) -> Floats:
    """Of the norm's input, from that of its output. `totals` is the batch's `sums` of the two."""
    mean, along = (totals[1:] / totals[0]).astype(gradient.dtype)
    found: Floats = gradient - mean
    found -= standard * along
    found *= (scales / statistics.deviations).astype(gradient.dtype)
    return found


def track(norm: Norm, statistics: Statistics, rate: float) -> None:
    """Moves the running averages toward a batch's."""
    norm.means[:] += rate * (statistics.means - norm.means)
    norm.variances[:] += rate * (statistics.variances - norm.variances)


def scale_and_shift(layer: Layer, parameters: Floats) -> tuple[Floats, Floats]:
    """What the norm and the bias come to outside training."""
    scales, means, variances = layer.norm(parameters)
    scale = scales / np.sqrt(variances + NORM_EPSILON)
    return scale, layer.biases(parameters) - means * scale
