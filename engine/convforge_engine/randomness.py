"""Counter-based random numbers. `cuda/kernels/randomness.cuh` draws the same ones.

A draw depends only on its key and counter, so the back ends agree whatever order they work in,
and a run can go on from any step.
"""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convforge_engine.spec import Augment

Bits = NDArray[np.uint32]

SHUFFLE_ROUNDS = 6
RUN = 2**15


class Purpose(IntEnum):
    """Counters that turn a job's seed into independent keys."""

    WEIGHTS = 0
    ORDER = 1
    NOISE = 2


def draw(key: ArrayLike, counter: ArrayLike) -> Bits:
    """32 random bits for each key and counter, broadcast together. A draw can serve as a key."""
    return _mix(np.asarray(key, np.uint32) ^ _spread(counter))


def _spread(counter: ArrayLike) -> Bits:
    return _mix(np.add(np.asarray(counter, np.uint32), np.uint32(0x9E3779B9)))


def _mix(bits: Bits) -> Bits:
    """MurmurHash3's finaliser, in place."""
    bits = np.asarray(bits)  # a scalar would warn of overflow
    bits ^= bits >> 16
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    return bits


def uniform(key: ArrayLike, counter: ArrayLike) -> NDArray[np.float32]:
    """In [0, 1), with 24 bits, which float32 holds exactly."""
    return (draw(key, counter) >> 8).astype(np.float32) * np.float32(2**-24)


def fill_evenly(values: NDArray[np.float32], key: ArrayLike, bound: float) -> None:
    """Sets each to `bound * (2 * uniform(key, index) - 1)`, in runs that stay in the cache."""
    for start in range(0, len(values), RUN):
        run = values[start : start + RUN]
        bits = _mix(_spread_run(start)[: len(run)] ^ np.asarray(key, np.uint32))
        bits >>= 8
        run[:] = bits.view(np.int32) - 2**23
        run *= bound * 2**-23


@lru_cache(maxsize=32)
def _spread_run(start: int) -> Bits:
    """The half of a draw's work that every layer and every seed have in common."""
    return _spread(np.arange(start, start + RUN))


def shuffled(key: ArrayLike, positions: ArrayLike, count: int) -> Bits:
    """The items at `positions` in a random order of `range(count)`.

    A Feistel network permutes the next power of four; results past `count` go through again.
    """
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = np.uint32((1 << half) - 1)
    round_keys = draw(key, np.arange(SHUFFLE_ROUNDS))
    items = np.array(positions, np.uint32)
    pending = np.arange(len(items))
    while len(pending):
        left, right = np.divmod(items[pending], mask + 1)
        for round_key in round_keys:
            left, right = right, (left + draw(round_key, right)) & mask
        items[pending] = left << half | right
        pending = pending[items[pending] >= count]
    return items


class Changes(NamedTuple):
    """For each image of a batch.

    Pixel (y, x) is read from (y + row offset, x' + column offset), clamped to the image, where
    x' is `width - 1 - x` in a mirrored image and x otherwise. Once normalised, it is multiplied
    by the gain, and the lift is added. Last, it is zeroed if it lies in the square hole, whose
    centre is given as shares of the height and width.
    """

    row_offsets: NDArray[np.int32]
    column_offsets: NDArray[np.int32]
    mirrored: NDArray[np.bool_]
    gains: NDArray[np.float32]
    lifts: NDArray[np.float32]
    hole_rows: NDArray[np.float32]
    hole_columns: NDArray[np.float32]
    hole_sides: NDArray[np.int32]


def augmentation(augment: Augment, step: np.void, slots: ArrayLike, indexes: ArrayLike) -> Changes:
    """For these slots of a step's batch, which hold these images of the training split."""
    bits, span = draw(draw(step["noise_key"], 0), slots), 2 * augment.shift + 1
    return Changes(
        ((bits & 0xFFFF) % span).astype(np.int32) - augment.shift,
        ((bits >> 16) % span).astype(np.int32) - augment.shift,
        ((draw(0, indexes) ^ step["flip_turn"]) % 2 == 1) & augment.flip,
        1 + augment.contrast * (2 * uniform(bits, 0) - 1),
        augment.brightness * (2 * uniform(bits, 1) - 1),
        uniform(bits, 2),
        uniform(bits, 3),
        np.full(bits.shape, augment.cutout, np.int32),
    )


def dropout_keeps(
    noise_key: ArrayLike, layer_index: int, slots: ArrayLike, units: int, rate: float
) -> NDArray[np.bool_]:
    """Which outputs of a layer survive, as [slots, units]."""
    counters = np.asarray(slots)[:, None] * units + np.arange(units)
    return uniform(draw(noise_key, 1 + layer_index), counters) >= np.float32(rate)
