"""What the server sends, as typed records."""

from dataclasses import dataclass, fields
from typing import Any, Literal, Self

Json = dict[str, Any]
Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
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
    balanced_accuracy: float
    balanced_loss: float
    split: str
    finished_at: str


Event = StatusChange | Progress | Epoch


@dataclass(frozen=True)
class Result(Record):
    accuracy: float
    balanced_accuracy: float
    split: str
    split_size: int
    test: Json | None
    plain_accuracy: float | None
    kept_epoch: int
    stopped_early: bool
    warnings: list[str]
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
class SweepProgress(Record):
    runs: int
    queued: int
    running: int
    paused: int
    succeeded: int
    failed: int
    cancelled: int
    seconds_left: float | None
    waiting: str | None

    @property
    def ended(self) -> int:
        return self.succeeded + self.failed + self.cancelled


@dataclass(frozen=True)
class SettingRow(Record):
    setting: int
    values: Json
    runs: int
    succeeded: int
    failed: int
    cancelled: int
    accuracy: float | None
    deviation: float | None
    interval: list[float] | None
    balanced_accuracy: float | None
    balanced_interval: list[float] | None
    test_accuracy: float | None
    train_seconds: float | None
    rank: int | None
    error: Failure | None

    @classmethod
    def from_json(cls, data: Json) -> Self:
        error = data["error"] and Failure.from_json(data["error"])
        return super().from_json(data | {"error": error})


@dataclass(frozen=True)
class Verdict(Record):
    best: int
    runner_up: int | None
    clear: bool
    difference: float | None
    interval: list[float] | None
    message: str


@dataclass(frozen=True)
class Worker(Record):
    id: str
    type: str
    status: str
    problem: str | None
    device: str | None
    host: str | None
    pid: int | None
    jobs: list[str]


@dataclass(frozen=True)
class Preset(Record):
    name: str
    description: str
    blocks: list[Json]
    recipe: Json


@dataclass(frozen=True)
class Prediction(Record):
    file: str
    label: str | None
    probabilities: dict[str, float] | None
    error: str | None


@dataclass(frozen=True)
class UploadProgress(Record):
    stage: str  # counts bytes while `sending`
    done: int
    total: int | None
    waiting: str | None = None


@dataclass(frozen=True)
class Skipped(Record):
    file: str
    reason: str


@dataclass(frozen=True)
class Dataset(Record):
    id: str
    name: str
    built_in: bool
    owner: str | None
    shared: bool
    status: str
    uploaded_at: str | None
    error: Failure | None
    classes: list[str]
    class_counts: dict[str, int]
    examples: int
    splits: dict[str, int]
    held_out: bool
    height: int | None
    width: int | None
    channels: int | None
    original_height: int | None
    original_width: int | None
    resized: int
    skipped: list[Skipped]
    duplicates: list[Json]
    duplicate_count: int
    notes: list[str]

    @classmethod
    def from_json(cls, data: Json) -> Self:
        error = data["error"] and Failure.from_json(data["error"])
        skipped = [Skipped.from_json(each) for each in data["skipped"]]
        return super().from_json(data | {"error": error, "skipped": skipped})
