"""A job's states, and every write that moves it between them.

Each write is one transaction that starts by updating the job's row, if the job is in a state that
allows it. That numbers the job's events in order, and makes a write from a cancelled or
superseded attempt do nothing. A write whose answer was lost in an outage can be repeated.

Each trip through the queue is a `turn`, and that is what an `Attempt` numbers. The job's own
`attempt` rises only when a worker is lost.
"""

import logging
import time
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from convforge_engine.records import Record
from convforge_server.bell import Bell
from convforge_server.errors import ConflictError
from convforge_server.files import Files
from convforge_server.job_files import JobFiles, Saved
from convforge_server.new_jobs import NewJob, first_event, first_row
from convforge_server.queue import Attempt, Entry, Queue
from convforge_server.records import (
    Epoch,
    EventKind,
    Failure,
    Progress,
    Result,
    Status,
    StatusChange,
)
from convforge_server.store.database import Row, read_all, read_first, writing
from convforge_server.store.inserts import insert_all, insert_and_read
from convforge_server.store.job_queries import JobQueries
from convforge_server.store.tables import events, jobs, reports

log = logging.getLogger(__name__)

UNDER_WAY: tuple[Status, ...] = ("queued", "running")
ACTIVE: tuple[Status, ...] = (*UNDER_WAY, "paused")
REACHED_FROM: dict[Status, tuple[Status, ...]] = {
    "queued": ACTIVE,  # again, for a new turn
    "running": ("queued",),
    "paused": UNDER_WAY,
    "succeeded": ("running",),
    "failed": UNDER_WAY,
    "cancelled": ACTIVE,
}
EVENTS_TOPIC = "events"
RECENT_EVENTS = 100  # progress events older than these are dropped
MAX_WORKERS_LOST = 3
WORKER_LOST = Failure(
    code="worker_lost",
    message=f"{MAX_WORKERS_LOST} workers died or hung while running this job. The usual cause is "
    "the machine running out of memory: use a smaller batch_size or network.",
)

# These run many times for each job, and building one takes longer than running it.
_IN_TURN = (
    (jobs.c.id == sa.bindparam("job"))
    & (jobs.c.turn == sa.bindparam("number"))
    & (jobs.c.status == sa.bindparam("expected"))
)
_ROW_IN_TURN = sa.select(jobs).where(_IN_TURN)
_ID_IN_TURN = sa.select(jobs.c.id).where(_IN_TURN)
_NEXT_EVENT = sa.update(jobs).values(last_event=jobs.c.last_event + 1)
_SET_PROGRESS = _NEXT_EVENT.where(_IN_TURN).returning(jobs.c.id, jobs.c.last_event)
_INSERT_EVENT = sa.insert(events)


