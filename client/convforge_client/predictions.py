"""Sends images to be classified, in batches."""

import mimetypes
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from convforge_client.connection import Connection
from convforge_client.errors import ConvforgeError
from convforge_client.folders import AnyPath, LocalFile, as_list, walk
from convforge_client.multipart import Multipart
from convforge_client.records import Prediction

BATCH_FILES = 256
BATCH_BYTES = 2**25


def predict(
    connection: Connection, route: str, paths: AnyPath | Iterable[AnyPath]
) -> Iterator[Prediction]:
    def classify(batch: list[LocalFile]) -> list[Prediction]:
        readable = [("image", file) for file in batch if not file.problem]
        answers = []
        if readable:
            body = Multipart(readable)
            options = {"headers": body.headers, "params": {"skip_unreadable": True}}
            reply = connection.json("POST", route, content=body.chunks(), patient=True, **options)
            answers = reply["data"][::-1]
        return [
            Prediction(file.path, None, None, file.problem)
            if file.problem
            else Prediction.from_json(answers.pop() | {"file": file.path})
            for file in batch
        ]

    batches = _batches(file for path in as_list(paths) for file in _images(path))
    with ThreadPoolExecutor(2) as pool:  # one batch is sent while the one before is classified
        previous = None
        for batch in batches:
            latest = pool.submit(classify, batch)
            yield from previous.result() if previous else ()
            previous = latest
        yield from previous.result() if previous else ()


def _images(path: str) -> list[LocalFile]:
    """A folder's files that are plainly something else, such as tables or films, are left out."""
    if not os.path.isdir(path):
        return list(walk(path))
    kinds = ((file, mimetypes.guess_type(os.path.basename(file.path))[0]) for file in walk(path))
    if images := [file for file, kind in kinds if not kind or kind.startswith("image/")]:
        return images
    raise ConvforgeError(f"There are no images in {path}.")


def _batches(files: Iterable[LocalFile]) -> Iterator[list[LocalFile]]:
    batch: list[LocalFile] = []
    size = 0
    for file in files:
        if batch and (len(batch) == BATCH_FILES or size + file.size > BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += file.size
    if batch:
        yield batch
