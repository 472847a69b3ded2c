"""An upload as it waits for a worker: its files end to end in one spool, and a list of them."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from convforge_engine.data.dataset import Shape

SPOOL, MANIFEST = "spool", "manifest.json"


class Part(NamedTuple):
    name: str  # the sender's, and never used as a path
    offset: int
    size: int


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    size: int | Shape | None
    parts: list[Part]

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return cls.model_validate_json((folder / MANIFEST).read_bytes())
