"""Convolution and pooling, forward and backward, on NHWC arrays of any float type.

Weights are [filters, kernel row, kernel column, input channel]. A convolution is a matrix product
with its input's patches, a band of rows at a time so that large images need little memory.
Gradients are summed over the images.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convforge_engine.network import Floats, Layer

Places = NDArray[np.uint8]  # where each maximum lay in its window, counted in row-major order

BAND_VALUES = 2**20  # in one band's patches


def convolve(layer: Layer, inputs: Floats, weights: Floats) -> Floats:
    """The `layer.unpooled` map of each image, without the bias."""
    patches = _patches(layer, _padded(layer, inputs))
    filters = weights.reshape(layer.filters, -1).T
    bands = [
        (_matrix(patches[:, rows]) @ filters).reshape(len(inputs), -1, *layer.unpooled[1:])
        for rows in _bands(patches)
    ]
    return bands[0] if len(bands) == 1 else np.concatenate(bands, axis=1)


def weight_gradient(layer: Layer, inputs: Floats, gradient: Floats) -> Floats:
    """From the gradient of `convolve`'s result."""
    patches = _patches(layer, _padded(layer, inputs))
    total = np.zeros((layer.filters, layer.fan_in), inputs.dtype)
    for rows in _bands(patches):
        total += gradient[:, rows].reshape(-1, layer.filters).T @ _matrix(patches[:, rows])
    return total.reshape(layer.filters, layer.kernel, layer.kernel, -1)


def input_gradient(layer: Layer, weights: Floats, gradient: Floats) -> Floats:
    """From the gradient of `convolve`'s result."""
    filters = weights.reshape(layer.filters, -1)
    if layer.dense:
        return (gradient[:, 0, 0] @ filters)[:, None, None]
    padded, inside = _canvas(layer, gradient)
    patches = _patches(layer, padded)
    for rows in _bands(patches):
        targets = patches[:, rows]
        shares = (gradient[:, rows].reshape(-1, layer.filters) @ filters).reshape(targets.shape)
        # Patches a whole kernel apart do not overlap, so they can be added at once.
        for row, column in np.ndindex(layer.kernel, layer.kernel):
            apart = np.s_[:, row :: layer.kernel, column :: layer.kernel]
            targets[apart] += shares[apart]
    return inside


def max_pool(maps: Floats, side: int) -> tuple[Floats, Places]:
    """Each window's maximum and its place. A tie goes to the first place."""
    count, height, width, depth = maps.shape
    shape = (count, height // side, width // side, depth)
    if side == 1:
        return maps, np.zeros(shape, np.uint8)
    windows = _windows(maps, side).copy().view(maps.dtype).reshape(side**2, *shape)
    pooled = windows.max(axis=0)
    # Many times faster than `argmax`, which is not vectorised across windows.
    ranks = (windows == pooled).view(np.uint8)
    ranks *= _each_place(side)[::-1]
    return pooled, side**2 - 1 - ranks.max(axis=0)


def unpool(gradient: Floats, places: Places, side: int) -> Floats:
    """Sends each pooled gradient to its maximum's place."""
    if side == 1:
        return gradient
    count, height, width, depth = gradient.shape
    maps = np.empty((count, height * side, width * side, depth), gradient.dtype)
    windows = _windows(maps, side)
    windows[:] = _as_items(gradient * (places == _each_place(side))).reshape(windows.shape)
    return maps


def _canvas(layer: Layer, like: Floats) -> tuple[Floats, Floats]:
    """Zeros the size of the padded input, and a view of the input's part of them."""
    height, width, depth = layer.input
    extra, start = (layer.kernel - 1) * layer.same, layer.padding
    canvas = np.zeros((len(like), height + extra, width + extra, depth), like.dtype)
    return canvas, canvas[:, start : start + height, start : start + width]


def _padded(layer: Layer, inputs: Floats) -> Floats:
    if not layer.same:
        return np.ascontiguousarray(inputs).reshape(-1, *layer.input)
    padded, inside = _canvas(layer, inputs)
    inside[:] = inputs
    return padded


def _patches(layer: Layer, padded: Floats) -> Floats:
    """A view, as [image, row, column, kernel row, kernel column and channel]."""
    height, width, _ = layer.unpooled
    image, row, column, value = padded.strides
    shape = (len(padded), height, width, layer.kernel, layer.kernel * layer.input.channels)
    return np.ndarray(shape, padded.dtype, padded, strides=(image, row, column, row, value))


def _bands(patches: Floats) -> Iterator[slice]:
    height = patches.shape[1]
    rows = max(1, BAND_VALUES * height // patches.size)
    return (slice(start, start + rows) for start in range(0, height, rows))


def _matrix(patches: Floats) -> Floats:
    """One row for each patch."""
    copied = np.ascontiguousarray(_as_items(patches)).view(patches.dtype)
    return copied.reshape(-1, patches.shape[-2] * patches.shape[-1])


def _windows(maps: Floats, side: int) -> NDArray[np.void]:
    """A view of whole pixels, as [row in window, column in window, image and row, column]."""
    pixels = _as_items(maps).reshape(-1, side, maps.shape[2] // side, side)
    return pixels.transpose(1, 3, 0, 2)


def _as_items(array: NDArray[Any]) -> NDArray[np.void]:
    """Makes the last axis one opaque item, which NumPy copies far faster than a short run."""
    return array.view(f"V{array.shape[-1] * array.itemsize}")


def _each_place(side: int) -> Places:
    return np.arange(side**2, dtype=np.uint8).reshape(-1, 1, 1, 1, 1)
