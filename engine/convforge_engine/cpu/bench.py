"""The pieces of a step that the members of a crew do, and the arrays that they share."""

import math
import mmap
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convforge_engine.backend import State
from convforge_engine.cpu import norm, passes
from convforge_engine.cpu.inputs import Pixels, augmented, normalised
from convforge_engine.cpu.operations import weight_gradient
from convforge_engine.cpu.optimizers import Role, update
from convforge_engine.data.dataset import Normalisation
from convforge_engine.network import Floats, Layer, Network
from convforge_engine.randomness import Bits, augmentation, dropout_keeps
from convforge_engine.schedule import STEP
from convforge_engine.spec import Augment, Optimizer, Views

UNCHANGED = Augment()
_ROLES: tuple[Role, Role] = "weights", "biases"


class Chunk(NamedTuple):
    """Some images of a step's batch."""

    number: int  # in its round
    row: int  # where it starts in its round
    slot: int  # and in the batch
    indexes: Bits  # in the training split
    images: Pixels
    labels: NDArray[np.int32]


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
        return self.round_chunks, layer.filters * (layer.fan_in + 1)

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
        self._under_way: dict[int, passes.Pass[float]] = {}  # this member's chunks, by number

    def logits(self, images: Pixels, views: Views) -> Floats:
        normalisation = self._setting.normalisation
        return passes.mean_logits(
            self._network, self.state.parameters, images, normalisation, views
        )

    def start_chunk(self, step: bytes, chunk: Chunk) -> norm.Sums | float:
        self._under_way[chunk.number] = self._train(np.frombuffer(step, STEP)[0], chunk)
        return self.continue_chunk(chunk.number, None)

    def continue_chunk(self, number: int, totals: norm.Sums | None) -> norm.Sums | float:
        """Goes as far as the next norm and returns its sums, or to the end and returns its loss."""
        training = self._under_way[number]
        try:
            return next(training) if totals is None else training.send(totals)
        except StopIteration as end:
            return float(end.value)

    def _train(self, step: np.void, chunk: Chunk) -> passes.Pass[float]:
        """Leaves the chunk's shares of the gradient, and returns its summed loss."""
        setting, network, parameters = self._setting, self._network, self.state.parameters
        slots = chunk.slot + np.arange(len(chunk.images))
        keeps = {
            index: dropout_keeps(step["noise_key"], index, slots, layer.filters, layer.dropout)
            for index, layer in enumerate(network.layers)
            if layer.dropout
        }
        if setting.augment == UNCHANGED:
            inputs = normalised(chunk.images, setting.normalisation)
        else:
            changes = augmentation(setting.augment, step, slots, chunk.indexes)
            inputs = augmented(chunk.images, setting.normalisation, changes)
        traces = yield from passes.forward(network, parameters, inputs, keeps)
        logits = traces[-1].outputs[:, 0, 0]
        losses, gradient = passes.cross_entropy(logits, chunk.labels, setting.label_smoothing)
        weights = setting.class_weights[chunk.labels]
        gradient *= weights[:, None]
        share = partial(self._leave_share, chunk)
        yield from passes.backward(network, parameters, traces, gradient, share)
        return float((losses * weights).sum())

    def _leave_share(self, chunk: Chunk, index: int, gradient: passes.Gradient) -> None:
        layer, shares = self._network.layers[index], self._shares[index]
        patches, unpooled, biases = gradient
        if layer.dense:
            [(_, features)] = patches
            rows = shares[chunk.row :][: len(features)]
            np.concatenate([features, unpooled[0, :, 0, 0]], 1, rows)
        else:
            weights = weight_gradient(layer, patches, unpooled)
            np.concatenate([weights, biases], None, shares[chunk.number])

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
        if layer.has_norm:  # never in several rounds, and its biases are settled with its norm
            assert step
            gradient = sums[0].reshape(-1, layer.fan_in)
            self._update(step, layer.offset + weights.start, gradient, "normed filters")
            return
        for part, total, role in zip((weights, biases), sums, _ROLES, strict=True):
            own = slice(layer.offset + part.start, layer.offset + part.stop)
            if step is None:
                self._gradient[own] += total
                continue
            if self._setting.round_images < self._setting.batch_size:
                total += self._gradient[own]
                self._gradient[own] = 0
            self._update(step, own.start, total, role)

    def settle_norms(self, step: bytes, totals: list[norm.Sums]) -> None:
        """From the batch's sums, in the order in which the two passes met the norms."""
        layers = [layer for layer in self._network.layers if layer.has_norm]
        rate = np.frombuffer(step, STEP)[0]["norm_rate"]
        for layer, forward, backward in zip(layers, totals, reversed(totals), strict=False):
            norm.track(layer.norm(self.state.parameters), norm.Statistics.of(forward), rate)
            _, biases, scales = backward.astype(self._gradient.dtype)
            self._update(step, layer.biases_start, biases, "biases")
            self._update(step, layer.biases_start + layer.filters, scales, "weights")

    def _update(self, step: bytes, start: int, total: Floats, role: Role) -> None:
        total /= self._setting.batch_size
        state = State(*(values[start : start + total.size] for values in vars(self.state).values()))
        update(self._setting.optimizer, np.frombuffer(step, STEP)[0], state, total, role)
