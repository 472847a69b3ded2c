"""The entry point: submits jobs and lists what a server has."""

import json
import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

from convforge_client.connection import PAGE_SIZE, Connection
from convforge_client.job import Job, job_path
from convforge_client.records import Dataset, Preset, Worker

DEFAULT_URL = "http://127.0.0.1:8000"


class Client:
    """Talks to the server at `url`, or else at CONVFORGE_URL, or else on this machine."""

    def __init__(self, url: str | None = None) -> None:
        self._connection = Connection(url or os.environ.get("CONVFORGE_URL") or DEFAULT_URL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def train(self, /, dataset: str, *, idempotency_key: str | None = None, **fields: Any) -> Job:
        """Queues a job and returns at once. `fields` are a job's, such as `model` or `epochs`.

        A second call with the same `idempotency_key` returns the first call's job.
        """
        headers = {b"Content-Type": b"application/json"}
        if idempotency_key is not None:
            headers[b"Idempotency-Key"] = str(idempotency_key).encode()
        body = json.dumps({"dataset": dataset, **fields}, default=_plain)
        data = self._connection.json("POST", "/jobs", content=body, headers=headers)
        return Job(self._connection, data)

    def job(self, job_id: str) -> Job:
        return Job(self._connection, self._connection.json("GET", job_path(job_id)))

    def jobs(self, status: str | None = None, limit: int | None = None) -> Iterator[Job]:
        """Newest first, fetched as they are needed."""
        filters = {"status": status} if status else {}
        items = self._connection.items("/jobs", limit=min(limit or PAGE_SIZE, PAGE_SIZE), **filters)
        return (Job(self._connection, data) for data in islice(items, limit))

    def datasets(self) -> list[Dataset]:
        return [Dataset.from_json(data) for data in self._connection.items("/datasets")]

    def models(self) -> list[Preset]:
        return [Preset.from_json(data) for data in self._connection.items("/models")]

    def workers(self) -> list[Worker]:
        return [Worker.from_json(data) for data in self._connection.items("/workers")]

    def why_no_gpu(self) -> str | None:
        """None if the server has a GPU worker, even one that is still starting."""
        reason: str | None = self._connection.json("GET", "/workers")["gpu_unusable"]
        return reason


def _plain(value: Any) -> object:
    """NumPy's numbers become Python's. Anything else goes as text, for the server to judge."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
