"""Reads sweeps. All that changes about one is worked out from its runs, so each counts once."""

import time
from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from convforge_server.errors import NotFoundError
from convforge_server.jobs import ACTIVE
from convforge_server.records import Caller, Page, Status
from convforge_server.store.database import Row, read_all, read_first
from convforge_server.store.tables import jobs, sweeps
from convforge_server.store.workers import Workers
from convforge_server.sweeps.grid import settings_of
from convforge_server.sweeps.records import ListedSweep, Sweep, SweepProgress, SweepSpec
from convforge_server.sweeps.summary import Run, summarise

_TALLIES = (
    sa.select(
        jobs.c.sweep_id,
        jobs.c.status,
        jobs.c.type,
        sa.func.count().label("runs"),
        sa.func.min(jobs.c.started_at).label("started_at"),
        sa.func.max(jobs.c.finished_at).label("finished_at"),
    )
    .where(jobs.c.sweep_id.in_(sa.bindparam("ids", expanding=True)))
    .group_by(jobs.c.sweep_id, jobs.c.status, jobs.c.type)
)
_OF_SWEEP = jobs.c.sweep_id == sa.bindparam("id")
_ENDED_RUNS = (
    sa.select(
        jobs.c.setting,
        jobs.c.seed,
        jobs.c.status,
        jobs.c.result["accuracy"].as_float(),
        jobs.c.result["balanced_accuracy"].as_float(),
        jobs.c.result["test", "accuracy"].as_float(),
        jobs.c.result["train_seconds"].as_float(),
        jobs.c.result["split"].as_string(),
        jobs.c.result["split_size"].as_integer(),
        jobs.c.error,
    )
    .where(_OF_SWEEP, jobs.c.status.in_(["succeeded", "failed", "cancelled"]))
    .order_by(jobs.c.id)
)
_RUNS = (
    sa.select(*jobs.c["id", "setting", "seed", "status", "result", "error"])
    .where(_OF_SWEEP)
    .order_by(jobs.c.setting, jobs.c.id)
)


class SweepQueries:
    def __init__(self, database: sa.Engine, workers: Workers) -> None:
        self._database = database
        self._workers = workers

    def row(self, sweep_id: str, caller: Caller) -> Row:
        """Another user's sweep is answered for exactly as one that does not exist."""
        row = read_first(self._database, sa.select(sweeps).where(sweeps.c.id == sweep_id))
        if row and caller.manages(row.owner):
            return row
        raise _missing(sweep_id)

    def row_with_key(self, owner: str, idempotency_key: str) -> Row | None:
        query = sa.select(sweeps).filter_by(owner=owner, idempotency_key=idempotency_key)
        return read_first(self._database, query)

    def page(self, caller: Caller, after: str | None, limit: int) -> Page[ListedSweep]:
        """The caller's or, for an admin, everyone's. Newest first."""
        query = sa.select(sweeps).order_by(sweeps.c.id.desc()).limit(limit + 1)
        if not caller.admin:
            query = query.where(sweeps.c.owner == caller.user)
        if after:
            query = query.where(sweeps.c.id < after)
        rows = read_all(self._database, query)
        return Page[ListedSweep](data=self._list_all(rows[:limit]), has_more=len(rows) > limit)

    def listed(self, row: Row) -> ListedSweep:
        if found := self._list_all([row]):
            return found[0]
        raise _missing(row.id)

    def describe(self, row: Row) -> Sweep:
        """The status is read first, so a sweep that has ended has all its runs in its rows."""
        sweep = self.listed(row)
        runs = list(map(Run._make, read_all(self._database, _ENDED_RUNS, id=row.id)))
        settings, ended = settings_of(sweep.spec), sweep.status not in ACTIVE
        rows, verdict = summarise(settings, len(row.spec["seeds"]), runs, sweep.metric, ended=ended)
        split = next((run.split for run in runs if run.split), None)
        return Sweep(**vars(sweep), split=split, rows=rows, verdict=verdict)

    def runs(self, sweep_id: str) -> Sequence[Row]:
        return read_all(self._database, _RUNS, id=sweep_id)

    def _list_all(self, rows: Sequence[Row]) -> list[ListedSweep]:
        """Leaves out any that has just been deleted."""
        tallies = defaultdict(list)
        for tally in read_all(self._database, _TALLIES, ids=[row.id for row in rows]):
            tallies[tally.sweep_id].append(tally)
        return [self._listed(row, tallies[row.id]) for row in rows if row.id in tallies]

    def _listed(self, row: Row, tallies: Sequence[Row]) -> ListedSweep:
        counts: dict[Status, int] = defaultdict(int)
        for tally in tallies:
            counts[tally.status] += tally.runs
        began = min((tally.started_at for tally in tallies if tally.started_at), default=None)
        status = _status(counts, has_begun=began is not None)
        done, left = counts["succeeded"] + counts["failed"], counts["queued"] + counts["running"]
        absences = (self._workers.why_none_ready(t.type) for t in tallies if t.status == "queued")
        progress = {
            "runs": sum(counts.values()),
            "seconds_left": (time.time() - began) * left / done if began and done else None,
            "waiting": None if counts["running"] else next(filter(None, absences), None),
        }
        spec = SweepSpec.model_validate(row.spec)
        return ListedSweep(
            **row._asdict() | {"spec": spec},
            name=spec.name,
            status=status,
            finished_at=None if status in ACTIVE else max(tally.finished_at for tally in tallies),
            progress=SweepProgress.model_validate({**counts, **progress}),
        )


def _status(counts: dict[Status, int], *, has_begun: bool) -> Status:
    if counts["queued"] and has_begun:
        return "running"
    order: tuple[Status, ...] = ("running", "queued", "paused", "cancelled", "succeeded", "failed")
    return next(status for status in order if counts[status])


def _missing(sweep_id: str) -> NotFoundError:
    return NotFoundError("sweep_not_found", f"There is no sweep {sweep_id!r}.")
