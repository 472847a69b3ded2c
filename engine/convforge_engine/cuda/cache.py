"""Keeps tilings and compiled kernels in memory and, given a folder, between processes."""

import hashlib
import threading
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")

SOURCE_FOLDER = Path(__file__).parent
KEPT_IN_MEMORY = 1024
KEPT_ON_DISK = 5000


@cache
def _build_digest() -> bytes:
    """Any change to the rules or the kernels makes earlier entries unreachable."""
    paths = [*SOURCE_FOLDER.glob("*.py"), *SOURCE_FOLDER.glob("kernels/*.cu*")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).digest()


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: object = None


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._slot: Callable[[Hashable], _Slot] = lru_cache(KEPT_IN_MEMORY)(lambda _: _Slot())
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            entries = sorted(folder.glob("*.entry"), key=lambda path: path.stat().st_mtime)
            for path in entries[:-KEPT_ON_DISK]:
                path.unlink(missing_ok=True)

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        return self.in_memory(
            key, partial(self._stored, self._folder, key, make) if self._folder else make
        )

    def in_memory(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that ask for the same thing wait for the first of them to make it."""
        slot = self._slot(key)
        with slot.lock:
            if slot.value is None:
                slot.value = make()
            return cast(T, slot.value)

    @staticmethod
    def _stored(folder: Path, key: str, make: Callable[[], bytes]) -> bytes:
        path = folder / f"{hashlib.sha256(_build_digest() + key.encode()).hexdigest()}.entry"
        # An entry starts with its digest, so one that a crash cut short is made again.
        entry = path.read_bytes() if path.exists() else b""
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
        value = make()
        path.write_bytes(hashlib.sha256(value).digest() + value)
        return value
