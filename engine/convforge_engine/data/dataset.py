"""A dataset in memory, and the facts about it that are known without loading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.randomness import shuffled

SplitName = Literal["train", "validation", "test"]


class Shape(NamedTuple):
    height: int
    width: int
    channels: int

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels


@dataclass(frozen=True)
class DatasetInfo:
    """Enough to choose a network and to check a spec."""

    image: Shape
    classes: tuple[str, ...]
    splits: Mapping[SplitName, int]


@dataclass(frozen=True, eq=False)
class Split:
    images: NDArray[np.uint8]  # [count, height, width, channels], contiguous
    labels: NDArray[np.int32]  # indexes into the dataset's classes

    def __len__(self) -> int:
        return len(self.labels)


class Normalisation(NamedTuple):
    """A network sees `(pixel - mean) / deviation`, by channel, with pixels from 0 to 255."""

    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Has a training split and at least one other. Immutable, so a device may keep a copy."""

    classes: tuple[str, ...]
    splits: Mapping[SplitName, Split]

    @property
    def info(self) -> DatasetInfo:
        sizes = {name: len(split) for name, split in self.splits.items()}
        return DatasetInfo(Shape(*self.splits["train"].images.shape[1:]), self.classes, sizes)

    @property
    def scored_split(self) -> SplitName:
        return "validation" if "validation" in self.splits else "test"

    @cached_property
    def normalisation(self) -> Normalisation:
        """From at most about four million training pixels, in images picked at random."""
        images = self.splits["train"].images
        count = min(len(images), 1 + 2**22 // images[0, ..., 0].size)
        # Not every nth: datasets have periods, such as MNIST's two alternating groups of writers.
        sample = images[shuffled(0, np.arange(count), len(images))]
        planes = np.moveaxis(sample, -1, 0).reshape(images.shape[-1], -1)
        shares = np.array([np.bincount(plane, minlength=256) / plane.size for plane in planes])
        levels = np.arange(256)
        mean = (shares * levels).sum(axis=1)
        deviation = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
        return Normalisation(mean.astype(np.float32), np.maximum(deviation, 1).astype(np.float32))
