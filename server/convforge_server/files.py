"""Stored files. Each is whole and on the disk before its key is committed to the database."""

import os
from contextlib import suppress
from pathlib import Path

from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._storage = DirFileSystem(str(folder), LocalFileSystem(auto_mkdir=True))

    def save_model(self, job_id: str, attempt: int, content: bytes) -> str:
        """Returns the key. Each attempt has its own, so a stale one overwrites nothing."""
        key = f"jobs/{job_id}/model-{attempt}.safetensors"
        self._storage.pipe_file(key, content)
        _sync(self.path(key))
        self._sync_parents(key)
        return key

    def move_in(self, folder: Path, key: str) -> None:
        """Takes over a folder that `sync_folder` has been given, unless `key` is already stored."""
        if not self.exists(key):
            self.path(key).parent.mkdir(parents=True, exist_ok=True)
            folder.rename(self.path(key))
        self._sync_parents(key)

    def move_out(self, key: str, destination: Path) -> None:
        """Quick whatever the size, unlike `delete`."""
        self.path(key).rename(destination)

    def path(self, key: str) -> Path:
        return self._folder / key

    def exists(self, key: str) -> bool:
        return bool(self._storage.exists(key))

    def keys(self, folder: str) -> set[str]:
        return set(self._storage.ls(folder, detail=False)) if self.exists(folder) else set()

    def read(self, key: str) -> bytes:
        return bytes(self._storage.cat_file(key))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._storage.rm(key, recursive=True)

    def delete_job(self, job_id: str) -> None:
        self.delete(f"jobs/{job_id}")

    def _sync_parents(self, key: str) -> None:
        """A new name is durable only once the folder that holds it is, and that may be new too."""
        for folder in Path(self._folder.name, key).parents:
            _sync(self._folder.parent / folder)


def sync_folder(folder: Path) -> None:
    """Waits until everything in it is on the disk."""
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
