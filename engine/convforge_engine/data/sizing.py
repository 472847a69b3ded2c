"""The rule that sets the size and channels of a dataset's images."""

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.images import ImageRule
from convforge_engine.data.limits import Limits
from convforge_engine.data.upload import LimitError

Size = tuple[int, int] | tuple[int, int, int]  # height, width and perhaps channels
Originals = NDArray[np.int32]  # a row an image: height, width, channels

LONGEST_SIDE = 128
LARGE_SET = 100_000  # images, above which the longest side is halved
STEP = 8  # a reduced side is a multiple of this, so that it pools evenly


def median_size(originals: Originals) -> tuple[int, int]:
    height, width = np.quantile(originals[:, :2], 0.5, axis=0, method="lower").tolist()
    return height, width


def choose_rule(originals: Originals, count: int, size: Size | None, limits: Limits) -> ImageRule:
    """The median size, reduced in proportion if it is large; colour if any image is."""
    if size is None:
        size = median_size(originals)
        longest = LONGEST_SIDE if count <= LARGE_SET else LONGEST_SIDE // 2
        if max(size) > longest:
            scale = longest / max(size)
            height, width = (min(side, STEP * max(1, round(side * scale / STEP))) for side in size)
            size = height, width
    channels = size[2] if len(size) == 3 else int(originals[:, 2].max())
    rule = ImageRule(size[0], size[1], channels)
    if (needed := count * rule.height * rule.width * rule.channels) > limits.decoded_bytes:
        raise LimitError(
            f"{count:,} images of {rule.width} x {rule.height} pixels take {needed / 1e6:,.0f} MB, "
            f"and the limit is {limits.decoded_bytes / 1e6:,.0f} MB. Give a smaller size."
        )
    return rule
