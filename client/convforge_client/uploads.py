"""Sends files to become a dataset, and waits while the server decodes them."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from convforge_client.connection import Connection, item_path
from convforge_client.errors import ConvforgeError, UploadFailedError
from convforge_client.folders import AnyPath, LocalFile, as_list, walk
from convforge_client.multipart import Multipart
from convforge_client.records import Dataset, Json, Skipped, UploadProgress

OnProgress = Callable[[UploadProgress], None]
POLL_SECONDS = (0.01, 0.2)  # the first pause, and the longest
MAX_NAME = 200


def upload(
    connection: Connection,
    paths: AnyPath | Iterable[AnyPath],
    name: str | None,
    size: int | str | None,
    on_progress: OnProgress,
) -> Dataset:
    given = [os.path.abspath(path) for path in as_list(paths)]
    limits = connection.json("GET", "/limits")
    found = _find(given, limits, on_progress)
    files = [(sent_as, file) for sent_as, file in found if not file.problem]
    if not files:
        reason = (
            f"{found[0][1].path}: {found[0][1].problem}" if found else "hidden ones are ignored"
        )
        raise ConvforgeError(f"There are no files to upload ({reason}).")
    body = Multipart(files, {"name": name or _default_name(given), "size": size})
    _check(body.size, limits["upload_bytes"], "bytes")
    chunks = body.chunks(lambda sent: on_progress(UploadProgress("sending", sent, body.size)))
    data = connection.json("POST", "/datasets", content=chunks, headers=body.headers, patient=True)
    dataset = _wait(connection, data, on_progress)
    unsent = [Skipped(sent_as, file.problem) for sent_as, file in found if file.problem]
    return replace(dataset, skipped=unsent + dataset.skipped)


def _find(given: list[str], limits: Json, on_progress: OnProgress) -> list[tuple[str, LocalFile]]:
    """Each file after its path from the deepest folder that holds everything given."""
    if not given:
        return []
    base = os.path.commonpath(given)
    start = len(os.path.join(base if os.path.isdir(base) else os.path.dirname(base), ""))
    found, total = {}, 0
    for path in given:
        for file in walk(path):
            found[file.path[start:].replace(os.sep, "/")] = file
            total += file.size
            _check(len(found), limits["files"], "files")
            _check(total, limits["upload_bytes"], "bytes")
            if len(found) % 1000 == 0:
                on_progress(UploadProgress("listing", len(found), None))
    return list(found.items())


def _check(amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        message = f"The server takes {limit:,} {unit} at most in an upload, and this has more."
        raise UploadFailedError(message, "upload_too_large")


def _default_name(given: list[str]) -> str:
    common = os.path.commonpath(given)
    name = os.path.basename(common)
    return (name if os.path.isdir(common) else name.partition(".")[0])[:MAX_NAME]


def _wait(connection: Connection, data: Json, on_progress: OnProgress) -> Dataset:
    pause, longest = POLL_SECONDS
    while data["status"] == "processing":
        on_progress(UploadProgress.from_json(data["progress"]))
        time.sleep(pause)
        pause = min(pause * 1.3, longest)
        data = connection.json_within(item_path("datasets", data["id"]))
    if error := data["error"]:
        raise UploadFailedError(f"Cannot use {data['name']}: {error['message']}", error["code"])
    return Dataset.from_json(data)