class Jobs:
    def __init__(
        self, database: sa.Engine, queries: JobQueries, queue: Queue, files: Files, bell: Bell
    ) -> None:
        self._database = database
        self._queries = queries
        self._queue = queue
        self.files = JobFiles(files)
        self._bell = bell

    def create(self, new_jobs: Collection[NewJob]) -> list[Row]:
        """All or none. Raises `IntegrityError` if a key is used, or a dataset or parent gone."""
        with self._database.begin() as transaction:
            rows = insert_and_read(transaction, jobs, [*map(first_row, new_jobs)])
            insert_all(transaction, events, [first_event(row.id) for row in rows])
            self._enqueue(transaction, *rows)
        for device_type in {row.type for row in rows}:
            self._queue.wake(device_type)
        for row in rows:
            _log_status(row)
        return rows

    def create_runs(self, add_sweep: sa.Executable, runs: Sequence[dict[str, Any]]) -> Row:
        """As `create`, for thousands, which are not read back. Returns the sweep's row."""
        first_events = [first_event(run["id"]) for run in runs]
        entries = [Entry(Attempt(r["id"], 1), r["type"], r["owner"], r["priority"]) for r in runs]
        with self._database.begin() as transaction:
            sweep = transaction.execute(add_sweep).one()
            insert_all(transaction, jobs, runs)
            insert_all(transaction, events, first_events)
            self._queue.add_all(transaction, entries)
        for device_type in {entry.worker_type for entry in entries}:
            self._queue.wake(device_type)
        return sweep

    def cancel_runs(self, sweep_id: str) -> int:
        """As `cancel` for each of the sweep's active runs, all at once. Returns their number."""
        update = (
            _NEXT_EVENT.where(jobs.c.sweep_id == sweep_id, jobs.c.status.in_(ACTIVE))
            .values(status="cancelled", **_ending())
            .returning(*jobs.c["id", "status", "attempt", "turn", "last_event", "started_at"])
        )
        with self._database.begin() as transaction:
            if rows := transaction.execute(update).all():
                changes = [_event(row, "status", StatusChange.model_validate(row)) for row in rows]
                insert_all(transaction, events, changes)
                self._queue.withdraw(transaction, *(Attempt(row.id, row.turn) for row in rows))
        self._bell.ring(EVENTS_TOPIC, sweep_id)
        for row in rows:
            if row.started_at:  # the others' streams find out at the next poll
                self._bell.ring(EVENTS_TOPIC, row.id)
                self.files.prune(row.id, keep=None)
        return len(rows)

    def cancel(self, job_id: str) -> Row:
        """Cancelling twice is harmless. A worker notices at its next write or check."""
        return self._interrupt(job_id, "cancelled")

    def pause(self, job_id: str) -> Row:
        """A worker notices as for a cancel, and saves a checkpoint before it lets go."""
        return self._interrupt(job_id, "paused")

    def resume(self, job_id: str) -> Row:
        """Harmless for a job that is already queued or running."""
        paused = (jobs.c.id == job_id) & (jobs.c.status == "paused")
        row = self._move(paused, "queued", turn=jobs.c.turn + 1) or self._queries.row(job_id)
        if row.status not in ACTIVE:
            raise _finished(row)
        return row

    def delete(self, job_id: str) -> None:
        row = self._queries.row(job_id)
        if row.status in ACTIVE:
            raise ConflictError("job_active", f"Job {job_id} is {row.status}. Cancel it first.")
        if row.sweep_id:
            raise ConflictError(
                "job_in_sweep",
                f"Job {job_id} is a run of sweep {row.sweep_id}, whose summary counts it. Delete "
                "the sweep.",
            )
        with writing(self._database) as transaction:
            self.remove(transaction, jobs.c.id == job_id)
        self.files.prune(job_id, keep=None)

    def remove(self, transaction: sa.Connection, which: sa.ColumnElement[bool]) -> list[str]:
        """Deletes jobs that have ended. Returns the ids of those that may have files to prune."""
        # On PostgreSQL, this lock keeps a new child out until the jobs have gone.
        locked = sa.select(jobs.c.id, jobs.c.started_at).where(which).with_for_update()
        started = [row.id for row in transaction.execute(locked) if row.started_at]
        parents = sa.select(jobs.c.id).where(which).correlate(None)
        children = sa.select(jobs).where(jobs.c.parent_id.in_(parents), jobs.c.status.in_(ACTIVE))
        if child := transaction.execute(children.limit(1)).first():
            raise ConflictError(
                "job_in_use",
                f"Job {child.id} continues job {child.parent_id} and is {child.status}. Wait for "
                "it, or cancel it.",
            )
        transaction.execute(sa.delete(jobs).where(which))
        return started

    def start(self, attempt: Attempt, worker_id: str) -> Row | None:
        """None if the job was cancelled, paused or requeued while this attempt waited."""
        first_start = sa.func.coalesce(jobs.c.started_at, time.time())
        row = self._move(_current(attempt), "running", worker_id=worker_id, started_at=first_start)
        return row or self._find(_running(attempt) & (jobs.c.worker_id == worker_id))

    def row_if(self, attempt: Attempt, status: Status) -> Row | None:
        """The job, if this is its current turn and it has that status."""
        return read_first(self._database, _ROW_IN_TURN, **_in(attempt, status))

    def is_wanted(self, attempt: Attempt) -> bool:
        return bool(read_all(self._database, _ID_IN_TURN, **_in(attempt, "running")))

    def takes_checkpoint(self, job_id: str, worker_id: str) -> bool:
        return self._find(_last_run_by(job_id, worker_id)) is not None

    def report(self, attempt: Attempt, progress: Progress, epoch: Epoch | None = None) -> bool:
        """Records an epoch, or else just progress. Returns whether the attempt should go on."""
        try:
            with self._database.begin() as transaction:
                change = _in(attempt, "running") | {"progress": progress.model_dump()}
                row = transaction.execute(_SET_PROGRESS, change).one_or_none()
                if row is None:
                    return False
                if epoch:
                    transaction.execute(_INSERT_EVENT, _event(row, "epoch", epoch, epoch.epoch))
                else:
                    transaction.execute(_INSERT_EVENT, _event(row, "progress", progress))
                    _drop_old_progress(transaction, row)
        except IntegrityError:  # the epoch is there already
            return True
        self._bell.ring(EVENTS_TOPIC, row.id)
        return True

    def keep_checkpoint(self, attempt: Attempt, worker_id: str, checkpoint: Saved) -> None:
        """It replaces the one before, unless the job has ended or another worker has started it."""
        update = sa.update(jobs).where(_last_run_by(attempt.id, worker_id))
        with self._database.begin() as transaction:
            transaction.execute(
                update.values(checkpoint_file=checkpoint.key, stored_bytes=checkpoint.size)
            )
        self._prune(attempt)

    def succeed(
        self, attempt: Attempt, progress: Progress, result: Result, model: Saved, report: str
    ) -> None:
        outcome = {"progress": progress.model_dump(), "result": result.model_dump()}
        stored = {"model_file": model.key, "stored_bytes": model.size}
        if not self._move(_current(attempt), "succeeded", report, **outcome, **stored):
            self._prune(attempt)

    def fail(self, attempt: Attempt, failure: Failure) -> None:
        self._move(_current(attempt), "failed", error=failure.model_dump())

    def requeue(self, attempt: Attempt, *, worker_lost: bool) -> None:
        """Queues the next turn, unless this job has now cost too many workers."""
        following = jobs.c.attempt + int(worker_lost)
        allowed = _running(attempt) & (following <= MAX_WORKERS_LOST)
        if self._move(allowed, "queued", turn=attempt.number + 1, attempt=following):
            return
        if self.pass_turn(attempt):  # it had not started, so it is not to blame
            return
        if not self._move(_running(attempt), "failed", error=WORKER_LOST.model_dump()):
            self._prune(Attempt(attempt.id, 0))  # if it has ended, its worker may have left files

    def pass_turn(self, attempt: Attempt) -> bool:
        """Puts a job that was taken but not started back at the head of its owner's line."""
        update = sa.update(jobs).where(_current(attempt), jobs.c.status == "queued")
        with self._database.begin() as transaction:
            row = transaction.execute(update.values(turn=jobs.c.turn + 1).returning(jobs)).first()
            if row is None:
                return False
            self._enqueue(transaction, row)
        self._queue.wake(row.type)
        return True

    def _interrupt(self, job_id: str, status: Status) -> Row:
        row = self._move(jobs.c.id == job_id, status) or self._queries.row(job_id)
        if row.status not in (status, *ACTIVE):
            raise _finished(row)
        return row if row.status == status else self._interrupt(job_id, status)  # just resumed

    def _find(self, which: sa.ColumnElement[bool]) -> Row | None:
        return read_first(self._database, sa.select(jobs).where(which))

    def _prune(self, attempt: Attempt) -> None:
        """A later turn's files are spared while the job is active: they may soon be pointed to."""
        row = self._find(jobs.c.id == attempt.id)
        if row and row.status in ACTIVE:
            self.files.prune(row.id, keep=row.checkpoint_file, last_turn=attempt.number)
        else:
            self.files.prune(attempt.id, keep=row.model_file if row else None)

    def _move(
        self,
        which: sa.ColumnElement[bool],
        status: Status,
        report: str | None = None,
        **values: object,
    ) -> Row | None:
        """None, with nothing changed, unless the job can reach `status` from where it is."""
        if status not in ACTIVE:
            values = _ending() | values
        allowed = which & jobs.c.status.in_(REACHED_FROM[status])
        update = _NEXT_EVENT.where(allowed).values(status=status, **values).returning(jobs)
        with self._database.begin() as transaction:
            row = transaction.execute(update).one_or_none()
            if row is None:
                return None
            if report:
                transaction.execute(sa.insert(reports), {"job_id": row.id, "data": report})
            self._record_status(transaction, row)
        self._announce_status(row)
        if status not in ACTIVE and row.started_at:
            self.files.prune(row.id, keep=row.model_file)
        return row

    def _record_status(self, transaction: sa.Connection, row: Row) -> None:
        transaction.execute(_INSERT_EVENT, _event(row, "status", StatusChange.model_validate(row)))
        if row.status == "queued":
            self._enqueue(transaction, row)
        elif row.status in ("paused", "cancelled"):
            self._queue.withdraw(transaction, Attempt(row.id, row.turn))

    def _enqueue(self, transaction: sa.Connection, *rows: Row) -> None:
        """A job that comes back keeps its place, ahead of those that have never left the queue."""
        entries = [
            Entry(Attempt(row.id, row.turn), row.type, row.owner, row.priority, ahead=row.turn > 1)
            for row in rows
        ]
        self._queue.add_all(transaction, entries)

    def _announce_status(self, row: Row) -> None:
        if row.status == "queued":
            self._queue.wake(row.type)
        self._bell.ring(EVENTS_TOPIC, row.id)
        if row.sweep_id:
            self._bell.ring(EVENTS_TOPIC, row.sweep_id)
        _log_status(row)


