"""Creates, cancels and deletes a sweep. Each is one transaction, over all of its runs."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from convforge_server.errors import ConflictError
from convforge_server.ids import new_id
from convforge_server.jobs import ACTIVE, Jobs
from convforge_server.new_jobs import NewJob, run_rows
from convforge_server.store.database import Row, writing
from convforge_server.store.tables import jobs, sweeps
from convforge_server.sweeps.queries import SweepQueries
from convforge_server.sweeps.records import Metric, SweepSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NewSweep:
    owner: str
    idempotency_key: str | None
    request_sha256: str
    spec: SweepSpec
    metric: Metric
    settings: Sequence[NewJob]
    seeds: Sequence[int]


class Sweeps:
    def __init__(self, database: sa.Engine, queries: SweepQueries, job_writes: Jobs) -> None:
        self._database = database
        self._queries = queries
        self._jobs = job_writes

    def create(self, sweep: NewSweep) -> Row:
        """Raises `IntegrityError` if its key is used, or a dataset or parent gone."""
        sweep_id = new_id()
        insert = sa.insert(sweeps).values(
            id=sweep_id,
            owner=sweep.owner,
            idempotency_key=sweep.idempotency_key,
            request_sha256=sweep.request_sha256,
            created_at=time.time(),
            spec=sweep.spec.model_dump(),
            dataset_name=", ".join(dict.fromkeys(job.dataset_name for job in sweep.settings)),
            metric=sweep.metric,
        )
        runs = run_rows(sweep_id, sweep.settings, sweep.seeds)
        row = self._jobs.create_runs(insert.returning(sweeps), runs)
        log.info("sweep %s queued (%d runs)", sweep_id, len(runs))
        return row

    def cancel(self, sweep: Row) -> None:
        """Runs that have ended stay as they are. Cancelling twice is harmless."""
        if self._jobs.cancel_runs(sweep.id):
            log.info("sweep %s cancelled", sweep.id)
        elif (status := self._queries.listed(sweep).status) != "cancelled":
            raise ConflictError("sweep_finished", f"Sweep {sweep.id} has already {status}.")

    def delete(self, sweep: Row) -> None:
        if (status := self._queries.listed(sweep).status) in ACTIVE:
            raise ConflictError("sweep_active", f"Sweep {sweep.id} is {status}. Cancel it first.")
        with writing(self._database) as transaction:
            with_files = self._jobs.remove(transaction, jobs.c.sweep_id == sweep.id)
            transaction.execute(sa.delete(sweeps).where(sweeps.c.id == sweep.id))
        for job_id in with_files:
            self._jobs.files.prune(job_id, keep=None)
