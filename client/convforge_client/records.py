"""What the server sends, as typed records."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

Json = dict[str, Any]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
FINAL: tuple[Status, ...] = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class Record:
    @classmethod
    def from_json(cls, data: Json) -> Self:
        """Ignores fields that a newer server has added."""
        return cls(**{field.name: data[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class StatusChange(Record):
    status: Status
    attempt: int


@dataclass(frozen=True)
class Progress(Record):
    epoch: int
    epochs: int
    step: int
    steps: int
    seconds_left: float | None
    jobs_ahead: int | None
    waiting: str | None


@dataclass(frozen=True)
class Epoch(Record):
    epoch: int
    seconds: float
    eval_seconds: float
    steps: int
    loss: float
    accuracy: float
    split: str
    finished_at: str


Event = StatusChange | Progress | Epoch


@dataclass(frozen=True)
class Result(Record):
    accuracy: float
    balanced_accuracy: float
    split: str
    split_size: int
    train_seconds: float
    eval_seconds: float
    setup_seconds: float
    device: str
    build: str
    weights_sha256: str


@dataclass(frozen=True)
class Failure(Record):
    code: str
    message: str


@dataclass(frozen=True)
class Worker(Record):
    id: str
    type: str
    status: str
    device: str | None
    pid: int | None
    jobs: list[str]


@dataclass(frozen=True)
class Preset(Record):
    name: str
    description: str
    blocks: list[Json]
    recipe: Json


@dataclass(frozen=True)
class Dataset(Record):
    id: str
    name: str
    status: str
    classes: list[str]
    examples: int
    splits: dict[str, int]
    height: int
    width: int
    channels: int
