"""Turns arrays of any number type into 8-bit images, a block at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import digests_of
from convforge_engine.data.decoding import Decoded
from convforge_engine.data.images import MAX_PIXELS
from convforge_engine.data.readers.examples import ImageArray
from convforge_engine.data.sizing import Size, choose_rule
from convforge_engine.data.upload import LimitError, Upload, UploadError

BLOCK_VALUES = 2**21
SLACK = 0.02  # of the range, by which a resampled float image may overshoot it


def convert_arrays(
    arrays: list[ImageArray], size: Size | None, path: Path, upload: Upload
) -> Decoded:
    upload.check_count(sum(len(array.labels) for array in arrays))
    usable, ranges = {}, []
    for at, array in enumerate(arrays):
        if not any(array.labels):
            upload.skip_unlabelled(array.name)
            continue
        rows, levels = _inspect(array, upload)
        if rows.any():
            usable[at] = rows
            ranges.append(levels)
    if not usable:
        raise upload.nothing_usable()
    shapes = [arrays[at].values().shape for at in usable]
    originals = np.repeat(
        np.array([(h, w, 3 if depth > 2 else 1) for _, h, w, depth in shapes], np.int32),
        [rows.sum() for rows in usable.values()],
        axis=0,
    )
    rule = choose_rule(originals, len(originals), size, upload.limits)
    shape = rule.height, rule.width, rule.channels
    names: list[str] = []
    labels, splits, digests = [], [], []
    with path.open("wb") as scratch:
        for (at, rows), levels in zip(usable.items(), ranges, strict=True):
            array = arrays[at]
            for start, block in _blocks(array, int(np.prod(shape))):
                images = _eight_bits(block[rows[start : start + len(block)]], *levels)
                if images.shape[1:] != shape:
                    images = np.array([rule.fit(image) for image in images], np.uint8)
                scratch.write(images.tobytes())
                digests.append(digests_of(images))
                upload.progress("decoding", len(names) + start, len(originals))
            for row in np.flatnonzero(rows).tolist():
                # A lone file's name is left out, so that renaming it gives the same dataset.
                names.append(f"{array.name} row {row + 1}" if len(arrays) > 1 else f"row {row + 1}")
                labels.append(array.labels[row] or "")
                splits.append(array.splits[row])
    joined = np.concatenate(digests)
    return Decoded(path, rule, names, labels, splits, joined, joined, originals)


def _blocks(array: ImageArray, least_values: int = 1) -> Iterator[tuple[int, NDArray[Any]]]:
    step = 1 + BLOCK_VALUES // max(array.values()[0].size, least_values)
    for start in range(0, len(array.labels), step):
        yield start, array.values()[start : start + step]


def _inspect(array: ImageArray, upload: Upload) -> tuple[NDArray[np.bool_], tuple[int, int]]:
    """Which rows can be used, and the values that stand for black and white."""
    _, height, width, _ = array.values().shape
    if height * width > MAX_PIXELS:
        raise LimitError(
            f"The images in {array.name} are over the limit of {MAX_PIXELS // 10**6} megapixels."
        )
    lows, highs = [], []
    for start, block in _blocks(array):
        lows.append(block.min(axis=(1, 2, 3)))
        highs.append(block.max(axis=(1, 2, 3)))
        upload.progress("measuring", start, len(array.labels))
    low, high = np.concatenate(lows), np.concatenate(highs)
    whole = np.isfinite(low) & np.isfinite(high)
    rows = whole & np.array([label is not None for label in array.labels])
    for row in np.flatnonzero(~rows).tolist():
        reason = "it has no label" if whole[row] else "its pixels are not all there, or not numbers"
        upload.skip(f"{array.name} row {row + 1}", reason)
    if not rows.any():
        return rows, (0, 255)
    least, most = float(low[rows].min()), float(high[rows].max())
    ranges = [(0, 1), (-1, 1), (0, 255)]
    if low.dtype == np.uint16 or np.median(high[rows]) > 1000:  # not for one mistyped cell
        ranges.append((0, 65535))
    slack = SLACK * most if least % 1 or most % 1 else 0
    for black, white in ranges:
        if black - slack <= least and most <= white + slack:
            return rows, (black, white)
    worst = np.flatnonzero(rows & ((low == least) if least < 0 else (high == most)))[0]
    raise UploadError(
        f"The pixels in {array.name} run from {least:g} to {most:g} (see row {worst + 1}), so "
        "black and white are unknown. Save them from 0 to 255 or 0 to 1, not standardised."
    )


def _eight_bits(values: NDArray[Any], black: int, white: int) -> NDArray[np.uint8]:
    if values.dtype == np.uint8 and white == 255:
        return values
    scaled = (values.astype(np.float32) - black) * np.float32(255 / (white - black))
    return np.asarray(np.rint(scaled).clip(0, 255), np.uint8)
