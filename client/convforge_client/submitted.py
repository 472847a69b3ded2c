"""What a job and a sweep have in common."""

from datetime import datetime
from pathlib import Path
from typing import ClassVar, Self

from convforge_client.connection import Connection, item_path
from convforge_client.records import Json, Status


class Submitted:
    _collection: ClassVar[str]

    def __init__(self, connection: Connection, data: Json) -> None:
        self._connection = connection
        self._path = item_path(self._collection, data["id"])
        self._adopt(data)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.status}>"

    def refresh(self) -> Self:
        return self._adopt(self._connection.json("GET", self._path))

    def cancel(self) -> Self:
        """A sweep's runs that have ended stay in its summary."""
        return self._adopt(self._connection.json("POST", f"{self._path}/cancel"))

    def _download(self, route: str, path: str | Path, **params: str) -> Path:
        response = self._connection.request("GET", f"{self._path}/{route}", params=params)
        (file := Path(path).expanduser()).write_bytes(response.content)
        return file

    def _adopt(self, data: Json) -> Self:
        self.json = data
        self.id: str = data["id"]
        self.owner: str = data["owner"]
        self.status: Status = data["status"]
        self.created_at = datetime.fromisoformat(data["created_at"])
        self.spec: Json = data["spec"]
        self.dataset_name: str = data["dataset_name"]
        return self
