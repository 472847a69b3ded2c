"""The fixed filters of a whiten block, from the training images."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convforge_engine.data.dataset import Dataset
from convforge_engine.network import Floats
from convforge_engine.randomness import draw

PATCHES = 2**14
EIGENVALUE_FLOOR = 5e-4  # keeps noise from being blown up in directions that hardly vary


def whitening_filters(dataset: Dataset, kernel: int) -> Floats:
    """As [filter, patch value]: the strongest component first, and then all of them negated."""
    images, (mean, deviation) = dataset.splits["train"].images, dataset.normalisation
    windows = np.moveaxis(sliding_window_view(images, (kernel, kernel), (1, 2)), 3, -1)
    places = (draw(axis, np.arange(PATCHES)) % size for axis, size in enumerate(windows.shape[:3]))
    pixels = windows[tuple(places)].reshape(PATCHES, -1).astype(np.float64)
    patches = (pixels - np.tile(mean, kernel**2)) / np.tile(deviation, kernel**2)
    variances, columns = np.linalg.eigh(patches.T @ patches / PATCHES)
    filters = (columns / np.sqrt(variances + EIGENVALUE_FLOOR)).T[::-1]
    filters *= np.sign(np.take_along_axis(filters, np.abs(filters).argmax(1, keepdims=True), 1))
    return np.concatenate([filters, -filters], dtype=np.float32)
