"""The files of an upload. Each is a run of bytes somewhere on disk; its name is never a path."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from convforge_engine.data.upload import LimitError, Upload

CHUNK_BYTES = 2**20


class Member(NamedTuple):
    name: str  # with its folders, joined by slashes
    path: Path
    offset: int
    size: int

    @property
    def folders(self) -> tuple[str, ...]:
        return tuple(self.name.split("/")[:-1])

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        _, dot, suffix = self.base.rpartition(".")
        return suffix.lower() if dot else ""

    def read(self, limit: int | None = None) -> bytes:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return os.pread(descriptor, min(self.size, limit or self.size), self.offset)
        finally:
            os.close(descriptor)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Window(self), 2**16)


class _Window(io.RawIOBase):
    def __init__(self, member: Member) -> None:
        self._member = member
        self._file = member.path.open("rb", buffering=0)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._member.size)[whence] + offset
        if position < 0:
            raise OSError("it points to before its own start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        left = max(0, self._member.size - self._position)
        self._file.seek(self._member.offset + self._position)
        count = self._file.readinto(memoryview(buffer)[:left])
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class Spool:
    """One scratch file for everything that has to be unpacked, within the limit on that."""

    def __init__(self, path: Path, upload: Upload, uploaded_bytes: int) -> None:
        self._path = path
        self._file = path.open("wb", buffering=0)
        self._end = 0
        self._limit = upload.limits.unpacked_limit(uploaded_bytes)

    def reserve(self, name: str, size: int) -> Member:
        self.check_room(size)
        self._end += size
        return Member(name, self._path, self._end - size, size)

    def check_room(self, size: int) -> None:
        if self._end + size > self._limit:
            raise LimitError(
                f"The upload unpacks to more than {self._limit / 1e6:,.0f} MB, the limit for an "
                "upload of its size. Upload a part of it, or pack it less tightly."
            )

    def fill(self, member: Member, chunks: Iterable[bytes]) -> None:
        """Threads may fill different members at once."""
        offset = member.offset
        for chunk in chunks:
            while chunk:
                written = os.pwrite(self._file.fileno(), chunk, offset)
                offset, chunk = offset + written, chunk[written:]
        if offset != member.offset + member.size:
            raise EOFError("its length is not the one stated")

    def add(self, name: str, chunks: Iterable[bytes]) -> Member:
        start = self._end
        for chunk in chunks:
            self.fill(self.reserve(name, len(chunk)), [chunk])
        return Member(name, self._path, start, self._end - start)

    def close(self) -> None:
        self._file.close()
