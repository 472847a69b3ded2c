"""Lists the tilings that are worth comparing for a convolution."""

from dataclasses import replace
from functools import lru_cache
from typing import TypeVar, cast

import numpy as np

from convforge_engine.cuda.geometry import Convolution, divide_up
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiles import MAX_WARPS, ConvolutionTiling, GradientTiling, Tiling
from convforge_engine.cuda.warpgroup_tiles import (
    Pipelined,
    WarpgroupConvolutionTiling,
    WarpgroupGradientTiling,
)

P = TypeVar("P", bound=Pipelined)
T = TypeVar("T", bound=Tiling)

MAX_CELL_HEIGHT = 16
MAX_TILE_PIXELS = 2048
MAX_WARPGROUP_SUMS = 48
TEAM_BLOCKS = (1, 2, 3, 4, 6, 8, 11, 16, 21, 32, 41, 64)
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)


def candidates_for(blank: T) -> T:
    """`blank` gives the kind of tiling, the convolution and the target. There may be no
    candidate for warpgroups, but always is for warps."""
    if isinstance(blank, WarpgroupConvolutionTiling):
        return cast(T, _warpgroup_convolution_candidates(blank))
    if isinstance(blank, WarpgroupGradientTiling):
        return cast(T, _warpgroup_gradient_candidates(blank))
    if isinstance(blank, ConvolutionTiling):
        return cast(T, _convolution_candidates(blank.convolution, blank.target))
    blocks = _gradient_blocks(blank.convolution, replace(blank.target, multiprocessors=1))
    grids = _vary_grid(replace(blocks, target=blank.target), shares=(0.5, 1))
    # More blocks than its share of the multiprocessors would spill into its neighbours' shares.
    within = grids.slices <= blank.target.multiprocessors
    return cast(T, grids.pick(within) if np.any(within) else grids)


