"""Specialises each kernel for a layer. The constants are named as the .cu files use them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from convforge_engine.cuda.convolving import convolution_kernel, gradient_kernel
from convforge_engine.cuda.geometry import (
    VECTOR_BYTES,
    Box,
    Convolution,
    Count,
    Map,
    divide_up,
    groups_of,
)
from convforge_engine.cuda.kernel import Block, Kernel, Structs
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.tiles import GradientTiling
from convforge_engine.cuda.updates import UPDATE_THREADS
from convforge_engine.network import NORM_EPSILON, Layer, Network
from convforge_engine.spec import Views

BAND_PIXELS = 1280
CLASSIFY_BYTES = 110 * 1024
CLASSIFY_CLASSES = 128
GATHER_THREADS = 128
PICK_BYTES = 48
NORM_SCRATCH_BYTES = 1024
PLANE_THREADS = 256
PLANE_BLOCKS = 2  # on a multiprocessor
PLANE_LOADS = 8  # that a thread has under way


def is_activated_apart(layer: Layer, training: bool) -> bool:
    """Whether activate.cu finishes the layer. Otherwise forward.cu does, and in training, the
    output alone shows where a gradient flows back."""
    keeps_raw = training and (layer.activation == "gelu" or layer.global_pool)
    return bool(layer.has_norm or layer.residual is not None or keeps_raw)


@dataclass(frozen=True)
class Operations:
    tiler: Tiler

    @property
    def target(self) -> Target:
        return self.tiler.target

    def gather(self, network: Network, first: Convolution, views: Views | None) -> Kernel:
        """With no views, it is for training."""
        training, views = views is None, views or Views()
        layer, image, batch = network.layers[0], network.image, first.input
        whole = layer.input != image
        columns = image.width if whole else batch.width + layer.kernel - 1
        rows = divide_up(image.height, divide_up(image.height * columns, BAND_PIXELS))
        if whole:  # a band has to end where a vector does
            unit = 8 // math.gcd(8, columns * image.channels)
            rows = unit * divide_up(rows, unit)
        vectors = 1 if batch.fold else groups_of(rows * columns * image.channels)  # its `Shared`
        folded = (1, vectors, 1, 1) if whole else (1, batch.groups, rows, batch.width)
        structs: Structs = {
            "Image": image._asdict(),
            "Output": vars(batch),
            "Fold": {
                "whole_image": whole,
                "values": layer.kernel * layer.input.channels,
                "padding": layer.padding,
                "training": training,
            },
            "Views": views.model_dump() | {"count": len(views.changes)},
            "RowBox": Box((1, 1, rows, columns), GATHER_THREADS).constants,
            "FoldBox": Box(folded, GATHER_THREADS).constants,
        }
        bands = divide_up(image.height, rows)
        block = Block(GATHER_THREADS, batch.images, bands, PICK_BYTES + VECTOR_BYTES * vectors)
        return self._kernel("gather", block, structs)

    def forward(self, convolution: Convolution, layer: Layer, index: int, training: bool) -> Kernel:
        output = {
            "saves_places": training and layer.pool > 1,
            "measured": training and layer.has_norm,
            "reads_first": False,
            "reads_second": False,
        }
        if is_activated_apart(layer, training):
            layer = _inert(layer)
        structs = _activation(layer, index, training) | {
            "Output": output,
            "Order": {"first": index == 0},
        }
        return convolution_kernel("forward", self.tiler.for_convolution(convolution), structs)

    def input_gradient(
        self, convolution: Convolution, source: Layer, bypassed: bool, measures: bool
    ) -> Kernel:
        """If it `measures`, it goes on to the output of the source's norm."""
        structs = _gate(source) | _activation(source if measures else _inert(source), 0, False)
        reads = {"reads_first": measures or structs["Gate"]["closes"], "reads_second": bypassed}
        structs |= {"Output": reads | {"measured": measures}, "Order": {"first": False}}
        tiling = self.tiler.for_convolution(convolution.reversed(normed=measures))
        return convolution_kernel("input_gradient", tiling, structs)

    def weight_gradients(
        self, tilings: Sequence[GradientTiling], leads: bool, optimizer: str
    ) -> Kernel:
        return gradient_kernel(tilings, self.target, leads, sgd=optimizer == "sgd")

    def activate(self, output: Map, layer: Layer, index: int, training: bool, parts: int) -> Kernel:
        residual = layer.residual is not None
        norm = {"training": training, "parts": parts, "residual": residual, "epsilon": NORM_EPSILON}
        structs = _activation(layer, index, training) | {"Norm": norm | {"present": layer.has_norm}}
        return self._over_planes("activate", output, 1 + residual, True, structs)

    def norm_moments(self, output: Map, layer: Layer) -> Kernel:
        norm = {"present": True, "measures": True, "parts": 0}
        structs = _activation(layer, 0, training=True) | {"Norm": norm}
        return self._over_planes("activate_gradient", output, 2, True, structs)

    def activate_gradient(
        self, output: Map, layer: Layer, index: int, parts: int, begun: bool
    ) -> Kernel:
        """A norm's moments lie in `parts`. If `begun`, the gradient is past the activation."""
        norm = {"present": layer.has_norm, "measures": False, "parts": parts * layer.has_norm}
        structs = _activation(_inert(layer) if begun else layer, index, True) | {"Norm": norm}
        backward = begun or not layer.has_norm
        return self._over_planes("activate_gradient", output, 2, backward, structs)

    def global_pool(self, source: Map, layer: Layer, backward: bool) -> Kernel:
        lanes = 1 << min(5, (source.height * source.width // 8).bit_length())
        pool = {"max": layer.global_pool == "max", "backward": backward, "lanes": lanes}
        block = Block(128, divide_up(source.images * source.groups * lanes, 128))
        return self._kernel("global_pool", block, {"Input": vars(source), "Pool": pool})

    def classify(self, network: Network, last: Convolution, training: bool) -> Kernel | None:
        """None if the classifier is too large to be done in one kernel."""
        images, classes, groups = last.input.images, last.output.groups, last.input.groups
        filters, channels = classes + classes % 2, groups + groups % 2
        warps = min(8, channels // 2)
        vectors = (filters + 1) * channels * 8 + 8 + filters * (2 + 16 * warps)  # its `Shared`
        block = Block(32 * warps, divide_up(images, 8), shared_bytes=VECTOR_BYTES * vectors)
        room = min(self.target.shared_bytes, CLASSIFY_BYTES)
        if 8 * filters > CLASSIFY_CLASSES or block.shared_bytes > room:
            return None
        if block.count_x > 32:  # a few blocks do better to start early, beside the last layer's
            block = block.spread_over(self.target)
        has_source = len(network.layers) > 1
        loss = _loss(network, images, training) | {"passes_gradient_back": training and has_source}
        structs: Structs = {
            "Loss": loss,
            "Order": {"first": not has_source},
            "Weights": {"filter_groups": classes, "channel_groups": groups, "overhang": True},
            "WeightBox": Box((filters, 1, channels, 8), block.threads).constants,
            "FeatureBox": Box((1, 1, 8, channels), block.threads).constants,
        }
        return self._kernel("classify", block, structs | _gate(network.layers[-1 - has_source]))

    def softmax(self, network: Network, images: int, training: bool, views: int) -> Kernel:
        loss = _loss(network, images // views, training) | {"views": views}
        return self._kernel("softmax", Block(128, divide_up(loss["images"], 4)), {"Loss": loss})

    def update(self, tasks: int, optimizer: str) -> Kernel:
        block = Block(UPDATE_THREADS, tasks, shared_bytes=VECTOR_BYTES * UPDATE_THREADS)
        rule = {name: optimizer == name for name in ("sgd", "muon")}
        return self._kernel("update", block.spread_over(self.target), {"Optimizer": rule})

    def _over_planes(
        self, name: str, output: Map, maps: int, backward: bool, structs: Structs
    ) -> Kernel:
        """For planes.cuh. A run is one Vector for each thread of a block."""
        runs = divide_up(output.vectors // output.groups, PLANE_THREADS)
        most = max(1, PLANE_BLOCKS * self.target.multiprocessors // output.groups)
        each = divide_up(runs, most)
        turns = divide_up(each, divide_up(each, PLANE_LOADS // maps))
        workers = min(most, divide_up(runs, turns))
        planes = {"workers": workers, "turns": turns, "backward": backward}
        block = Block(
            PLANE_THREADS, workers * output.groups, 1, NORM_SCRATCH_BYTES, sharing=PLANE_BLOCKS
        )
        kernel = self._kernel(name, block, structs | {"Output": vars(output), "Planes": planes})
        return replace(kernel, workers=workers)

    def _kernel(self, name: str, block: Block, structs: Structs) -> Kernel:
        return Kernel.specialise(name, self.target, block, structs)


def _inert(layer: Layer) -> Layer:
    return replace(layer, activation=None, dropout=0.0)


def _activation(layer: Layer, index: int, training: bool) -> Structs:
    dropout = layer.dropout if training else 0.0
    kinds = {name: layer.activation == name for name in ("relu", "gelu")}
    units = {"dropout": dropout, "units": layer.filters, "layer": index if dropout else 0}
    return {"Activation": kinds | units}


def _gate(source: Layer) -> Structs:
    if is_activated_apart(source, training=True):
        return {"Gate": {"closes": False, "dropout": 0.0}}
    return {"Gate": {"closes": source.pool == 1, "dropout": source.dropout}}


def _loss(network: Network, images: int, training: bool) -> dict[str, Count]:
    return {"classes": network.classes, "images": images, "training": training}
