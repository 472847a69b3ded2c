"""Chooses a tiling by estimating its time. Choosing by timing would not repeat between runs.

An estimate is a weighted sum of what the busiest multiprocessor has to do. The weights, in
nanoseconds, are fitted to an H100 by `python -m benchmarks.tilings`.
"""

import numpy as np

from convforge_engine.cuda.geometry import Count, Patch, divide_up
from convforge_engine.cuda.tiles import REGISTER_FILE, ConvolutionTiling, GradientTiling, Tiling

CONVOLUTION_WEIGHTS = {
    "busiest_unit": 0.45,
    "tensor": 0.15,
    "shared_reads": 0.15,
    "warp_products": 2.0,
    "warp_turns": 15,
    "stages": 250,
    "waves": 500,
    "loaded": 0.3,
    "thread_loads": 15,
    "shared_writes": 0.1,
    "team_traffic": 0.6,
    "teams": 100,
    "weights": 0.12,
    "thread_weights": 5,
    "finishing": 3.0,
    "warp_finishing": 20,
}
GRADIENT_WEIGHTS = {
    "busiest_unit": 0.45,
    "tensor": 0.15,
    "shared_reads": 0.15,
    "warp_products": 2.0,
    "warp_turns": 25,
    "stages": 250,
    "waves": 500,
    "loaded": 0.3,
    "thread_loads": 15,
    "shared_writes": 0.1,
    "team_traffic": 0.6,
    "teams": 100,
    "stored": 8,
    "partials": 0.001,
    "warp_finishing": 10,
}

CLOCKS_PER_PRODUCT = 3.3  # of 16x8x8, on one of a multiprocessor's four tensor cores


def estimate(tiling: Tiling) -> Count:
    weights = GRADIENT_WEIGHTS if isinstance(tiling, GradientTiling) else CONVOLUTION_WEIGHTS
    work = work_of(tiling)
    return sum(weight * work[name] for name, weight in weights.items())


def work_of(tiling: Tiling) -> dict[str, Count]:
    if isinstance(tiling, GradientTiling):
        return _gradient_work(tiling)
    assert isinstance(tiling, ConvolutionTiling)
    return _convolution_work(tiling)


class _Occupancy:
    """The blocks of the busiest multiprocessor."""

    def __init__(self, tiling: Tiling) -> None:
        self.blocks = divide_up(tiling.workers * tiling.slices, tiling.target.multiprocessors)
        self.share = np.maximum(
            tiling.shared_bytes / tiling.target.shared_bytes,
            32 * tiling.warps * tiling.registers / REGISTER_FILE,
        )
        self.together = np.clip(1 // self.share, 1, self.blocks)
        self.waves = np.ceil(self.blocks / self.together)


def _common_work(
    tiling: Tiling, busy: _Occupancy, stages: Count, products: Count, reads: Count, *patches: Patch
) -> dict[str, Count]:
    """`products` (16x8x8) and `reads` (8x8 matrices) are one warp's, in one step of depth."""
    turns = 1.0 * stages * divide_up(tiling.steps, tiling.depth_warps)
    warps_a_core = np.ceil(tiling.warps * busy.together / 4) * busy.blocks / busy.together
    tensor = CLOCKS_PER_PRODUCT * warps_a_core * turns * products
    shared_reads = busy.blocks * tiling.warps * turns * reads
    loaded = sum(patch.windows * (1.5 if patch.pool > 1 else 1.0) for patch in patches)
    written = sum(patch.windows * float(patch.pool**2) for patch in patches)
    return {
        "busiest_unit": np.maximum(tensor, shared_reads),
        "tensor": tensor,
        "shared_reads": shared_reads,
        "warp_products": busy.waves * turns * products,
        "warp_reads": busy.waves * turns * reads,
        "warp_turns": busy.waves * turns,
        "stages": busy.waves * stages,
        "lone_stages": busy.waves * stages / busy.together,
        "waves": busy.waves,
        "blocks": busy.blocks,
        "warps": busy.blocks * tiling.warps,
        "crowding": np.minimum(1, busy.blocks * busy.share),
        "loaded": busy.blocks * loaded * stages,
        "first_loaded": busy.blocks * loaded,
        "shared_writes": busy.blocks * written * stages,
        "thread_loads": busy.waves * written * stages / (32 * tiling.warps),
        "code": (products + reads) * 1.0,
    }


def _convolution_work(tiling: ConvolutionTiling) -> dict[str, Count]:
    busy, patch = _Occupancy(tiling), tiling.patch
    columns = tiling.cell_tiles * tiling.cell_width
    products = tiling.span * tiling.channel_tiles * columns * patch.row_products
    filter_reads = 2 * tiling.convolution.filter_height * tiling.channel_tiles
    reads = tiling.span * (filter_reads + columns * patch.cell_rows)
    stages = tiling.rounds * tiling.chunks
    weights = tiling.weight_vectors * np.where(tiling.chunks > 1, stages, 1.0)
    finishing = tiling.rounds * tiling.sums / tiling.depth_warps
    return _common_work(tiling, busy, stages, products, reads, patch) | {
        "weights": busy.blocks * weights,
        "late_weights": busy.blocks * (weights - tiling.weight_vectors),
        "thread_weights": busy.waves * weights / (32 * tiling.warps),
        "teams": busy.waves * tiling.rounds * (tiling.depth_warps > 1),
        "team_traffic": busy.blocks * tiling.rounds * (tiling.scratch_vectors / 4),
        "finishing": busy.blocks * tiling.warps * finishing,
        "warp_finishing": busy.waves * finishing,
    }


def _gradient_work(tiling: GradientTiling) -> dict[str, Count]:
    busy, patches = _Occupancy(tiling), (tiling.patch, tiling.gradient_patch)
    rows = tiling.warp_items * tiling.patch.row_products + tiling.cell_height
    products = 2 * tiling.channel_tiles * rows
    gradient_reads = 4 * tiling.channel_tiles * tiling.cell_height
    reads = gradient_reads + 2 * tiling.warp_items * tiling.patch.cell_rows
    finishing = tiling.sums / tiling.depth_warps
    return _common_work(tiling, busy, tiling.rounds, products, reads, *patches) | {
        "teams": busy.waves * (tiling.depth_warps > 1),
        "team_traffic": busy.blocks * (tiling.scratch_vectors / 4),
        "stored": busy.blocks * tiling.warps * finishing,
        "warp_finishing": busy.waves * finishing,
        "partials": tiling.workers * float(tiling.convolution.parameter_count),
        "partial_count": tiling.workers,
    }
