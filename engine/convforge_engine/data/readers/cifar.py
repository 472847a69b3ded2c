"""CIFAR's binary batches: each record is one or two label bytes, then three 32 x 32 planes."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from convforge_engine.data.members import Member
from convforge_engine.data.naming import split_mentioned
from convforge_engine.data.readers.examples import ImageArray
from convforge_engine.data.upload import Upload, UploadError

PIXELS = 3 * 32 * 32
_NAME_FILES = {1: "batches.meta.txt", 2: "fine_label_names.txt"}  # by the count of label bytes


def images_of(records: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return records[:, -PIXELS:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def read_cifar(batches: list[Member], texts: list[Member], upload: Upload) -> list[ImageArray]:
    """CIFAR-100's records have a coarse label, then the fine one, which is used."""
    name_files = {text.base.lower(): text for text in texts}
    fitting = [n for n in _NAME_FILES if all(batch.size % (PIXELS + n) == 0 for batch in batches)]
    if not fitting or not all(batch.size for batch in batches):
        odd = [b for b in batches if not b.size or all(b.size % (PIXELS + n) for n in _NAME_FILES)]
        raise UploadError(
            f"{(odd or batches)[0].name} is cut short or is no CIFAR batch: all batches must hold "
            "whole records of 3,073 bytes (CIFAR-10) or of 3,074 (CIFAR-100)."
        )
    label_bytes = max(fitting, key=lambda n: _NAME_FILES[n] in name_files)
    name_file = name_files.get(_NAME_FILES[label_bytes])
    names = _names(name_file) if name_file else [str(number) for number in range(256)]
    found = []
    for batch in batches:
        shape = batch.size // (PIXELS + label_bytes), PIXELS + label_bytes
        upload.check_count(shape[0])
        records = partial(np.memmap, batch.path, np.uint8, "r", batch.offset, shape)
        numbers = records()[:, label_bytes - 1].tolist()
        if max(numbers) >= len(names):
            raise UploadError(
                f"{batch.name} has the label {max(numbers)}, but {_NAME_FILES[label_bytes]} names "
                f"only {len(names)} classes."
            )
        split = split_mentioned(batch.base) or "train"
        values = partial(lambda records: images_of(np.asarray(records())), records)
        found.append(
            ImageArray(batch.name, values, [names[n] for n in numbers], [split] * shape[0])
        )
    return found


def _names(file: Member) -> list[str]:
    lines = file.read(2**16).decode("utf-8-sig", errors="replace").splitlines()
    return [line.strip() for line in lines if line.strip()]
