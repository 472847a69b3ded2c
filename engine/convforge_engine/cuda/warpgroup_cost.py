"""Estimates the time of Hopper's main loops, as cost.py does for the others.

The weights, in nanoseconds, are fitted to an H100 by `python -m benchmarks.tilings --wide`.
"""

from typing import NamedTuple

import numpy as np

from convforge_engine.cuda.geometry import Count, divide_up
from convforge_engine.cuda.warpgroup_tiles import (
    Pipelined,
    WarpgroupConvolutionTiling,
    WarpgroupGradientTiling,
)

WEIGHTS = {
    "slowest_clocks": 0.331,
    "shared_clocks": 0.114,
    "loading_clocks": 0.0384,
    "products": 2.28,
    "batches": 6.02,
    "drains": 79.9,
    "routed_turns": 42.0,
    "map_vectors": 0.171,
    "first_vectors": 0.281,
    "launches": 670.0,
    "finished_sums": 12.8,
    "stores": 15.3,
    "odd_stores": 8.9,
    "tiles": 165.0,
    "stored_sums": 48.4,
}


class _Stage(NamedTuple):
    count: Count  # for the busiest block
    products: Count  # by one warpgroup
    operands: Count  # left ones, likewise
    drains: Count  # how often it waits for all its products
    weight_vectors: Count  # copied


def work_of(tiling: Pipelined) -> dict[str, Count]:
    if isinstance(tiling, WarpgroupGradientTiling):
        return _gradient_work(tiling)
    assert isinstance(tiling, WarpgroupConvolutionTiling)
    return _convolution_work(tiling)


def _loading_clocks(tiling: Pipelined, stage: _Stage) -> Count:
    """A pooled gradient passes through registers, so its loads are waited for."""
    clocks = 0.2 * stage.weight_vectors
    for patch, box in tiling.loaded:
        run = patch.window_columns * (patch.groups if tiling.convolution.width == 1 else 1)
        clocks = clocks + box.count * (0.2 + 2 / run) + 10 * box.turns
        clocks = clocks + (patch.pool > 1) * (1000 + 60 * box.turns * patch.pool**2)
    return clocks


def _stage_work(tiling: Pipelined, waves: Count, stage: _Stage) -> dict[str, Count]:
    """Tensor cores, shared memory and the loading warpgroup work side by side.

    The slowest sets the pace, and the others hold it up the more, the closer they come.
    """
    products = tiling.warpgroups * stage.products
    read = stage.weight_vectors + sum(box.count for _, box in tiling.loaded)
    written = stage.weight_vectors + sum(box.count * patch.pool**2 for patch, box in tiling.loaded)
    tensor = 8.0 * tiling.channel_tiles * products
    shared = tensor / 2 + 16 * tiling.warpgroups * stage.operands + written / 4
    loading = _loading_clocks(tiling, stage)
    each = {
        "slowest_clocks": (tensor**4 + shared**4 + loading**4) ** 0.25,
        "shared_clocks": shared,
        "loading_clocks": loading,
        "products": products,
        "batches": divide_up(stage.operands, tiling.batch) * (tiling.warpgroups == 2),
        "drains": stage.drains,
        "routed_turns": sum(
            (patch.pool > 1) * np.maximum(0, box.turns - 5) for patch, box in tiling.loaded
        ),
    }
    work = {name: 1.0 * waves * stage.count * amount for name, amount in each.items()}
    convolution = tiling.convolution
    return work | {
        "map_vectors": (convolution.input.vectors + convolution.output.vectors)
        / tiling.target.multiprocessors,
        "first_vectors": waves * read,
        "launches": waves,
    }


def _waves(tiling: Pipelined) -> Count:
    return divide_up(tiling.workers * tiling.slices, tiling.target.multiprocessors)


def _convolution_work(tiling: WarpgroupConvolutionTiling) -> dict[str, Count]:
    steps, waves = tiling.columns, _waves(tiling)
    weights = tiling.weight_vectors / np.where(tiling.all_weights, tiling.rounds, 1)
    products, operands = steps * tiling.patch.row_products, steps * tiling.patch.cell_rows
    stage = _Stage(tiling.rounds * tiling.chunks, products, operands, 1, weights)
    sums = 1.0 * waves * tiling.rounds * tiling.warpgroups * tiling.sums
    stores = sums / tiling.cell_width**2
    return _stage_work(tiling, waves, stage) | {
        "finished_sums": sums * tiling.convolution.normed,
        "stores": stores,
        "odd_stores": stores * (tiling.convolution.output.width % 2),
        "tiles": waves * tiling.rounds,
    }


def _gradient_work(tiling: WarpgroupGradientTiling) -> dict[str, Count]:
    steps, waves = tiling.pairs * tiling.steps, _waves(tiling)
    products, operands = steps * tiling.patch.row_products, steps * tiling.patch.cell_rows
    stage = _Stage(tiling.rounds, products, operands, divide_up(tiling.cells.count, 16), 0)
    return _stage_work(tiling, waves, stage) | {
        "stored_sums": waves * tiling.warpgroups * tiling.sums
    }
