"""Images in a folder for each class, perhaps within a folder for each split."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from convforge_engine.data.dataset import SplitName
from convforge_engine.data.members import Member
from convforge_engine.data.naming import listed, split_mentioned, split_named, words
from convforge_engine.data.readers.examples import ImageFile
from convforge_engine.data.upload import UploadError

Folder = tuple[str, ...]
Tree = dict[Folder, Folder]  # each folder that holds images, and the part not yet explained

_SHARD = re.compile(r"(.*[ _-])?(part|shard|batch|chunk)[ _-]?\d+", re.IGNORECASE)
_UNLABELLED = {"pred", "predict", "prediction", "unlabeled", "unlabelled", "inference"}
_NO_CLASSES = (
    "The images have no classes. Put them in a folder for each class, such as {0}cat/ and "
    "{0}dog/, or add a table with a column of file names and a column named label."
)


def read_folders(images: list[Member]) -> list[ImageFile]:
    """Leaves out the images that lie in no class's folder."""
    tree = _unwrapped({folder: folder for folder in {image.folders for image in images}})
    splits = _splits(tree)
    places: dict[Folder, tuple[str, SplitName]] = {}
    for split in sorted(splits, key=lambda split: split != "train"):
        known = {label.casefold() for label, _ in places.values()}
        classes = _classes(splits[split], known)
        if (
            known
            and len(names := set(classes.values())) == 1
            and names.pop().casefold() not in known
        ):
            continue  # such as test/unknown/
        if not places and not classes:
            raise UploadError(_NO_CLASSES.format("train/" if len(splits) > 1 else ""))
        places |= {folder: (label, split) for folder, label in classes.items()}
    return [ImageFile(image, *place) for image in images if (place := places.get(image.folders))]


def _tops(tree: Tree) -> set[str]:
    return {rest[0] for rest in tree.values() if rest}


def _inside(tree: Tree, top: str) -> Tree:
    return {folder: rest[1:] for folder, rest in tree.items() if rest[:1] == (top,)}


def _unwrapped(tree: Tree, classes: Collection[str] = ()) -> Tree:
    """Steps into a lone folder that holds further folders, and merges numbered shards."""
    while tops := _tops(tree):
        inner = {folder: rest[1:] for folder, rest in tree.items() if rest}
        wraps = len(tops) == 1 or all(map(_SHARD.fullmatch, tops))
        if not wraps or not _tops(inner) or min(tops).casefold() in classes:
            break
        tree = inner
    return tree


def _splits(tree: Tree) -> dict[SplitName, Tree]:
    tops = _tops(tree)
    named = {top: split for top in tops if (split := _split_of(top, tree))}
    others = {top for top in tops - named.keys() if not _UNLABELLED & set(words(top))}
    splits: dict[SplitName, Tree] = defaultdict(dict)
    kinds = set(named.values())
    if (kinds and not others) or {"train"} < kinds:
        for top, split in named.items():
            inner = _inside(tree, top)
            splits[split] |= _unwrapped(inner) if split == "train" else inner
    elif tree and all(len(rest) > 1 and split_named(rest[1]) for rest in tree.values()):
        for folder, rest in tree.items():  # cat/train/, cat/test/
            splits[split_named(rest[1]) or "train"][folder] = rest[:1]
    else:
        for top in named:
            if len(_tops(inner := _inside(tree, top))) > 1 and all(inner.values()):
                raise UploadError(
                    f"The folder {top} looks like a split, but {listed(sorted(others))} beside it "
                    "could be a class or a split. Name splits train, validation and test, and "
                    "leave other folders out."
                )
        splits["train"] = tree
    return splits


def _split_of(top: str, tree: Tree) -> SplitName | None:
    """`birds_train` is a split if it holds folders; `toy_train` full of images is a class."""
    mentioned = split_mentioned(top)
    return split_named(top) or (mentioned if mentioned and _tops(_inside(tree, top)) else None)


def _classes(tree: Tree, known: Collection[str]) -> dict[Folder, str]:
    tree = {folder: rest for folder, rest in _unwrapped(tree, known).items() if rest}
    if all(len(rest) > 1 for rest in tree.values()):
        inner = Counter(name for _, name in {rest[:2] for rest in tree.values()})
        if len(shared := sorted(name for name, count in inner.items() if count > 1)) > 1:
            raise UploadError(
                f"The classes could be the folders {listed(sorted(_tops(tree)))}, or the folders "
                f"{listed(shared)} that recur inside them. Keep one level of class folders, or "
                "add a table with a column of file names and a column named label."
            )
    return {folder: rest[0].strip() or rest[0] for folder, rest in tree.items()}
