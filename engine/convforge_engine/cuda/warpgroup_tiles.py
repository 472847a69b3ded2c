"""Tilings for Hopper's main loops, where one warpgroup loads and the others multiply."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from convforge_engine.cuda.geometry import VECTOR_BYTES, Box, Count, Patch, divide_up
from convforge_engine.cuda.tiles import (
    MAX_COPIES,
    REGISTER_FILE,
    ConvolutionTiling,
    GradientTiling,
    Tiling,
    held_registers,
)

WARPGROUP_THREADS = 128
MAX_STAGES = 4
MAX_UNROLLED = 320  # tiles of products in a main loop; more would be slow to compile
BARRIER_VECTORS = MAX_STAGES  # two barriers of 8 bytes for each
MAX_THREAD_REGISTERS = 232


@dataclass(frozen=True)
class Pipelined(Tiling):
    """For kernels/pipeline.cuh."""

    warpgroups: Count = 2  # that multiply

    @property
    def warps(self) -> Count:
        return 4 * self.warpgroups

    @property
    def threads(self) -> Count:
        return WARPGROUP_THREADS * (1 + self.warpgroups)

    @property
    def loading_threads(self) -> Count:
        return WARPGROUP_THREADS

    @property
    def pairs(self) -> Count:
        """Of strips or items, in a warp: each has its own left operands."""
        raise NotImplementedError

    @property
    def columns(self) -> Count:
        """Of left operands, in the unrolled part of the main loop."""
        raise NotImplementedError

    @property
    def loaded(self) -> list[tuple[Patch, Box]]:
        raise NotImplementedError

    @property
    def stages(self) -> Count:
        raise NotImplementedError

    @property
    def barriers_start(self) -> Count:
        raise NotImplementedError

    @property
    def room_vectors(self) -> int:
        return self.target.shared_bytes // VECTOR_BYTES - BARRIER_VECTORS

    @cached_property
    def shared_vectors(self) -> Count:
        return self.barriers_start + BARRIER_VECTORS

    @cached_property
    def registers(self) -> Count:
        """Of a thread that multiplies, but for its left operands."""
        return 4 * self.sums + 24 + self.pairs * (self.convolution.filter_width + 1)

    @cached_property
    def _loading_need(self) -> Count:
        offsets = sum(box.offsets * patch.pool for patch, box in self.loaded)
        held = sum(held_registers(patch, box) for patch, box in self.loaded)
        return 8 * divide_up(24 + 8 * len(self.loaded) + offsets + held, 8)

    @property
    def _register_pool(self) -> Count:
        """For one thread of each warpgroup."""
        return REGISTER_FILE // self.threads // 8 * 8 * (1 + self.warpgroups)

    @cached_property
    def register_limit(self) -> Count:
        share = (self._register_pool - self._loading_need) // self.warpgroups // 8 * 8
        return np.minimum(MAX_THREAD_REGISTERS, share)

    @property
    def loading_registers(self) -> Count:
        return self._register_pool - self.warpgroups * self.register_limit

    @cached_property
    def batch(self) -> Count:
        """Left operands that are loaded together, while as many are in use.

        Three warpgroups cover each other's waits, and have few registers to spare.
        """
        room = np.clip((self.register_limit - self.registers) // 8, 1, 4)
        return np.where(self.warpgroups == 2, room, 1)

    def fitting(self) -> Self:
        fits = self.registers + 8 <= self.register_limit
        fits &= self.columns * self.patch.row_products * self.channel_tiles <= MAX_UNROLLED
        fits &= self.loading_registers <= self.register_limit
        fits &= sum(box.turns for _, box in self.loaded) <= MAX_COPIES
        fits &= self.shared_bytes <= self.target.shared_bytes
        return self.pick(fits & (self.stages >= 2))


@dataclass(frozen=True)
class WarpgroupConvolutionTiling(Pipelined, ConvolutionTiling):
    """For kernels/warpgroup_convolution.cuh."""

    @property
    def cell_warps(self) -> Count:
        return self.warps

    @property
    def pairs(self) -> Count:
        return self.cell_tiles * self.cell_width // 2

    @property
    def columns(self) -> Count:
        return self.pairs * self.items // 2

    @property
    def loaded(self) -> list[tuple[Patch, Box]]:
        return [(self.patch, self.input_box)]

    @cached_property
    def _room(self) -> Count:
        constants = self.convolution.constants * self.block_groups
        return self.room_vectors - 8 - constants - self.moment_vectors

    @cached_property
    def all_weights(self) -> Count:
        return self.chunks * self.weight_vectors + 3 * self.patch.vectors <= self._room

    @cached_property
    def stages(self) -> Count:
        beside_all = (self._room - self.chunks * self.weight_vectors) // self.patch.vectors
        streamed = self._room // (self.patch.vectors + self.weight_vectors)
        return np.minimum(MAX_STAGES, np.where(self.all_weights, beside_all, streamed))

    @property
    def patch_slots(self) -> Count:
        return self.stages

    @property
    def weight_slots(self) -> Count:
        return np.where(self.all_weights, self.chunks, self.stages)

    @property
    def barriers_start(self) -> Count:
        return self.staged_vectors


@dataclass(frozen=True)
class WarpgroupGradientTiling(Pipelined, GradientTiling):
    """For kernels/warpgroup_gradient.cuh."""

    @cached_property
    def gradient_patch(self) -> Patch:
        patch = Patch(self.convolution.output_as_input(), self.cells, self.block_groups)
        return patch.with_cells_together(self.cells)

    @property
    def item_warps(self) -> Count:
        return self.warps

    @property
    def pairs(self) -> Count:
        return self.warp_items // 2

    @property
    def columns(self) -> Count:
        return self.pairs * self.cell_width

    @property
    def loaded(self) -> list[tuple[Patch, Box]]:
        return [(self.patch, self.input_box), (self.gradient_patch, self.gradient_box)]

    @cached_property
    def sums(self) -> Count:
        weights = self.channel_tiles * self.warp_items * self.convolution.filter_height
        return weights + 2 * self.convolution.biased

    @property
    def gradients_start(self) -> Count:
        return 8 * divide_up(self.patch.vectors, 8)

    @cached_property
    def stages(self) -> Count:
        return np.minimum(MAX_STAGES, self.room_vectors // self.stage_vectors)

    @property
    def barriers_start(self) -> Count:
        return np.maximum(self.stages * self.stage_vectors, self.slice_vectors)
