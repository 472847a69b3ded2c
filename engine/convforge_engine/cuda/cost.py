"""Chooses a tiling by estimating its time. Choosing by timing would not repeat between runs.

An estimate is a weighted sum of what the busiest multiprocessor has to do. The weights, in
nanoseconds, are fitted to an H100 by `python -m benchmarks.tilings`.
"""

from typing import NamedTuple

import numpy as np

from convforge_engine.cuda import warpgroup_cost
from convforge_engine.cuda.geometry import Box, Count, Patch, divide_up
from convforge_engine.cuda.tiles import REGISTER_FILE, ConvolutionTiling, GradientTiling, Tiling
from convforge_engine.cuda.warpgroup_tiles import Pipelined

WEIGHTS = {
    "tensor_clocks": 0.0263,
    "busiest_clocks": 0.306,
    "cramped_clocks": 0.103,
    "copied_vectors": 0.143,
    "team_vectors": 0.115,
    "warp_turns": 10.1,
    "warp_reads": 0.996,
    "warp_places": 17.9,
    "team_barriers": 125.0,
    "lone_stages": 82.7,
    "waves": 691.0,
    "occupied_share": 247.0,
    "shallow_clocks": 0.213,
    "stall_clocks": 0.116,
    "first_weights": 0.219,
    "later_weights": 0.108,
    "lines_read": 1.68,
    "last_stores": 6.2,
    "block_teams": 2490.0,
    "gradient_tensor_clocks": 0.276,
    "gradient_warp_turns": 20.9,
    "gradient_warp_places": 54.3,
    "gradient_lone_stages": 258.0,
    "stored_sums": 2.15,
    "partials": 13.9,
    "partial_values": 0.00115,
}

CLOCKS_PER_PRODUCT = 3.3  # of 16x8x8, on one of a multiprocessor's four tensor cores
CLOCKS_PER_VECTOR = 0.55  # from L2 to a multiprocessor
LATENCY_CLOCKS = 730
WEIGHT_NANOSECONDS = 0.36  # for a block to update one
SATURATING_BLOCKS = 48  # that together update as fast as the GPU's memory allows


def estimate(tiling: Tiling) -> Count:
    weights = warpgroup_cost.WEIGHTS if isinstance(tiling, Pipelined) else WEIGHTS
    fitted = sum(weights[name] * amount for name, amount in work_of(tiling).items())
    return fitted + update_nanoseconds(tiling)


def update_nanoseconds(tiling: Tiling) -> Count:
    """For the busiest multiprocessor, if the blocks update their own weights."""
    if not (isinstance(tiling, GradientTiling) and tiling.convolution.updated):
        return 0
    weights = 4 * tiling.slice_vectors * divide_up(tiling.slices, tiling.target.multiprocessors)
    least = tiling.convolution.weight_count / SATURATING_BLOCKS
    return WEIGHT_NANOSECONDS * np.maximum(weights, least)


def work_of(tiling: Tiling) -> dict[str, Count]:
    if isinstance(tiling, Pipelined):
        return warpgroup_cost.work_of(tiling)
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


class _Loop(NamedTuple):
    """A block's main loop."""

    stages: Count
    products: Count  # of 16x8x8, by one warp in one step of depth
    reads: Count  # of 8x8 matrices, likewise
    copies: list[tuple[Patch, Box]]  # in each stage
    team_sums: Count  # how often teams add up


