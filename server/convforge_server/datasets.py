"""An uploaded dataset's states, and every write to its row and its files.

A row goes from `processing` to `ready` or `failed`. It points first to its upload, then to its
arrays, which one owner's rows with the same content share, and no other owner's. A key is never
used twice, so files that have stopped being wanted stay so, and any machine may remove them.
"""

import logging
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from convforge_engine.data.stored import Summary
from convforge_server.bell import Bell
from convforge_server.errors import ConflictError
from convforge_server.files import Files
from convforge_server.ids import first_id_at, new_id
from convforge_server.jobs import ACTIVE, MAX_WORKERS_LOST
from convforge_server.queue import Attempt, Entry, Queue
from convforge_server.records import DatasetProgress, Failure
from convforge_server.store.database import Row, read_all, writing
from convforge_server.store.dataset_queries import DatasetQueries
from convforge_server.store.tables import datasets, jobs

log = logging.getLogger(__name__)

UPLOADS, ARRAYS = "uploads", "datasets"  # folders of the file store
# An upload is stored before its row is written, so one without a row is spared this long.
STORING_SECONDS = 24 * 3600
DELETED_TOPIC = "deleted"
WORKER_LOST = Failure(
    code="worker_lost",
    message=f"{MAX_WORKERS_LOST} workers died while decoding this upload. The usual cause is the "
    "machine running out of memory: upload fewer images, or give a smaller size.",
)


@dataclass(frozen=True)
class NewDataset:
    owner: str
    name: str
    upload_sha256: str  # of the files and the size asked for


class Datasets:
    def __init__(
        self, database: sa.Engine, queries: DatasetQueries, queue: Queue, files: Files, bell: Bell
    ) -> None:
        self._database = database
        self._queries = queries
        self._queue = queue
        self._files = files
        self._bell = bell

    def create(self, dataset: NewDataset, upload: Path) -> Row:
        """Queues the folder `upload` for decoding, unless its owner has sent the same before."""
        lost = self._lost(_same_upload(dataset))
        with self._writing(dataset.owner) as transaction:
            if row := _repeat(transaction, dataset, lost):
                return row
        dataset_id, stored_bytes = new_id(), folder_bytes(upload)
        try:
            self._files.move_in(upload, upload_key(dataset_id))  # slow, so outside the lock
        except OSError:
            self._clear(upload_key(dataset_id))
            raise
        # After a database error it is left to a sweep: a commit with no answer may yet take effect.
        with self._writing(dataset.owner) as transaction:
            if not (row := _repeat(transaction, dataset, lost)):
                values = {"id": dataset_id, "status": "processing", "stored_bytes": stored_bytes}
                self._enqueue(transaction, row := _insert(transaction, dataset, **values))
        if row.id == dataset_id:
            self._queue.wake("dataset")
        else:
            self._clear(upload_key(dataset_id))
        return row

    def delete(self, found: Row) -> None:
        """A worker that is decoding it stops at its next report."""
        with self._writing(found.owner) as transaction:
            # The row's lock waits for any job that is being queued on it, and holds back the next.
            this = datasets.c.id == found.id
            locked = transaction.execute(sa.select(datasets).where(this).with_for_update()).first()
            row = locked or found
            _refuse_if_in_use(transaction, row)
            transaction.execute(sa.delete(datasets).where(this))
            self._queue.withdraw(transaction, Attempt(row.id, row.attempt))
        self._clear(upload_key(row.id), row.folder)
        self._bell.ring(DELETED_TOPIC, row.id)

    def share(self, dataset_id: str, shared: bool) -> Row:
        with self._database.begin() as transaction:
            row = _update(transaction, datasets.c.id == dataset_id, shared=shared)
        return row or self._queries.row(dataset_id)

    def report(self, attempt: Attempt, progress: DatasetProgress) -> bool:
        """Returns whether the attempt should go on."""
        with self._database.begin() as transaction:
            return (
                _update(transaction, _current(attempt), progress=progress.model_dump()) is not None
            )

    def store_arrays(self, attempt: Attempt, arrays: Path) -> None:
        self._files.delete(key := _arrays_key(attempt))  # what an earlier try left
        self._files.move_in(arrays, key)

    def succeed(self, attempt: Attempt, owner: str, summary: Summary, stored_bytes: int) -> None:
        """Follows `store_arrays`. They are dropped again if the owner already has the same."""
        outcome = {"summary": summary.model_dump(mode="json"), "stored_bytes": stored_bytes}
        # As text: PostgreSQL's JSON operators fail on a summary with a NUL in any name.
        same = sa.cast(datasets.c.summary, sa.Text).contains(f'"digest": "{summary.digest}"')
        same &= datasets.c.owner == owner
        twins = sa.select(datasets.c.folder).where(same, datasets.c.folder.not_in(self._lost(same)))
        with self._writing(owner) as transaction:
            folder = transaction.scalar(twins.limit(1)) or _arrays_key(attempt)
            if _update(transaction, _current(attempt), status="ready", folder=folder, **outcome):
                log.info("dataset %s ready: %d images", attempt.id, summary.examples)
        self._clear(_arrays_key(attempt), upload_key(attempt.id))

    def fail(self, attempt: Attempt, failure: Failure) -> None:
        outcome = {"status": "failed", "error": failure.model_dump(), "stored_bytes": 0}
        with self._database.begin() as transaction:
            if _update(transaction, _current(attempt), **outcome):
                log.info("dataset %s failed: %s", attempt.id, failure.code)
        self._clear(_arrays_key(attempt), upload_key(attempt.id))

    def requeue(self, attempt: Attempt, *, worker_lost: bool) -> None:
        """Queues the next attempt, unless this upload has now cost too many workers."""
        lost = datasets.c.workers_lost + int(worker_lost)
        with self._database.begin() as transaction:
            allowed = _current(attempt) & (lost < MAX_WORKERS_LOST)
            again = {"attempt": attempt.number + 1, "workers_lost": lost, "progress": None}
            if row := _update(transaction, allowed, **again):
                self._enqueue(transaction, row)
        if row:
            self._queue.wake("dataset")
            self._clear(_arrays_key(attempt))
        else:
            self.fail(attempt, WORKER_LOST)

    def sweep(self) -> None:
        """Removes the files that a process was killed too soon to clear."""
        stored = self._files.keys(UPLOADS) | self._files.keys(ARRAYS)
        rows = read_all(self._database, sa.select(datasets.c.id))
        young = upload_key(first_id_at(time.time() - STORING_SECONDS))
        arriving = {key for key in stored if key.startswith(UPLOADS) and key >= young}
        arriving -= {upload_key(row.id) for row in rows}
        for key in stored - arriving - self._wanted(sa.true()):
            self._files.delete(key)

    def _clear(self, *keys: str | None) -> None:
        """Removes those that no row wants. If that fails, a later sweep will."""
        given = set(filter(None, keys))
        with suppress(OSError, SQLAlchemyError):
            concerned = datasets.c.folder.in_(given) | (datasets.c.status == "processing")
            for key in given - self._wanted(concerned):
                self._files.delete(key)

    def _wanted(self, which: sa.ColumnElement[bool]) -> set[str]:
        columns = datasets.c["id", "attempt", "status", "folder"]
        wanted = set()
        for row in read_all(self._database, sa.select(*columns).where(which)):
            wanted.add(row.folder)
            if row.status == "processing":
                wanted |= {upload_key(row.id), _arrays_key(Attempt(row.id, row.attempt))}
        return wanted

    def _lost(self, which: sa.ColumnElement[bool]) -> set[str]:
        """The keys of these rows' arrays that the store lacks. Uploading again replaces them."""
        rows = read_all(self._database, sa.select(datasets.c.folder).where(which).distinct())
        return {row.folder for row in rows if row.folder and not self._files.exists(row.folder)}

    def _writing(self, owner: str) -> AbstractContextManager[sa.Connection]:
        """So that no row comes to share the arrays of one that is being deleted."""
        return writing(self._database, f"datasets of {owner}")

    def _enqueue(self, transaction: sa.Connection, row: Row) -> None:
        self._queue.add_all(
            transaction, [Entry(Attempt(row.id, row.attempt), "dataset", row.owner)]
        )


