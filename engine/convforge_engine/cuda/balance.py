"""Groups warpgroups' weight gradients into launches, and shares the GPU out within each.

A layer keeps its tiles, and gets as many workers as make it end with the others. Side by side
they leave fewer partial gradients, but a worker of a wide layer is a coarse share.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from convforge_engine.cuda.cost import estimate
from convforge_engine.cuda.tiles import GradientTiling

LAYERS_A_LAUNCH = 5  # more would be slow to compile
PARTIAL_NANOSECONDS = 0.0015  # for the update to read one value


class _Grouping(NamedTuple):
    nanoseconds: float
    launches: list[dict[int, GradientTiling]]


class _Layer:
    def __init__(self, key: int, tiling: GradientTiling) -> None:
        self.key, self.tiling = key, tiling
        self.slices = int(tiling.slices)
        fewer = replace(tiling, workers=np.arange(1, tiling.workers + 1))
        self.nanoseconds = [math.inf, *estimate(fewer).tolist()]  # by the number of workers


def side_by_side(tilings: Mapping[int, GradientTiling]) -> list[dict[int, GradientTiling]]:
    """The layers of a launch have blocks of the same size."""
    layers = sorted(
        (_Layer(*item) for item in tilings.items()), key=lambda each: each.tiling.threads
    )
    alike = groupby(layers, lambda each: each.tiling.threads)
    return [launch for _, group in alike for launch in _best_grouping(list(group)).launches]


def _best_grouping(layers: list[_Layer]) -> _Grouping:
    """Of those that keep the layers in order."""
    best = [_Grouping(0, [])]  # for the first so many layers
    for end in range(1, len(layers) + 1):
        options = []
        for start in range(max(0, end - LAYERS_A_LAUNCH), end):
            before, last = best[start], _one_launch(layers[start:end])
            options.append(
                _Grouping(before.nanoseconds + last.nanoseconds, before.launches + last.launches)
            )
        best.append(min(options, key=lambda option: option.nanoseconds))
    return best[-1]


def _one_launch(layers: list[_Layer]) -> _Grouping:
    workers = dict.fromkeys(layers, 1)
    spare = layers[0].tiling.target.multiprocessors - sum(layer.slices for layer in layers)
    if spare < 0 and len(layers) > 1:
        return _Grouping(math.inf, [])
    while True:
        slowest = max(layers, key=lambda layer: layer.nanoseconds[workers[layer]])
        spare -= slowest.slices
        if spare < 0 or workers[slowest] == slowest.tiling.workers:
            break
        workers[slowest] += 1
    partials = sum(
        count * layer.tiling.convolution.parameter_count for layer, count in workers.items()
    )
    launch = {layer.key: replace(layer.tiling, workers=count) for layer, count in workers.items()}
    return _Grouping(
        slowest.nanoseconds[workers[slowest]] + PARTIAL_NANOSECONDS * partials, [launch]
    )
