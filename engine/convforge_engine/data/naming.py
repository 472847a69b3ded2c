"""What the names of files, folders, columns and classes mean."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from convforge_engine.data.dataset import SplitName

_CLUTTER = re.compile(
    r"(^|/)(\.|~\$|(__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information|"
    r"Thumbs\.db|ehthumbs\.db|desktop\.ini|Icon\r)(/|$))|:Zone\.Identifier$",
    re.IGNORECASE,
)
_SPLITS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainset", "trainingset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "tests"), "test"),
}
_FILLERS = {"set", "data", "dataset", "images", "image", "imgs", "img", "split", "seg", "files"}


def clean_text(text: str) -> str:
    """One spelling of each accent, and nothing that UTF-8 cannot hold."""
    return unicodedata.normalize("NFC", text).encode(errors="replace").decode()


def clean_path(name: str) -> str:
    """One spelling, whichever system wrote it, and no way up or out."""
    parts = clean_text(name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.search(name))


def words(name: str) -> list[str]:
    """`trainImages_2` gives train, images and 2."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[xXyY])(?=train|val|test)", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


@lru_cache(4096)
def split_named(folder: str) -> SplitName | None:
    """The split of a folder named for nothing else: `Training Set`, but not `train station`."""
    rest = [word for word in words(folder) if word not in _FILLERS and not word.isdigit()]
    return _SPLITS.get(rest[0]) if len(rest) == 1 else None


def split_mentioned(path: str) -> SplitName | None:
    """The split in a name such as `mnist_test.csv`, or else in the nearest folder that has one."""
    for part in reversed(path.replace("t10k", "test").split("/")):
        if len(found := {_SPLITS[word] for word in words(part) if word in _SPLITS}) == 1:
            return found.pop()
    return None


def natural_order(name: str) -> tuple[float, list[str], str]:
    """Sorts 2 before 10, and ignores letter case."""
    number = float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else float("inf")
    return number, [part.zfill(20) if part.isdigit() else part for part in words(name)], name


def listed(names: Iterable[object], most: int = 5) -> str:
    """For a message: the first few of some names."""
    items = [str(name)[:80] for name in names]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
