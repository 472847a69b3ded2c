"""A sweep on the server."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from convforge_client.connection import PATIENT, RECONNECT_PAUSE_SECONDS, RECONNECT_SECONDS
from convforge_client.errors import SweepFailedError, UnreachableError
from convforge_client.job import Job
from convforge_client.records import FINAL, Json, SettingRow, SweepProgress, Verdict
from convforge_client.submitted import Submitted


class Sweep(Submitted):
    """The sweep as last fetched. One that came from a list has no `rows` until `refresh`."""

    _collection = "sweeps"

    def updates(self, reconnect_seconds: float = RECONNECT_SECONDS) -> Iterator[SweepProgress]:
        """Keeps the sweep up to date until it ends, and yields at each change.

        It waits through a restart, unless the server stays out of reach for `reconnect_seconds`.
        """
        while True:
            with suppress(UnreachableError):
                for message in self._connection.stream(f"{self._path}/events", "0"):
                    if message.event == "progress":
                        yield self._adopt(message.json()).progress
                        if self.status in FINAL:
                            return
            time.sleep(RECONNECT_PAUSE_SECONDS)
            self._connection.json_within(self._path, reconnect_seconds)

    def wait(self) -> list[SettingRow]:
        """Waits for the end. Raises `SweepFailedError` if it is cancelled or every run fails."""
        if self.status not in FINAL or not self.rows:
            for _ in self.updates():
                pass
        if self.status == "cancelled":
            raise SweepFailedError(f"Sweep {self.id} was cancelled.", self.id, "cancelled")
        if self.status == "failed" and (error := self.rows[0].error):
            message = f"Every run of sweep {self.id} failed. The first: {error.message}"
            raise SweepFailedError(message, self.id, error.code)
        return self.rows

    def jobs(self, setting: int | None = None) -> Iterator[Job]:
        """Its runs, or one setting's. Newest first, fetched as they are needed."""
        filters = {} if setting is None else {"setting": setting}
        items = self._connection.items("/jobs", sweep=self.id, **filters)
        return (Job(self._connection, data) for data in items)

    def save_csv(self, path: str | Path) -> Path:
        """Saves a table with a row for each run."""
        return self._download("runs.csv", path)

    def delete(self) -> None:
        """Removes a sweep that has ended, with its runs and their weights."""
        self._connection.request("DELETE", self._path, timeout=PATIENT)

    def _adopt(self, data: Json) -> Self:
        super()._adopt(data)
        self.name: str | None = data["name"]
        self.metric: str = data["metric"]
        self.progress = SweepProgress.from_json(data["progress"])
        self.split: str | None = data.get("split")
        self.rows = [SettingRow.from_json(row) for row in data.get("rows", ())]
        self.verdict = Verdict.from_json(data["verdict"]) if data.get("verdict") else None
        return self
