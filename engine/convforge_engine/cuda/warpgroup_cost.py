"""Estimates the time of Hopper's main loops, as cost.py does for the others."""

from typing import NamedTuple

import numpy as np

from convforge_engine.cuda.geometry import Count, divide_up
from convforge_engine.cuda.warpgroup_tiles import (
    Pipelined,
    WarpgroupConvolutionTiling,
    WarpgroupGradientTiling,
)

WEIGHTS = {
    "slowest_clocks": 0.5,
    "tensor_clocks": 0.05,
    "shared_clocks": 0.05,
    "loading_clocks": 0.05,
    "copied_vectors": 0.02,
    "narrow_products": 1,
    "batches": 2,
    "stages": 50,
    "shallow_stages": 100,
    "first_vectors": 0.3,
    "launches": 2500,
    "stored_sums": 5,
    "memory_bytes": 0.0001,
    "partial_values": 0.002,
}


class _Stage(NamedTuple):
    count: Count  # for the busiest block
    products: Count  # by one warpgroup
    operands: Count  # left ones, likewise
    weight_vectors: Count  # copied


def work_of(tiling: Pipelined) -> dict[str, Count]:
    if isinstance(tiling, WarpgroupGradientTiling):
        return _gradient_work(tiling)
    assert isinstance(tiling, WarpgroupConvolutionTiling)
    return _convolution_work(tiling)


def _stage_work(tiling: Pipelined, waves: Count, stage: _Stage) -> dict[str, Count]:
    """Tensor cores, shared memory and the loading warpgroup work side by side."""
    products = tiling.warpgroups * stage.products
    read = stage.weight_vectors + sum(box.count for _, box in tiling.loaded)
    written = stage.weight_vectors + sum(box.count * patch.pool**2 for patch, box in tiling.loaded)
    tensor = 8 * tiling.channel_tiles * products
    shared = tensor / 2 + 16 * tiling.warpgroups * stage.operands + written / 8
    loading = 0.4 * read + sum(
        (800 + 40 * box.turns * patch.pool**2) * (patch.pool > 1) for patch, box in tiling.loaded
    )
    each = {
        "slowest_clocks": np.maximum(tensor, np.maximum(shared, loading)),
        "tensor_clocks": tensor,
        "shared_clocks": shared,
        "loading_clocks": loading,
        "copied_vectors": read,
        "narrow_products": products * np.maximum(0, 4 - tiling.channel_tiles),
        "batches": divide_up(stage.operands, tiling.batch),
        "stages": 1,
        "shallow_stages": tiling.stages == 2,
    }
    once = {"first_vectors": waves * read, "launches": waves}
    return once | {name: 1.0 * waves * stage.count * amount for name, amount in each.items()}


def _waves(tiling: Pipelined) -> Count:
    return divide_up(tiling.workers * tiling.slices, tiling.target.multiprocessors)


def _convolution_work(tiling: WarpgroupConvolutionTiling) -> dict[str, Count]:
    steps, waves = tiling.pairs * tiling.items // 2, _waves(tiling)
    weights = tiling.weight_vectors / np.where(tiling.all_weights, tiling.rounds, 1)
    products, operands = steps * tiling.patch.row_products, steps * tiling.patch.cell_rows
    stage = _Stage(tiling.rounds * tiling.chunks, products, operands, weights)
    return _stage_work(tiling, waves, stage) | {
        "stored_sums": waves * tiling.rounds * tiling.warpgroups * tiling.sums
    }


def _gradient_work(tiling: WarpgroupGradientTiling) -> dict[str, Count]:
    steps, waves = tiling.pairs * tiling.steps, _waves(tiling)
    products, operands = steps * tiling.patch.row_products, steps * tiling.patch.cell_rows
    return _stage_work(tiling, waves, _Stage(tiling.rounds, products, operands, 0)) | {
        "partial_values": 1.0 * tiling.workers * tiling.convolution.parameter_count
    }
