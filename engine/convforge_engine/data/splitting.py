"""Sorts an upload's images into splits, and finds those that are in more than one."""

from typing import get_args

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import SplitName
from convforge_engine.data.decoding import Decoded
from convforge_engine.data.holdout import choose_held_out
from convforge_engine.data.naming import listed
from convforge_engine.data.stored import Duplicate
from convforge_engine.data.upload import Upload, UploadError

Rows = NDArray[np.intp]

MAX_DUPLICATES = 1000  # named in a summary


def split_rows(
    decoded: Decoded, classes: list[str], labels: NDArray[np.int32], upload: Upload
) -> tuple[dict[SplitName, Rows], bool]:
    """The rows of each split, and whether the validation split was drawn here."""
    _note_conflicts(decoded, labels, upload)
    given = np.array(decoded.splits, object)
    splits = {name: np.flatnonzero(given == name) for name in get_args(SplitName)}
    splits = {name: rows for name, rows in splits.items() if len(rows)}
    if len(splits) == 1:  # whatever it is called
        held = choose_held_out(labels, decoded.groups)
        if not held.any():
            raise UploadError(
                "No class has two different images, so none can be held out to score the model. "
                "Add images, or check that the labels are classes rather than names."
            )
        return {"train": np.flatnonzero(~held), "validation": np.flatnonzero(held)}, True
    if "train" not in splits:
        raise UploadError("There are validation and test images, but none to train on. Add train.")
    trained = set(labels[splits["train"]].tolist())
    untrained = [name for at, name in enumerate(classes) if at not in trained]
    for name, rows in splits.items():
        if trained.isdisjoint(labels[rows].tolist()):
            raise UploadError(
                f"The {name} split has none of the training classes: it has {listed(untrained)}. "
                "Use the same class names in every split."
            )
    if untrained:
        upload.notes.append(f"No model can learn {listed(untrained)}: none is in the train split.")
    return splits, False


def _note_conflicts(decoded: Decoded, labels: NDArray[np.int32], upload: Upload) -> None:
    _, firsts, groups = np.unique(decoded.digests, return_index=True, return_inverse=True)
    if len(rows := np.flatnonzero(labels != labels[firsts[groups]])):
        first, second = decoded.names[firsts[groups[rows[0]]]], decoded.names[rows[0]]
        upload.notes.append(
            f"Copies of one image have different labels, as {first} and {second} do "
            f"({len(rows):,} in all)."
        )


def find_duplicates(decoded: Decoded, splits: dict[SplitName, Rows]) -> tuple[list[Duplicate], int]:
    """The first few images that are also in an earlier split, and the count of all of them."""
    rows = np.concatenate(list(splits.values()))
    names = list(splits)
    places = np.repeat(np.arange(len(splits)), [len(part) for part in splits.values()])
    _, firsts, groups = np.unique(decoded.groups[rows], return_index=True, return_inverse=True)
    earliest = firsts[groups]
    copies = np.flatnonzero(places != places[earliest])
    duplicates = [
        Duplicate(
            file=decoded.names[rows[copy]],
            split=names[places[copy]],
            copy_of=decoded.names[rows[earliest[copy]]],
            copy_split=names[places[earliest[copy]]],
        )
        for copy in copies[:MAX_DUPLICATES]
    ]
    return duplicates, len(copies)
