"""The pieces of a step that the members of a crew do, and the arrays that they share."""

import math
import mmap
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convforge_engine.backend import State
from convforge_engine.cpu import passes
from convforge_engine.cpu.inputs import Pixels, augmented, normalised
from convforge_engine.cpu.operations import weight_gradient
from convforge_engine.cpu.optimizers import update
from convforge_engine.data.dataset import Normalisation
from convforge_engine.network import Floats, Layer, Network
from convforge_engine.randomness import dropout_keeps
from convforge_engine.schedule import STEP
from convforge_engine.spec import Augment, Optimizer


@dataclass(frozen=True)
class Setting:
    """What stays the same throughout a job."""

    network: Network
    normalisation: Normalisation
    class_weights: Floats
    augment: Augment
    optimizer: Optimizer
    label_smoothing: float
    batch_size: int
    round_chunks: int  # the most in one round
    round_images: int
    dtype: DTypeLike

    def share_shape(self, layer: Layer) -> tuple[int, int]:
        """A conv layer has a row for each chunk: its gradient. A dense layer has one for each
        image: its inputs, then its outputs' gradients. Their product is the weights' gradient, but
        they are far smaller, and are multiplied faster for many chunks at once."""
        if layer.dense:
            return self.round_images, layer.fan_in + layer.filters
        return self.round_chunks, layer.end - layer.offset

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The state's three arrays with the gradient, then each layer's shares."""
        return [(4, self.network.parameter_count), *map(self.share_shape, self.network.layers)]

    @property
    def shared_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * sum(map(math.prod, self.shapes))


class Bench:
    """Steps travel as bytes, since a NumPy record is slow to pickle."""

    def __init__(self, setting: Setting, memory: mmap.mmap) -> None:
        self._setting = setting
        self._network = setting.network
        ends = np.cumsum([math.prod(shape) for shape in setting.shapes])
        parts = np.split(np.frombuffer(memory, setting.dtype), ends[:-1])
        flat, *self._shares = map(np.reshape, parts, setting.shapes)
        self.state = State(*flat[:3])
        self._gradient = flat[3]  # summed over the batch

    def logits(self, images: Pixels) -> Floats:
        inputs = normalised(images, self._setting.normalisation)
        return passes.logits(self._network, self.state.parameters, inputs)

    def train_chunk(
        self,
        step: bytes,
        slot: int,
        chunk: int,
        row: int,
        images: Pixels,
        labels: NDArray[np.int32],
    ) -> float:
        """Leaves its shares of the gradient, and returns its summed loss. The images start at
        `slot` of the batch, and at `row` of their round, in which this is number `chunk`."""
        setting, network, parameters = self._setting, self._network, self.state.parameters
        key, slots = np.frombuffer(step, STEP)[0]["noise_key"], slot + np.arange(len(images))
        keeps = {
            index: dropout_keeps(key, index, slots, layer.filters, layer.dropout)
            for index, layer in enumerate(network.layers)
            if layer.dropout
        }
        inputs = normalised(augmented(images, setting.augment, key, slots), setting.normalisation)
        activations = passes.forward(network, parameters, inputs, keeps)
        logits = activations[-1].outputs[:, 0, 0]
        losses, gradient = passes.cross_entropy(logits, labels, setting.label_smoothing)
        weights = setting.class_weights[labels]
        found = passes.backward(network, parameters, activations, gradient * weights[:, None])
        for (layer, patches, unpooled, biases), shares in zip(
            found, self._shares[::-1], strict=True
        ):
            if layer.dense:
                [(_, features)] = patches
                np.concatenate([features, unpooled[0, :, 0, 0]], 1, shares[row : row + len(images)])
            else:
                np.concatenate(
                    [weight_gradient(layer, patches, unpooled), biases], None, shares[chunk]
                )
        return float((losses * weights).sum())

    def settle_filters(
        self, index: int, filters: slice, chunks: int, images: int, step: bytes | None
    ) -> None:
        """Adds a round's shares to the gradient of some filters. Given a step, updates them."""
        layer, shares = self._network.layers[index], self._shares[index]
        weights = slice(filters.start * layer.fan_in, filters.stop * layer.fan_in)
        first_bias = layer.filters * layer.fan_in
        biases = slice(first_bias + filters.start, first_bias + filters.stop)
        if layer.dense:
            features, outputs = np.split(shares[:images], [layer.fan_in], axis=1)
            sums = (outputs[:, filters].T @ features).ravel(), outputs[:, filters].sum(axis=0)
        else:
            sums = shares[:chunks, weights].sum(axis=0), shares[:chunks, biases].sum(axis=0)
        for part, total in zip((weights, biases), sums, strict=True):
            own = slice(layer.offset + part.start, layer.offset + part.stop)
            if step is None:
                self._gradient[own] += total
                continue
            if self._setting.round_images < self._setting.batch_size:
                total += self._gradient[own]
                self._gradient[own] = 0
            total /= self._setting.batch_size
            state = State(*(values[own] for values in vars(self.state).values()))
            update(self._setting.optimizer, np.frombuffer(step, STEP)[0], state, total)