def _log_status(row: Row) -> None:
    level, why = (logging.WARNING, f": {row.error['message']}") if row.error else (logging.INFO, "")
    log.log(level, "job %s %s (%s, attempt %d)%s", row.id, row.status, row.type, row.attempt, why)


def _ending() -> dict[str, object]:
    return {"finished_at": time.time(), "checkpoint_file": None, "stored_bytes": 0}


def _in(attempt: Attempt, status: Status) -> dict[str, object]:
    return {"job": attempt.id, "number": attempt.number, "expected": status}


def _current(attempt: Attempt) -> sa.ColumnElement[bool]:
    return (jobs.c.id == attempt.id) & (jobs.c.turn == attempt.number)


def _running(attempt: Attempt) -> sa.ColumnElement[bool]:
    return _current(attempt) & (jobs.c.status == "running")


def _last_run_by(job_id: str, worker_id: str) -> sa.ColumnElement[bool]:
    """Still true once the job is paused, or resumed, when its worker has a checkpoint to save."""
    return (jobs.c.id == job_id) & (jobs.c.worker_id == worker_id) & jobs.c.status.in_(ACTIVE)


def _finished(row: Row) -> ConflictError:
    verb = "was" if row.status == "cancelled" else "has"
    return ConflictError("job_finished", f"Job {row.id} {verb} already {row.status}.")


def _event(row: Row, kind: EventKind, data: Record, epoch: int | None = None) -> dict[str, object]:
    event = {"job_id": row.id, "number": row.last_event, "kind": kind, "epoch": epoch}
    return event | {"data": data.model_dump_json()}


def _drop_old_progress(transaction: sa.Connection, row: Row) -> None:
    if row.last_event > RECENT_EVENTS:
        old = (events.c.job_id == row.id) & (events.c.number <= row.last_event - RECENT_EVENTS)
        transaction.execute(sa.delete(events).where(old, events.c.kind == "progress"))
