"""Stored files. Each is written whole, and only then is its key committed to the database."""

from contextlib import suppress
from pathlib import Path

from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem


class Files:
    def __init__(self, folder: Path) -> None:
        self._storage = DirFileSystem(str(folder), LocalFileSystem(auto_mkdir=True))

    def save_model(self, job_id: str, attempt: int, content: bytes) -> str:
        """Returns the key. Each attempt has its own, so a stale one overwrites nothing."""
        key = f"jobs/{job_id}/model-{attempt}.safetensors"
        self._storage.pipe_file(key, content)
        return key

    def read(self, key: str) -> bytes:
        return bytes(self._storage.cat_file(key))

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._storage.rm(key, recursive=True)

    def delete_job(self, job_id: str) -> None:
        self.delete(f"jobs/{job_id}")
