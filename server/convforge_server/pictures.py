"""Small pictures of a dataset's images: samples of each class, and a model's mistakes."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convforge_engine.data.dataset import Dataset, Split, SplitName
from convforge_engine.data.distant import DistantDataset, DistantSplit
from convforge_engine.records import Record
from convforge_engine.report import Mistake, SplitReport

MAX_SIDE = 96
MAX_PICTURES = 1024  # in one answer, which may then take 40 MB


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


def class_samples(dataset: Dataset | DistantDataset, label: int, count: int) -> ClassSamples:
    """Evenly spaced, since neighbours tend to be alike."""
    places = {name: np.flatnonzero(each.labels == label) for name, each in dataset.splits.items()}
    images: list[Sample] = []
    for name, indexes in places.items():
        split, wanted = dataset.splits[name], min(count - len(images), len(indexes))
        picked = indexes[np.linspace(0, len(indexes) - 1, wanted, dtype=int)].tolist()
        images += [
            Sample(file=split.name(index), split=name, picture=picture)
            for index, picture in zip(picked, _pictures(split, picked), strict=True)
        ]
    examples = sum(map(len, places.values()))
    return ClassSamples(id=dataset.classes[label], examples=examples, images=images)


def mistake_pictures(
    dataset: Dataset | DistantDataset, scored: SplitReport, *, redrawn: bool
) -> Sequence[str | None]:
    """`redrawn`: the job scored a split of its own, to which the mistakes' indexes refer.

    They are then found by name. Drawing the split again would copy the dataset, and need a parent
    that may be gone.
    """
    split, mistakes = scored.split, scored.mistakes
    if not redrawn:
        return _pictures(dataset.splits[split], [each.index for each in mistakes])
    drawn = split == "validation" and (dataset.held_out or split not in dataset.splits)
    sources: set[SplitName] = {"train", split} if drawn else {split}
    files, found = {each.file for each in mistakes}, defaultdict(list)
    for source in (dataset.splits[name] for name in sources & dataset.splits.keys()):
        for index, label in enumerate(source.labels):
            if (file := source.name(index)) in files:
                found[file, dataset.classes[label]].append((source, [index]))
    matches = (found[each.file, each.label] for each in mistakes)
    return [_pictures(*places[0])[0] if len(places) == 1 else None for places in matches]


def _pictures(split: Split | DistantSplit, indexes: Sequence[int]) -> list[str]:
    return [*map(_picture, split.images_at(indexes))] if indexes else []


def _picture(pixels: NDArray[np.uint8]) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
