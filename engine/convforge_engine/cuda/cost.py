"""Chooses a tiling by estimating its time. Choosing by timing would not repeat between runs.

An estimate is a weighted sum of what the busiest multiprocessor has to do. The weights, in
nanoseconds, are fitted to an H100 by `python -m benchmarks.tilings`.
"""

import numpy as np

from convforge_engine.cuda.geometry import Box, Count, Patch, divide_up
from convforge_engine.cuda.tiles import REGISTER_FILE, ConvolutionTiling, GradientTiling, Tiling

WEIGHTS = {
    "tensor_clocks": 0.374,
    "busiest_clocks": 0.139,
    "cramped_clocks": 0.112,
    "turns": 2.68,
    "copied_vectors": 0.176,
    "blocks": 42.2,
    "warp_turns": 14.1,
    "warp_reads": 0.919,
    "warp_copies": 1.67,
    "warp_places": 22.2,
    "warp_sums": 1.89,
    "first_vectors": 0.025,
    "lone_stages": 125.0,
    "occupied_share": 244.0,
    "team_barriers": 165.0,
    "team_vectors": 0.118,
    "weight_vectors": 0.265,
    "cache_lines": 1.53,
    "block_teams": 3030.0,
    "gradient_places": 30.8,
    "gradient_stages": 112.0,
    "gradient_products": 0.34,
    "stored_sums": 2.57,
    "partials": 15.3,
    "partial_values": 0.00115,
}

CLOCKS_PER_PRODUCT = 3.3  # of 16x8x8, on one of a multiprocessor's four tensor cores


def estimate(tiling: Tiling) -> Count:
    return sum(WEIGHTS.get(name, 0) * amount for name, amount in work_of(tiling).items())


def work_of(tiling: Tiling) -> dict[str, Count]:
    if isinstance(tiling, GradientTiling):
        return _gradient_work(tiling)
    assert isinstance(tiling, ConvolutionTiling)
    return _convolution_work(tiling)


class _Occupancy:
    """The blocks of the busiest multiprocessor."""

    def __init__(self, tiling: Tiling) -> None:
        target = tiling.target
        self.mean_blocks = 1.0 * tiling.workers * tiling.slices / target.multiprocessors
        self.blocks = np.ceil(self.mean_blocks)
        room = np.minimum(
            target.shared_bytes // tiling.shared_bytes,
            REGISTER_FILE // (tiling.threads * tiling.registers),
        )
        self.together = np.clip(room, 1, self.blocks)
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
    tensor_clocks = CLOCKS_PER_PRODUCT * warps_a_core * turns * products
    read_clocks = busy.blocks * tiling.warps * turns * reads
    vectors = sum(box.count * 1.0 for _, box in copies)
    places = sum(_places(*copy) for copy in copies)
    register_pressure = np.maximum(0, tiling.registers / tiling.register_limit - 0.8)
    return {
        # Throughput.
        "tensor_clocks": tensor_clocks,
        "busiest_clocks": np.maximum(tensor_clocks, read_clocks),
        "cramped_clocks": tensor_clocks * register_pressure,
        "turns": busy.blocks * tiling.warps * turns,
        "copied_vectors": busy.mean_blocks * vectors * stages,
        "blocks": busy.blocks,
        # What one warp does in sequence.
        "warp_turns": busy.waves * turns,
        "warp_reads": busy.waves * turns * reads,
        "warp_copies": busy.waves * stages * sum(box.turns for _, box in copies),
        "warp_places": busy.waves * stages * places,
        "warp_sums": busy.waves * tiling.sums,
        # Waits that no other work hides.
        "first_vectors": busy.blocks * vectors,
        "lone_stages": busy.waves * stages / busy.together,
        "occupied_share": np.minimum(1, busy.mean_blocks),  # leaves the next kernel less room
    }


def _places(patch: Patch, box: Box) -> Count:
    """How many vectors of a pooled gradient a thread routes."""
    return box.turns * patch.pool**2 * (patch.pool > 1)


def _team_work(tiling: Tiling, busy: _Occupancy, times: Count) -> dict[str, Count]:
    return {
        "team_barriers": busy.waves * times * (tiling.depth_warps > 1),
        "team_vectors": busy.blocks * times * tiling.scratch_vectors,
    }


def _convolution_work(tiling: ConvolutionTiling) -> dict[str, Count]:
    busy, patch, box = _Occupancy(tiling), tiling.patch, tiling.input_box
    columns = tiling.cell_tiles * tiling.cell_width
    products = tiling.span * tiling.channel_tiles * columns * patch.row_products
    filter_reads = 2 * tiling.convolution.filter_height * tiling.channel_tiles
    reads = tiling.span * (filter_reads + columns * patch.cell_rows)
    stages = tiling.rounds * tiling.block_chunks
    weight_copies = np.where(tiling.block_chunks > 1, stages, 1)
    run = patch.window_columns * (tiling.groups if tiling.convolution.input.width == 1 else 1)
    finished = tiling.sums / tiling.depth_warps
    own = {
        "weight_vectors": busy.mean_blocks * tiling.weight_vectors * weight_copies,
        "cache_lines": busy.blocks * stages * box.count / np.minimum(8, run),
        "block_teams": (tiling.depth_blocks > 1) * finished / tiling.cell_width**2,
        "block_parts": (tiling.depth_blocks - 1) * finished,
    }
    common = _common_work(tiling, busy, stages, products, reads, (patch, box))
    return common | _team_work(tiling, busy, tiling.rounds) | own


def _gradient_work(tiling: GradientTiling) -> dict[str, Count]:
    busy = _Occupancy(tiling)
    rows = tiling.warp_items * tiling.patch.row_products + tiling.cell_height
    products = 2 * tiling.channel_tiles * rows
    gradient_reads = 4 * tiling.channel_tiles * tiling.cell_height
    reads = gradient_reads + 2 * tiling.warp_items * tiling.patch.cell_rows
    copies = (tiling.patch, tiling.input_box), (tiling.gradient_patch, tiling.gradient_box)
    own = {
        "gradient_places": busy.blocks * tiling.rounds * _places(*copies[1]),
        "gradient_stages": busy.blocks * tiling.rounds,
        "gradient_copies": busy.blocks
        * tiling.rounds
        * (tiling.input_box.count + tiling.gradient_box.count),
        "gradient_products": busy.blocks
        * tiling.rounds
        * divide_up(tiling.steps, tiling.depth_warps)
        * products
        * 1.0,
        "stored_sums": busy.blocks * tiling.warps * tiling.sums / tiling.depth_warps,
        "partials": tiling.workers,
        "partial_values": 1.0 * tiling.workers * tiling.convolution.parameter_count,
    }
    common = _common_work(tiling, busy, tiling.rounds, products, reads, *copies)
    return common | _team_work(tiling, busy, 1) | own
