"""What the API takes and returns. The database stores the same shapes as JSON."""

from datetime import datetime
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from convforge_engine.data.dataset import SplitName
from convforge_engine.devices import DeviceType
from convforge_engine.spec import Block, TrainingSpec

MAX_PRIORITY = 1000

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
EventKind = Literal["status", "progress", "epoch"]
WorkerStatus = Literal["starting", "ready", "unusable"]
Item = TypeVar("Item")


class JobSpec(TrainingSpec):
    """A training job. Only `dataset` is required."""

    dataset: str = Field(min_length=1, max_length=200)
    """One of `GET /datasets`."""
    type: DeviceType | None = None
    """Left out, it is `gpu` where the server has a usable GPU."""
    name: str | None = Field(default=None, max_length=200)
    """A label of your own."""
    priority: int = Field(default=0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    """Higher runs first."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True, use_attribute_docstrings=True)


class Progress(Record):
    epoch: int
    """The one under way, from 1; 0 before training starts."""
    epochs: int
    step: int
    """Steps finished, over the whole job."""
    steps: int
    seconds_left: float | None = None
    jobs_ahead: int | None = None
    """While queued: the jobs of its type that are running or will start before it."""
    waiting: str | None = None
    """While queued: why."""


class Epoch(Record):
    epoch: int
    seconds: float
    """Training alone, until the device has finished."""
    eval_seconds: float
    steps: int
    loss: float
    accuracy: float
    """From 0 to 1, on images that were not trained on."""
    split: SplitName
    finished_at: datetime


class Result(Record):
    accuracy: float
    balanced_accuracy: float
    split: SplitName
    split_size: int
    train_seconds: float
    eval_seconds: float
    setup_seconds: float
    """Loading the dataset, compiling and copying to the device."""
    device: str
    build: str
    """The version of convforge. The same spec, device and build give the same weights."""
    weights_sha256: str


class Failure(Record):
    code: str
    message: str


class StatusChange(Record):
    status: Status
    attempt: int
    result: Result | None = None
    error: Failure | None = None


class Job(Record):
    id: str
    type: DeviceType
    status: Status
    attempt: int
    """From 1. It rises each time the job goes back to the queue."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    spec: JobSpec
    """Every default filled in. Posting it again repeats the job."""
    blocks: list[Block]
    """The network that `spec.model` stood for when the job was submitted."""
    progress: Progress
    history: list[Epoch]
    result: Result | None
    error: Failure | None


class Event(Record):
    number: int
    kind: EventKind
    data: str  # JSON


class Worker(Record):
    id: str
    type: DeviceType
    status: WorkerStatus
    device: str | None
    """The hardware, once the worker is ready."""
    pid: int | None
    jobs: list[str]
    """The ids of the jobs that it is running."""


class Page(Record, Generic[Item]):
    data: list[Item]
    has_more: bool
    """If so, ask again with `after` set to the last item's id."""
