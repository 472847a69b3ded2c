"""Turns an upload's labels into its classes, and refuses those that cannot be learnt."""

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.naming import listed, natural_order
from convforge_engine.data.upload import LimitError, Upload, UploadError


def check_labels(labels: Counter[str], upload: Upload) -> None:
    if not labels:
        raise upload.nothing_usable()
    if len(labels) == 1:
        raise UploadError(
            f"Every usable image has the class {listed(labels)}. A classifier needs at least two "
            "classes: a folder for each, or a table with a column named label. "
            f"{upload.account()}".strip()
        )
    if len(labels) > upload.limits.classes:
        raise LimitError(
            f"There are {len(labels):,} different labels, such as {listed(labels, 3)}. "
            f"The limit is {upload.limits.classes:,} classes."
        )
    fractions = [label for label in labels if re.fullmatch(r"-?\d+[.,]\d+(e-?\d+)?", label)]
    if 2 * len(fractions) > labels.total():
        raise UploadError(
            f"The labels, such as {listed(fractions, 3)}, are measurements rather than classes. "
            "Use whole numbers or names."
        )


def number_classes(labels: list[str], upload: Upload) -> tuple[list[str], NDArray[np.int32]]:
    """The classes in natural order, and each label's place among them."""
    counts = Counter(labels)
    spellings: dict[str, str] = {}
    names = {
        label: spellings.setdefault(_folded(label), label)
        for label in sorted(counts, key=lambda label: (-counts[label], label))
    }
    if merged := [f"{label} as {name}" for label, name in names.items() if label != name]:
        upload.notes.append(
            f"Labels that differ only in letter case were joined: {listed(merged)}."
        )
    check_labels(counts := Counter(map(names.__getitem__, labels)), upload)
    if lone := [name for name, count in counts.items() if count == 1]:
        upload.notes.append(f"These classes have only one image, and may be typos: {listed(lone)}.")
    classes = sorted(spellings.values(), key=natural_order)
    places = {name: at for at, name in enumerate(classes)}
    return classes, np.array([places[names[label]] for label in labels], np.int32)


def _folded(label: str) -> str:
    """Cat is cat, but in a set of letters A is not a."""
    return re.sub(r"[^\W\d_]{3,}", lambda word: word[0].casefold(), label)
