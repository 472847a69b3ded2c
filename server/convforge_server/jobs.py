"""A job's states, and every write that moves it between them.

Each write is one transaction that starts by updating the job's row, if the job is in a state that
allows it. That numbers the job's events in order, and makes a write from a cancelled or
superseded attempt do nothing.
"""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from convforge_engine.data.dataset import Shape
from convforge_engine.data.named import NAMED
from convforge_engine.spec import Block
from convforge_server.bell import Bell
from convforge_server.errors import ConflictError
from convforge_server.files import Files
from convforge_server.ids import new_id
from convforge_server.queue import Attempt, Queue
from convforge_server.records import (
    Epoch,
    EventKind,
    Failure,
    JobSpec,
    Progress,
    Record,
    Result,
    Status,
    StatusChange,
)
from convforge_server.store.database import Row, writing
from convforge_server.store.job_queries import JobQueries
from convforge_server.store.tables import events, jobs, reports

log = logging.getLogger(__name__)

ACTIVE: tuple[Status, ...] = ("queued", "running")
REACHED_FROM: dict[Status, tuple[Status, ...]] = {
    "queued": ACTIVE,  # again, as a new attempt
    "running": ("queued",),
    "succeeded": ("running",),
    "failed": ACTIVE,
    "cancelled": ACTIVE,
}
EVENTS_TOPIC = "events"
MAX_WORKERS_LOST = 3
WORKER_LOST = Failure(
    code="worker_lost",
    message=f"{MAX_WORKERS_LOST} workers died while running this job. The usual cause is the "
    "machine running out of memory: use a smaller batch_size or network.",
)


@dataclass(frozen=True)
class NewJob:
    owner: str
    idempotency_key: str | None
    request_sha256: str
    spec: JobSpec  # completed
    blocks: Collection[Block]
    dataset_name: str
    image: Shape
    steps: int


