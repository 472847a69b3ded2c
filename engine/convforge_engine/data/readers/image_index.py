"""Finds the image that a cell of a labels table names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from convforge_engine.data.dataset import SplitName
from convforge_engine.data.kinds import is_image_suffix
from convforge_engine.data.members import Member
from convforge_engine.data.naming import clean_path, split_named
from convforge_engine.data.upload import UploadError


class ImageIndex:
    """Finds the images that a cell may mean, with or without folders, suffix or leading zeros."""

    def __init__(self, images: list[Member]) -> None:
        self._by_end: dict[str, list[Member]] = defaultdict(list)
        for image in images:
            for key in self._keys(image.name):
                self._by_end[key].append(image)
        examples = {image.folders: image for image in images}
        self._folders = {folders[-1].casefold() for folders in examples if folders}
        self._splits = {folder_split(image.name) for image in examples.values()}

    def find(self, cell: str, split: SplitName | None = None) -> list[Member]:
        """Where the cell's folder or split is in the upload, no namesake elsewhere stands in."""
        keys = self._keys(path := clean_path(cell.strip()))
        folder = keys[0].rpartition("/")[0]
        images = self._by_end.get(keys[0] if folder in self._folders else keys[-1], [])
        split = folder_split(path) or split
        if split and split in self._splits:
            images = [image for image in images if folder_split(image.name) in (split, None)]
        return images

    @staticmethod
    def _keys(name: str) -> list[str]:
        *folders, base = name.casefold().rsplit("/", 2)
        stem = re.sub(r"^0*(\d+)(\.0)?$", r"\1", without_suffix(base))
        return [f"{folders[-1]}/{stem}", stem] if folders else [stem]


def without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and is_image_suffix(suffix.lower()) else name


def folder_split(path: str) -> SplitName | None:
    return next(filter(None, map(split_named, path.split("/")[-2::-1])), None)


def choose_image(
    table: Member, cell: str, images: list[Member], split: SplitName | None
) -> Member | None:
    """Of several matches: the closest in spelling, then in the row's split, then by the table."""
    if len(images) < 2:
        return images[0] if images else None
    wanted = clean_path(cell).split("/")

    def rank(image: Member) -> tuple[int, ...]:
        return (
            _shared(wanted[-2::-1], image.folders[::-1]),
            split is not None and folder_split(image.name) == split,
            _shared(table.folders, image.folders),
            wanted[-1] in (image.base, without_suffix(image.base)),
            wanted[-1].casefold() == image.base.casefold(),
            image.folders == (*table.folders, *wanted[:-1]),
        )

    first, second, *_ = sorted(images, key=rank, reverse=True)
    if rank(first) == rank(second):
        raise UploadError(
            f"{cell!r} in {table.name} could be {first.name} or {second.name}. "
            "Give each file's folder and suffix in the table."
        )
    return first


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many parts two paths start with in common."""
    pairs = zip(first, second, strict=False)
    return len(list(takewhile(lambda pair: pair[0].casefold() == pair[1].casefold(), pairs)))
