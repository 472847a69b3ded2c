"""Specialises each kernel for a layer. The constants are named as the .cu files use them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from convforge_engine.cuda.geometry import (
    VECTOR_BYTES,
    Box,
    Convolution,
    Count,
    divide_up,
    groups_of,
)
from convforge_engine.cuda.kernel import Block, Kernel, Structs
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiler import Tiler
from convforge_engine.cuda.tiles import GradientTiling, Tiling
from convforge_engine.network import Layer, Network

BAND_PIXELS = 1280
CLASSIFY_BYTES = 110 * 1024
CLASSIFY_CLASSES = 128
GATHER_THREADS = 128
UPDATE_THREADS = 256
UNROLLED_SUMS = 96  # how many tiles of products the body of a loop over depth may hold


@dataclass(frozen=True)
class Operations:
    tiler: Tiler

    @property
    def target(self) -> Target:
        return self.tiler.target

    def gather(self, network: Network, first: Convolution, training: bool) -> Kernel:
        layer, image, batch = network.layers[0], network.image, first.input
        whole = layer.input != image
        columns = image.width if whole else batch.width + layer.kernel - 1
        rows = divide_up(image.height, divide_up(image.height * columns, BAND_PIXELS))
        if whole:  # a band has to end where a vector does
            unit = 8 // math.gcd(8, columns * image.channels)
            rows = unit * divide_up(rows, unit)
        vectors = groups_of(rows * columns * image.channels)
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
            "RowBox": Box((1, 1, rows, columns), GATHER_THREADS).constants,
            "FoldBox": Box(folded, GATHER_THREADS).constants,
        }
        bands = divide_up(image.height, rows)
        block = Block(GATHER_THREADS, batch.images, bands, VECTOR_BYTES * (1 + vectors))
        return self._kernel("gather", block, structs)

    def forward(self, convolution: Convolution, layer: Layer, index: int, training: bool) -> Kernel:
        dropout = layer.dropout if training else 0.0
        activation = {
            "relu": layer.relu,
            "saves_places": training and layer.pool > 1,
            "dropout": dropout,
            "units": layer.filters,
            "layer": index if dropout else 0,
        }
        structs = {"Activation": activation, "Order": {"first": index == 0}}
        return self._convolve("forward", convolution, structs)

    def input_gradient(self, convolution: Convolution, source: Layer) -> Kernel:
        structs = _gate(source) | {"Order": {"first": False}}
        return self._convolve("input_gradient", convolution.reversed(), structs)

    def weight_gradients(self, tilings: Sequence[GradientTiling]) -> Kernel:
        *firsts, blocks = accumulate((each.workers * each.slices for each in tilings), initial=0)
        layers = [
            _gradient_structs(each) | {"first_block": first}
            for each, first in zip(tilings, firsts, strict=True)
        ]
        shared_bytes = max(each.shared_bytes for each in tilings)
        block = Block(tilings[0].threads, int(blocks), shared_bytes=int(shared_bytes))
        return self._kernel("weight_gradients", block.spread_over(self.target), {"Layer": layers})

    def classify(self, network: Network, last: Convolution, training: bool) -> Kernel | None:
        """None if the classifier is too large to be done in one kernel."""
        images, classes, groups = last.input.images, last.output.groups, last.input.groups
        filters, channels = classes + classes % 2, groups + groups % 2
        warps = min(8, channels // 2)
        vectors = (filters + 1) * channels * 8 + 8 + filters * (2 + 16 * warps)  # its `Shared`
        block = Block(32 * warps, divide_up(images, 8), shared_bytes=VECTOR_BYTES * vectors)
        if 8 * filters > CLASSIFY_CLASSES or block.shared_bytes > min(
            self.target.shared_bytes, CLASSIFY_BYTES
        ):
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

    def softmax(self, network: Network, images: int, training: bool) -> Kernel:
        block = Block(128, divide_up(images, 4))
        return self._kernel("softmax", block, {"Loss": _loss(network, images, training)})

    def update(self, tasks: int, adamw: bool) -> Kernel:
        block = Block(
            UPDATE_THREADS, tasks, shared_bytes=VECTOR_BYTES * UPDATE_THREADS
        ).spread_over(self.target)
        return self._kernel("update", block, {"Optimizer": {"adamw": adamw}})

    def _convolve(self, name: str, convolution: Convolution, own: Structs) -> Kernel:
        tiling = self.tiler.for_convolution(convolution)
        groups = convolution.output.groups, convolution.input.groups
        filters, channels = groups[::-1] if convolution.backward else groups
        staged = tiling.slices * tiling.block_chunks * tiling.weight_vectors
        overhang = 8 * staged > convolution.weight_count
        columns = tiling.cell_tiles * tiling.cell_width
        structs: Structs = {
            "Output": vars(convolution.output) | {"pool": convolution.output_pool},
            "Filter": _filter(convolution) | {"backward": convolution.backward},
            "Depth": {"blocks": tiling.depth_blocks, "chunks": tiling.block_chunks},
            "Weights": {"filter_groups": filters, "channel_groups": channels, "overhang": overhang},
            "WeightBox": tiling.weight_box.constants,
            "Staged": {
                "weights": tiling.weight_vectors,
                "weights_start": tiling.weights_start,
                "biases_start": tiling.biases_start,
                "scratch_start": tiling.scratch_start,
            },
            "Warps": {
                "channel": tiling.channel_warps,
                "cell": tiling.cell_warps,
                "depth": tiling.depth_warps,
            },
            "Warp": {
                "channel_tiles": tiling.channel_tiles,
                "cell_tiles": tiling.cell_tiles,
                "unroll": _unroll(tiling.channel_tiles * columns * tiling.patch.row_products),
            },
        }
        sizes = tiling.threads, tiling.workers * tiling.slices, 1, tiling.shared_bytes
        block = Block(*map(int, sizes)).spread_over(self.target)
        kernel = self._kernel(name, block, _input_structs(tiling) | structs | own)
        return replace(kernel, part_bytes=int(tiling.part_bytes))

    def _kernel(self, name: str, block: Block, structs: Structs) -> Kernel:
        return Kernel.specialise(name, self.target, block, structs)


def _input_structs(tiling: Tiling) -> Structs:
    names = ["height", "width", "images", "rows", "columns", "count"]
    names += ["tiles_down", "tiles_across", "tiles", "overhang"]
    return {
        "Cells": {name: getattr(tiling.cells, name) for name in names}
        | {"workers": tiling.workers},
        "Input": vars(tiling.convolution.input),
        "InputPatch": vars(tiling.patch),
        "InputBox": tiling.input_box.constants,
    }


def _gradient_structs(tiling: GradientTiling) -> Structs:
    convolution = tiling.convolution
    products = tiling.channel_tiles * tiling.warp_items * tiling.patch.row_products
    return _input_structs(tiling) | {
        "Gradient": vars(convolution.output),
        "GradientPatch": vars(tiling.gradient_patch),
        "GradientBox": tiling.gradient_box.constants,
        "Filter": _filter(convolution) | {"parameters": convolution.parameter_count},
        "Warps": {
            "filter": tiling.channel_warps,
            "item": tiling.item_warps,
            "depth": tiling.depth_warps,
        },
        "Warp": {
            "filter_tiles": tiling.channel_tiles,
            "items": tiling.warp_items,
            "unroll": _unroll(products),
        },
    }


def _filter(convolution: Convolution) -> dict[str, Count]:
    return {"height": convolution.filter_height, "width": convolution.filter_width}


def _gate(source: Layer) -> Structs:
    return {"Gate": {"closes": source.pool == 1, "dropout": source.dropout}}


def _loss(network: Network, images: int, training: bool) -> dict[str, Count]:
    return {"classes": network.classes, "images": images, "training": training}


def _unroll(products: Count) -> int:
    return int(np.clip(UNROLLED_SUMS // products, 1, 8))