def _convolution_candidates(convolution: Convolution, target: Target) -> ConvolutionTiling:
    tiling = ConvolutionTiling(convolution, target, cell_width=convolution.output_pool)
    tiling = _vary_cells(tiling, unit=convolution.output_pool, matrix_cells=8)
    tiling = tiling.vary("cell_tiles", (1, 2, 3, 4))
    tiling = tiling.pick(tiling.cell_warps * tiling.cell_tiles == divide_up(tiling.cells.count, 8))
    tiling = _vary_channels(tiling.pick(tiling.cell_warps <= MAX_WARPS))
    # A chunk has at least 8 products of depth, if the input has them.
    groups = convolution.input.groups
    chunks = [size for size in _even_parts(groups) if size >= min(groups, 16 // convolution.taps)]
    tiling = tiling.vary("groups", chunks)
    tiling = _vary_grid(_vary_teams(tiling), shares=(1, 2, 3))
    tiling = tiling.vary(
        "depth_blocks", TEAM_BLOCKS if groups >= 32 and not convolution.normed else [1]
    )
    spare = tiling.cells.tiles * tiling.slices <= 2 * target.multiprocessors
    even = divide_up(tiling.chunks, tiling.block_chunks) == tiling.depth_blocks
    return tiling.pick((tiling.depth_blocks == 1) | (spare & even & (tiling.rounds == 1))).fitting()


@lru_cache(maxsize=64)
def _gradient_blocks(convolution: Convolution, target: Target) -> GradientTiling:
    """The part that is the same for any number of multiprocessors."""
    tiling = GradientTiling(convolution, target, cell_width=convolution.output_pool)
    tiling = _vary_channels(_vary_cells(tiling, unit=1, matrix_cells=16))
    tiling = tiling.vary("groups", _even_parts(convolution.input.groups, 32))
    tiling = tiling.vary("warp_items", (1, 2, 3, 4, 5, 6, 8))
    idle = tiling.item_warps * tiling.warp_items - tiling.items
    tiling = tiling.pick((8 * idle <= tiling.items) & (tiling.warps <= MAX_WARPS))
    return _vary_teams(tiling)


def _warpgroup_convolution_candidates(
    blank: WarpgroupConvolutionTiling,
) -> WarpgroupConvolutionTiling:
    convolution = blank.convolution
    tiling = replace(blank, cell_width=convolution.output_pool)
    tiling = _vary_warpgroups(_vary_tile_area(tiling, unit=convolution.output_pool))
    tiling = tiling.vary("cell_tiles", (1, 2, 3, 4, 6, 8))
    tiling = tiling.pick(
        (tiling.cell_tiles * tiling.cell_width % 2 == 0) & (tiling.sums <= MAX_WARPGROUP_SUMS)
    )
    room = 8 * tiling.cell_tiles * tiling.warps
    images = np.minimum(room // tiling.cells.count, convolution.output.images)
    tiling = replace(tiling, tile_images=images).pick(images > 0)
    tiling = tiling.pick(tiling.cells.aligned(convolution.input_pool))
    # A dense layer's deep stages measure up to three times slower than their estimate.
    sizes = _even_parts(convolution.input.groups, 8 if convolution.width == 1 else 32)
    tiling = tiling.vary("groups", (size + size % 2 for size in sizes))
    return _vary_grid(tiling, shares=(1,))


def _warpgroup_gradient_candidates(blank: WarpgroupGradientTiling) -> WarpgroupGradientTiling:
    convolution = blank.convolution
    tiling = replace(blank, cell_width=convolution.output_pool)
    tiling = _vary_warpgroups(_vary_tile_area(tiling, unit=1)).vary("warp_items", (2, 4, 6, 8))
    most = tiling.warps * tiling.warp_items // convolution.filter_width
    groups = divide_up(convolution.input.groups, divide_up(convolution.input.groups, most))
    tiling = replace(tiling, groups=groups).pick(tiling.sums <= MAX_WARPGROUP_SUMS)
    tiling = tiling.vary("tile_images", (1, 2, 3, 4, 6, 8))  # first as products of 16 cells
    images = 16 * tiling.tile_images // (tiling.tile_rows * tiling.tile_columns)
    tiling = replace(tiling, tile_images=np.clip(images, 1, convolution.output.images))
    return _vary_grid(tiling.pick(tiling.cells.aligned(convolution.output_pool)), shares=(1,))


def _vary_warpgroups(tiling: P) -> P:
    needed = divide_up(tiling.convolution.output.groups, 2)
    widths = {divide_up(needed, divide_up(needed, most)) for most in (2, 3, 4, 5, 6, 8)}
    return tiling.vary("warpgroups", (2, 3)).vary("channel_tiles", widths)


def _even_parts(total: int, largest: int = 256) -> set[int]:
    """Sizes that cut `total` into nearly equal parts."""
    powers = (2**exponent for exponent in range(largest.bit_length()))
    sizes = {divide_up(total, divide_up(total, power)) for power in powers}
    return sizes | {size + size % 2 for size in sizes if 1 < size < total}


def _vary_tile_area(tiling: T, unit: int) -> T:
    """Cells are a whole number of `unit` pixels high."""
    convolution = tiling.convolution
    units = convolution.height // unit
    heights = {unit * divide_up(units, parts) for parts in range(1, units + 1)}
    heights.add(max(unit, convolution.input_pool))
    tiling = tiling.vary("cell_height", (size for size in heights if size <= MAX_CELL_HEIGHT))
    tiling = tiling.vary("tile_rows", range(1, 17))
    rows = divide_up(convolution.height, tiling.cell_height)
    tiling = tiling.pick(tiling.tile_rows == divide_up(rows, tiling.cells.tiles_down))
    across = convolution.width // tiling.cell_width
    widths = {size for size in _even_parts(across, 64) if size >= min(across, 16 // unit**2)}
    widths |= {min(across, size + -size % convolution.input_pool) for size in widths}
    return tiling.vary("tile_columns", widths)


def _vary_cells(tiling: T, unit: int, matrix_cells: int) -> T:
    convolution, images = tiling.convolution, tiling.convolution.output.images
    tiling = _vary_tile_area(tiling, unit).vary(
        "tile_images", (min(size, images) for size in SIZES)
    )

    cells = tiling.cells
    pixels = cells.count * cells.height * cells.width
    sound = cells.aligned(max(convolution.input_pool, convolution.output_pool))
    sound &= (pixels <= MAX_TILE_PIXELS) & ((cells.images == 1) | (cells.tiles_down <= 2))
    padded = divide_up(cells.count, matrix_cells) * matrix_cells * cells.height * cells.tiles
    # The shortest cells always stay, so that some tiling fits the smallest GPU.
    lean = (padded <= 1.35 * padded[sound].min()) | (cells.tiles * cells.images == images)
    return tiling.pick(sound & (lean | ((cells.height == unit) & (cells.count <= matrix_cells))))


def _vary_channels(tiling: T) -> T:
    needed = divide_up(tiling.convolution.output.groups, 2)
    tiling = tiling.vary("channel_tiles", (1, 2, 3, 4)).vary("channel_warps", (1, 2, 3, 4))
    in_block = tiling.channel_tiles * tiling.channel_warps
    covered = divide_up(needed, in_block) * in_block
    return tiling.pick((covered <= 1.2 * needed) & (tiling.sums <= 36))


def _vary_teams(tiling: T) -> T:
    tiling = replace(tiling, workers=tiling.cells.tiles)
    tiling = tiling.pick(tiling.shared_bytes <= tiling.target.shared_bytes)
    tiling = tiling.vary("depth_warps", (1, 2, 3, 4, 6, 8, 12, 16))
    return tiling.pick((tiling.depth_warps <= tiling.steps) & (tiling.warps <= MAX_WARPS)).fitting()


def _vary_grid(tiling: T, shares: tuple[float, ...]) -> T:
    """Tries grids of about `shares` blocks a multiprocessor."""
    if tiling.convolution.updated:  # each block needs the whole batch's sum
        return tiling.vary("workers", [1]).fitting()
    tiling = tiling.vary("workers", (int(s * tiling.target.multiprocessors) for s in shares))
    rounds = divide_up(tiling.cells.tiles, np.maximum(1, tiling.workers // tiling.slices))
    return replace(tiling, workers=divide_up(tiling.cells.tiles, rounds)).fitting()
