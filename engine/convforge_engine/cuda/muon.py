"""The launches that finish a Muon step, for all normed layers at once (kernels/muon.cuh)."""

import math
from collections.abc import Iterator

import numpy as np

from convforge_engine.backend import MUON_COEFFICIENTS, MUON_EPSILON, MUON_ROUNDS
from convforge_engine.cuda.geometry import VECTOR_BYTES, divide_up
from convforge_engine.cuda.kernel import Block, Kernel, Launch
from convforge_engine.cuda.layout import ParameterLayout
from convforge_engine.cuda.target import Target
from convforge_engine.cuda.tiles import SUMS_VECTORS
from convforge_engine.network import Network

# Laid out as `Filters` in kernels/muon.cuh.
FILTERS = np.dtype(
    [(name, np.int32) for name in ("first", "first_gram", "rows", "columns")]
    + [("length", np.float32)]
)
SQUARE_PARTS = 32
WARPS = 8
SLABS = 6  # that a warp loads at once
TILE_ROWS, TILE_COLUMNS = 4, 4  # in matrices


class Muon:
    def __init__(self, network: Network, layout: ParameterLayout, target: Target) -> None:
        self._target = target
        records, grams = [], 0
        for index, layer in enumerate(network.layers):
            if layer.has_norm:
                first, rows = layout.starts[index], divide_up(layer.filters, 8)
                columns = (layout.biases_start(index) - first) // (64 * rows)
                records.append((first // 4, grams, rows, columns, math.sqrt(layer.filters)))
                grams += rows * rows
        self.layers = np.array(records, FILTERS)
        self.buffers = {
            "directions": 4 * layout.count,
            "direction0": 2 * layout.count,
            "direction1": 2 * layout.count,
            "gram": 128 * grams,
            "polynomial": 128 * grams,
            "squares": 8 * SQUARE_PARTS * len(records),
        }

    def launches(self) -> Iterator[Launch]:
        yield self._scale(measures=True)
        yield self._scale(measures=False)
        linear, cubic, quintic = MUON_COEFFICIENTS
        for number in range(MUON_ROUNDS):
            old, new = f"direction{number % 2}", f"direction{1 - number % 2}"
            yield self._product(old, old, "gram", 1.0, 0.0)
            yield self._product("gram", "gram", "polynomial", quintic, cubic)
            last = number == MUON_ROUNDS - 1
            yield self._product("polynomial", old, "weights" if last else new, 1.0, linear)

    def _scale(self, measures: bool) -> Launch:
        block = Block(512, SQUARE_PARTS, len(self.layers), shared_bytes=1024)
        structs = {"Scale": {"measures": measures, "epsilon": MUON_EPSILON}}
        kernel = Kernel.specialise("muon_scale", self._target, block, structs)
        buffers = "muon_layers", "directions", "parameters", "squares", "direction0"
        return Launch.of("muon scale", kernel, *buffers)

    def _product(self, left: str, right: str, result: str, scale: float, added: float) -> Launch:
        square = left == right
        team, rows = WARPS if square else 1, self.layers["rows"]
        tile_columns = TILE_COLUMNS * (1 if left == "gram" else 2)
        across = divide_up(rows if square else self.layers["columns"], tile_columns)
        warps = team * int((divide_up(rows, TILE_ROWS) * across).max())
        scratch = square * WARPS * TILE_ROWS // 2 * tile_columns * SUMS_VECTORS * VECTOR_BYTES
        product = {
            "scale": scale,
            "added": added,
            "square": square,
            "square_left": left in ("gram", "polynomial"),
            "moves_filters": result == "weights",
            "team": team,
            "slabs": 2 if left == "gram" else SLABS,
            "tile_rows": TILE_ROWS,
            "tile_columns": tile_columns,
        }
        block = Block(32 * WARPS, divide_up(warps, WARPS), len(self.layers), scratch)
        kernel = Kernel.specialise("muon_product", self._target, block, {"Product": product})
        buffers = "step", "muon_layers", left, right, result, "squares", "parameters"
        return Launch.of(f"muon {result}", kernel, *buffers)
