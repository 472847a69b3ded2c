"""Specialises each kernel for a layer. The constants are named as the .cu files use them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from convforge_engine.cuda.cache import Cache
from convforge_engine.cuda.candidates import convolution_candidates, gradient_candidates
from convforge_engine.cuda.cost import estimate
from convforge_engine.cuda.geometry import VECTOR_BYTES, Convolution, Count, divide_up
from convforge_engine.cuda.kernel import Block, Kernel, Order
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiles import ConvolutionTiling, GradientTiling, Tiling
from convforge_engine.network import Layer, Network

T = TypeVar("T", bound=Tiling)
Structs = dict[str, dict[str, Count]]

UPDATE_THREADS = 256
UNROLLED_SUMS = 96  # how many tiles of products the body of a loop over depth may hold


@dataclass(frozen=True)
class Operations:
    target: Target
    cache: Cache

    def gather(self, network: Network, first: Convolution, training: bool, order: Order) -> Kernel:
        layer, image, batch = network.layers[0], network.image, first.input
        whole = layer.input != image
        fold = {
            "height": image.height if whole else 1,
            "width": image.width if whole else layer.kernel,
            "padding": layer.padding,
            "training": training,
        }
        # Each thread works out its image's index, so more threads are more work in all.
        wanted = divide_up(2 * self.target.multiprocessors, batch.images)
        vectors = batch.vectors // batch.images
        parts = max(min(wanted, divide_up(vectors, 128)), divide_up(vectors, 2048))
        structs = {"Image": image._asdict(), "Fold": fold, "Output": vars(batch)}
        return self._kernel("gather", order, Block(128, batch.images, parts), structs)

    def forward(
        self, convolution: Convolution, layer: Layer, index: int, training: bool, order: Order
    ) -> Kernel:
        dropout = layer.dropout if training else 0.0
        activation = {
            "relu": layer.relu,
            "saves_places": training and layer.pool > 1,
            "dropout": dropout,
            "units": layer.filters,
            "layer": index if dropout else 0,
        }
        return self._convolve("forward", convolution, order, {"Activation": activation})

    def input_gradient(self, convolution: Convolution, source: Layer, order: Order) -> Kernel:
        return self._convolve("input_gradient", convolution.reversed(), order, _gate(source))

    def weight_gradient(self, convolution: Convolution, order: Order) -> Kernel:
        tiling = self.choose(GradientTiling(convolution, self.target), gradient_candidates)
        products = tiling.channel_tiles * tiling.warp_items * tiling.patch.row_products
        structs: Structs = {
            "Gradient": vars(convolution.output),
            "GradientPatch": vars(tiling.gradient_patch),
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
        return self._tiled("weight_gradient", tiling, order, structs)

    def classify(
        self, network: Network, last: Convolution, training: bool, order: Order
    ) -> Kernel | None:
        """None if the classifier is too large to be done in one kernel."""
        images, groups = last.input.images, last.input.groups
        rows, stride = 16 * divide_up(network.classes, 16), (groups + groups % 2) | 1
        vectors = (rows + 8) * stride + 8 * (rows // 8 + 1) + 16 * (rows + 4)
        block = Block(256, divide_up(images, 8), shared_bytes=VECTOR_BYTES * vectors)
        if rows > 128 or block.shared_bytes > min(self.target.shared_bytes, 110 * 1024):
            return None
        has_source = len(network.layers) > 1
        loss = _loss(network, images, training) | {"passes_gradient_back": training and has_source}
        structs: Structs = {
            "Loss": loss,
            "Weights": {"rows": 8 * last.output.groups, "taps": 1, "groups": groups},
            "Features": {"rows": images, "taps": 1, "groups": groups},
            "StagedWeights": {"rows": rows, "groups": stride - 1, "row_stride": stride},
            "StagedFeatures": {"rows": 8, "groups": stride - 1, "row_stride": stride},
        }
        return self._kernel(
            "classify", order, block, structs | _gate(network.layers[-1 - has_source])
        )

    def softmax(self, network: Network, images: int, training: bool, order: Order) -> Kernel:
        block = Block(128, divide_up(images, 4))
        return self._kernel("softmax", order, block, {"Loss": _loss(network, images, training)})

    def update(self, tasks: int, adamw: bool, order: Order) -> Kernel:
        block = Block(UPDATE_THREADS, tasks)
        return self._kernel("update", order, block, {"Optimizer": {"adamw": adamw}})

    def choose(self, blank: T, candidates_for: Callable[[Convolution, Target], T]) -> T:
        def search() -> bytes:
            candidates = candidates_for(blank.convolution, self.target)
            best = candidates.pick(np.argmin(estimate(candidates)))
            return json.dumps(best.choices(), default=int).encode()

        return replace(blank, **json.loads(self.cache.get(repr(blank), search)))

    def _convolve(self, name: str, convolution: Convolution, order: Order, own: Structs) -> Kernel:
        tiling = self.choose(ConvolutionTiling(convolution, self.target), convolution_candidates)
        backward = name == "input_gradient"
        # Weights are stored by filter, and a filter is an input channel of the backward pass.
        direction = -1 if backward else 1
        filters, channels = (convolution.output.groups, convolution.input.groups)[::direction]
        staged_filters, staged_channels = (tiling.block_groups, tiling.groups)[::direction]
        columns = tiling.cell_tiles * tiling.cell_width
        structs: Structs = {
            "Output": vars(convolution.output) | {"pool": convolution.output_pool},
            "Filter": _filter(convolution) | {"backward": backward},
            "Weights": {"rows": 8 * filters, "taps": convolution.taps, "groups": channels},
            "Staged": {
                "rows": 8 * staged_filters,
                "groups": staged_channels,
                "row_stride": convolution.taps * staged_channels | 1,
                "vectors": tiling.weight_vectors,
                "start": tiling.weights_start,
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
        return self._tiled(name, tiling, order, structs | own)

    def _tiled(self, name: str, tiling: Tiling, order: Order, own: Structs) -> Kernel:
        sizes = 32 * tiling.warps, tiling.workers, tiling.slices, tiling.shared_bytes
        names = "height", "width", "images", "rows", "columns", "tiles_down", "tiles_across"
        cells = {name: getattr(tiling.cells, name) for name in (*names, "tiles")}
        structs = {
            "Cells": cells | {"workers": tiling.workers},
            "Input": vars(tiling.convolution.input),
            "InputPatch": vars(tiling.patch),
        }
        return self._kernel(name, order, Block(*map(int, sizes)), structs | own)

    def _kernel(self, name: str, order: Order, block: Block, structs: Structs) -> Kernel:
        return Kernel.specialise(name, self.target, order, block, **structs)


def _filter(convolution: Convolution) -> dict[str, Count]:
    return {"height": convolution.filter_height, "width": convolution.filter_width}


def _gate(source: Layer) -> Structs:
    return {"Gate": {"closes": source.pool == 1, "dropout": source.dropout}}


def _loss(network: Network, images: int, training: bool) -> dict[str, Count]:
    return {"classes": network.classes, "images": images, "training": training}


def _unroll(products: Count) -> int:
    return int(np.clip(UNROLLED_SUMS // products, 1, 8))
