"""From the files of an upload to a stored dataset."""

import hashlib
import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from convforge_engine.data import stored
from convforge_engine.data.archives import unpack
from convforge_engine.data.classes import check_labels, number_classes
from convforge_engine.data.converting import convert_arrays
from convforge_engine.data.dataset import Shape
from convforge_engine.data.decoding import Decoded, decode_files
from convforge_engine.data.limits import MAX_SIZE, Limits
from convforge_engine.data.members import Member, Spool
from convforge_engine.data.readers.choice import read
from convforge_engine.data.sizing import Size, median_size
from convforge_engine.data.splitting import Rows, find_duplicates, split_rows
from convforge_engine.data.stored import Summary
from convforge_engine.data.upload import Interrupted, LimitError, Progress, Upload, UploadError


def ingest(
    files: Iterable[tuple[str, Path, int, int]],
    folder: Path,
    *,
    size: int | Size | None = None,
    limits: Limits = Limits(),  # noqa: B008 - frozen
    progress: Callable[[Progress], None] = lambda _: None,
) -> Summary:
    """Fills `folder`, which must be new or empty, and removes it on any failure.

    Each file is a `Member` or a tuple of its fields. A `Shape` as the size sets the channels too.
    An error raised by `progress` stops the work and passes through.
    Large uploads are decoded in spawned processes, so a script needs its `__main__` guard.
    """
    size = (size, size) if isinstance(size, int) else size
    if size and not 1 <= min(size[:2]) <= max(size[:2]) <= MAX_SIZE:
        raise UploadError(f"The size must be from 1 to {MAX_SIZE} pixels.")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    upload = Upload(limits, progress)
    members = [Member(*file) for file in files]
    try:
        with TemporaryDirectory(dir=folder) as scratch:
            return _store(_decode(members, size, Path(scratch), upload), folder, upload)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, Interrupted) and error.__cause__:
            raise error.__cause__ from None
        raise


def _decode(files: list[Member], size: Size | None, scratch: Path, upload: Upload) -> Decoded:
    uploaded = sum(file.size for file in files)
    if uploaded > upload.limits.upload_bytes:
        raise LimitError(
            f"The upload is over the limit of {upload.limits.upload_bytes / 1e6:,.0f} MB. "
            "Upload a part of it, or smaller images."
        )
    with closing(Spool(scratch / "unpacked", upload, uploaded)) as spool:
        images, arrays = read(unpack(files, spool, upload), spool, upload)
    if arrays:
        decoded = convert_arrays(arrays, size, scratch / "pixels", upload)
    else:
        check_labels(Counter(image.label for image in images), upload)  # before the slow part
        decoded = decode_files(images, size, scratch / "pixels", upload)
    (scratch / "unpacked").unlink()
    return decoded


def _store(decoded: Decoded, folder: Path, upload: Upload) -> Summary:
    classes, labels = number_classes(decoded.labels, upload)
    splits, held_out = split_rows(decoded, classes, labels, upload)
    image = Shape(decoded.rule.height, decoded.rule.width, decoded.rule.channels)
    content = hashlib.sha256(json.dumps([stored.VERSION, image, classes, held_out]).encode())
    done = itertools.count(1)

    def pixels(rows: Rows) -> Iterator[bytes]:
        with decoded.path.open("rb", buffering=0) as file:
            for row in rows.tolist():
                content.update(piece := os.pread(file.fileno(), image.size, row * image.size))
                upload.progress("storing", next(done), len(labels))
                yield piece

    for split, rows in splits.items():
        names = [decoded.names[row] for row in rows.tolist()]
        content.update(json.dumps([split, names, labels[rows].tolist()]).encode())
        hashes = decoded.digests[rows], decoded.groups[rows]
        content.update(hashes[1].tobytes())
        stored.write_split(folder, split, image, pixels(rows), labels[rows], *hashes, names)
    duplicates, duplicate_count = find_duplicates(decoded, splits)
    original_height, original_width = median_size(decoded.originals)
    summary = Summary(
        digest=content.hexdigest(),
        classes=classes,
        class_counts=dict(zip(classes, np.bincount(labels).tolist(), strict=True)),
        train_counts=np.bincount(labels[splits["train"]], minlength=len(classes)).tolist(),
        examples=len(labels),
        splits={split: len(rows) for split, rows in splits.items()},
        held_out=held_out,
        **image._asdict(),
        original_height=original_height,
        original_width=original_width,
        resized=int((decoded.originals[:, :2] != image[:2]).any(axis=1).sum()),
        skipped=sorted(upload.skipped, key=lambda skipped: skipped.file),
        duplicates=duplicates,
        duplicate_count=duplicate_count,
        notes=upload.notes,
    )
    stored.write_summary(folder, summary)
    return summary
