"""Convolutions as the kernels see them, and how patches lie in shared memory.

kernels/types.cuh explains maps and groups, and kernels/patch.cuh cells, tiles and patches.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from convforge_engine.network import Layer

# An int, or an array with one for each candidate tiling: the same formulas serve both.
Count = Any

VECTOR_BYTES = 16


def divide_up(total: Count, part: Count) -> Count:
    return (total + part - 1) // part


def groups_of(channels: int) -> int:
    return int(divide_up(channels, 8))


@dataclass(frozen=True)
class Map:
    images: int
    groups: int
    height: int = 1
    width: int = 1
    fold: int = 0  # in a colour batch, the pixels that a loader folds into one

    @property
    def vectors(self) -> int:
        """As stored."""
        if self.fold:
            return int(divide_up(self.images * self.height * (self.width + self.fold - 1), 2))
        return self.images * self.groups * self.height * self.width

    def flattened(self) -> "Map":
        return Map(self.images, self.groups * self.height * self.width)


@dataclass(frozen=True)
class Convolution:
    """Either map may be stored pooled; the filter slides over their unpooled sizes."""

    input: Map
    output: Map
    filter_height: int = 1
    filter_width: int = 1
    padding_top: int = 0
    padding_left: int = 0
    input_pool: int = 1
    output_pool: int = 1
    backward: bool = False
    normed: bool = False  # it gathers moments for a batch norm, which takes the biases over
    updated: bool = False  # the blocks that sum its weights' gradient also apply the optimizer

    @classmethod
    def of(cls, layer: Layer, source: Map | None, images: int) -> "Convolution":
        """The forward pass. With no source map, the input is a batch from gather.cu."""
        height, width, filters = layer.output
        output = Map(images, groups_of(filters), height, width)
        kernel, padding, pool = layer.kernel, layer.padding, layer.pool
        if source is None:
            fold = kernel if layer.input.channels == 3 and not layer.dense else 0
            groups = groups_of(4 * fold or kernel * layer.input.channels)
            folded = Map(images, groups, layer.input.height, layer.unpooled.width, fold)
            return cls(folded, output, kernel, 1, padding, 0, 1, pool, normed=layer.has_norm)
        if layer.input[:2] != (source.height, source.width):
            source = source.flattened()
        return cls(source, output, kernel, kernel, padding, padding, 1, pool, normed=layer.has_norm)

    def reversed(self, normed: bool = False) -> "Convolution":
        """From the gradient at the output to the gradient at the input."""
        return replace(
            self,
            input=self.output,
            output=self.input,
            padding_top=self.filter_height - 1 - self.padding_top,
            padding_left=self.filter_width - 1 - self.padding_left,
            input_pool=self.output_pool,
            output_pool=self.input_pool,
            backward=True,
            normed=normed,
        )

    def output_as_input(self) -> "Convolution":
        """A 1x1 convolution that reads this one's output: its patch is a tile with no halo."""
        return Convolution(
            self.output, self.output, input_pool=self.output_pool, output_pool=self.output_pool
        )

    @property
    def biased(self) -> bool:
        return not (self.backward or self.normed)

    @property
    def constants(self) -> int:
        """Vectors for each group of its output: biases, or going backward, `ChannelNorm`s."""
        return 2 * self.biased + 8 * (self.backward and self.normed)

    @property
    def height(self) -> int:
        return self.output.height * self.output_pool

    @property
    def width(self) -> int:
        return self.output.width * self.output_pool

    @property
    def taps(self) -> int:
        return self.filter_height * self.filter_width

    @property
    def weight_count(self) -> int:
        return 64 * self.output.groups * self.taps * self.input.groups

    @property
    def flop(self) -> int:
        return 2 * self.pixels * self.weight_count

    @property
    def pixels(self) -> int:
        """Of its output in a batch, before pooling."""
        return self.output.images * self.height * self.width

    @property
    def partial_size(self) -> int:
        """The gradients that one worker leaves for the update: of the weights, then the biases."""
        return self.weight_count * (not self.updated) + 8 * self.output.groups


