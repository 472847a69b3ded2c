"""Wakes other processes at once, so that none has to poll quickly.

A ring is only a hint to read the database: it may be lost, so every listener also polls slowly.
"""

import errno
import os
import select
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from convforge_server.ids import new_id

PIPE_BYTES = 65536


class Listener:
    """Becomes readable, to `select` or an event loop, when its topic is rung."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def take(self) -> set[str]:
        """The messages so far. Waits if there is none."""
        # NVRTC leaves signals set to restart a read, which would keep SIGTERM from its handler.
        readable = select.poll()
        readable.register(self, select.POLLIN)
        readable.poll()
        return set(os.read(self._descriptor, PIPE_BYTES).decode().split())


class Bell(ABC):
    @abstractmethod
    def ring(self, topic: str, message: str) -> None:
        """Never waits or fails. `message` is one short word."""

    @abstractmethod
    def listen(self, topic: str) -> AbstractContextManager[Listener]: ...


class FolderBell(Bell):
    """The bell for one machine. Each listener owns a pipe named after its topic."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def ring(self, topic: str, message: str) -> None:
        for pipe in self._folder.glob(f"{topic}.*"):
            try:
                with os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as file:
                    file.write(f"{message}\n".encode())
            except OSError as error:
                if error.errno == errno.ENXIO:  # its listener was killed
                    pipe.unlink(missing_ok=True)

    @contextmanager
    def listen(self, topic: str) -> Iterator[Listener]:
        self._folder.mkdir(exist_ok=True)
        unnamed = self._folder / new_id()
        os.mkfifo(unnamed)
        # Holding both ends, a read never sees end-of-file.
        descriptor = os.open(unnamed, os.O_RDWR)
        # Named only once it is open, or a ring would clear it away.
        pipe = unnamed.rename(self._folder / f"{topic}.{unnamed.name}")
        try:
            yield Listener(descriptor)
        finally:
            pipe.unlink(missing_ok=True)
            os.close(descriptor)
