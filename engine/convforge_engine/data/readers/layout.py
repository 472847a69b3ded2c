"""Finds the height, width and channels in an array of images."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.upload import UploadError

Values = Callable[[], NDArray[Any]]

CLEARLY_SMOOTHER = 0.9


def square_side(pixels: int) -> int | None:
    """The side of a square image, grey or colour, that has this many values."""
    sides = (math.isqrt(pixels // channels) for channels in (1, 3))
    return next((side for side in sides if side > 1 and pixels in (side**2, 3 * side**2)), None)


def as_images(name: str, values: Values) -> Values:
    """The same values as [count, height, width, channels]."""
    count, *shape = values().shape
    if len(shape) == 1:
        return _unflattened(name, values, shape[0])
    if len(shape) == 2:
        return lambda: values()[..., None]
    if len(shape) == 3:
        first, last = shape[0] in (1, 3, 4), shape[2] in (1, 2, 3, 4)
        if last and not first:
            return values
        if first and not last:
            return lambda: values().transpose(0, 2, 3, 1)
    raise UploadError(
        f"The channels of {name} cannot be told from its shape, {(count, *shape)}. Save it as "
        "[images, height, width] or [images, height, width, channels], with 1, 3 or 4 channels."
    )


def _unflattened(name: str, values: Values, pixels: int) -> Values:
    side = square_side(pixels)
    if side is None:
        raise UploadError(
            f"{name} has {pixels:,} values an image, which is no square of grey or colour pixels, "
            "so the height and width are unknown. Save the images as a .npz of shape "
            "[images, height, width]."
        )

    def by_pixel() -> NDArray[Any]:
        return values().reshape(-1, side, side, pixels // side**2)

    def by_plane() -> NDArray[Any]:
        return values().reshape(-1, 3, side, side).transpose(0, 2, 3, 1)

    if pixels == side**2:
        return by_pixel
    best, other = sorted((by_pixel, by_plane), key=_roughness)
    if _roughness(best) > CLEARLY_SMOOTHER * _roughness(other):
        raise UploadError(
            f"The colours in {name} could be in order of pixel or of plane. Save the images as a "
            ".npz of shape [images, height, width, 3]."
        )
    return best


def _roughness(images: Values) -> float:
    """Pictures are smooth; read in the wrong order, neighbours come from far apart."""
    values = images()
    wanted = 1 + 2**21 // values[0].size
    with np.errstate(all="ignore"):
        sample = values[:: 1 + len(values) // wanted].astype(np.float32)
        return float(sum(np.nansum(np.abs(np.diff(sample, axis=axis))) for axis in (1, 2)))
