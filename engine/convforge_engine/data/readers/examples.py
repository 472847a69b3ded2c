"""What readers return: images with their labels and splits, not yet decoded."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from convforge_engine.data.dataset import SplitName
from convforge_engine.data.members import Member
from convforge_engine.data.naming import clean_text

_NO_LABEL = re.compile(r"|nan|NaN|-?inf|NA|#?N/A|n/a|null|NULL|\?|#[A-Z/0]+[!?]")
_DECIMAL = re.compile(r"-?\d{1,15}([.,]0+|([.,]\d+)?[eE]\+0\d)")  # as 3.0, or NumPy's 3.000e+00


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
    if value is None or _NO_LABEL.fullmatch(text):
        return None
    if _DECIMAL.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text
