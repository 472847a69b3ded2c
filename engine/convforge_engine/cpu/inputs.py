"""Stored pixels become a network's inputs."""

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import Normalisation
from convforge_engine.network import Floats
from convforge_engine.randomness import Changes

Pixels = NDArray[np.uint8]


def normalised(images: Pixels, normalisation: Normalisation) -> Floats:
    # Repeated along a row, since NumPy is slow to broadcast over a few channels.
    count, height, width, _ = images.shape
    mean, deviation = np.tile(normalisation, width)
    rows = images.reshape(count * height, -1)
    inputs: Floats = ((rows - mean) / deviation).reshape(images.shape)
    return inputs


def augmented(images: Pixels, normalisation: Normalisation, changes: Changes) -> Floats:
    """Shifted and mirrored, then normalised, then given their contrast, brightness and hole."""
    inputs = normalised(_moved(images, changes), normalisation)
    if (changes.gains != 1).any() or changes.lifts.any():
        inputs *= changes.gains[:, None, None, None]
        inputs += changes.lifts[:, None, None, None]
    if changes.hole_sides.any():
        rows = _within(changes.hole_rows, changes.hole_sides, images.shape[1])
        columns = _within(changes.hole_columns, changes.hole_sides, images.shape[2])
        inputs[rows[:, :, None] & columns[:, None]] = 0
    return inputs


def viewed(images: Pixels, normalisation: Normalisation, offset: int, mirrored: bool) -> Floats:
    """One of the views that `Views.changes` lists."""
    if not (offset or mirrored):
        return normalised(images, normalisation)
    view = offset, offset, mirrored, 1, 0, 0, 0, 0
    return augmented(images, normalisation, Changes(*(np.full(len(images), v) for v in view)))


def _within(centres: Floats, sides: NDArray[np.int32], length: int) -> NDArray[np.bool_]:
    """Which rows or columns each image's hole covers."""
    distances = np.arange(length) - ((centres * length).astype(np.int32) - sides // 2)[:, None]
    return (distances >= 0) & (distances < sides[:, None])


def _moved(images: Pixels, changes: Changes) -> Pixels:
    count, height, width, depth = images.shape
    columns = np.where(changes.mirrored[:, None], np.arange(width)[::-1], np.arange(width))
    columns = (columns + changes.column_offsets[:, None]).clip(0, width - 1)
    rows = (np.arange(height) + changes.row_offsets[:, None]).clip(0, height - 1)
    rows += np.arange(count)[:, None] * height
    sources: NDArray[np.int64] = rows[:, :, None] * width + columns[:, None]
    return images.reshape(-1, depth).take(sources, axis=0)
