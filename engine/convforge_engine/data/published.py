"""Files that others publish: found in a folder or downloaded once, known by content."""

import gzip
import hashlib
import io
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from convforge_engine.errors import DatasetError

TIMEOUT_SECONDS = 20  # of silence
MAX_BYTES = 2**27  # unpacked; well above any of these files


@dataclass(frozen=True)
class PublishedFile:
    dataset: str
    name: str  # a mirror adds `.gz` unless it is there already
    sha256: str  # of the file of that name: unpacked, where copies are packed in different ways
    mirrors: tuple[str, ...]

    def read(self, search_dir: Path | None, cache_dir: Path) -> bytes:
        """The content: from `search_dir`, else the cache, else a mirror."""
        for name in (self.name, f"{self.name}.gz"):
            if search_dir and (path := search_dir / self.dataset / name).exists():
                return self._read_given(path)
        cached = cache_dir / self.dataset / self.name
        try:
            if cached.exists() and self._matches(content := cached.read_bytes()):
                return content
            content = self._download()
            _write_whole(cached, content)
        except OSError as error:
            raise DatasetError(
                f"Could not keep {self.dataset} in {cached.parent}: {error.strerror}. "
                "Check that folder's permissions and free space."
            ) from error
        return content

    def _read_given(self, path: Path) -> bytes:
        try:
            return self._unpack(path.read_bytes())
        except (OSError, ValueError) as error:
            raise DatasetError(
                f"Cannot use {path}: {error}. Replace it, or remove it to have it downloaded."
            ) from error

    def _download(self) -> bytes:
        import httpx

        failures = []
        for mirror in self.mirrors:
            url = f"{mirror}/{self.name.removesuffix('.gz')}.gz"
            try:
                response = httpx.get(url, timeout=TIMEOUT_SECONDS, follow_redirects=True)
                if response.is_error:
                    raise ValueError(f"HTTP status {response.status_code}")
                return self._unpack(response.content)
            except (httpx.HTTPError, ValueError) as error:
                failures.append(f"{url}: {error}")
        raise DatasetError(
            f"Could not download {self.dataset} ({'; '.join(failures)}). Check the server's "
            f"network and try again, or put the dataset's files in {self.dataset}/ under the "
            "folder that CONVFORGE_DATASET_DIR names."
        )

    def _unpack(self, content: bytes) -> bytes:
        if content.startswith(b"\x1f\x8b") and not self.name.endswith(".gz"):
            try:
                content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES)
            except (OSError, EOFError, zlib.error) as error:
                raise ValueError("it is damaged or cut short") from error
        if not self._matches(content):
            raise ValueError(f"its content is not that of {self.dataset}'s {self.name}")
        return content

    def _matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


def _write_whole(path: Path, content: bytes) -> None:
    """Other workers see all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)
