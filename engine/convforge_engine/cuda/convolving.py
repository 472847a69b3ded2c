"""Turns a tiling into the constants of its main loop, named as the .cuh files use them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from convforge_engine.cuda.geometry import Convolution, Count
from convforge_engine.cuda.kernel import Block, Kernel, Structs
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiles import ConvolutionTiling, GradientTiling, Tiling
from convforge_engine.cuda.warpgroup_tiles import Pipelined

UNROLLED_SUMS = 96  # how many tiles of products the body of a loop over depth may hold


def convolution_kernel(name: str, tiling: ConvolutionTiling, own: Structs) -> Kernel:
    """`own` has what the kernel needs to finish its sums, with additions to `Output`."""
    convolution = tiling.convolution
    groups = convolution.output.groups, convolution.input.groups
    filters, channels = groups[::-1] if convolution.backward else groups
    staged = tiling.slices * tiling.block_chunks * tiling.weight_vectors
    overhang = 8 * staged > convolution.weight_count
    columns = tiling.cell_tiles * tiling.cell_width
    structs = _loop_structs(tiling, tiling.channel_tiles * columns) | own
    structs["Output"] |= vars(convolution.output) | {"pool": convolution.output_pool}
    structs["Warp"] |= {"channel_tiles": tiling.channel_tiles, "cell_tiles": tiling.cell_tiles}
    if isinstance(tiling, Pipelined):
        maps = structs["Output"]["reads_first"] + structs["Output"]["reads_second"]
        structs["Warp"] |= _early_reads(tiling, maps)
    structs |= {
        "Depth": {"blocks": tiling.depth_blocks, "chunks": tiling.block_chunks},
        "Weights": {"filter_groups": filters, "channel_groups": channels, "overhang": overhang},
        "WeightBox": tiling.weight_box.constants,
        "Staged": {
            "weights": tiling.weight_vectors,
            "all_weights": tiling.all_weights,
            "weights_start": tiling.weights_start,
            "threads": tiling.loading_threads,
            "constants": convolution.constants,
            "constants_start": tiling.constants_start,
            "moments_start": tiling.moments_start,
            "scratch_start": tiling.scratch_start,
        },
        "Warps": {
            "channel": tiling.channel_warps,
            "cell": tiling.cell_warps,
            "depth": tiling.depth_warps,
        },
    }
    sizes = tiling.threads, tiling.workers * tiling.slices, 1, tiling.shared_bytes
    block = replace(Block(*map(int, sizes)), sharing=int(isinstance(tiling, Pipelined)))
    loop = f"{_style(tiling)}_convolution.cuh"
    kernel = Kernel.specialise(name, tiling.target, block.spread_over(tiling.target), structs, loop)
    return replace(kernel, part_bytes=int(tiling.part_bytes), workers=int(tiling.workers))


def gradient_kernel(
    tilings: Sequence[GradientTiling], target: Target, leads: bool, sgd: bool
) -> Kernel:
    *firsts, blocks = accumulate((each.workers * each.slices for each in tilings), initial=0)
    layers = [
        _gradient_structs(each, sgd) | {"first_block": first, "leads": leads}
        for each, first in zip(tilings, firsts, strict=True)
    ]
    shared_bytes = max(each.shared_bytes for each in tilings)
    block = Block(int(tilings[0].threads), int(blocks), shared_bytes=int(shared_bytes))
    loop = f"{_style(tilings[0])}_gradient.cuh"
    return Kernel.specialise(
        "weight_gradients", target, block.spread_over(target), {"Layer": layers}, loop
    )


def _early_reads(tiling: Pipelined, maps: int) -> dict[str, Count]:
    """Maps read beside the output share the spare registers with the left operands."""
    if not maps:
        return {"lead": 1}
    batch = min(2, tiling.batch)
    spare = tiling.register_limit - tiling.registers - 8 * batch - 2 * tiling.pairs
    return {"batch": batch, "lead": max(1, spare // (2 * maps))}


def _style(tiling: Tiling) -> str:
    return "warpgroup" if isinstance(tiling, Pipelined) else "warp"


def _gradient_structs(tiling: GradientTiling, sgd: bool) -> Structs:
    structs = _loop_structs(tiling, tiling.channel_tiles * tiling.warp_items)
    structs["Warp"] |= {"filter_tiles": tiling.channel_tiles, "items": tiling.warp_items}
    updated = tiling.convolution.updated
    return structs | {
        "Update": {"here": updated, "sgd": updated and sgd, "start": tiling.scratch_vectors},
        "partial_size": tiling.convolution.partial_size,
        "Gradient": vars(tiling.convolution.output),
        "GradientPatch": vars(tiling.gradient_patch),
        "GradientBox": tiling.gradient_box.constants,
        "Warps": {
            "filter": tiling.channel_warps,
            "item": tiling.item_warps,
            "depth": tiling.depth_warps,
        },
        "stage": tiling.stage_vectors,
        "gradients_start": tiling.gradients_start,
    }


def _loop_structs(tiling: Tiling, products_a_row: Count) -> Structs:
    names = ["height", "width", "images", "rows", "columns", "count"]
    names += ["tiles_down", "tiles_across", "tiles", "overhang"]
    cells = {name: getattr(tiling.cells, name) for name in names}
    structs = {
        "Cells": cells | {"workers": tiling.workers},
        "Input": vars(tiling.convolution.input),
        "InputPatch": vars(tiling.patch),
        "InputBox": tiling.input_box.constants,
        "Filter": _filter(tiling.convolution),
    }
    if not isinstance(tiling, Pipelined):
        unroll = np.clip(UNROLLED_SUMS // (products_a_row * tiling.patch.row_products), 1, 8)
        return structs | {"Warp": {"by_pixel": False, "unroll": unroll}}
    ring = {
        "stages": tiling.stages,
        "barriers_start": tiling.barriers_start,
        "loading_registers": tiling.loading_registers,
        "multiplying_registers": tiling.register_limit,
    }
    return structs | {"Warp": {"by_pixel": True, "batch": tiling.batch}, "Ring": ring}


def _filter(convolution: Convolution) -> dict[str, Count]:
    return {
        "height": convolution.filter_height,
        "width": convolution.filter_width,
        "backward": convolution.backward,
        "biased": convolution.biased,
    }