class Jobs:
    def __init__(
        self, database: sa.Engine, queries: JobQueries, queue: Queue, files: Files, bell: Bell
    ) -> None:
        self._database = database
        self._queries = queries
        self._queue = queue
        self._files = files
        self._bell = bell

    def create(self, job: NewJob) -> Row:
        """Raises `IntegrityError` if the idempotency key is used, or the dataset or parent gone."""
        now, spec = time.time(), job.spec
        values = {
            "id": new_id(),
            "owner": job.owner,
            "idempotency_key": job.idempotency_key,
            "request_sha256": job.request_sha256,
            "type": spec.type,
            "priority": spec.priority,
            "status": "queued",
            "attempt": 1,
            "workers_lost": 0,
            "last_event": 1,
            "created_at": now,
            "queued_at": now,
            "spec": spec.model_dump(),
            "dataset_id": None if spec.dataset in NAMED else spec.dataset,
            "parent_id": spec.parent,
            "dataset_name": job.dataset_name,
            "image": job.image._asdict(),
            "blocks": [block.model_dump() for block in job.blocks],
            "progress": Progress(epoch=0, epochs=spec.epochs, step=0, steps=job.steps).model_dump(),
        }
        with self._database.begin() as transaction:
            row = transaction.execute(sa.insert(jobs).returning(jobs), values).one()
            self._record_status(transaction, row)
        self._announce_status(row)
        return row

    def cancel(self, job_id: str) -> Row:
        """Cancelling twice is harmless. A worker notices at its next write or check."""
        row = self._move(jobs.c.id == job_id, "cancelled") or self._queries.row(job_id)
        if row.status != "cancelled":
            raise ConflictError("job_finished", f"Job {job_id} has already {row.status}.")
        return row

    def delete(self, job_id: str) -> None:
        row = self._queries.row(job_id)
        if row.status in ACTIVE:
            raise ConflictError("job_active", f"Job {job_id} is {row.status}. Cancel it first.")
        with writing(self._database) as transaction:
            children = sa.select(jobs).where(jobs.c.parent_id == job_id, jobs.c.status.in_(ACTIVE))
            if child := transaction.execute(children.limit(1)).first():
                raise ConflictError(
                    "job_in_use",
                    f"Job {child.id} continues this one and is {child.status}. Wait for it, or "
                    "cancel it.",
                )
            transaction.execute(sa.delete(jobs).where(jobs.c.id == job_id))
        self._files.delete_job(job_id)

    def start(self, attempt: Attempt, worker_id: str) -> Row | None:
        """None if the job was cancelled or requeued while this attempt waited."""
        first_start = sa.func.coalesce(jobs.c.started_at, time.time())
        return self._move(_current(attempt), "running", worker_id=worker_id, started_at=first_start)

    def is_wanted(self, attempt: Attempt) -> bool:
        with self._database.connect() as connection:
            return connection.scalar(sa.select(jobs.c.id).where(_running(attempt))) is not None

    def report(self, attempt: Attempt, progress: Progress, epoch: Epoch | None = None) -> bool:
        """Records an epoch, or else just progress. Returns whether the attempt should go on."""
        with self._database.begin() as transaction:
            row = _advance(transaction, _running(attempt), progress=progress.model_dump())
            if row is None:
                return False
            if epoch:
                _add_event(transaction, row, "epoch", epoch, epoch.epoch)
            else:
                _add_event(transaction, row, "progress", progress)
        self._bell.ring(EVENTS_TOPIC, row.id)
        return True

    def succeed(
        self, attempt: Attempt, progress: Progress, result: Result, model: bytes, report: str
    ) -> None:
        key = self._files.save_model(*attempt, model)
        outcome = {"progress": progress.model_dump(), "result": result.model_dump()}
        if not self._move(_current(attempt), "succeeded", report, model_file=key, **outcome):
            self._files.delete(key)

    def fail(self, attempt: Attempt, failure: Failure) -> None:
        self._move(_current(attempt), "failed", error=failure.model_dump())

    def requeue(self, attempt: Attempt, *, worker_lost: bool) -> None:
        """Queues the next attempt, unless this job has now cost too many workers."""
        lost = jobs.c.workers_lost + int(worker_lost)
        if not self._move(
            _current(attempt) & (lost < MAX_WORKERS_LOST),
            "queued",
            attempt=attempt.number + 1,
            workers_lost=lost,
            queued_at=time.time(),
        ):
            self.fail(attempt, WORKER_LOST)

    def _move(
        self,
        which: sa.ColumnElement[bool],
        status: Status,
        report: str | None = None,
        **values: object,
    ) -> Row | None:
        """None, with nothing changed, unless the job can reach `status` from where it is."""
        if status not in ACTIVE:
            values["finished_at"] = time.time()
        allowed = which & jobs.c.status.in_(REACHED_FROM[status])
        with self._database.begin() as transaction:
            row = _advance(transaction, allowed, status=status, **values)
            if row is None:
                return None
            if report:
                transaction.execute(sa.insert(reports), {"job_id": row.id, "data": report})
            self._record_status(transaction, row)
        self._announce_status(row)
        return row

    def _record_status(self, transaction: sa.Connection, row: Row) -> None:
        _add_event(transaction, row, "status", StatusChange.model_validate(row))
        if row.status == "queued":
            attempt = Attempt(row.id, row.attempt)
            self._queue.add(transaction, attempt, row.type, row.owner, row.priority)

    def _announce_status(self, row: Row) -> None:
        if row.status == "queued":
            self._queue.wake(row.type)
        self._bell.ring(EVENTS_TOPIC, row.id)
        log.info("job %s %s (%s, attempt %d)", row.id, row.status, row.type, row.attempt)


def _current(attempt: Attempt) -> sa.ColumnElement[bool]:
    return (jobs.c.id == attempt.id) & (jobs.c.attempt == attempt.number)


def _running(attempt: Attempt) -> sa.ColumnElement[bool]:
    return _current(attempt) & (jobs.c.status == "running")


def _advance(
    transaction: sa.Connection, which: sa.ColumnElement[bool], **values: object
) -> Row | None:
    """Updates the job, and takes the number of its next event."""
    update = sa.update(jobs).where(which).values(last_event=jobs.c.last_event + 1, **values)
    return transaction.execute(update.returning(jobs)).one_or_none()


def _add_event(
    transaction: sa.Connection, row: Row, kind: EventKind, data: Record, epoch: int | None = None
) -> None:
    event = {"job_id": row.id, "number": row.last_event, "kind": kind, "epoch": epoch}
    transaction.execute(sa.insert(events), event | {"data": data.model_dump_json()})