def upload_key(dataset_id: str) -> str:
    return f"{UPLOADS}/{dataset_id}"


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _arrays_key(attempt: Attempt) -> str:
    return f"{ARRAYS}/{attempt.id}-{attempt.number}"


def _same_upload(dataset: NewDataset) -> sa.ColumnElement[bool]:
    return (datasets.c.owner == dataset.owner) & (datasets.c.upload_sha256 == dataset.upload_sha256)


def _repeat(transaction: sa.Connection, dataset: NewDataset, lost: set[str]) -> Row | None:
    """The row that the same upload made or, under another name, a new one with its arrays."""
    rows = transaction.execute(sa.select(datasets).where(_same_upload(dataset))).all()
    ready = [row for row in rows if row.folder and row.folder not in lost]
    for row in ready + [row for row in rows if row.status == "processing"]:
        if row.name == dataset.name:  # the name now stands for this one again
            return _update(transaction, datasets.c.id == row.id, uploaded_at=time.time())
    if not ready:
        return None
    shared = {name: getattr(ready[0], name) for name in ("folder", "summary", "stored_bytes")}
    return _insert(transaction, dataset, id=new_id(), status="ready", **shared)


def _refuse_if_in_use(transaction: sa.Connection, dataset: Row) -> None:
    using = sa.select(jobs).where(jobs.c.dataset_id == dataset.id, jobs.c.status.in_(ACTIVE))
    if job := transaction.execute(using.limit(1)).first():
        which = f"Job {job.id}" if job.owner == dataset.owner else "Another user's job"
        raise ConflictError(
            "dataset_in_use", f"{which} is {job.status} on this dataset. Wait for it, or cancel it."
        )


def _insert(transaction: sa.Connection, dataset: NewDataset, **values: object) -> Row:
    """It takes the place of failed tries under the same name."""
    namesakes = (datasets.c.owner == dataset.owner) & (datasets.c.name == dataset.name)
    transaction.execute(sa.delete(datasets).where(namesakes, datasets.c.status == "failed"))
    values |= {"attempt": 1, "workers_lost": 0, "uploaded_at": time.time()}
    return transaction.execute(
        sa.insert(datasets).returning(datasets), vars(dataset) | values
    ).one()


def _update(
    transaction: sa.Connection, which: sa.ColumnElement[bool], **values: object
) -> Row | None:
    update = sa.update(datasets).where(which).values(values)
    return transaction.execute(update.returning(datasets)).one_or_none()


def _current(attempt: Attempt) -> sa.ColumnElement[bool]:
    mine = (datasets.c.id == attempt.id) & (datasets.c.attempt == attempt.number)
    return mine & (datasets.c.status == "processing")
