"""The entry point: submits jobs and sweeps, uploads datasets, and lists what a server has."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Self

from convforge_client.connection import PAGE_SIZE, Connection, item_path
from convforge_client.errors import ConvforgeError
from convforge_client.folders import AnyPath
from convforge_client.job import Job
from convforge_client.records import Dataset, Json, Preset, Worker
from convforge_client.sweep import Sweep
from convforge_client.uploads import OnProgress, upload

DEFAULT_URL = "http://127.0.0.1:8000"


class Client:
    """Talks to the server at `url`, or else at CONVFORGE_URL, or else on this machine.

    `token` is CONVFORGE_TOKEN unless given; an empty one means none.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        url = url or os.environ.get("CONVFORGE_URL") or DEFAULT_URL
        token = os.environ.get("CONVFORGE_TOKEN", "") if token is None else token
        self._connection = Connection(url, token.strip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def train(
        self,
        /,
        dataset: AnyPath | Dataset,
        *,
        size: int | str | None = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Job:
        """Queues a job and returns. `fields` are a job's, such as `model`, `epochs` or `parent`.

        A `dataset` that is a path is uploaded first, at `size`. A second call with the same
        `idempotency_key` returns the first call's job.
        """
        job = self._job_request(dataset, size, fields)
        return Job(self._connection, self._submit("/jobs", job, idempotency_key))

    def job(self, job_id: str) -> Job:
        return Job(self._connection, self._connection.json("GET", item_path("jobs", job_id)))

    def jobs(
        self, status: str | None = None, limit: int | None = None, sweep: str | None = None
    ) -> Iterator[Job]:
        """Newest first, fetched as they are needed. `sweep` is an id, or `none` for lone jobs."""
        filters = {name: value for name, value in (("status", status), ("sweep", sweep)) if value}
        return (Job(self._connection, data) for data in self._newest("/jobs", limit, filters))

    def sweep(
        self,
        /,
        dataset: AnyPath | Dataset | None = None,
        *,
        grid: Mapping[str, Iterable[Any]] | None = None,
        seeds: int | Iterable[int] = 1,
        name: str | None = None,
        size: int | str | None = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Sweep:
        """Queues a run for each combination of the grid's values and each seed, and returns.

        `grid` is by field, such as `optimizer.learning_rate`, and `seeds` is a count or a list.
        The rest is as for `train`, and all runs share it.
        """
        job = fields if dataset is None else self._job_request(dataset, size, fields)
        request = {"job": job, "grid": dict(grid or {}), "seeds": seeds, "name": name}
        return Sweep(self._connection, self._submit("/sweeps", request, idempotency_key))

    def get_sweep(self, sweep_id: str) -> Sweep:
        return Sweep(self._connection, self._connection.json("GET", item_path("sweeps", sweep_id)))

    def sweeps(self, limit: int | None = None) -> Iterator[Sweep]:
        """Newest first, fetched as they are needed."""
        return (Sweep(self._connection, data) for data in self._newest("/sweeps", limit, {}))

    def is_path(self, dataset: object) -> bool:
        """Whether `train` would upload it. A built-in dataset's name wins over a folder's."""
        if not isinstance(dataset, str):
            return isinstance(dataset, os.PathLike)
        if os.path.exists(dataset):
            return not any(each.built_in and each.id == dataset for each in self.datasets())
        return dataset.startswith("~") or bool(os.path.dirname(dataset))

    def upload(
        self,
        paths: AnyPath | Iterable[AnyPath],
        *,
        name: str | None = None,
        size: int | str | None = None,
        like: str | None = None,
        on_progress: OnProgress = lambda _: None,
    ) -> Dataset:
        """Sends files or folders, and returns the dataset once it is ready.

        `like` is the id of a job to continue, whose images' size these then get.
        """
        if like and size is None:
            size = "{height}x{width}x{channels}".format_map(self.job(like).image)
        return upload(self._connection, paths, name, size, on_progress)

    def dataset(self, id_or_name: str) -> Dataset:
        return Dataset.from_json(self._connection.json("GET", item_path("datasets", id_or_name)))

    def delete_dataset(self, id_or_name: str) -> None:
        """Refused while an unfinished job uses it."""
        self._connection.request("DELETE", item_path("datasets", id_or_name))

    def share_dataset(self, id_or_name: str, shared: bool = True) -> Dataset:
        """For admins: lets every user see an upload and train on it, or stops that."""
        path = item_path("datasets", id_or_name) + ("/share" if shared else "/unshare")
        return Dataset.from_json(self._connection.json("POST", path))

    def datasets(self) -> list[Dataset]:
        return [Dataset.from_json(data) for data in self._connection.items("/datasets")]

    def models(self) -> list[Preset]:
        return [Preset.from_json(data) for data in self._connection.items("/models")]

    def workers(self) -> list[Worker]:
        return [Worker.from_json(data) for data in self._connection.items("/workers")]

    def dataset_workers(self) -> list[Worker]:
        """Those that decode uploads. `workers` lists those that train."""
        found = self._connection.json("GET", "/workers")["dataset_workers"]
        return [Worker.from_json(data) for data in found]

    def why_no_gpu(self) -> str | None:
        """None if the server has a GPU worker, even one that is still starting."""
        reason: str | None = self._connection.json("GET", "/workers")["gpu_unusable"]
        return reason

    def _job_request(self, dataset: AnyPath | Dataset, size: int | str | None, rest: Json) -> Json:
        if isinstance(parent := rest.get("parent"), Job):
            rest = rest | {"parent": parent.id}
        if isinstance(dataset, Dataset):
            dataset = dataset.id
        if self.is_path(dataset):
            dataset, size = self.upload(dataset, size=size, like=rest.get("parent")).id, None
        if size is not None:
            raise ConvforgeError(f"A size is for a path to upload; {dataset} has its own.")
        return {"dataset": dataset, **rest}

    def _submit(self, path: str, request: Json, idempotency_key: str | None) -> Json:
        headers = {b"Content-Type": b"application/json"}
        if idempotency_key is not None:
            headers[b"Idempotency-Key"] = str(idempotency_key).encode()
        body = json.dumps(request, default=_plain)
        return self._connection.json("POST", path, content=body, headers=headers)

    def _newest(self, path: str, limit: int | None, filters: Json) -> Iterator[Json]:
        page_size = min(limit or PAGE_SIZE, PAGE_SIZE)
        return islice(self._connection.items(path, limit=page_size, **filters), limit)


def _plain(value: Any) -> object:
    """NumPy's numbers become Python's, and a range a list. The rest goes as text, to be judged."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else str(value)
