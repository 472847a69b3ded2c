"""Chooses a tiling by estimating its time. Choosing by timing would not repeat between runs.

An estimate is a weighted sum of what the busiest multiprocessor has to do. The weights, in
nanoseconds, are fitted to an H100 by `python -m benchmarks.tilings`.
"""

import numpy as np

from convforge_engine.cuda.geometry import Box, Count, Patch, divide_up
from convforge_engine.cuda.tiles import REGISTER_FILE, ConvolutionTiling, GradientTiling, Tiling

CONVOLUTION_WEIGHTS = {
    "busiest_unit": 0.0167,
    "tensor": 0.366,
    "warp_reads": 0.791,
    "warp_turns": 7.84,
    "lone_stages": 71.1,
    "blocks": 136.0,
    "warps": 6.43,
    "crowding": 168.0,
    "all_turns": 3.74,
    "first_copied": 0.11,
    "thread_routed": 31.7,
    "sums": 3.97,
    "spread": 443.0,
    "lone_turns": 4.31,
    "team_turns": 7.1,
    "all_copied": 0.367,
    "weights": 0.0528,
    "all_weights": 0.262,
    "short_reads": 0.976,
    "alone": 249.0,
    "thread_weights": 1.65,
    "teams": 194.0,
    "team_traffic": 0.337,
    "block_teams": 3310.0,
    "block_parts": 26.8,
    "warp_finishing": 0.0229,
}
GRADIENT_WEIGHTS = {
    "tensor": 0.246,
    "shared_reads": 0.213,
    "warp_products": 0.0837,
    "warp_reads": 1.55,
    "lone_stages": 24.5,
    "warp_stages": 9.72,
    "all_turns": 1.3,
    "thread_copies": 0.346,
    "thread_routed": 17.0,
    "sums": 16.3,
    "all_copied": 0.665,
    "teams": 70.8,
    "team_traffic": 0.202,
    "partials": 0.00136,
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
            tiling.threads * tiling.registers / REGISTER_FILE,
        )
        self.together = np.clip(1 // self.share, 1, self.blocks)
        self.waves = np.ceil(self.blocks / self.together)


def _common_work(
    tiling: Tiling,
    busy: _Occupancy,
    stages: Count,
    products: Count,
    reads: Count,
    *copies: tuple[Patch, Box],
) -> dict[str, Count]:
    """`products` (16x8x8) and `reads` (8x8 matrices) are one warp's, in one step of depth."""
    turns = 1.0 * stages * divide_up(tiling.steps, tiling.depth_warps)
    warps_a_core = np.ceil(tiling.warps * busy.together / 4) * busy.blocks / busy.together
    tensor = CLOCKS_PER_PRODUCT * warps_a_core * turns * products
    shared_reads = busy.blocks * tiling.warps * turns * reads
    copied = sum(box.count * float(patch.pool == 1) for patch, box in copies)
    routed = sum(box.count * float(patch.pool > 1) * patch.pool**2 for patch, box in copies)
    thread_copies = sum(box.turns * float(patch.pool == 1) for patch, box in copies)
    thread_routed = sum(box.turns * float(patch.pool > 1) * patch.pool**2 for patch, box in copies)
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
        "warp_stages": busy.blocks * tiling.warps * stages,
        "all_turns": busy.blocks * tiling.warps * turns,
        "copied": busy.blocks * copied * stages,
        "first_copied": busy.blocks * copied,
        "routed": busy.blocks * routed * stages,
        "thread_copies": busy.waves * thread_copies * stages,
        "thread_routed": busy.waves * thread_routed * stages,
        "code": (products + reads) * 1.0,
        "sums": 1.0 * tiling.sums,
        "spread": np.minimum(1, tiling.workers * tiling.slices / tiling.target.multiprocessors),
        "lone_turns": busy.waves * turns / np.ceil(tiling.warps * busy.together / 4),
        "lone_products": busy.waves * turns * products / np.ceil(tiling.warps * busy.together / 4),
        "team_turns": busy.waves
        * (tiling.depth_warps > 1)
        * divide_up(tiling.sums, tiling.depth_warps)
        * tiling.depth_warps
        * 1.0,
        "all_copied": 1.0 * tiling.workers * tiling.slices * (copied + routed / 4) * stages / 132,
    }


def _convolution_work(tiling: ConvolutionTiling) -> dict[str, Count]:
    busy, patch = _Occupancy(tiling), tiling.patch
    columns = tiling.cell_tiles * tiling.cell_width
    products = tiling.span * tiling.channel_tiles * columns * patch.row_products
    filter_reads = 2 * tiling.convolution.filter_height * tiling.channel_tiles
    reads = tiling.span * (filter_reads + columns * patch.cell_rows)
    stages = tiling.rounds * tiling.block_chunks
    weights = tiling.weight_vectors * np.where(tiling.block_chunks > 1, stages, 1.0)
    finishing = tiling.rounds * tiling.sums / tiling.depth_warps
    return _common_work(tiling, busy, stages, products, reads, (patch, tiling.input_box)) | {
        "weights": busy.blocks * weights,
        "all_weights": 1.0 * tiling.workers * tiling.slices * weights / 132,
        "short_runs": busy.blocks
        * tiling.warps
        * finishing
        / tiling.cell_width**2
        / np.where(tiling.convolution.output.width > 1, np.minimum(8, tiling.tile_columns), 2),
        "short_reads": busy.blocks
        * stages
        * tiling.input_box.count
        / np.minimum(
            8,
            patch.window_columns * np.where(tiling.convolution.input.width == 1, tiling.groups, 1),
        ),
        "alone": 1.0 * (busy.blocks == 1),
        "late_weights": busy.blocks * (weights - tiling.weight_vectors),
        "thread_weights": busy.waves * weights / tiling.threads,
        "teams": busy.waves * tiling.rounds * (tiling.depth_warps > 1),
        "team_traffic": busy.blocks * tiling.rounds * (tiling.scratch_vectors / 4),
        "block_teams": (tiling.depth_blocks > 1) * finishing / tiling.cell_width**2,
        "block_parts": (tiling.depth_blocks - 1) * finishing,
        "finishing": busy.blocks * tiling.warps * finishing,
        "warp_finishing": busy.waves * finishing,
    }


def _gradient_work(tiling: GradientTiling) -> dict[str, Count]:
    busy, patches = (
        _Occupancy(tiling),
        ((tiling.patch, tiling.input_box), (tiling.gradient_patch, tiling.gradient_box)),
    )
    rows = tiling.warp_items * tiling.patch.row_products + tiling.cell_height
    products = 2 * tiling.channel_tiles * rows
    gradient_reads = 4 * tiling.channel_tiles * tiling.cell_height
    reads = gradient_reads + 2 * tiling.warp_items * tiling.patch.cell_rows
    finishing = tiling.sums / tiling.depth_warps
    return _common_work(tiling, busy, tiling.rounds, products, reads, *patches) | {
        "teams": busy.waves * (tiling.depth_warps > 1),
        "team_traffic": busy.blocks * (tiling.scratch_vectors / 4),
        "first_input": busy.blocks * tiling.input_box.count,
        "stored": busy.blocks * tiling.warps * finishing,
        "warp_finishing": busy.waves * finishing,
        "partials": tiling.workers * float(tiling.convolution.parameter_count),
        "partial_count": tiling.workers,
    }
