"""Arrays of images and arrays of labels, from .npz, .npy and IDX files, paired by their names."""

import hashlib
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.dataset import SplitName
from convforge_engine.data.idx import HEADER_BYTES, idx_layout
from convforge_engine.data.members import Member
from convforge_engine.data.naming import listed, split_mentioned, words
from convforge_engine.data.readers.examples import ImageArray, label_text
from convforge_engine.data.readers.layout import as_images, square_side
from convforge_engine.data.upload import Upload, UploadError, reading

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "pixels", "features", "inputs"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "lbl", "lbls"}
_CLASS_WORDS = {"classes", "class", "categories", "names", "classnames"}
_FORMAT_WORDS = re.compile(r"idx\d|ubyte|\.npy$|arr_\d")


@dataclass(frozen=True)
class _Array:
    member: Member
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    order: Literal["C", "F"] = "C"

    @property
    def name(self) -> str:
        return self.member.name.removesuffix(".npy")

    @cached_property
    def split(self) -> SplitName:
        return split_mentioned(self.member.name) or "train"

    @cached_property
    def words(self) -> set[str]:
        """Of its own name or, for an array saved without one, of its file's."""
        parts = (words(_FORMAT_WORDS.sub("", part)) for part in self.member.name.split("/")[::-1])
        return set(next(filter(None, parts), []))

    @cached_property
    def digest(self) -> bytes:
        with self.member.open() as file:
            return hashlib.file_digest(file, "sha256").digest()

    @property
    def holds_images(self) -> bool:
        if self.dtype.kind not in "buif" or self.words & _LABEL_WORDS or len(self.shape) < 2:
            return False
        if len(self.shape) > 2 or (self.words & _IMAGE_WORDS and self.shape[1] > 1):
            return True
        return self.shape[1] >= 64 and square_side(self.shape[1]) is not None

    def values(self) -> NDArray[Any]:
        if self.dtype.hasobject:
            raise UploadError(
                f"{self.name} holds pickled Python objects, which are not safe to load. Save it as "
                "an array of numbers, or of text with .astype(str)."
            )
        path, offset = self.member.path, self.member.offset + self.start
        values = np.asarray(np.memmap(path, self.dtype, "r", offset, self.shape, self.order))
        if self.dtype.kind == "U":
            with reading(self.name, "text"):  # NumPy does not check its characters
                values.astype(self.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
        return values


def read_arrays(npy: list[Member], idx: list[Member], upload: Upload) -> list[ImageArray]:
    arrays = [*map(_open_npy, npy), *map(_open_idx, idx)]
    arrays = [array for array in arrays if array.shape and 0 not in array.shape]
    images = [array for array in arrays if array.holds_images]
    if not images:
        for array in arrays:
            array.values()  # refuses pickled images
        raise UploadError(
            f"There is no array of images among {listed(member.name for member in npy + idx)}. "
            "One needs the shape [images, height, width] or [images, height, width, channels]."
        )
    if any(array.words & _IMAGE_WORDS for array in images):  # the others are masks, means and such
        images = [array for array in images if array.words & _IMAGE_WORDS]
    others = [array for array in arrays if len(array.shape) <= 2 and not array.holds_images]
    images.sort(key=lambda array: len(array.shape) == 2)
    found: list[ImageArray] = []
    owners: dict[_Array, _Array] = {}
    for at, array in enumerate(images):
        upload.check_count(array.shape[0])
        if any(_same(array, earlier) for earlier in images[:at]):
            continue  # both packed and unpacked, as a download leaves them
        if labels := _labels_of(array, others):
            if (owner := owners.setdefault(labels, array)) is not array:
                if len(array.shape) == 2 < len(owner.shape):
                    continue  # the same images, flattened
                raise UploadError(
                    f"{labels.name} could label {owner.name} or {array.name}. "
                    "Give each array of images its own labels, or leave one out."
                )
            values = as_images(array.name, array.values)
            splits = [array.split] * array.shape[0]
            found.append(ImageArray(array.name, values, _texts(labels, others), splits))
        elif array.split == "train" or len(images) == 1:
            raise UploadError(
                f"The images in {array.name} have no labels. Add an array named y or labels, or "
                "the IDX file of labels, with one for each image."
            )
        else:
            upload.skip_unlabelled(array.name)
    return found


def _open_npy(member: Member) -> _Array:
    with reading(member.name, "a NumPy array"), member.open() as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
        if not dtype.hasobject and (
            min((*shape, dtype.itemsize - 1)) < 0
            or math.prod(shape) * dtype.itemsize != member.size - file.tell()
        ):
            raise ValueError("its length does not fit its header")
        return _Array(member, dtype, shape, file.tell(), "F" if fortran else "C")


def _open_idx(member: Member) -> _Array:
    try:
        return _Array(member, *idx_layout(member.read(HEADER_BYTES), member.size))
    except ValueError as error:
        raise UploadError(f"{member.name} {error}.") from error


def _same(first: _Array, second: _Array) -> bool:
    alike = (first.split, first.shape) == (second.split, second.shape)
    return alike and first.digest == second.digest


def _labels_of(images: _Array, others: list[_Array]) -> _Array | None:
    def rank(labels: _Array) -> tuple[bool, ...]:
        return (
            bool(labels.words & _LABEL_WORDS),
            labels.words - _LABEL_WORDS == images.words - _IMAGE_WORDS,
            labels.member.folders == images.member.folders,
            labels.shape[0] == images.shape[0],
            not labels.words & {"coarse", "names", "ids", "id", "index", "paths", "filenames"},
        )

    candidates = [
        array
        for array in others
        if array.split == images.split and not _names_classes(array, images.shape[0])
    ]
    if not candidates:
        return None
    best, *rest = sorted(candidates, key=rank, reverse=True)
    if rivals := [other for other in rest if rank(other) == rank(best) and not _same(other, best)]:
        raise UploadError(
            f"The labels of {images.name} could be {best.name} or {rivals[0].name}. "
            "Keep one, or name it labels."
        )
    if images.shape[0] not in (best.shape[0], math.prod(best.shape)):
        raise UploadError(
            f"{images.name} has {images.shape[0]:,} images, but {best.name} has "
            f"{best.shape[0]:,} labels. There must be one label for each image."
        )
    return best


def _names_classes(array: _Array, examples: int) -> bool:
    return bool(array.words & _CLASS_WORDS) and array.shape[0] != examples


def _texts(labels: _Array, others: list[_Array]) -> list[str | None]:
    values = labels.values()
    if values.dtype.kind not in "buifSU":
        raise UploadError(f"The labels in {labels.name} must be whole numbers or text.")
    items = _from_one_hot(labels.name, values) if values.squeeze().ndim == 2 else values.ravel()
    with reading(labels.name, "labels"):
        texts = [label_text(item) for item in items.tolist()]
        names = [
            array.values().ravel().tolist()
            for array in others
            if _names_classes(array, len(items)) and array.dtype.kind in "SU"
        ]
    if names and all(each == names[0] for each in names):
        by_number = {str(at): label_text(name) for at, name in enumerate(names[0])} | {"-1": None}
        if set(texts) - {None} <= by_number.keys():
            return [by_number.get(text or "") for text in texts]
    return texts


def _from_one_hot(name: str, values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind in "SU" or ((marks := (values > 0.5).sum(axis=1)) > 1).any():
        raise UploadError(
            f"{name} has {values.shape[1]:,} labels for each image and is not one-hot. "
            "An image can have only one label."
        )
    return np.where(marks, values.argmax(axis=1), np.nan)
