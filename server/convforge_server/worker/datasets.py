"""A worker's recent datasets. A GPU keeps its own copy of one for as long as the object lives."""

from convforge_engine.data.dataset import Dataset
from convforge_engine.data.named import load_named
from convforge_server.settings import Settings


class RecentDatasets:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loaded: dict[str, Dataset] = {}  # least recently used first

    def get(self, name: str) -> Dataset:
        """The dataset asked for always stays, even if it alone is over the budget."""
        self._loaded[name] = self._loaded.pop(name) if name in self._loaded else self._load(name)
        while len(self._loaded) > 1 and self._megabytes() > self._settings.dataset_memory_mb:
            del self._loaded[next(iter(self._loaded))]
        return self._loaded[name]

    def _load(self, name: str) -> Dataset:
        downloads = self._settings.data_dir / "datasets"
        return load_named(name, search_dir=self._settings.dataset_dir, cache_dir=downloads)

    def _megabytes(self) -> float:
        splits = [split for each in self._loaded.values() for split in each.splits.values()]
        return sum(split.images.nbytes + split.labels.nbytes for split in splits) / 2**20
