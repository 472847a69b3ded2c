"""Convolution and pooling, forward and backward, on NHWC arrays of any float type.

Weights are [filters, kernel row, kernel column, input channel]. A convolution is a matrix product
with its input's patches, a band of rows at a time so that large images need little memory.
Gradients are summed over the images.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convforge_engine.network import Floats, Layer

Places = NDArray[np.uint8]  # where each maximum lay in its window, counted in row-major order

BAND_VALUES = 2**21  # in one band's patches


class Patches:
    """What the filters see of a layer's inputs, as matrices with a row for each output pixel."""

    def __init__(self, layer: Layer, inputs: Floats) -> None:
        padded = _padded(layer, inputs)
        image, row, column, value = padded.strides
        run = layer.kernel * layer.input.channels  # a filter's row lies in one run of memory
        shape = (len(padded), *layer.unpooled[:2], layer.kernel, run)
        self._view = np.ndarray(shape, padded.dtype, padded, 0, (image, row, column, row, value))
        self._bands = _bands(layer, len(padded))
        # Small enough to keep for the backward pass.
        self._whole = self._matrix(self._bands[0]) if len(self._bands) == 1 else None

    def __iter__(self) -> Iterator[tuple[slice, Floats]]:
        """Each band's output rows and its matrix."""
        for rows in self._bands:
            yield rows, self._matrix(rows) if self._whole is None else self._whole

    def _matrix(self, rows: slice) -> Floats:
        band = self._view[:, rows]
        copied = np.ascontiguousarray(_as_items(band)).view(band.dtype)
        return copied.reshape(-1, band.shape[-2] * band.shape[-1])


def convolve(layer: Layer, patches: Patches, weights: Floats) -> Floats:
    """The `layer.unpooled` map of each image, without the bias."""
    filters = weights.reshape(layer.filters, -1).T
    _, width, depth = layer.unpooled
    bands = [
        (matrix @ filters).reshape(-1, rows.stop - rows.start, width, depth)
        for rows, matrix in patches
    ]
    return bands[0] if len(bands) == 1 else np.concatenate(bands, axis=1)


def weight_gradient(layer: Layer, patches: Patches, gradient: Floats) -> Floats:
    """From the gradient of `convolve`'s result."""
    bands = (gradient[:, rows].reshape(-1, layer.filters).T @ matrix for rows, matrix in patches)
    return reduce(np.add, bands).reshape(layer.filters, layer.kernel, layer.kernel, -1)


def input_gradient(layer: Layer, weights: Floats, gradient: Floats) -> Floats:
    """From the gradient of `convolve`'s result."""
    if layer.dense:
        return (gradient[:, 0, 0] @ weights[:, 0, 0])[:, None, None]
    padded, inside = _canvas(layer, gradient)
    count, _, width, _ = gradient.shape
    taps = weights.transpose(1, 2, 0, 3)
    for rows in _bands(layer, count):
        shares = gradient[:, rows].reshape(-1, layer.filters) @ taps
        shares = shares.reshape(layer.kernel, layer.kernel, count, -1, width, taps.shape[-1])
        for y, x in product(range(layer.kernel), repeat=2):
            padded[:, rows.start + y : rows.stop + y, x : x + width] += shares[y, x]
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


def _bands(layer: Layer, images: int) -> list[slice]:
    height, width, _ = layer.unpooled
    rows = max(1, BAND_VALUES // (images * width * layer.fan_in))
    return [slice(start, min(start + rows, height)) for start in range(0, height, rows)]


def _windows(maps: Floats, side: int) -> NDArray[np.void]:
    """A view of whole pixels, as [row in window, column in window, image and row, column]."""
    pixels = _as_items(maps).reshape(-1, side, maps.shape[2] // side, side)
    return pixels.transpose(1, 3, 0, 2)


def _as_items(array: NDArray[Any]) -> NDArray[np.void]:
    """Makes the last axis one opaque item, which NumPy copies far faster than a short run."""
    return array.view(f"V{array.shape[-1] * array.itemsize}")


def _each_place(side: int) -> Places:
    return np.arange(side**2, dtype=np.uint8).reshape(-1, 1, 1, 1, 1)
