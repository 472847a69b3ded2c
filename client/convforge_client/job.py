"""A job on the server."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Self

from convforge_client.connection import RECONNECT_PAUSE_SECONDS, RECONNECT_SECONDS
from convforge_client.errors import JobFailedError, UnreachableError
from convforge_client.folders import AnyPath
from convforge_client.records import (
    FINAL,
    Epoch,
    Event,
    Failure,
    Json,
    Prediction,
    Progress,
    Result,
    StatusChange,
)
from convforge_client.submitted import Submitted

EVENTS: dict[str, type[Event]] = {"status": StatusChange, "progress": Progress, "epoch": Epoch}


class Job(Submitted):
    """The job as last fetched. `refresh`, changing its state and following it update it."""

    _collection = "jobs"

    def events(self, reconnect_seconds: float = RECONNECT_SECONDS) -> Iterator[Event]:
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
            self._adopt(self._connection.json_within(self._path, reconnect_seconds))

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

    def pause(self) -> Self:
        """Frees its worker. `events` and `wait` go on waiting until it is resumed and ends."""
        return self._adopt(self._connection.json("POST", f"{self._path}/pause"))

    def resume(self) -> Self:
        return self._adopt(self._connection.json("POST", f"{self._path}/resume"))

    def delete(self) -> None:
        """Removes a finished job and its weights from the server."""
        self._connection.request("DELETE", self._path)

    def report(self) -> Json:
        """The confusion matrix, each class's precision and recall, and the worst mistakes."""
        return self._connection.json("GET", f"{self._path}/report")

    def predict(self, paths: AnyPath | Iterable[AnyPath]) -> list[Prediction]:
        """Classifies image files, or the images in folders. An unreadable one gets an `error`."""
        return list(self.predictions(paths))

    def predictions(self, paths: AnyPath | Iterable[AnyPath]) -> Iterator[Prediction]:
        """As `predict`, but yields each as it arrives."""
        from convforge_client.predictions import predict  # other commands start sooner without it

        return predict(self._connection, f"{self._path}/predict", paths)

    def export(self, path: str | Path, format: str | None = None) -> Path:
        """Saves the trained model: as ONNX if `path` ends in `.onnx`, or else as safetensors."""
        format = format or ("onnx" if Path(path).suffix.lower() == ".onnx" else "safetensors")
        return self._download("model", path, format=format)

    def _adopt(self, data: Json) -> Self:
        super()._adopt(data)
        self.type: str = data["type"]
        self.attempt: int = data["attempt"]
        self.started_at = _time(data["started_at"])
        self.finished_at = _time(data["finished_at"])
        self.sweep: str | None = data["sweep"]
        self.setting: int | None = data["setting"]
        self.blocks: list[Json] = data["blocks"]
        self.image: dict[str, int] = data["image"]
        self.progress = Progress.from_json(data["progress"])
        self.history = [Epoch.from_json(epoch) for epoch in data["history"]]
        self.result = Result.from_json(data["result"]) if data["result"] else None
        self.error = Failure.from_json(data["error"]) if data["error"] else None
        return self


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