@dataclass(frozen=True)
class Cells:
    convolution: Convolution
    height: Count  # of a cell, in pixels
    width: Count
    images: Count  # of a tile, in cells
    rows: Count
    columns: Count

    @cached_property
    def count(self) -> Count:
        return self.images * self.rows * self.columns

    @cached_property
    def tiles_down(self) -> Count:
        return divide_up(self.convolution.height, self.rows * self.height)

    @cached_property
    def tiles_across(self) -> Count:
        return divide_up(self.convolution.width, self.columns * self.width)

    @cached_property
    def tiles(self) -> Count:
        batches = divide_up(self.convolution.output.images, self.images)
        return batches * self.tiles_down * self.tiles_across

    @property
    def overhang(self) -> Count:
        """Whether some tile reaches past the output's edge."""
        return self.tiles * self.count * self.height * self.width > self.convolution.pixels

    def aligned(self, pool: int) -> Count:
        """Whether every tile starts on the edge of a pooling window."""
        down = (self.tiles_down == 1) | (self.rows * self.height % pool == 0)
        return down & ((self.tiles_across == 1) | (self.columns * self.width % pool == 0))


class Patch:
    """What one tile reads of a convolution's input, for `groups` of its channels.

    From the outside in, it is laid out by image, row of cells, row within those, group, column
    within a cell, and column of cells. Strides are in vectors.
    """

    def __init__(self, convolution: Convolution, cells: Cells, groups: Count) -> None:
        self.groups = groups
        self.cell_height, self.cell_width = cells.height, cells.width
        self.pool = pool = convolution.input_pool

        # If one cell spans the image's height, all cells have padding in the same rows.
        spans = cells.height >= convolution.height
        reach = cells.height + convolution.filter_height - 1
        self.skipped_rows = spans * convolution.padding_top
        live = np.minimum(reach - self.skipped_rows, convolution.input.height * pool)
        self.cell_rows = np.where(spans, live, reach)
        self.rows = (cells.rows - 1) * cells.height + self.cell_rows
        self.columns = cells.columns * cells.width + convolution.filter_width - 1

        top = self.skipped_rows - convolution.padding_top
        self.first_window_row, self.row_skew = top // pool, top % pool
        self.first_window_column, self.column_skew = divmod(-convolution.padding_left, pool)
        self.window_rows = divide_up(self.row_skew + self.rows, pool)
        self.window_columns = divide_up(self.column_skew + self.columns, pool)
        self.images = cells.images

        self.phase_stride = divide_up(self.columns, cells.width)
        self.row_stride = groups * cells.width * self.phase_stride
        self.cell_row_stride = _congruent(cells.height * self.row_stride, cells.columns)
        whole, rest = np.divmod(self.rows, cells.height)
        image = whole * self.cell_row_stride + rest * self.row_stride
        self.image_stride = _congruent(image, cells.rows * cells.columns)
        self.vectors = cells.images * self.image_stride

        # How many pairs of an input row and a filter row a cell multiplies.
        first_rows = (self.skipped_rows - row for row in range(convolution.filter_height))
        self.row_products = sum(
            np.maximum(0, np.minimum(first + self.cell_rows, cells.height) - np.maximum(first, 0))
            for first in first_rows
        )

    def with_cells_together(self, cells: Cells) -> "Patch":
        """For a patch with no halo: by row within a cell, group, column within a cell, and cell."""
        patch = copy(self)
        patch.cell_row_stride, patch.image_stride = cells.columns, cells.rows * cells.columns
        # In a dense layer, neighbouring threads copy groups, which must lie in different banks.
        patch.phase_stride = 16 * divide_up(cells.count, 16) + (cells.convolution.width == 1)
        patch.row_stride = self.groups * cells.width * patch.phase_stride
        patch.vectors = cells.height * patch.row_stride
        return patch

    def box(self, threads: Count) -> "Box":
        return Box((self.images, self.groups, self.window_rows, self.window_columns), threads)


class Box:
    """Copies in four dimensions, and the smaller box of threads that steps through them."""

    def __init__(self, sizes: tuple[Count, Count, Count, Count], threads: Count) -> None:
        self.constants: dict[str, Count] = {}
        self.count: Count = 1
        self.turns: Count = 1
        self.offsets: Count = 0  # of rows and columns, which a loader keeps in registers
        for name, size in zip("dcba", reversed(sizes), strict=True):
            turns = divide_up(size, threads)
            taken = divide_up(size, turns)
            self.offsets = self.offsets + turns * (name in "cd")
            self.constants |= {f"size_{name}": size, f"threads_{name}": taken}
            self.count, self.turns, threads = (
                self.count * size,
                self.turns * turns,
                threads // taken,
            )


def _congruent(least: Count, cells: Count) -> Count:
    """A stride that steps through the 8 banks of vectors as if these cells lay side by side."""
    return least + ((cells - least) & 7)
