"""The IDX format of MNIST: a type, the size of each axis, then the values."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convforge_engine.errors import DatasetError

MAX_AXES = 4
HEADER_BYTES = 4 + 4 * MAX_AXES  # at most
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_layout(head: bytes, file_size: int) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """The values' type, shape and offset. An error's message follows the file's name."""
    axes = head[3] if len(head) > 3 else 0
    start = 4 + 4 * axes
    if not (
        1 <= axes <= MAX_AXES and len(head) >= start and head[:2] == b"\0\0" and head[2] in _TYPES
    ):
        raise ValueError("is not an IDX file of images or labels")
    dtype, shape = np.dtype(_TYPES[head[2]]), struct.unpack_from(f">{axes}I", head, 4)
    if not 0 < math.prod(shape) * dtype.itemsize == file_size - start:
        raise ValueError(
            f"is damaged: its header promises {math.prod(shape):,} values, "
            f"and it holds {(file_size - start) // dtype.itemsize:,}"
        )
    return dtype, shape, start


def read_idx(content: bytes, file_name: str) -> NDArray[Any]:
    """A read-only view of an unpacked file's values."""
    try:
        dtype, shape, start = idx_layout(content[:HEADER_BYTES], len(content))
    except ValueError as error:
        raise DatasetError(f"{file_name} {error}.") from error
    return np.frombuffer(content, dtype, offset=start).reshape(shape)
