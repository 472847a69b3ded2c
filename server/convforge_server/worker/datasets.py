"""A worker's recent datasets. A GPU keeps its own copy of one for as long as the object lives."""

import threading

from convforge_engine.data.dataset import Dataset
from convforge_engine.data.named import NAMED
from convforge_engine.errors import DatasetError
from convforge_server.errors import RefusalError
from convforge_server.services import Services
from convforge_server.worker.outages import Patience


class RecentDatasets:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._patience = Patience()
        self._budget_mb = services.settings.dataset_memory_mb
        self._loaded: dict[str, Dataset] = {}  # by name or folder, least recently used first
        self.lock = threading.RLock()

    def get(self, dataset_id: str) -> Dataset:
        """The dataset asked for always stays, even if it alone is over the budget."""
        try:
            key = self._services.arrays.key(dataset_id)
        except RefusalError as error:
            raise DatasetError(str(error)) from error
        with self.lock:
            loaded = self._loaded.pop(key, None)
            self._loaded[key] = loaded or self._patience.storage(
                lambda: self._services.arrays.load(key)
            )
            while len(self._loaded) > 1 and self._megabytes() > self._budget_mb:
                del self._loaded[next(iter(self._loaded))]
            return self._loaded[key]

    def drop_deleted(self) -> None:
        """A deleted dataset's disk space is not free while a process has its arrays mapped."""
        with self.lock:
            for key in list(self._loaded):
                if key not in NAMED and not self._services.files.exists(key):
                    del self._loaded[key]

    def _megabytes(self) -> float:
        splits = [split for each in self._loaded.values() for split in each.splits.values()]
        return sum(split.images.nbytes + split.labels.nbytes for split in splits) / 2**20
