"""An uploaded dataset's states, and every write to its row and its files.

A row goes from `processing` to `ready` or `failed`. It points first to its upload, then to its
arrays, which are named by content and shared by all rows with that content. Files move into and
out of the store only under the database's write lock, so `sweep` may remove any without a row.
"""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from convforge_engine.data.named import NAMED
from convforge_engine.data.stored import Summary
from convforge_server.bell import Bell
from convforge_server.errors import ConflictError
from convforge_server.files import Files, sync_folder
from convforge_server.ids import new_id
from convforge_server.jobs import ACTIVE, MAX_WORKERS_LOST
from convforge_server.queue import Attempt, Queue
from convforge_server.records import DatasetProgress, Failure
from convforge_server.scratch import Scratch
from convforge_server.store.database import Row, writing
from convforge_server.store.dataset_queries import DatasetQueries
from convforge_server.store.tables import datasets, jobs

log = logging.getLogger(__name__)

UPLOADS, ARRAYS = "uploads", "datasets"  # folders of the file store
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
        self,
        database: sa.Engine,
        queries: DatasetQueries,
        queue: Queue,
        files: Files,
        scratch: Scratch,
        bell: Bell,
    ) -> None:
        self._database = database
        self._queries = queries
        self._queue = queue
        self._files = files
        self._scratch = scratch
        self._bell = bell

    def create(self, dataset: NewDataset, upload: Path) -> Row:
        """Queues the folder `upload` for decoding, unless its owner has sent the same before."""
        with writing(self._database) as transaction:
            row = self._repeat(transaction, dataset)
        if row:
            return row
        sync_folder(upload)  # slow, so outside the lock, and only for what is new
        with writing(self._database) as transaction:
            if row := self._repeat(transaction, dataset):
                return row
            row = _insert(transaction, dataset, status="processing")
            self._files.move_in(upload, f"{UPLOADS}/{row.id}")
            self._enqueue(transaction, row)
        self._queue.wake("dataset")
        return row

    def delete(self, dataset_id: str) -> None:
        """A worker that is decoding it stops at its next report."""
        if dataset_id in NAMED:
            raise ConflictError("dataset_built_in", f"{dataset_id} is built in, and stays.")
        with writing(self._database) as transaction:
            row = self._queries.row(dataset_id)
            using = sa.select(jobs).where(jobs.c.dataset_id == row.id, jobs.c.status.in_(ACTIVE))
            if job := transaction.execute(using.limit(1)).first():
                raise ConflictError(
                    "dataset_in_use",
                    f"Job {job.id} is {job.status} on this dataset. Wait for it, or cancel it.",
                )
            transaction.execute(sa.delete(datasets).where(datasets.c.id == row.id))
        self.sweep()
        self._bell.ring(DELETED_TOPIC, row.id)

    def report(self, attempt: Attempt, progress: DatasetProgress) -> bool:
        """Returns whether the attempt should go on."""
        with self._database.begin() as transaction:
            return (
                _update(transaction, _current(attempt), progress=progress.model_dump()) is not None
            )

    def succeed(self, attempt: Attempt, summary: Summary, arrays: Path) -> None:
        key = f"{ARRAYS}/{summary.digest}"
        sync_folder(arrays)
        with writing(self._database) as transaction:
            outcome = {"folder": key, "summary": summary.model_dump(mode="json")}
            if _update(transaction, _current(attempt), status="ready", **outcome):
                self._files.move_in(arrays, key)
                log.info("dataset %s ready: %d images", attempt.id, summary.examples)
        self.sweep()

    def fail(self, attempt: Attempt, failure: Failure) -> None:
        with self._database.begin() as transaction:
            if _update(transaction, _current(attempt), status="failed", error=failure.model_dump()):
                log.info("dataset %s failed: %s", attempt.id, failure.code)
        self.sweep()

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
            self.sweep()
        else:
            self.fail(attempt, WORKER_LOST)

    def sweep(self) -> None:
        """Removes the files that no row points to, and what killed processes left."""
        with self._scratch.folder() as rubbish, writing(self._database) as transaction:
            rows = transaction.execute(
                sa.select(datasets.c.id, datasets.c.status, datasets.c.folder)
            ).all()
            wanted = {row.folder for row in rows}
            wanted |= {f"{UPLOADS}/{row.id}" for row in rows if row.status == "processing"}
            for key in (self._files.keys(UPLOADS) | self._files.keys(ARRAYS)) - wanted:
                self._files.move_out(key, rubbish / new_id())
        self._scratch.sweep()

    def _repeat(self, transaction: sa.Connection, dataset: NewDataset) -> Row | None:
        """The row that the same upload made or, under another name, a new one with its arrays."""
        same = sa.select(datasets).where(
            datasets.c.owner == dataset.owner, datasets.c.upload_sha256 == dataset.upload_sha256
        )
        rows = transaction.execute(same).all()
        ready = [row for row in rows if row.folder and self._files.exists(row.folder)]
        for row in ready + [row for row in rows if row.status == "processing"]:
            if row.name == dataset.name:  # the name now stands for this one again
                return _update(transaction, datasets.c.id == row.id, uploaded_at=time.time())
        if not ready:
            return None
        shared = {"folder": ready[0].folder, "summary": ready[0].summary}
        return _insert(transaction, dataset, status="ready", **shared)

    def _enqueue(self, transaction: sa.Connection, row: Row) -> None:
        self._queue.add(transaction, Attempt(row.id, row.attempt), "dataset", row.owner, priority=0)


def _insert(transaction: sa.Connection, dataset: NewDataset, **values: object) -> Row:
    """It takes the place of failed tries under the same name."""
    namesakes = (datasets.c.owner == dataset.owner) & (datasets.c.name == dataset.name)
    transaction.execute(sa.delete(datasets).where(namesakes, datasets.c.status == "failed"))
    values |= {"id": new_id(), "attempt": 1, "workers_lost": 0, "uploaded_at": time.time()}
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
