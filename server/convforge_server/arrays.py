"""A dataset's arrays, as the engine sees them."""

import threading
import zipfile
from collections.abc import Iterator
from functools import cache

import numpy as np

from convforge_engine.data import stored
from convforge_engine.data.dataset import Dataset
from convforge_engine.data.distant import DistantDataset, Source, open_distant
from convforge_engine.data.named import NAMED, load_named
from convforge_server.files import Files
from convforge_server.settings import Settings
from convforge_server.store.dataset_queries import DatasetQueries

CHUNK_BYTES = 2**22


class Arrays:
    def __init__(self, settings: Settings, queries: DatasetQueries, files: Files) -> None:
        self._settings = settings
        self._queries = queries
        self._files = files
        self._built_in = cache(self.load)  # unpacking one takes seconds; all four take 300 MB
        self._unpacking = {name: threading.Lock() for name in NAMED}

    def key(self, dataset_id: str) -> str:
        """The same for all of one owner's uploads with the same content."""
        return dataset_id if dataset_id in NAMED else self._queries.ready_row(dataset_id).folder

    def load(self, key: str) -> Dataset:
        if key not in NAMED:
            with self._files.on_disk(key) as folder:
                return stored.load(folder)
        downloads = self._settings.data_dir / "datasets"
        return load_named(key, search_dir=self._settings.dataset_dir, cache_dir=downloads)

    def shared(self, key: str) -> Dataset:
        """For requests, which all get the same copy of a built-in dataset."""
        if key not in NAMED:
            return self.load(key)
        with self._unpacking[key]:
            return self._built_in(key)

    def browse(self, key: str) -> Dataset | DistantDataset:
        """For a few of its images. `load` would download all of an upload that is in S3."""
        if key in NAMED:
            return self.shared(key)
        source = Source(
            whole=lambda name: self._files.read(f"{key}/{name}"),
            spans=lambda name, spans: self._files.read_spans(f"{key}/{name}", spans),
        )
        return open_distant(source)


class _Outlet(list[bytes]):
    """A file that cannot seek, from which what was written can be taken."""

    def write(self, data: bytes, /) -> int:
        self.append(bytes(data))
        return len(data)

    def flush(self) -> None: ...

    def close(self) -> None: ...

    def take(self) -> bytes:
        written = b"".join(self)
        self.clear()
        return written


def stream_npz(dataset: Dataset) -> Iterator[bytes]:
    """What `numpy.savez` would write, a piece at a time."""
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:
        for name, split in dataset.splits.items():
            for prefix, array in (("x", split.images), ("y", split.labels)):
                with archive.open(f"{prefix}_{name}.npy", "w", force_zip64=True) as member:
                    header = np.lib.format.header_data_from_array_1_0(array)
                    np.lib.format.write_array_header_1_0(member, header)
                    flat = array.reshape(-1)
                    for start in range(0, flat.size, CHUNK_BYTES):
                        member.write(flat[start : start + CHUNK_BYTES].tobytes())
                        yield outlet.take()
    yield outlet.take()
