"""Small pictures of a dataset's images: samples of each class, and a model's mistakes."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convforge_engine.data.dataset import Dataset, Split, SplitName
from convforge_engine.report import Mistake
from convforge_server.arrays import Arrays
from convforge_server.records import Record

MAX_SIDE = 96
ANSWERS_KEPT = 16


class Sample(Record):
    file: str
    split: SplitName
    picture: str
    """A PNG data URL of what the engine sees, shrunk to 96 pixels a side if it is larger."""


class ClassSamples(Record):
    id: str
    """The class's name."""
    examples: int
    images: list[Sample]


class PicturedMistake(Mistake):
    picture: str | None
    """As for a dataset's samples. Null once you cannot see the dataset, or if the job drew its
    own split and several images have this name."""


class Pictures:
    """Keeps recent answers, as a key's arrays never change and may have to come from S3."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.samples = lru_cache(ANSWERS_KEPT)(self._samples)
        self.mistakes = lru_cache(ANSWERS_KEPT)(self._mistakes)

    def _samples(self, key: str, labels: range, count: int) -> list[ClassSamples]:
        dataset = self._arrays.load(key)
        return [_class_samples(dataset, label, count) for label in labels]

    def _mistakes(
        self, key: str, split: SplitName, mistakes: tuple[Mistake, ...], redrawn: bool
    ) -> list[str | None]:
        """`redrawn`: the job scored a split of its own, to which the mistakes' indexes refer."""
        dataset = self._arrays.load(key)
        if not redrawn:
            return [_picture(dataset.splits[split].images[each.index]) for each in mistakes]
        drawn = split == "validation" and (dataset.held_out or split not in dataset.splits)
        sources: set[SplitName] = {"train", split} if drawn else {split}
        splits = [dataset.splits[name] for name in sources & dataset.splits.keys()]
        return _by_name(splits, dataset.classes, mistakes)


def _class_samples(dataset: Dataset, label: int, count: int) -> ClassSamples:
    """Evenly spaced, since neighbours tend to be alike."""
    places = {name: np.flatnonzero(each.labels == label) for name, each in dataset.splits.items()}
    images: list[Sample] = []
    for name, indexes in places.items():
        split, wanted = dataset.splits[name], min(count - len(images), len(indexes))
        images += [
            Sample(file=split.name(index), split=name, picture=_picture(split.images[index]))
            for index in indexes[np.linspace(0, len(indexes) - 1, wanted, dtype=int)].tolist()
        ]
    examples = sum(map(len, places.values()))
    return ClassSamples(id=dataset.classes[label], examples=examples, images=images)


def _by_name(
    splits: Sequence[Split], classes: Sequence[str], mistakes: Sequence[Mistake]
) -> list[str | None]:
    """Drawing the split again would copy the dataset, and need a parent that may be gone."""
    names, found = {each.file for each in mistakes}, defaultdict(list)
    for split in splits:
        for index in range(len(split)):
            if (name := split.name(index)) in names:
                found[name, classes[split.labels[index]]].append(split.images[index])
    matches = (found[each.file, each.label] for each in mistakes)
    return [_picture(images[0]) if len(images) == 1 else None for images in matches]


def _picture(pixels: NDArray[np.uint8]) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
