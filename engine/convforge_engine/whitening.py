"""The fixed filters of a whiten block, from the training images."""

import numpy as np

from convforge_engine.data.dataset import Dataset
from convforge_engine.network import Floats
from convforge_engine.randomness import draw

PATCHES = 2**14
EIGENVALUE_FLOOR = 5e-4  # keeps noise from being blown up in directions that hardly vary


def whitening_filters(dataset: Dataset, kernel: int) -> Floats:
    """As a layer's weights: the strongest component first, and then all of them negated."""
    images, (mean, deviation) = dataset.splits["train"].images, dataset.normalisation
    count, height, width, depth = images.shape
    ranges = count, height - kernel + 1, width - kernel + 1
    image, row, column = (draw(axis, np.arange(PATCHES)) % size for axis, size in enumerate(ranges))
    corners = (image.astype(np.int64) * height + row) * width + column
    taps = np.add.outer(np.arange(kernel) * width, np.arange(kernel)).ravel()
    pixels = images.reshape(-1, depth).take(corners[:, None] + taps, axis=0).reshape(PATCHES, -1)
    patches = pixels - np.tile(mean, kernel**2).astype(np.float64)
    patches /= np.tile(deviation, kernel**2)
    variances, columns = np.linalg.eigh(patches.T @ patches / PATCHES)
    filters = (columns / np.sqrt(variances + EIGENVALUE_FLOOR)).T[::-1]
    filters *= np.sign(np.take_along_axis(filters, np.abs(filters).argmax(1, keepdims=True), 1))
    return np.concatenate([filters, -filters], dtype=np.float32).reshape(-1, kernel, kernel, depth)
