"""Keeps tilings and compiled kernels in memory and, given a folder, between processes."""

import hashlib
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path

SOURCE_FOLDER = Path(__file__).parent
KEPT_IN_MEMORY = 512
KEPT_ON_DISK = 5000


@cache
def _build_digest() -> bytes:
    """Any change to the rules or the kernels makes earlier entries unreachable."""
    paths = [*SOURCE_FOLDER.glob("*.py"), *SOURCE_FOLDER.glob("kernels/*.cu*")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).digest()


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._slot: Callable[[str], list[bytes]] = lru_cache(KEPT_IN_MEMORY)(lambda _: [])
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            entries = sorted(folder.glob("*.entry"), key=lambda path: path.stat().st_mtime)
            for path in entries[:-KEPT_ON_DISK]:
                path.unlink(missing_ok=True)

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        slot = self._slot(key)
        if not slot:
            slot.append(self._stored(self._folder, key, make) if self._folder else make())
        return slot[0]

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
