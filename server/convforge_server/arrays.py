"""A dataset's arrays, as the engine sees them."""

import zipfile
from collections.abc import Iterator

import numpy as np

from convforge_engine.data import stored
from convforge_engine.data.dataset import Dataset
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

    def key(self, dataset_id: str) -> str:
        """The same for all of one owner's uploads with the same content."""
        return dataset_id if dataset_id in NAMED else self._queries.ready_row(dataset_id).folder

    def load(self, key: str) -> Dataset:
        if key not in NAMED:
            with self._files.on_disk(key) as folder:
                return stored.load(folder)
        downloads = self._settings.data_dir / "datasets"
        return load_named(key, search_dir=self._settings.dataset_dir, cache_dir=downloads)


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
