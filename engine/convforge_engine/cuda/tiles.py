"""The ways to cut a convolution into blocks and warps, with what each way needs.

A tiling's fields are arrays while candidates are compared, and ints once one is chosen.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from convforge_engine.cuda.geometry import (
    VECTOR_BYTES,
    Box,
    Cells,
    Convolution,
    Count,
    Patch,
    divide_up,
)
from convforge_engine.cuda.target import Target

MAX_WARPS = 16
MAX_COPIES = 48  # by one thread, for one patch; each is spelled out in the code
MAX_REGISTERS = 200
REGISTER_FILE = 65_536
SUMS_VECTORS = 32  # a warp's 16x8 tile of sums


@dataclass(frozen=True)
class Tiling:
    convolution: Convolution
    target: Target
    cell_height: Count = 1
    cell_width: Count = 1
    tile_images: Count = 1
    tile_rows: Count = 1
    tile_columns: Count = 1
    groups: Count = 1  # of the input, in shared memory at once
    channel_tiles: Count = 1  # of 16 output channels, in a warp
    channel_warps: Count = 1
    depth_warps: Count = 1
    workers: Count = 1  # blocks that share out the tiles

    def choices(self) -> dict[str, Count]:
        return {field.name: getattr(self, field.name) for field in fields(self)[2:]}

    def pick(self, index: Count) -> Self:
        """Keeps the candidates at an index, a mask or a list of indexes."""
        varied = {name: value for name, value in self.choices().items() if np.ndim(value)}
        return replace(self, **{name: value[index] for name, value in varied.items()})

    def vary(self, name: str, values: Iterable[int]) -> Self:
        """Every candidate with each of these values."""
        options = np.array(sorted(set(values)), np.int64)
        count = max(np.size(value) for value in self.choices().values())
        repeated = self.pick(np.repeat(np.arange(count), len(options)))
        return replace(repeated, **{name: np.tile(options, count)})  # type: ignore[arg-type]

    @cached_property
    def cells(self) -> Cells:
        tile = self.tile_images, self.tile_rows, self.tile_columns
        return Cells(self.convolution, self.cell_height, self.cell_width, *tile)

    @cached_property
    def patch(self) -> Patch:
        return Patch(self.convolution, self.cells, self.groups)

    @property
    def items(self) -> Count:
        return self.convolution.filter_width * self.groups

    @property
    def chunks(self) -> Count:
        return divide_up(self.convolution.input.groups, self.groups)

    @property
    def block_groups(self) -> Count:
        """Of the output."""
        return 2 * self.channel_tiles * self.channel_warps

    @cached_property
    def rounds(self) -> Count:
        return divide_up(self.cells.tiles, self.workers)

    @property
    def slices(self) -> Count:
        """Blocks that work on the same tiles, each for other channels."""
        return divide_up(self.convolution.output.groups, self.block_groups)

    @property
    def warps(self) -> Count:
        raise NotImplementedError

    @property
    def threads(self) -> Count:
        return 32 * self.warps

    @property
    def loading_threads(self) -> Count:
        return self.threads

    @property
    def steps(self) -> Count:
        """Of depth, in one stage of shared memory. A team of warps shares them out."""
        raise NotImplementedError

    @property
    def sums(self) -> Count:
        """Tiles of sums in a warp."""
        raise NotImplementedError

    @property
    def registers(self) -> Count:
        """An estimate, for a thread."""
        raise NotImplementedError

    @property
    def shared_vectors(self) -> Count:
        raise NotImplementedError

    @property
    def scratch_vectors(self) -> Count:
        return (self.depth_warps > 1) * self.warps * self.sums * SUMS_VECTORS

    @property
    def shared_bytes(self) -> Count:
        return VECTOR_BYTES * self.shared_vectors

    @property
    def register_limit(self) -> Count:
        """Warps are dealt to four quarters, each with its share, which comes in eights."""
        return np.minimum(MAX_REGISTERS, REGISTER_FILE // (1024 * divide_up(self.threads, 128)) * 8)

    def fitting(self) -> Self:
        """The candidates that a multiprocessor has room for."""
        fits = 32 * self.warps <= np.minimum(self.threads, 32 * MAX_WARPS)
        fits &= self.registers <= self.register_limit
        fits &= self.input_box.turns <= MAX_COPIES
        return self.pick(fits & (self.shared_bytes <= self.target.shared_bytes))

    @cached_property
    def input_box(self) -> Box:
        return self.patch.box(self.loading_threads)


def held_registers(patch: Patch, box: Box) -> Count:
    """A pooled gradient waits in registers between its load and its store."""
    return box.turns * (7 if patch.pool > 1 else 0)


@dataclass(frozen=True)
class ConvolutionTiling(Tiling):
    """For kernels/warp_convolution.cuh."""

    cell_tiles: Count = 1  # of 8 cells, in a warp
    depth_blocks: Count = 1

    @property
    def block_chunks(self) -> Count:
        return divide_up(self.chunks, self.depth_blocks)

    @property
    def slices(self) -> Count:
        return super().slices * self.depth_blocks

    @cached_property
    def weight_box(self) -> Box:
        """Weights are stored by filter, and a filter is an input channel of the backward pass."""
        filters, channels = (self.block_groups, self.groups)[
            :: -1 if self.convolution.backward else 1
        ]
        return Box((filters, self.convolution.taps, channels, 8), self.loading_threads)

    @property
    def part_bytes(self) -> Count:
        """What a team of blocks passes through device memory."""
        sums = self.cells.tiles * self.slices * self.warps // self.depth_warps * self.sums
        return (self.depth_blocks > 1) * sums * SUMS_VECTORS * VECTOR_BYTES

    @property
    def cell_warps(self) -> Count:
        return divide_up(self.cells.count, 8 * self.cell_tiles)

    @property
    def span(self) -> Count:
        return 2 - self.items % 2

    @property
    def steps(self) -> Count:
        return self.items // self.span

    @property
    def weight_vectors(self) -> Count:
        """Of one chunk."""
        return 8 * self.block_groups * self.convolution.taps * self.groups

    @property
    def all_weights(self) -> Count:
        """Whether they stay in shared memory from one tile to the next."""
        return self.block_chunks == 1

    @property
    def patch_slots(self) -> Count:
        return np.minimum(2, self.rounds * self.block_chunks)

    @property
    def weight_slots(self) -> Count:
        return np.minimum(2, self.block_chunks)

    @property
    def weights_start(self) -> Count:
        """Aligned as in device memory, so that each cache line is copied in one piece."""
        return 8 * divide_up(self.patch.vectors * self.patch_slots, 8)

    @cached_property
    def constants_start(self) -> Count:
        return self.weights_start + self.weight_vectors * self.weight_slots

    @property
    def moments_start(self) -> Count:
        return self.constants_start + self.convolution.constants * self.block_groups

    @property
    def moment_vectors(self) -> Count:
        return self.convolution.normed * 8 * self.warps * self.channel_tiles

    @property
    def staged_vectors(self) -> Count:
        return self.moments_start + self.moment_vectors

    @property
    def scratch_start(self) -> Count:
        """A block with one tile has no further use for its patch and weights."""
        return ((self.rounds > 1) | self.convolution.normed) * self.staged_vectors

    @cached_property
    def warps(self) -> Count:
        return self.channel_warps * self.cell_warps * self.depth_warps

    @cached_property
    def sums(self) -> Count:
        return self.channel_tiles * self.cell_tiles * self.cell_height * self.cell_width

    @cached_property
    def registers(self) -> Count:
        filters = 2 * self.span * self.convolution.filter_height * self.channel_tiles
        return (
            40
            + 8 * self.convolution.normed
            + 4 * self.sums
            + filters
            + held_registers(self.patch, self.input_box)
        )

    @cached_property
    def shared_vectors(self) -> Count:
        return np.maximum(self.staged_vectors, self.scratch_start + self.scratch_vectors)


@dataclass(frozen=True)
class GradientTiling(Tiling):
    """For kernels/warp_gradient.cuh."""

    warp_items: Count = 1

    @property
    def threads(self) -> Count:
        """The same for all layers, which share a launch."""
        return 384

    @cached_property
    def gradient_patch(self) -> Patch:
        return Patch(self.convolution.output_as_input(), self.cells, self.block_groups)

    @cached_property
    def gradient_box(self) -> Box:
        return self.gradient_patch.box(self.loading_threads)

    @property
    def item_warps(self) -> Count:
        return divide_up(self.items, self.warp_items)

    @property
    def steps(self) -> Count:
        return divide_up(self.cells.count, 16) * self.cell_width

    @property
    def slices(self) -> Count:
        return super().slices * self.chunks

    @cached_property
    def warps(self) -> Count:
        return self.channel_warps * self.item_warps * self.depth_warps

    @cached_property
    def sums(self) -> Count:
        return self.channel_tiles * (self.warp_items * self.convolution.filter_height + 1)

    @cached_property
    def registers(self) -> Count:
        gradients = 4 * self.cell_height * self.channel_tiles
        held = held_registers(self.gradient_patch, self.gradient_box)
        return (
            36
            + 4 * self.sums
            + np.minimum(gradients, 8 * self.channel_tiles * self.convolution.filter_height)
            + held
        )

    @property
    def gradients_start(self) -> Count:
        """Within a stage."""
        return self.patch.vectors

    @property
    def stage_vectors(self) -> Count:
        return self.gradients_start + self.gradient_patch.vectors

    @property
    def slice_vectors(self) -> Count:
        """A block that updates its weights passes their gradient through shared memory."""
        convolution = self.convolution
        return convolution.updated * 16 * self.block_groups * convolution.taps * self.groups

    @cached_property
    def shared_vectors(self) -> Count:
        staged = self.stage_vectors * np.minimum(2, self.rounds)
        return np.maximum(staged, self.scratch_vectors + self.slice_vectors)
