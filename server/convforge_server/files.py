"""Stored files, in a folder or in S3. Each is whole and durable before a row points to it.

A key is a relative path. Whatever goes wrong is raised as an `OSError`.
"""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from convforge_server.ids import new_id
from convforge_server.scratch import Scratch

S3_SCHEME = "s3://"


class Files(ABC):
    location: str

    @abstractmethod
    def create(self) -> None:
        """Makes the folder or the bucket."""

    @abstractmethod
    def write(self, key: str, content: bytes) -> None:
        """Stores all of it, or nothing."""

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def read_spans(self, key: str, spans: Sequence[range]) -> list[bytes]:
        """Only these bytes of it. A span that runs past its end comes short."""

    @abstractmethod
    def move_in(self, folder: Path, key: str) -> None:
        """Stores a folder's files under a new key, and may take the folder away."""

    @abstractmethod
    def on_disk(self, key: str) -> AbstractContextManager[Path]:
        """A stored folder, to read. What is opened or mapped inside the block stays good after."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def keys(self, folder: str) -> set[str]:
        """Of the files and folders directly in it."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """A file or a folder, which need not exist."""


def open_files(location: str, scratch: Scratch) -> Files:
    return _Bucket(location, scratch) if location.startswith(S3_SCHEME) else _Folder(location)


class _Folder(Files):
    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location)

    def create(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        _sync(self._root.parent)

    def write(self, key: str, content: bytes) -> None:
        path = self._place(key)
        partial = path.with_name(f"{path.name}.{new_id()}.partial")
        try:
            partial.write_bytes(content)
            _sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        self._sync_parents(key)

    def read(self, key: str) -> bytes:
        return (self._root / key).read_bytes()

    def read_spans(self, key: str, spans: Sequence[range]) -> list[bytes]:
        with (self._root / key).open("rb") as file:
            return [os.pread(file.fileno(), len(span), span.start) for span in spans]

    def move_in(self, folder: Path, key: str) -> None:
        shutil.move(folder, stored := self._place(key), copy_function=shutil.copyfile)
        for path in (*stored.iterdir(), stored):
            _sync(path)
        self._sync_parents(key)

    def on_disk(self, key: str) -> AbstractContextManager[Path]:
        return nullcontext(self._root / key)

    def exists(self, key: str) -> bool:
        return (self._root / key).exists()

    def keys(self, folder: str) -> set[str]:
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            return {f"{folder}/{entry.name}" for entry in entries}
        return set()

    def delete(self, key: str) -> None:
        if (path := self._root / key).is_dir():
            shutil.rmtree(path, ignore_errors=True)  # another process may be removing it too
        else:
            path.unlink(missing_ok=True)

    def _place(self, key: str) -> Path:
        """Never makes the root: if that has gone, a shared folder is no longer mounted."""
        for folder in reversed(Path(key).parents[:-1]):
            (self._root / folder).mkdir(exist_ok=True)
        return self._root / key

    def _sync_parents(self, key: str) -> None:
        """A new name is durable only once the folder that holds it is, and that may be new too."""
        for folder in Path(key).parents:
            _sync(self._root / folder)


class _Bucket(Files):
    def __init__(self, location: str, scratch: Scratch) -> None:
        import fsspec

        self.location = location
        self._root = location.removeprefix(S3_SCHEME).strip("/")
        self._scratch = scratch
        self._filesystem = fsspec.filesystem(
            "s3",
            skip_instance_cache=True,
            use_listings_cache=False,  # other machines write too
            max_concurrency=2,  # each part of a large file takes 50 MB of memory
            config_kwargs={"retries": {"mode": "standard", "max_attempts": 2}},
        )

    def create(self) -> None:
        with self._s3() as s3:
            s3.makedirs(self._root, exist_ok=True)

    def write(self, key: str, content: bytes) -> None:
        with self._s3() as s3:
            s3.pipe_file(f"{self._root}/{key}", content)

    def read(self, key: str) -> bytes:
        with self._s3() as s3:
            return bytes(s3.cat_file(f"{self._root}/{key}"))

    def read_spans(self, key: str, spans: Sequence[range]) -> list[bytes]:
        starts, stops = [span.start for span in spans], [span.stop for span in spans]
        with self._s3() as s3:
            pieces = s3.cat_ranges([f"{self._root}/{key}"] * len(spans), starts, stops)
            for piece in pieces:
                if isinstance(piece, Exception):  # it returns them
                    raise piece
            return list(pieces)

    def move_in(self, folder: Path, key: str) -> None:
        with self._s3() as s3:
            for path in folder.iterdir():
                s3.put_file(str(path), f"{self._root}/{key}/{path.name}")

    @contextmanager
    def on_disk(self, key: str) -> Iterator[Path]:
        with self._scratch.folder() as folder:
            with self._s3() as s3:
                for stored in s3.find(f"{self._root}/{key}"):
                    s3.get_file(stored, str(folder / Path(stored).name))
            yield folder

    def exists(self, key: str) -> bool:
        with self._s3() as s3:
            return bool(s3.find(f"{self._root}/{key}"))

    def keys(self, folder: str) -> set[str]:
        with suppress(FileNotFoundError), self._s3() as s3:
            listed = s3.ls(f"{self._root}/{folder}")
            return {path.removeprefix(f"{self._root}/").rstrip("/") for path in listed} - {folder}
        return set()

    def delete(self, key: str) -> None:
        with self._s3() as s3:
            for stored in s3.find(f"{self._root}/{key}"):
                s3.rm_file(stored)

    @contextmanager
    def _s3(self) -> Iterator[Any]:
        from aiohttp import ClientError as TransferError
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield self._filesystem
        except (BotoCoreError, ClientError, TransferError) as error:
            raise OSError(str(error)) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
