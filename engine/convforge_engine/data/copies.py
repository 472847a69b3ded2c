"""Finds the copies of an image that were resized or compressed again, and so differ slightly."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import Digests, Shape

GRID = 4  # cells a side, whose mean levels are the key to search by
CELL_DIFFERENCE = 1.5  # the most that two copies' cells differ by: root mean square, in levels
PIXEL_DIFFERENCE = 0.12  # and their pixels, as a share of the image's own deviation
NEIGHBOURS = 4
MAX_GROUP = 12  # more alike than this, or most of a class, are a series such as a fixed camera's
BLOCK_BYTES = 2**23


def group_copies(path: Path, image: Shape, digests: Digests, labels: list[str]) -> Digests:
    """For each image in `path`, the lowest digest among it and its copies of the same class."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    distinct, rows, places = np.unique(digests, return_index=True, return_inverse=True)
    keys = _cell_means(path, image)[rows]
    reach = CELL_DIFFERENCE * keys.shape[1] ** 0.5
    _, nearest = KDTree(keys).query(keys, 1 + NEIGHBOURS, distance_upper_bound=reach)
    firsts, ranks = np.nonzero(nearest < len(keys))
    pairs = np.unique(np.sort(np.column_stack([firsts, nearest[firsts, ranks]])), axis=0)
    with path.open("rb", buffering=0) as file:

        def are_copies(first: int, second: int) -> bool:
            if first == second or labels[first] != labels[second]:
                return False
            contents = (
                os.pread(file.fileno(), image.size, row * image.size) for row in (first, second)
            )
            one, other = (np.frombuffer(each, np.uint8).astype(np.float32) for each in contents)
            return bool(np.mean((one - other) ** 2) <= PIXEL_DIFFERENCE**2 * one.var())

        pairs = pairs[[are_copies(*pair) for pair in rows[pairs].tolist()]]
    links = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(keys), len(keys)))
    _, groups = csgraph.connected_components(links, directed=False)
    _, lowest, sizes = np.unique(groups, return_index=True, return_counts=True)
    class_sizes = Counter(labels)
    most = np.minimum([class_sizes[labels[row]] // 2 for row in rows.tolist()], MAX_GROUP)
    return np.where(sizes[groups] <= most, distinct[lowest[groups]], distinct)[places]


def _cell_means(path: Path, image: Shape) -> NDArray[np.float32]:
    down, across = _averaging(image.height), _averaging(image.width * image.channels)
    means = []
    with path.open("rb") as file:
        while block := file.read(image.size * (1 + BLOCK_BYTES // image.size)):
            pixels = np.frombuffer(block, np.uint8).reshape(-1, len(across)).astype(np.float32)
            strips = (pixels @ across).reshape(-1, image.height, across.shape[1])
            means.append((down.T @ strips).reshape(len(strips), -1))
    return np.concatenate(means)


def _averaging(length: int) -> NDArray[np.float32]:
    """The matrix that takes the means of up to GRID runs of a vector."""
    cells = min(GRID, length)
    runs = np.eye(cells, dtype=np.float32)[np.arange(length) * cells // length]
    return np.asarray(runs / runs.sum(axis=0), np.float32)
