"""A job on the server."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Self
from urllib.parse import quote

from convforge_client.connection import Connection
from convforge_client.errors import JobFailedError, UnreachableError
from convforge_client.records import (
    FINAL,
    Epoch,
    Event,
    Failure,
    Json,
    Progress,
    Result,
    Status,
    StatusChange,
)

EVENTS: dict[str, type[Event]] = {"status": StatusChange, "progress": Progress, "epoch": Epoch}
RECONNECT_PAUSE_SECONDS = 0.2


def job_path(job_id: str) -> str:
    """An id stays one segment of the path, even `..` or none."""
    return "/jobs/" + quote(job_id or " ", safe="", errors="replace").replace(".", "%2E")


class Job:
    """The job as last fetched. `refresh`, `cancel` and following it to its end update it."""

    def __init__(self, connection: Connection, data: Json) -> None:
        self._connection = connection
        self._path = job_path(data["id"])
        self._adopt(data)

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.status}>"

    def refresh(self) -> Self:
        return self._adopt(self._connection.json("GET", self._path))

    def events(self, reconnect_seconds: float = 60) -> Iterator[Event]:
        """Every event from the job's first to its last, each once, waiting for those to come.

        A dropped stream is taken up where it broke, unless the server stays out of reach for
        `reconnect_seconds`.
        """
        last_id, ended = "0", False
        while not ended:
            with suppress(UnreachableError):
                for message in self._connection.stream(f"{self._path}/events", last_id):
                    if message.event in EVENTS:
                        event = EVENTS[message.event].from_json(message.json())
                        last_id = message.id
                        ended = isinstance(event, StatusChange) and event.status in FINAL
                        yield event
            if not ended:
                time.sleep(RECONNECT_PAUSE_SECONDS)
            self._refresh_within(reconnect_seconds)

    def epochs(self) -> Iterator[Epoch]:
        """Each epoch as it finishes, from the first. Raises `JobFailedError` as `wait` does."""
        yield from (event for event in self.events() if isinstance(event, Epoch))
        self.wait()

    def wait(self) -> Result:
        """Waits for the end. Raises `JobFailedError` if the job fails or is cancelled."""
        if self.status not in FINAL:
            for _ in self.events():
                pass
        if self.result:
            return self.result
        if self.error:
            message = f"Job {self.id} failed: {self.error.message}"
            raise JobFailedError(message, self.id, self.error.code)
        raise JobFailedError(f"Job {self.id} was cancelled.", self.id, "cancelled")

    def cancel(self) -> Self:
        return self._adopt(self._connection.json("POST", f"{self._path}/cancel"))

    def delete(self) -> None:
        """Removes a finished job and its weights from the server."""
        self._connection.request("DELETE", self._path)

    def export(self, path: str | Path, format: str = "safetensors") -> Path:
        """Saves the trained model to `path`."""
        response = self._connection.request("GET", f"{self._path}/model", params={"format": format})
        Path(path).write_bytes(response.content)
        return Path(path)

    def _refresh_within(self, seconds: float) -> Self:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                return self.refresh()
            time.sleep(RECONNECT_PAUSE_SECONDS)
        return self.refresh()

    def _adopt(self, data: Json) -> Self:
        self.json = data
        self.id: str = data["id"]
        self.type: str = data["type"]
        self.status: Status = data["status"]
        self.attempt: int = data["attempt"]
        self.created_at = datetime.fromisoformat(data["created_at"])
        self.started_at = _time(data["started_at"])
        self.finished_at = _time(data["finished_at"])
        self.spec: Json = data["spec"]
        self.blocks: list[Json] = data["blocks"]
        self.progress = Progress.from_json(data["progress"])
        self.history = [Epoch.from_json(epoch) for epoch in data["history"]]
        self.result = Result.from_json(data["result"]) if data["result"] else None
        self.error = Failure.from_json(data["error"]) if data["error"] else None
        return self


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
