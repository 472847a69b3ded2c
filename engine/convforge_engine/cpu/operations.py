"""Convolution and pooling, forward and backward, on arrays of any float type.

Inputs and pooled outputs are NHWC, and weights [filters, kernel row, kernel column, input channel].
An unpooled map is held as `Windows`, so that pooling compares whole planes. A convolution is a
matrix product with its input's patches, a band of rows at a time so that large images need little
memory. Gradients are summed over the images.
"""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convforge_engine.network import Floats, Layer

Places = NDArray[np.uint8]  # where each maximum lay in its window, counted in row-major order
Windows = Floats  # [place in the window, image, pooled row, pooled column, filter]

BAND_VALUES = 2**21  # in one band's patches

_EACH_PLACE = np.arange(256, dtype=np.uint8).reshape(-1, 1, 1, 1, 1)


class Patches:
    """What the filters see of a layer's inputs, as matrices with a row for each unpooled pixel."""

    def __init__(self, layer: Layer, inputs: Floats) -> None:
        padded, side = _padded(layer, inputs), layer.pool
        image, row, column, value = padded.strides
        run = layer.kernel * layer.input.channels  # a filter's row lies in one run of memory
        shape = (side, side, len(padded), *layer.output[:2], layer.kernel, run)
        strides = (row, column, image, side * row, side * column, row, value)
        self._view: Floats = np.ndarray(shape, padded.dtype, padded, strides=strides)
        self._fan_in = layer.fan_in
        self._bands = _bands(layer, len(padded))
        # Small enough to keep for the backward pass.
        self._whole = self._matrix(self._bands[0]) if len(self._bands) == 1 else None

    def __iter__(self) -> Iterator[tuple[slice, Floats]]:
        """Each band's pooled rows and its matrix."""
        for rows in self._bands:
            yield rows, self._matrix(rows) if self._whole is None else self._whole

    def _matrix(self, rows: slice) -> Floats:
        return _contiguous(self._view[:, :, :, rows]).reshape(-1, self._fan_in)


def convolve(layer: Layer, patches: Patches, weights: Floats) -> Windows:
    """Without the bias."""
    filters = weights.reshape(layer.filters, -1).T
    _, width, depth = layer.output
    bands = [
        (matrix @ filters).reshape(layer.pool**2, -1, rows.stop - rows.start, width, depth)
        for rows, matrix in patches
    ]
    return bands[0] if len(bands) == 1 else np.concatenate(bands, axis=2)


def weight_gradient(layer: Layer, patches: Patches, gradient: Windows) -> Floats:
    bands = (gradient[:, :, rows].reshape(-1, layer.filters).T @ matrix for rows, matrix in patches)
    return reduce(np.add, bands).reshape(layer.filters, layer.kernel, layer.kernel, -1)


def input_gradient(layer: Layer, weights: Floats, gradient: Windows) -> Floats:
    if layer.dense:
        return (gradient[0, :, 0, 0] @ weights[:, 0, 0])[:, None, None]
    padded, inside = _canvas(layer, gradient[0])
    taps = weights.transpose(1, 2, 0, 3)
    for rows in _bands(layer, len(padded)):
        maps = as_maps(gradient[:, :, rows])
        count, height, width, _ = maps.shape
        shares = maps.reshape(-1, layer.filters) @ taps
        shares = shares.reshape(layer.kernel, layer.kernel, count, height, width, -1)
        band = padded[:, rows.start * layer.pool :]
        for y, x in product(range(layer.kernel), repeat=2):
            seen = band[:, y : y + height, x : x + width]
            seen += shares[y, x]
    return inside


def max_pool(windows: Windows) -> tuple[Floats, Places]:
    """Each window's maximum and its place. A tie goes to the first place."""
    last = len(windows) - 1
    if not last:
        return windows[0], np.zeros(windows.shape[1:], np.uint8)
    pooled = windows.max(axis=0)
    # Many times faster than `argmax`, which is not vectorised across windows.
    ranks = (windows == pooled).view(np.uint8)
    ranks *= _EACH_PLACE[last::-1]
    return pooled, last - ranks.max(axis=0)


def unpool(gradient: Floats, places: Places, side: int) -> Windows:
    """Sends each pooled gradient to its maximum's place."""
    return gradient[None] if side == 1 else gradient * (places == _EACH_PLACE[: side**2])


def global_pool(mode: Literal["max", "average"] | None, maps: Floats) -> Floats:
    """As maps of one pixel; with no mode, the maps themselves."""
    if mode is None:
        return maps
    pooled: Floats = (np.max if mode == "max" else np.mean)(maps, (1, 2), keepdims=True)
    return pooled


def global_pool_gradient(
    mode: Literal["max", "average"] | None, maps: Floats, gradient: Floats
) -> Floats:
    """Of the maps. A tie for a maximum goes to the first pixel in row-major order."""
    if mode is None:
        return gradient.reshape(maps.shape)
    count, height, width, depth = maps.shape
    gradient = gradient.reshape(count, 1, depth)
    if mode == "average":
        return np.repeat(gradient / (height * width), height * width, 1).reshape(maps.shape)
    pixels = maps.reshape(count, -1, depth)
    spread = np.zeros_like(pixels)
    np.put_along_axis(spread, pixels.argmax(axis=1, keepdims=True), gradient, axis=1)
    return spread.reshape(maps.shape)


def as_maps(windows: Windows) -> Floats:
    """The same values in NHWC order."""
    places, count, height, width, depth = windows.shape
    side = math.isqrt(places)
    ordered = windows.reshape(side, side, count, height, width, depth).transpose(2, 3, 0, 4, 1, 5)
    return _contiguous(ordered).reshape(count, height * side, width * side, depth)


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
    height, width, _ = layer.output
    rows = max(1, BAND_VALUES // (images * width * layer.pool**2 * layer.fan_in))
    return [slice(start, min(start + rows, height)) for start in range(0, height, rows)]


def _contiguous(array: Floats) -> Floats:
    """Copies each run of the last axis as one opaque item, which is far faster for short runs."""
    if array.flags.c_contiguous:
        return array
    return array.view(f"V{array.shape[-1] * array.itemsize}").copy().view(array.dtype)
