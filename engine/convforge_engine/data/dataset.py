"""A dataset in memory, and the facts about it that are known without loading it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convforge_engine.randomness import shuffled

SplitName = Literal["train", "validation", "test"]
Digests = NDArray[np.uint64]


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
    held_out: bool = False
    # Of the training split; empty where the classes are known to be about even.
    class_counts: tuple[int, ...] = field(default=(), compare=False)


def digests_of(images: NDArray[np.uint8]) -> Digests:
    """A number for each image that its copies share, whatever their names or file formats."""
    hashes = (hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
    return np.frombuffer(b"".join(hashes), "<u8")


@dataclass(frozen=True, eq=False)
class Split:
    images: NDArray[np.uint8]  # [count, height, width, channels], contiguous
    labels: NDArray[np.int32]  # indexes into the dataset's classes
    names: NDArray[Any] | None = None  # of the files or rows that the images came from
    known_digests: Digests | None = field(default=None, repr=False)
    known_groups: Digests | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return f"image {index}" if self.names is None else str(self.names[index])

    def images_at(self, indexes: Sequence[int]) -> NDArray[np.uint8]:
        return self.images.take(indexes, axis=0)

    @cached_property
    def digests(self) -> Digests:
        return digests_of(self.images) if self.known_digests is None else self.known_digests

    @property
    def groups(self) -> Digests:
        """Like digests, but also shared by copies that were resized or compressed again."""
        return self.digests if self.known_groups is None else self.known_groups

    @property
    def _all_names(self) -> NDArray[Any]:
        if self.names is not None:
            return self.names
        return np.array([self.name(index) for index in range(len(self))], object)

    def take(self, which: NDArray[Any]) -> "Split":
        """A copy of the images that a mask or a list of indexes picks."""
        return Split(*(column[which] for column in self._columns))

    def joined(self, other: "Split") -> "Split":
        return Split(*map(np.concatenate, zip(self._columns, other._columns, strict=True)))

    @property
    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.images, self.labels, self._all_names, self.digests, self.groups


class Normalisation(NamedTuple):
    """A network sees `(pixel - mean) / deviation`, by channel, with pixels from 0 to 255."""

    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Has a training split and at least one other. Immutable, so a device may keep a copy."""

    classes: tuple[str, ...]
    splits: Mapping[SplitName, Split]
    held_out: bool = False  # the validation split was drawn here, not given with the images

    @cached_property
    def info(self) -> DatasetInfo:
        sizes = {name: len(split) for name, split in self.splits.items()}
        image = Shape(*self.splits["train"].images.shape[1:])
        counts = np.bincount(self.splits["train"].labels, minlength=len(self.classes))
        return DatasetInfo(image, self.classes, sizes, self.held_out, tuple(counts.tolist()))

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
