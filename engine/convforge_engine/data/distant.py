"""A stored dataset that is read a little at a time, for when a few of its images are wanted."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data import stored
from convforge_engine.data.dataset import Shape, SplitName

HEADER_BYTES = 256  # more than that of any array of images


class Source(NamedTuple):
    """Reads the dataset's files, by name."""

    whole: Callable[[str], bytes]
    spans: Callable[[str, Sequence[range]], list[bytes]]


@dataclass(frozen=True)
class DistantSplit:
    """Answers as a `Split` does, and fetches nothing until it is asked."""

    source: Source
    split: SplitName
    image: Shape

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        with stored.explaining_damage():
            return np.asarray(np.load(io.BytesIO(self.source.whole(f"{self.split}.labels.npy"))))

    def name(self, index: int) -> str:
        return self._names[index]

    def images_at(self, indexes: Sequence[int]) -> NDArray[np.uint8]:
        with stored.explaining_damage():
            starts = [self._first_pixel + index * self.image.size for index in indexes]
            pixels = self._read_images([range(at, at + self.image.size) for at in starts])
            return np.frombuffer(pixels, np.uint8).reshape(len(indexes), *self.image)

    @cached_property
    def _names(self) -> list[str]:
        with stored.explaining_damage():
            return list(json.loads(self.source.whole(f"{self.split}.names.json")))

    @cached_property
    def _first_pixel(self) -> int:
        header = io.BytesIO(self._read_images([range(HEADER_BYTES)]))
        np.lib.format.read_magic(header)
        np.lib.format.read_array_header_1_0(header)
        return header.tell()

    def _read_images(self, spans: Sequence[range]) -> bytes:
        return b"".join(self.source.spans(f"{self.split}.images.npy", spans))


class DistantDataset(NamedTuple):
    classes: tuple[str, ...]
    splits: Mapping[SplitName, DistantSplit]
    held_out: bool


def open_distant(source: Source) -> DistantDataset:
    with stored.explaining_damage():
        info = stored.info_in(source.whole(stored.SUMMARY))
    splits = {name: DistantSplit(source, name, info.image) for name in info.splits}
    return DistantDataset(info.classes, splits, info.held_out)
