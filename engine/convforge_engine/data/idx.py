"""The IDX format of MNIST: a type, the size of each axis, then the values."""

import math
import struct

import numpy as np
from numpy.typing import NDArray

from convforge_engine.errors import DatasetError

MAGIC = b"\0\0\x08"  # 8 is the code for unsigned bytes
MAX_AXES = 4


def read_idx(content: bytes, file_name: str) -> NDArray[np.uint8]:
    """A read-only view of an unpacked file's values."""
    axes = content[3] if len(content) > 3 else 0
    start = 4 + 4 * axes
    if not (content.startswith(MAGIC) and 1 <= axes <= MAX_AXES and len(content) >= start):
        raise DatasetError(f"{file_name} is not an IDX file of 8-bit images or labels.")
    shape = struct.unpack_from(f">{axes}I", content, 4)
    if not 0 < math.prod(shape) == len(content) - start:
        raise DatasetError(
            f"{file_name} is damaged: its header promises {math.prod(shape):,} values, "
            f"and it holds {len(content) - start:,}."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
