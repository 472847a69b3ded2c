"""Cuts the trained parameters into tasks for the blocks of kernels/update.cu."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.cuda.geometry import divide_up

UPDATE_THREADS = 256
UPDATE_BLOCKS = 5  # that one multiprocessor holds
MAX_ROWS = 32  # of threads in a block; narrower rows would read part of a cache line


class Segment(NamedTuple):
    """Parameters that lie together and follow one rule. Positions and lengths count floats."""

    first: int
    length: int
    first_partial: int
    partial_stride: int = 0
    partials: int = 1
    muon: bool = False
    biases: bool = False


def update_tasks(segments: Sequence[Segment], multiprocessors: int) -> NDArray[np.int32]:
    """A row for each block, laid out as `Task`."""
    # Few partials a thread spread the loads best, if all the blocks can still run at once.
    for partials_a_thread in (2, 4, 8):
        tasks = np.concatenate([_tasks(segment, partials_a_thread) for segment in segments])
        if len(tasks) <= UPDATE_BLOCKS * multiprocessors:
            break
    return tasks


def _tasks(segment: Segment, partials_a_thread: int) -> NDArray[np.int32]:
    wanted = divide_up(segment.partials, partials_a_thread)
    width = UPDATE_THREADS // min(MAX_ROWS, 1 << (wanted - 1).bit_length())
    firsts = np.arange(0, segment.length // 4, width)
    columns = (
        segment.first // 4 + firsts,
        np.diff(firsts, append=segment.length // 4),
        segment.first_partial // 4 + firsts,
        segment.partial_stride // 4,
        segment.partials,
        width.bit_length() - 1,
        segment.muon,
        segment.biases,
    )
    return np.column_stack(np.broadcast_arrays(*columns)).astype(np.int32)
