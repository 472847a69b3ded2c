"""Shares the GPU out among the weight gradients that warpgroups work on, in waves.

A layer keeps its tiles, and gets as many workers as make it end with the others of its wave. Side
by side they leave fewer partial gradients, but a worker of a wide layer is a coarse share.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convforge_engine.cuda.cost import estimate
from convforge_engine.cuda.tiles import GradientTiling

LAYERS_A_WAVE = 6
PARTIAL_NANOSECONDS = 0.0015  # for the update to read one value


class _Waves(NamedTuple):
    nanoseconds: float
    tilings: dict[int, GradientTiling]


class _Layer:
    def __init__(self, key: int, tiling: GradientTiling) -> None:
        self.key, self.tiling = key, tiling
        self.slices = int(tiling.slices)
        fewer = replace(tiling, workers=np.arange(1, tiling.workers + 1))
        self.nanoseconds = [math.inf, *estimate(fewer).tolist()]  # by the number of workers


def in_waves(tilings: Mapping[int, GradientTiling]) -> dict[int, GradientTiling]:
    """The best way to cut the layers, in their order, into waves."""
    layers = [_Layer(key, tiling) for key, tiling in tilings.items()]
    best = [_Waves(0, {})]  # for the first so many layers
    for end in range(1, len(layers) + 1):
        options = []
        for start in range(max(0, end - LAYERS_A_WAVE), end):
            before, last = best[start], _one_wave(layers[start:end])
            options.append(
                _Waves(before.nanoseconds + last.nanoseconds, before.tilings | last.tilings)
            )
        best.append(min(options, key=lambda option: option.nanoseconds))
    return best[-1].tilings


def _one_wave(layers: list[_Layer]) -> _Waves:
    workers = dict.fromkeys(layers, 1)
    spare = layers[0].tiling.target.multiprocessors - sum(layer.slices for layer in layers)
    if spare < 0 and len(layers) > 1:
        return _Waves(math.inf, {})
    while True:
        slowest = max(layers, key=lambda layer: layer.nanoseconds[workers[layer]])
        spare -= slowest.slices
        if spare < 0 or workers[slowest] == slowest.tiling.workers:
            break
        workers[slowest] += 1
    partials = sum(
        count * layer.tiling.convolution.partial_size for layer, count in workers.items()
    )
    nanoseconds = slowest.nanoseconds[workers[slowest]] + PARTIAL_NANOSECONDS * partials
    return _Waves(
        nanoseconds, {each.key: replace(each.tiling, workers=workers[each]) for each in layers}
    )
