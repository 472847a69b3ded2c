"""What the API takes and returns for a sweep."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from convforge_engine.data.dataset import SplitName
from convforge_engine.records import Record
from convforge_engine.report import Interval
from convforge_engine.spec import MAX_SEED, Strict
from convforge_server.records import MAX_NAME, Failure, Status

MAX_RUNS = 20_000
MAX_SETTINGS = 1000

Metric = Literal["accuracy", "balanced_accuracy"]
Values = dict[str, Any]  # by path into a job, such as `optimizer.learning_rate`
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Seeds = Annotated[
    Annotated[int, Field(ge=1, le=MAX_RUNS), Tag("count")]
    | Annotated[list[Seed], Field(min_length=1, max_length=MAX_RUNS), Tag("list")],
    Discriminator(lambda seeds: "list" if isinstance(seeds, list) else "count"),
]


class SweepSpec(Strict):
    """One run for each combination of the grid's values, and each seed."""

    job: dict[str, Any]
    """The fields that all runs share, as for `POST /jobs`."""
    grid: dict[str, list[Any]] = Field(default={}, max_length=100)
    """The values to try, by field: `epochs`, `optimizer.learning_rate`, `model.0.filters`."""
    seeds: Seeds = 1
    """A list, or a count, which starts from the job's `seed` or else from 1."""
    name: str | None = Field(default=None, max_length=MAX_NAME)
    """A label of your own. Runs without a name get it too."""


class SweepProgress(Record):
    """Counts of runs."""

    runs: int
    queued: int = 0
    running: int = 0
    paused: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    seconds_left: float | None = None
    waiting: str | None = None
    """Why nothing runs, if no worker is ready."""


class SettingRow(Record):
    """One combination of the grid's values. Its means are over the runs that succeeded."""

    setting: int
    """Its place in the grid, from 0."""
    values: Values
    runs: int
    succeeded: int
    failed: int
    cancelled: int
    accuracy: float | None
    deviation: float | None
    """The sample standard deviation of the accuracy over seeds."""
    interval: Interval | None
    """Student's 95% interval for the mean accuracy. It needs two runs."""
    balanced_accuracy: float | None
    balanced_interval: Interval | None
    test_accuracy: float | None
    """Where runs have a test split beside their validation split. It decides nothing."""
    train_seconds: float | None
    rank: int | None
    """From 1, once the sweep has ended. A failed run counts as 0."""
    error: Failure | None
    """That of its first failed run."""


class Verdict(Record):
    best: int
    """A `setting`."""
    runner_up: int | None = None
    clear: bool = False
    """False if the two cannot be told apart."""
    difference: float | None = None
    """The best one's mean lead, seed by seed."""
    interval: Interval | None = None
    message: str


class ListedSweep(Record):
    id: str
    owner: str
    name: str | None
    status: Status
    """At the end: `cancelled` if any run was, or else `succeeded` if any run did."""
    created_at: datetime
    finished_at: datetime | None
    dataset_name: str
    spec: SweepSpec
    """As it was asked for, with its seeds listed."""
    metric: Metric
    """What ranks the settings: `balanced_accuracy` where the classes are uneven."""
    progress: SweepProgress


class Sweep(ListedSweep):
    split: SplitName | None
    """Where accuracy was measured. For a grid it is never the test split."""
    rows: list[SettingRow]
    """In the grid's order."""
    verdict: Verdict | None
    """Once a sweep of several settings has ended, if any can be ranked."""
