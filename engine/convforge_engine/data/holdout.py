"""Sets images aside for scoring, so that none of them was trained on."""

import hashlib
import threading
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import Dataset, Digests, Split, SplitName
from convforge_engine.errors import InvalidSpecError

WANTED = 1000  # images that give a steady score
KEPT = 2  # variants of a dataset that stay in memory, and so on a GPU

_variants: WeakKeyDictionary[Dataset, dict[object, Dataset | None]] = WeakKeyDictionary()
_variants_lock = threading.Lock()  # jobs on one GPU share a dataset


def default_fraction(examples: int) -> float:
    """A tenth of a large set, rising to a fifth of a small one."""
    return round(min(max(WANTED / examples, 0.1), 0.2), 2)


def choose_held_out(
    labels: NDArray[np.int32],
    groups: Digests,
    fraction: float | None = None,
    seen: Digests | None = None,
) -> NDArray[np.bool_]:
    """Marks the same share of each class, by content alone: neither order nor a seed matters.

    A group goes together, and none in `seen` is marked. Every class keeps an image in training, and
    has one marked if it has two different ones.
    """
    fraction = fraction or default_fraction(len(labels))
    by_label = np.argsort(labels, kind="stable")
    distinct, firsts, places = np.unique(groups[by_label], return_index=True, return_inverse=True)
    classes = labels[by_label][firsts]  # copies that disagree count under their first class
    barred = np.isin(distinct, seen) if seen is not None else np.zeros(len(distinct), bool)
    order = np.lexsort((barred, classes))  # within a class by digest, which is as good as random
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    sizes = np.bincount(classes)
    free = np.bincount(classes[~barred], minlength=len(sizes))
    # New images are there to be learnt from: at most half of them are taken.
    most = np.where(free < sizes, (free + 1) // 2, sizes - 1)
    quotas = np.minimum(np.maximum(np.rint(sizes * fraction), 1), most)
    held = np.empty(len(labels), bool)
    held[by_label] = (ranks < quotas[classes])[places]
    return held


def hold_out(
    whole: Split, fraction: float | None = None, seen: Digests | None = None
) -> dict[SplitName, Split]:
    held = choose_held_out(whole.labels, whole.groups, fraction, whole.groups[_among(whole, seen)])
    if not held.any():
        return {"train": whole}
    return {"train": whole.take(~held), "validation": whole.take(held)}


def for_scoring(
    dataset: Dataset, validation_fraction: float | None = None, seen: Digests | None = None
) -> Dataset:
    """The dataset as a job uses it. The same arguments give the same arrays, not new copies.

    A fraction draws a validation split, unless one came with the images. Images whose digests are
    in `seen`, having been trained on before, are left out of every split but the training one.
    """
    if validation_fraction is None and seen is None:
        return dataset
    key = validation_fraction, None if seen is None else hashlib.sha256(seen.tobytes()).digest()
    with _variants_lock:
        variants = _variants.setdefault(dataset, {})
        if key not in variants:
            if len(variants) == KEPT:
                del variants[next(iter(variants))]
            variants[key] = _variant(dataset, validation_fraction, seen)
        return variants[key] or dataset


def _variant(dataset: Dataset, fraction: float | None, seen: Digests | None) -> Dataset | None:
    """None where nothing changes, since a cached dataset must not refer to itself."""
    splits = dict(dataset.splits)
    held_out = dataset.held_out
    if held_out and (fraction or _among(splits["validation"], seen).any()):
        whole = splits["train"].joined(splits.pop("validation"))
        splits |= hold_out(whole, fraction, seen)
    elif "validation" in splits and _among(splits["validation"], seen).all():
        del splits["validation"]
    if fraction and not held_out and "validation" not in splits:
        splits |= hold_out(splits["train"], fraction, seen)
        held_out = True
    for name in [name for name in splits if name != "train"]:
        if (known := _among(splits[name], seen)).all():
            del splits[name]
        elif known.any():
            splits[name] = splits[name].take(~known)
    if len(splits) == 1 or (fraction and "validation" not in splits):
        if seen is None:
            message = "No class has two different images, so none can be held out. Add images."
            raise InvalidSpecError("validation_fraction", message)
        raise InvalidSpecError(
            "dataset",
            "The earlier job trained on every image that this one could be scored on. Add images "
            "that it has not seen, or start from new weights.",
        )
    return None if splits == dataset.splits else Dataset(dataset.classes, splits, held_out)


def _among(split: Split, seen: Digests | None) -> NDArray[np.bool_]:
    """The images in `seen`, and their copies."""
    if seen is None:
        return np.zeros(len(split), bool)
    return np.isin(split.groups, split.groups[np.isin(split.digests, seen)])
