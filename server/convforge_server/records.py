"""What the API takes and returns. The database stores the same shapes as JSON."""

from datetime import datetime
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

from pydantic import Field

from convforge_engine import records as engine
from convforge_engine.data.dataset import SplitName
from convforge_engine.data.stored import Duplicate
from convforge_engine.data.upload import Skipped
from convforge_engine.devices import DeviceType
from convforge_engine.records import Record
from convforge_engine.spec import Block, TrainingSpec

LOCAL_OWNER = "admin"  # the user of requests that need no token, and of the first token
MAX_PRIORITY = 1000
MAX_NAME = 200
WITHOUT_NUL = r"^[^\x00]*$"  # PostgreSQL cannot store one, or look one up

Status = Literal["queued", "running", "paused", "succeeded", "failed", "cancelled"]
EventKind = Literal["status", "progress", "epoch"]
WorkerType = Literal["gpu", "cpu", "dataset"]
WorkerStatus = Literal["starting", "ready", "unusable"]
Item = TypeVar("Item")
Key = Annotated[str, Field(min_length=1, max_length=MAX_NAME, pattern=WITHOUT_NUL)]


class Caller(NamedTuple):
    """Who makes a request."""

    user: str
    admin: bool

    def manages(self, owner: str) -> bool:
        return self.admin or owner == self.user


LOCAL_ADMIN = Caller(LOCAL_OWNER, admin=True)


class JobSpec(TrainingSpec):
    """A training job. Only `dataset` is required."""

    dataset: Key
    """An id from `GET /datasets`, or an upload's name, which stands for the latest of that name."""
    parent: Key | None = None
    """The id of a job whose network and weights this one starts from."""
    type: DeviceType | None = None
    """Left out, it is `gpu` where the server has a usable GPU."""
    name: str | None = Field(default=None, max_length=MAX_NAME)
    """A label of your own."""
    priority: int = Field(default=0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    """Higher runs first, among one user's jobs."""


class Progress(engine.Progress):
    jobs_ahead: int | None = None
    """While queued: its owner's jobs of its type that are running or will start before it."""
    waiting: str | None = None
    """While queued: why."""


class Epoch(engine.Epoch):
    finished_at: datetime


class Result(engine.Result):
    build: str
    """The version of convforge. The same spec, device and build give the same weights."""


class Failure(Record):
    code: str
    message: str


class StatusChange(Record):
    status: Status
    attempt: int
    result: Result | None = None
    error: Failure | None = None


class Image(Record):
    height: int
    width: int
    channels: int


class Job(Record):
    id: str
    owner: str
    type: DeviceType
    status: Status
    attempt: int
    """From 1. It rises each time a worker dies with the job."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    spec: JobSpec
    """Every default filled in. Posting it again repeats the job."""
    sweep: str | None
    """The id of the sweep that this is a run of."""
    setting: int | None
    """Its place in that sweep's grid."""
    dataset_name: str
    blocks: list[Block]
    """The network that `spec.model` stood for when the job was submitted."""
    image: Image
    """What the network takes."""
    progress: Progress
    history: list[Epoch]
    result: Result | None
    error: Failure | None


class Prediction(Record):
    file: str
    label: str | None = None
    probabilities: dict[str, float] | None = None
    """By class."""
    error: str | None = None
    """Why the file could not be read."""


class DatasetProgress(Record):
    stage: str
    """`queued`, `unpacking`, `measuring`, `decoding` or `storing`."""
    done: int = 0
    total: int | None = None
    waiting: str | None = None
    """While queued: why, if no worker is ready."""


class Dataset(Record):
    """Until an upload is `ready`, the facts about its images are empty."""

    id: str
    """What a job gives as its `dataset`."""
    name: str
    built_in: bool = False
    owner: str | None = None
    shared: bool = False
    """Whether an admin has let every user see this upload and train on it."""
    status: Literal["processing", "ready", "failed"]
    uploaded_at: datetime | None = None
    progress: DatasetProgress | None = None
    error: Failure | None = None
    classes: tuple[str, ...] = ()
    class_counts: dict[str, int] = {}
    examples: int = 0
    splits: dict[SplitName, int] = {}
    held_out: bool = False
    """Whether the validation split was drawn from the training images, as the files gave none."""
    height: int | None = None
    width: int | None = None
    channels: int | None = None
    original_height: int | None = None
    """The median, before resizing."""
    original_width: int | None = None
    resized: int = 0
    """How many images were."""
    skipped: list[Skipped] = []
    duplicates: list[Duplicate] = []
    """The first of the images that are in two splits."""
    duplicate_count: int = 0
    notes: list[str] = []


class Event(Record):
    number: int
    kind: EventKind
    data: str  # JSON


class Worker(Record):
    id: str
    type: WorkerType
    status: WorkerStatus
    problem: str | None
    """Why it is `unusable`."""
    device: str | None
    """The hardware, once the worker is ready."""
    host: str | None
    pid: int | None
    jobs: list[str]
    """The ids of the jobs that it is running, of those that you may see."""


class Page(Record, Generic[Item]):
    data: list[Item]
    has_more: bool
    """If so, ask again with `after` set to the last item's id."""
