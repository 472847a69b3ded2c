"""Blocks and an image shape become layers with shapes, a flat parameter layout and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import Shape
from convforge_engine.errors import InvalidSpecError
from convforge_engine.randomness import Purpose, draw, fill_evenly
from convforge_engine.spec import Activation, Block, Conv, Dense, GlobalPool

Floats = NDArray[np.float32]

MAX_PARAMETERS = 100_000_000
MAX_BATCH_VALUES = 2**30  # in one layer's input or output; the kernels index with 32 bits
SHALLOW_LAYERS = 4
QUIET_CLASSIFIER = 0.1
NORM_EPSILON = 1e-5  # added to a variance


class Norm(NamedTuple):
    """Views of a layer's batch norm. Its output is `(x - mean) / deviation * scale + bias`."""

    scales: Floats
    means: Floats  # running averages over the batches, which no gradient changes
    variances: Floats


@dataclass(frozen=True)
class Layer:
    """Convolution, pool, norm, bias, activation, dropout, residual and global pool, in that order.

    A dense layer is a 1x1 convolution of its flattened input.
    """

    name: str
    input: Shape
    filters: int
    offset: int  # where its weights, then biases, then `Norm` start in the flat parameters
    kernel: int = 1
    same: bool = False
    pool: int = 1
    activation: Activation | None = "relu"
    dropout: float = 0.0
    has_norm: bool = False
    residual: int | None = None  # the index of the layer whose output is added to this one's
    global_pool: Literal["max", "average"] | None = None
    init: Literal["random", "identity"] = "random"

    @property
    def padding(self) -> int:
        """Zero rows above the input, and zero columns to its left."""
        return (self.kernel - 1) // 2 if self.same else 0

    @cached_property
    def output(self) -> Shape:
        lost = 0 if self.same else self.kernel - 1
        height, width, _ = self.input
        return Shape((height - lost) // self.pool, (width - lost) // self.pool, self.filters)

    @property
    def passed_on(self) -> Shape:
        return Shape(1, 1, self.filters) if self.global_pool else self.output

    @cached_property
    def unpooled(self) -> Shape:
        """The part of the convolution's result that the pool reads."""
        return Shape(self.output.height * self.pool, self.output.width * self.pool, self.filters)

    @property
    def fan_in(self) -> int:
        return self.kernel**2 * self.input.channels

    @property
    def dense(self) -> bool:
        return self.input.height == self.input.width == self.kernel == 1

    @property
    def multiplications(self) -> int:
        """In one image's forward pass."""
        return self.unpooled.size * self.fan_in

    @cached_property
    def biases_start(self) -> int:
        return self.offset + self.filters * self.fan_in

    @cached_property
    def end(self) -> int:
        return self.biases_start + self.filters * (1 + len(Norm._fields) * self.has_norm)

    def weights(self, parameters: Floats) -> Floats:
        """A view, as [filters, kernel row, kernel column, input channel]."""
        flat = parameters[self.offset : self.biases_start]
        return flat.reshape(self.filters, self.kernel, self.kernel, self.input.channels)

    def biases(self, parameters: Floats) -> Floats:
        return parameters[self.biases_start :][: self.filters]

    def norm(self, parameters: Floats) -> Norm:
        flat = parameters[self.biases_start + self.filters : self.end]
        return Norm(*flat.reshape(-1, self.filters))


@dataclass(frozen=True)
class Network:
    """Layers in order, each fed by the one before. The last is the classifier."""

    image: Shape
    blocks: tuple[Block, ...]
    layers: tuple[Layer, ...]

    @property
    def classes(self) -> int:
        return self.layers[-1].filters

    @property
    def parameter_count(self) -> int:
        return self.layers[-1].end

    @property
    def has_norm(self) -> bool:
        return any(layer.has_norm for layer in self.layers)

    @property
    def training_flop(self) -> int:
        """For one image: the forward pass and both gradients. The image itself needs none."""
        products = 3 * sum(layer.multiplications for layer in self.layers)
        return 2 * (products - self.layers[0].multiplications)

    @property
    def largest_map(self) -> int:
        """The most values that one image has in any layer, counting channels in eights."""
        shapes = [shape for layer in self.layers for shape in (layer.input, layer.unpooled)]
        return max(height * width * 8 * math.ceil(depth / 8) for height, width, depth in shapes)

    @property
    def largest_batch(self) -> int:
        return MAX_BATCH_VALUES // self.largest_map

    @property
    def smallest_batch(self) -> int:
        """Norm turns a channel's only value into zero, whatever the image."""
        return 1 + any(layer.has_norm and layer.output[:2] == (1, 1) for layer in self.layers)

    def check_batch_size(self, batch_size: int) -> None:
        if batch_size < self.smallest_batch:
            raise InvalidSpecError(
                "batch_size",
                "A block with norm has a 1x1 output, so a batch of 1 gives it one value a channel "
                "and nothing to standardise by. Use a larger batch, or take norm off that block.",
            )
        if not self.largest_batch:
            raise InvalidSpecError(
                "model",
                f"One image puts more than {MAX_BATCH_VALUES:,} values in a layer. "
                "Use fewer filters or smaller images.",
            )
        if batch_size > self.largest_batch:
            raise InvalidSpecError(
                "batch_size",
                f"A batch of {batch_size} puts more than {MAX_BATCH_VALUES:,} values in one "
                f"layer. Use at most {self.largest_batch}, or fewer filters.",
            )

    def initial_parameters(self, seed: int) -> Floats:
        """Uniform weights and zero biases.

        Up to `SHALLOW_LAYERS` layers, weights lie within 1 / sqrt(fan-in) of zero: they learn fast,
        but each layer shrinks the signal. A deeper network spreads the same total shrinkage over
        its layers, and so approaches He's bound of sqrt(6 / fan-in), which keeps the signal level.
        With batch norm the signal stays strong, so the classifier starts small: otherwise the
        first steps go into undoing its random verdicts.
        """
        gain = math.sqrt(6) ** max(0, 1 - SHALLOW_LAYERS / len(self.layers))
        parameters = np.zeros(self.parameter_count, np.float32)
        for index, layer in enumerate(self.layers):
            key, bound = draw(draw(seed, Purpose.WEIGHTS), index), gain / math.sqrt(layer.fan_in)
            if self.has_norm and layer is self.layers[-1]:
                bound *= QUIET_CLASSIFIER
            fill_evenly(layer.weights(parameters).reshape(-1), key, bound)
            if layer.init == "identity":
                passing = np.arange(min(layer.filters, layer.input.channels))
                centre = (layer.kernel - 1) // 2
                layer.weights(parameters)[passing] = 0
                layer.weights(parameters)[passing, centre, centre, passing] = 1
            if layer.has_norm:
                layer.norm(parameters).scales[:] = layer.norm(parameters).variances[:] = 1
        return parameters


def build_network(blocks: Sequence[Block], image: Shape, classes: int) -> Network:
    """Adds the classifier. Raises `InvalidSpecError`, naming the block, if one is impossible."""
    layers: list[Layer] = []
    shape, offset = image, 0
    for index, block in enumerate(blocks):
        field = f"model.{index}"
        _check_order(block, blocks[index - 1] if index else None, field)
        if isinstance(block, GlobalPool):
            layers[-1] = replace(layers[-1], global_pool=block.mode)
        else:
            layer = _layer(block, f"{block.type}{index}", shape, offset)
            _check(layer, field)
            if isinstance(block, Conv) and block.residual:
                layer = _with_residual(layer, layers, block.residual, f"{field}.residual")
            layers.append(layer)
        shape, offset = layers[-1].passed_on, layers[-1].end
    classifier = Layer("classifier", Shape(1, 1, shape.size), classes, offset, activation=None)
    _check(classifier, "model")
    return Network(image, tuple(blocks), (*layers, classifier))


def _layer(block: Conv | Dense, name: str, shape: Shape, offset: int) -> Layer:
    layer = partial(Layer, name, offset=offset, activation=block.activation)
    if isinstance(block, Dense):
        return layer(Shape(1, 1, shape.size), block.units, dropout=block.dropout)
    return layer(
        shape,
        block.filters,
        kernel=block.kernel,
        same=block.padding == "same",
        pool=block.pool,
        has_norm=block.norm,
        init=block.init,
    )


def _check_order(block: Block, before: Block | None, field: str) -> None:
    if isinstance(block, GlobalPool) and not isinstance(before, Conv):
        raise InvalidSpecError(field, "A global_pool block must come right after a conv block.")
    if isinstance(block, Conv) and isinstance(before, Dense | GlobalPool):
        raise InvalidSpecError(
            field, f"A conv block cannot follow a {before.type} block. Put it earlier."
        )


def _with_residual(layer: Layer, earlier: Sequence[Layer], span: int, field: str) -> Layer:
    source = len(earlier) - span
    if source < 0:
        raise InvalidSpecError(
            field, "This reaches back past the first block's output. Use a smaller number."
        )
    if any(each.residual is not None for each in earlier[source + 1 :]):
        raise InvalidSpecError(field, "This spans another block's residual. Use a smaller number.")
    if earlier[source].output != layer.output:
        added, own = ("x".join(map(str, each.output)) for each in (earlier[source], layer))
        raise InvalidSpecError(
            field,
            f"A {added} input cannot be added to a {own} output. The blocks in between need "
            '"same" padding and a pool of 1, and this one as many filters as that input.',
        )
    return replace(layer, residual=source)


def _check(layer: Layer, field: str) -> None:
    if min(layer.output) < 1:
        raise InvalidSpecError(
            field,
            f"This block leaves nothing of its {layer.input.height}x{layer.input.width} input. "
            'Use a smaller kernel or pool, "same" padding, or fewer blocks.',
        )
    if layer.end > MAX_PARAMETERS:
        raise InvalidSpecError(
            field,
            f"Layer {layer.name} brings the network to {layer.end:,} parameters; the limit is "
            f"{MAX_PARAMETERS:,}. Pool more before it, or use fewer filters or units.",
        )
