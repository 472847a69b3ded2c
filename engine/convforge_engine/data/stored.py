"""A dataset on disk: a summary, and for each split its images, labels, hashes and names."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from convforge_engine.data.dataset import Dataset, DatasetInfo, Digests, Shape, Split, SplitName
from convforge_engine.data.upload import Skipped
from convforge_engine.errors import DatasetError

VERSION = 1
SUMMARY = "dataset.json"


class Duplicate(BaseModel):
    """An image that is also in an earlier split."""

    file: str
    split: SplitName
    copy_of: str
    copy_split: SplitName


class Summary(BaseModel):
    version: int = VERSION
    digest: str  # of the pixels, labels, names and splits
    classes: list[str]
    class_counts: dict[str, int]
    train_counts: list[int]  # by class
    examples: int
    splits: dict[SplitName, int]
    held_out: bool
    height: int
    width: int
    channels: int
    original_height: int  # the median
    original_width: int
    resized: int
    skipped: list[Skipped]
    duplicates: list[Duplicate]  # the first of `duplicate_count`
    duplicate_count: int
    notes: list[str]

    @property
    def info(self) -> DatasetInfo:
        image = Shape(self.height, self.width, self.channels)
        counts = tuple(self.train_counts)
        return DatasetInfo(image, tuple(self.classes), self.splits, self.held_out, counts)


def write_split(
    folder: Path,
    split: SplitName,
    image: Shape,
    pixels: Iterable[bytes],
    labels: NDArray[np.int32],
    digests: Digests,
    groups: Digests,
    names: list[str],
) -> None:
    """Takes the pixels in pieces, so that they are never all in memory."""
    with (folder / f"{split}.images.npy").open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(labels), *image)}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(pixels)
    np.save(folder / f"{split}.labels.npy", labels)
    np.save(folder / f"{split}.digests.npy", digests)
    np.save(folder / f"{split}.groups.npy", groups)
    (folder / f"{split}.names.json").write_text(json.dumps(names))


def write_summary(folder: Path, summary: Summary) -> None:
    (folder / SUMMARY).write_bytes(summary.model_dump_json().encode())


def load(folder: Path) -> Dataset:
    """The images are mapped, not read: they take memory only as they are used."""
    with explaining_damage():
        info = info_in((folder / SUMMARY).read_bytes())
        splits = {name: _load_split(folder, name) for name in info.splits}
    return Dataset(info.classes, splits, info.held_out)


def info_in(summary: bytes) -> DatasetInfo:
    fields = json.loads(summary)
    if fields["version"] != VERSION:
        raise DatasetError(
            f"This dataset is stored in format {fields['version']}, and this version of "
            f"convforge reads format {VERSION}. Upgrade convforge, or upload it again."
        )
    return Summary.model_validate(fields).info


@contextmanager
def explaining_damage() -> Iterator[None]:
    """Any other `OSError` may pass, and is no reason to delete a dataset."""
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, EOFError) as error:
        raise DatasetError(
            "This dataset's stored files are missing or damaged. Delete it and upload it again."
        ) from error


def _load_split(folder: Path, split: SplitName) -> Split:
    return Split(
        np.asarray(np.load(folder / f"{split}.images.npy", mmap_mode="r")),
        np.load(folder / f"{split}.labels.npy"),
        np.array(json.loads((folder / f"{split}.names.json").read_bytes()), object),
        np.load(folder / f"{split}.digests.npy"),
        np.load(folder / f"{split}.groups.npy"),
    )
