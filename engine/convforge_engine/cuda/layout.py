"""Where a network's parameters lie on the GPU, with channels padded to whole groups."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from convforge_engine.cuda.geometry import Convolution, Map, groups_of
from convforge_engine.network import Floats, Network

Piece = tuple[slice, tuple[slice, slice]]  # some channels, and the same as [group, its channel]


def convolutions_of(network: Network, images: int) -> list[Convolution]:
    convolutions: list[Convolution] = []
    source: Map | None = None
    for layer in network.layers:
        convolutions.append(Convolution.of(layer, source, images))
        source = Map(images, groups_of(layer.filters), *layer.passed_on[:2])
    return convolutions


class ParameterLayout:
    """Each layer has weights as in kernels/weights.cuh, then biases and any `Norm` in the
    network's own order. Padding stays zero."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._convolutions = convolutions_of(network, 1)
        sizes = (
            each.weight_count
            + 8 * each.output.groups * (layer.end - layer.biases_start) // layer.filters
            for layer, each in zip(network.layers, self._convolutions, strict=True)
        )
        self.starts = [0, *accumulate(sizes)]
        self.count = self.starts[-1]

    def biases_start(self, index: int) -> int:
        return self.starts[index] + self._convolutions[index].weight_count

    def pack(self, values: Floats) -> Floats:
        packed = np.zeros(self.count, np.float32)
        for own, padded in self._views(values, packed):
            padded[:] = own
        return packed

    def unpack(self, packed: Floats) -> Floats:
        values = np.empty(self._network.parameter_count, packed.dtype)
        for own, padded in self._views(values, packed):
            own[:] = padded
        return values

    def _views(self, values: Floats, packed: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Pairs of views that show the same parameters."""
        layers = self._network.layers
        for index, (layer, each) in enumerate(zip(layers, self._convolutions, strict=True)):
            rest = packed[self.biases_start(index) : self.starts[index + 1]]
            own = values[layer.biases_start : layer.end].reshape(-1, layer.filters)
            yield own, rest.reshape(len(own), -1)[:, : layer.filters]

            # The first layer's channels are folded. A dense layer reads a map as it lies in
            # memory, by group and then pixel, so its pixels are taps on the inside.
            channels = layers[index - 1].filters if index else layer.fan_in // layer.kernel
            weights = layer.weights(values).reshape(layer.filters, -1, channels)
            matrices = packed[self.starts[index] : self.biases_start(index)]
            if layer.dense:
                shape = each.output.groups, groups_of(channels), -1, 8, 8
                padded = matrices.reshape(shape).transpose(0, 3, 2, 1, 4)
            else:
                shape = each.output.groups, -1, each.input.groups, 8, 8
                padded = matrices.reshape(shape).transpose(0, 3, 1, 2, 4)
            fold = each.input.fold
            for filters, filter_groups in _pieces(layer.filters):
                for inputs, input_groups in _pixels(fold) if fold else _pieces(channels):
                    view = padded[*filter_groups, :, *input_groups]
                    yield weights[filters, :, inputs].reshape(view.shape), view


def _pieces(count: int) -> Iterator[Piece]:
    """The whole groups and the rest."""
    whole, rest = divmod(count, 8)
    yield slice(0, 8 * whole), (slice(0, whole), slice(8))
    if rest:
        yield slice(8 * whole, count), (slice(whole, whole + 1), slice(rest))


def _pixels(count: int) -> Iterator[Piece]:
    """Colour pixels, in half a group each."""
    for pixel in range(count):
        group, first = divmod(4 * pixel, 8)
        yield slice(3 * pixel, 3 * pixel + 3), (slice(group, group + 1), slice(first, first + 3))
