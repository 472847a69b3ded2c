"""Stored pixels become a network's inputs."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convforge_engine.data.dataset import Normalisation
from convforge_engine.network import Floats
from convforge_engine.randomness import augmentation
from convforge_engine.spec import Augment

Pixels = NDArray[np.uint8]


def normalised(images: Pixels, normalisation: Normalisation) -> Floats:
    # Repeated along a row, since NumPy is slow to broadcast over a few channels.
    count, height, width, _ = images.shape
    mean, deviation = np.tile(normalisation, width)
    rows = images.reshape(count * height, -1)
    inputs: Floats = ((rows - mean) / deviation).reshape(images.shape)
    return inputs


def augmented(images: Pixels, augment: Augment, noise_key: ArrayLike, slots: ArrayLike) -> Pixels:
    """The images in these slots of a step's batch, shifted and mirrored."""
    if not (augment.shift or augment.flip):
        return images
    count, height, width, depth = images.shape
    down, across, mirrored = augmentation(noise_key, slots, augment.shift)
    columns = np.where(mirrored[:, None] & augment.flip, np.arange(width)[::-1], np.arange(width))
    columns = (columns + across[:, None]).clip(0, width - 1)
    rows = (np.arange(height) + down[:, None]).clip(0, height - 1)
    rows += np.arange(count)[:, None] * height
    sources: NDArray[np.int64] = rows[:, :, None] * width + columns[:, None]
    return images.reshape(-1, depth).take(sources, axis=0)
