"""Reads jobs and their events. `convforge_server.jobs` alone writes them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from convforge_engine.devices import DeviceType
from convforge_server.errors import ConflictError, NotFoundError
from convforge_server.records import Epoch, Event, Job, Page, Progress, Status
from convforge_server.store.database import Row, read_all
from convforge_server.store.tables import events, jobs, reports
from convforge_server.store.workers import Workers

# These run for every job on its way to a worker, and building one takes longer than running it.
_ROW = sa.select(jobs).where(jobs.c.id == sa.bindparam("id"))
_EVENTS_AFTER = (
    sa.select(events)
    .where(events.c.job_id == sa.bindparam("id"), events.c.number > sa.bindparam("after"))
    .order_by(events.c.number)
    .limit(sa.bindparam("limit"))
)
_PEERS = sa.select(sa.func.count()).where(
    jobs.c.type == sa.bindparam("type"), jobs.c.owner == sa.bindparam("owner")
)
_RUNNING = _PEERS.where(jobs.c.status == "running", jobs.c.id != sa.bindparam("id"))
_EARLIER = _PEERS.where(
    jobs.c.status == "queued",
    (jobs.c.priority > sa.bindparam("priority"))
    | (jobs.c.priority == sa.bindparam("priority"))
    & (jobs.c.queued_at < sa.bindparam("queued_at")),
)
_JOBS_AHEAD = sa.select(_RUNNING.scalar_subquery() + _EARLIER.scalar_subquery())


class JobQueries:
    def __init__(self, database: sa.Engine, workers: Workers) -> None:
        self._database = database
        self._workers = workers

    def row(self, job_id: str) -> Row:
        if rows := self._all(_ROW, id=job_id):
            return rows[0]
        raise NotFoundError("job_not_found", f"There is no job {job_id!r}.")

    def row_with_key(self, owner: str, idempotency_key: str) -> Row | None:
        keyed = (jobs.c.owner == owner) & (jobs.c.idempotency_key == idempotency_key)
        return next(iter(self._all(sa.select(jobs).where(keyed))), None)

    def get(self, job_id: str) -> Job:
        return self.describe(self.row(job_id))

    def describe(self, row: Row) -> Job:
        return self._job(row, self._histories([row])[row.id])

    def page(self, statuses: Collection[Status], after: str | None, limit: int) -> Page[Job]:
        """Newest first. `after` need not be a job that still exists."""
        query = sa.select(jobs).order_by(jobs.c.id.desc()).limit(limit + 1)
        if statuses:
            query = query.where(jobs.c.status.in_(set(statuses)))
        if after:
            query = query.where(jobs.c.id < after)
        rows = self._all(query)
        histories = self._histories(rows[:limit])
        data = [self._job(row, histories[row.id]) for row in rows[:limit]]
        return Page[Job](data=data, has_more=len(rows) > limit)

    def model_file(self, job_id: str) -> str:
        row = self.row(job_id)
        if row.model_file is None:
            raise _no_model(row)
        return str(row.model_file)

    def report(self, job_id: str) -> str:
        """As JSON."""
        if rows := self._all(sa.select(reports.c.data).where(reports.c.job_id == job_id)):
            return str(rows[0].data)
        raise _no_model(self.row(job_id))

    def newest(self, device_type: DeviceType) -> Row | None:
        query = sa.select(jobs).where(jobs.c.type == device_type).order_by(jobs.c.id.desc())
        return next(iter(self._all(query.limit(1))), None)

    def events_after(self, job_id: str, number: int, limit: int) -> list[Event]:
        rows = self._all(_EVENTS_AFTER, id=job_id, after=number, limit=limit)
        return [Event.model_validate(row) for row in rows]

    def last_events(self, job_ids: Collection[str]) -> dict[str, int]:
        """The number of each job's latest event. Deleted jobs are left out."""
        query = sa.select(jobs.c.id, jobs.c.last_event).where(jobs.c.id.in_(job_ids))
        return {row.id: row.last_event for row in self._all(query)}

    def _histories(self, rows: Sequence[Row]) -> dict[str, list[Epoch]]:
        histories: dict[str, list[Epoch]] = defaultdict(list)
        if started := [row.id for row in rows if row.started_at]:
            query = sa.select(events).where(events.c.job_id.in_(started), events.c.epoch > 0)
            for event in self._all(query.order_by(events.c.job_id, events.c.epoch)):
                histories[event.job_id].append(Epoch.model_validate_json(event.data))
        return histories

    def _job(self, row: Row, history: list[Epoch]) -> Job:
        progress = self._place_in_line(row) if row.status == "queued" else row.progress
        return Job.model_validate({**row._asdict(), "history": history, "progress": progress})

    def _place_in_line(self, row: Row) -> Progress:
        [(ahead,)] = self._all(_JOBS_AHEAD, **row._asdict())
        waiting = self._workers.why_none_ready(row.type)
        if waiting is None and ahead:
            waiting = "1 job is ahead." if ahead == 1 else f"{ahead:,} jobs are ahead."
        return Progress.model_validate(row.progress | {"jobs_ahead": ahead, "waiting": waiting})

    def _all(self, query: sa.Executable, **parameters: object) -> Sequence[Row]:
        return read_all(self._database, query, **parameters)


def _no_model(row: Row) -> ConflictError:
    return ConflictError(
        "no_model", f"Only a job that succeeded has a model; {row.id} is {row.status}."
    )
