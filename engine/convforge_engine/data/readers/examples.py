"""What readers return: images with their labels and splits, not yet decoded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convforge_engine.data.dataset import SplitName
from convforge_engine.data.members import Member
from convforge_engine.data.naming import clean_text

_NO_LABEL = {"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "?"}


class ImageFile(NamedTuple):
    member: Member
    label: str
    split: SplitName


@dataclass(frozen=True)
class ImageArray:
    name: str
    # Maps [count, height, width, channels] afresh, so that pages once read do not stay in memory.
    values: Callable[[], NDArray[Any]]
    labels: list[str | None]  # None for a row that has no label
    splits: list[SplitName]


def label_text(value: object) -> str | None:
    """A cell or an array's item as a class name: 3.0 is 3, and a blank is no label."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = clean_text(text.strip())
    if value is None or text in _NO_LABEL:
        return None
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0+", text)) else text
