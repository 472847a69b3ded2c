"""Where a network's parameters lie on the GPU, with channels padded to whole groups."""

from itertools import accumulate

import numpy as np

from convforge_engine.cuda.geometry import Convolution, Map
from convforge_engine.network import Floats, Network


def convolutions_of(network: Network, images: int) -> list[Convolution]:
    convolutions: list[Convolution] = []
    source: Map | None = None
    for layer in network.layers:
        convolutions.append(Convolution.of(layer, source, images))
        source = convolutions[-1].output
    return convolutions


class ParameterLayout:
    """Each layer has weights as in kernels/weights.cuh, then biases. Padding stays zero."""

    def __init__(self, network: Network) -> None:
        convolutions = convolutions_of(network, 1)
        self.starts = [0, *accumulate(each.parameter_count for each in convolutions)]
        self.count = self.starts[-1]
        # For each parameter in the network's own layout, its index on the GPU.
        self._indexes = np.empty(network.parameter_count, np.intp)
        for index, (layer, each) in enumerate(zip(network.layers, convolutions, strict=True)):
            filters = np.arange(layer.filters)
            rows = filters // 8 * each.taps * each.input.groups * 64 + filters % 8 * 8
            matrices, columns = np.divmod(_within_filter(network, index, each), 8)
            weights = rows[:, None] + (matrices * 64 + columns)
            own = np.concatenate([weights.ravel(), each.weight_count + filters])
            self._indexes[layer.offset : layer.end] = self.starts[index] + own

    def pack(self, values: Floats) -> Floats:
        packed = np.zeros(self.count, np.float32)
        packed[self._indexes] = values
        return packed

    def unpack(self, packed: Floats) -> Floats:
        return packed[self._indexes]


def _within_filter(network: Network, index: int, convolution: Convolution) -> np.ndarray:
    """The index of each of a filter's weights among its padded [tap][channel] values."""
    layer = network.layers[index]
    if index == 0:  # folded
        rows, rest = np.divmod(np.arange(layer.fan_in), layer.kernel * layer.input.channels)
        return np.asarray(rows * 8 * convolution.input.groups + rest)
    source = network.layers[index - 1].output
    pixels, channels = np.divmod(np.arange(layer.fan_in), source.channels)
    if layer.input == source:
        return np.asarray(pixels * 8 * convolution.input.groups + channels)
    # A dense layer reads a map as it lies in memory: by group, then pixel.
    return np.asarray((channels // 8 * source.height * source.width + pixels) * 8 + channels % 8)
