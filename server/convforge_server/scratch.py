"""Folders for work under way. Each is locked by its process, so that a killed one's are known."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convforge_server.ids import new_id


class Scratch:
    def __init__(self, root: Path) -> None:
        self._root = root

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """An empty folder, removed on leaving or else by the next `sweep`."""
        self._root.mkdir(exist_ok=True)
        folder = self._root / new_id()
        with _locked(self._root, fcntl.LOCK_SH):  # no sweep sees it before it is locked
            folder.mkdir()
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)

    def sweep(self) -> None:
        """Removes the folders of processes that have gone."""
        self._root.mkdir(exist_ok=True)
        with _locked(self._root, fcntl.LOCK_EX):
            folders = list(self._root.iterdir())
        for folder in folders:
            with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