def _loop_work(tiling: Tiling, busy: _Occupancy, loop: _Loop) -> dict[str, Count]:
    turns = 1.0 * loop.stages * divide_up(tiling.steps, tiling.depth_warps)
    warps_a_core = np.ceil(tiling.warps * busy.together / 4) * busy.blocks / busy.together
    tensor_clocks = CLOCKS_PER_PRODUCT * warps_a_core * turns * loop.products
    busiest_clocks = np.maximum(tensor_clocks, busy.blocks * tiling.warps * turns * loop.reads)
    vectors = sum(box.count * 1.0 for _, box in loop.copies)
    places = sum(box.turns * patch.pool**2 * (patch.pool > 1) for patch, box in loop.copies)
    register_pressure = np.maximum(0, tiling.registers / tiling.register_limit - 0.8)
    return {
        # Throughput.
        "tensor_clocks": tensor_clocks,
        "busiest_clocks": busiest_clocks,
        "cramped_clocks": tensor_clocks * register_pressure,
        "copied_vectors": busy.mean_blocks * vectors * loop.stages,
        "team_vectors": busy.blocks * loop.team_sums * tiling.scratch_vectors,
        # What one warp does in sequence.
        "warp_turns": busy.waves * turns,
        "warp_reads": busy.waves * turns * loop.reads,
        "warp_places": busy.waves * loop.stages * places,
        "team_barriers": busy.waves * loop.team_sums * (tiling.depth_warps > 1),
        # Waits that no other work hides.
        "lone_stages": busy.waves * loop.stages / busy.together,
        "waves": busy.waves,
        "occupied_share": np.minimum(1, busy.mean_blocks),  # leaves the next kernel less room
    }


def _convolution_work(tiling: ConvolutionTiling) -> dict[str, Count]:
    busy, patch, box = _Occupancy(tiling), tiling.patch, tiling.input_box
    convolution, columns = tiling.convolution, tiling.cell_tiles * tiling.cell_width
    products = tiling.span * tiling.channel_tiles * columns * patch.row_products
    filter_reads = 2 * convolution.filter_height * tiling.channel_tiles
    reads = tiling.span * (filter_reads + columns * patch.cell_rows)
    stages = tiling.rounds * tiling.block_chunks
    work = _loop_work(tiling, busy, _Loop(stages, products, reads, [(patch, box)], tiling.rounds))

    later_weights = tiling.weight_vectors * (tiling.block_chunks > 1)
    # A stage's products hide the next stage's loads only if they last as long.
    load_clocks = LATENCY_CLOCKS + CLOCKS_PER_VECTOR * (box.count + later_weights) * busy.together
    stall_clocks = np.maximum(0, load_clocks - work["busiest_clocks"] / stages / busy.waves)
    read_run = patch.window_columns * (tiling.groups if convolution.input.width == 1 else 1)
    finished = tiling.sums / tiling.depth_warps / tiling.cell_width**2  # by a warp, for a tile
    return work | {
        "shallow_clocks": work["tensor_clocks"] * (tiling.span == 1),
        "stall_clocks": busy.waves * (stages - 1) * stall_clocks,
        "first_weights": busy.mean_blocks * tiling.weight_vectors,
        "later_weights": busy.mean_blocks * later_weights * (stages - 1),
        "lines_read": busy.blocks * stages * box.count / np.minimum(8, read_run),
        "last_stores": busy.together * tiling.warps * finished,
        "block_teams": (tiling.depth_blocks > 1) * finished,
    }


def _gradient_work(tiling: GradientTiling) -> dict[str, Count]:
    busy = _Occupancy(tiling)
    rows = tiling.warp_items * tiling.patch.row_products + tiling.cell_height
    products = 2 * tiling.channel_tiles * rows
    gradient_reads = 4 * tiling.channel_tiles * tiling.cell_height
    reads = gradient_reads + 2 * tiling.warp_items * tiling.patch.cell_rows
    copies = [(tiling.patch, tiling.input_box), (tiling.gradient_patch, tiling.gradient_box)]
    work = _loop_work(tiling, busy, _Loop(tiling.rounds, products, reads, copies, 1))
    # These loops run at other rates than a convolution's, so they have weights of their own.
    own = "tensor_clocks", "warp_places", "lone_stages", "warp_turns"
    return {f"gradient_{name}" if name in own else name: each for name, each in work.items()} | {
        "stored_sums": busy.blocks * tiling.warps * tiling.sums / tiling.depth_warps,
        "partials": tiling.workers,  # for the update to add up
        "partial_values": 1.0 * tiling.workers * tiling.convolution.partial_size,
    }
