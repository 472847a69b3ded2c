"""Blocks and an image shape become layers with shapes, a flat parameter layout and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import Shape
from convforge_engine.errors import InvalidSpecError
from convforge_engine.randomness import Purpose, draw, uniform
from convforge_engine.spec import Block, Conv, Dense

Floats = NDArray[np.float32]

MAX_PARAMETERS = 100_000_000
MAX_BATCH_VALUES = 2**30  # in one layer's input or output; the kernels index with 32 bits
SHALLOW_LAYERS = 4


@dataclass(frozen=True)
class Layer:
    """A convolution and its pool. A dense layer is a 1x1 convolution of its flattened input."""

    name: str
    input: Shape
    filters: int
    offset: int  # where its weights, and after them its biases, start in the flat parameters
    kernel: int = 1
    same: bool = False
    pool: int = 1
    relu: bool = True
    dropout: float = 0.0

    @property
    def padding(self) -> int:
        """Zero rows above the input, and zero columns to its left."""
        return (self.kernel - 1) // 2 if self.same else 0

    @cached_property
    def output(self) -> Shape:
        lost = 0 if self.same else self.kernel - 1
        height, width, _ = self.input
        return Shape((height - lost) // self.pool, (width - lost) // self.pool, self.filters)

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
    def end(self) -> int:
        return self.offset + self.filters * (self.fan_in + 1)

    def weights(self, parameters: Floats) -> Floats:
        """A view, as [filters, kernel row, kernel column, input channel]."""
        flat = parameters[self.offset : self.end - self.filters]
        return flat.reshape(self.filters, self.kernel, self.kernel, self.input.channels)

    def biases(self, parameters: Floats) -> Floats:
        return parameters[self.end - self.filters : self.end]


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

    def check_batch_size(self, batch_size: int) -> None:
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
        """
        gain = math.sqrt(6) ** max(0, 1 - SHALLOW_LAYERS / len(self.layers))
        parameters = np.zeros(self.parameter_count, np.float32)
        for index, layer in enumerate(self.layers):
            weights = layer.weights(parameters).reshape(-1)
            key = draw(draw(seed, Purpose.WEIGHTS), index)
            unit = uniform(key, np.arange(weights.size, dtype=np.uint32))
            weights[:] = (2 * unit - 1) * (gain / math.sqrt(layer.fan_in))
        return parameters


def build_network(blocks: Sequence[Block], image: Shape, classes: int) -> Network:
    """Adds the classifier. Raises `InvalidSpecError`, naming the block, if one is impossible."""
    layers: list[Layer] = []
    shape, offset = image, 0
    for index, block in enumerate(blocks):
        if isinstance(block, Conv) and index and isinstance(blocks[index - 1], Dense):
            raise InvalidSpecError(
                f"model.{index}", "A conv block cannot follow a dense block. Put it earlier."
            )
        layer = _layer(block, f"{block.type}{index}", shape, offset)
        _check(layer, f"model.{index}")
        layers.append(layer)
        shape, offset = layer.output, layer.end
    classifier = Layer("classifier", Shape(1, 1, shape.size), classes, offset, relu=False)
    _check(classifier, "model")
    return Network(image, tuple(blocks), (*layers, classifier))


def _layer(block: Block, name: str, shape: Shape, offset: int) -> Layer:
    if isinstance(block, Dense):
        return Layer(name, Shape(1, 1, shape.size), block.units, offset, dropout=block.dropout)
    same = block.padding == "same"
    return Layer(name, shape, block.filters, offset, block.kernel, same, block.pool)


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
