"""Reads jobs and their events. `convforge_server.jobs` alone writes them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from convforge_engine.devices import DeviceType
from convforge_server.errors import ConflictError, NotFoundError
from convforge_server.records import LOCAL_ADMIN, Caller, Epoch, Event, Job, Page, Status
from convforge_server.store.database import Row, read_all, read_first
from convforge_server.store.lines import Lines
from convforge_server.store.tables import events, jobs, reports
from convforge_server.store.workers import Workers

NO_SWEEP = "none"

# These run for every job on its way to a worker, and building one takes longer than running it.
_ROW = sa.select(jobs).where(jobs.c.id == sa.bindparam("id"))
_EVENTS_AFTER = (
    sa.select(events)
    .where(events.c.job_id == sa.bindparam("id"), events.c.number > sa.bindparam("after"))
    .order_by(events.c.number)
    .limit(sa.bindparam("limit"))
)
_WITH_KEY = sa.select(jobs).where(
    jobs.c.owner == sa.bindparam("owner"), jobs.c.idempotency_key == sa.bindparam("key")
)
_EPOCHS = (
    sa.select(events.c.job_id, events.c.data)
    .where(events.c.job_id.in_(sa.bindparam("ids", expanding=True)), events.c.epoch > 0)
    .order_by(events.c.job_id, events.c.epoch)
)


class JobQueries:
    def __init__(self, database: sa.Engine, workers: Workers) -> None:
        self._database = database
        self._workers = workers
        self.lines = Lines(database)

    def row(self, job_id: str, caller: Caller = LOCAL_ADMIN) -> Row:
        """Another user's job is answered for exactly as one that does not exist."""
        if (row := read_first(self._database, _ROW, id=job_id)) and caller.manages(row.owner):
            return row
        raise NotFoundError("job_not_found", f"There is no job {job_id!r}.")

    def row_with_key(self, owner: str, idempotency_key: str) -> Row | None:
        return read_first(self._database, _WITH_KEY, owner=owner, key=idempotency_key)

    def get(self, job_id: str, caller: Caller = LOCAL_ADMIN) -> Job:
        return self.describe(self.row(job_id, caller))

    def describe(self, row: Row) -> Job:
        return self.describe_all([row])[0]

    def page(
        self,
        owner: str | None,
        statuses: Collection[Status],
        after: str | None,
        limit: int,
        *,
        sweep: str | None = None,
        setting: int | None = None,
        history: bool = True,
    ) -> Page[Job]:
        """One user's jobs or everyone's, newest first. `after` need not still exist."""
        query = sa.select(jobs).order_by(jobs.c.id.desc()).limit(limit + 1)
        if owner is not None:
            query = query.where(jobs.c.owner == owner)
        if statuses:
            query = query.where(jobs.c.status.in_(set(statuses)))
        if sweep is not None:
            query = query.where(jobs.c.sweep_id == (None if sweep == NO_SWEEP else sweep))
        if setting is not None:
            query = query.where(jobs.c.setting == setting)
        if after:
            query = query.where(jobs.c.id < after)
        rows = self._all(query)
        return Page[Job](data=self.describe_all(rows[:limit], history), has_more=len(rows) > limit)

    def owned(self, owner: str, job_ids: Collection[str]) -> set[str]:
        query = sa.select(jobs.c.id).where(jobs.c.id.in_(job_ids), jobs.c.owner == owner)
        return {row.id for row in self._all(query)}

    def model_file(self, job_id: str, caller: Caller = LOCAL_ADMIN) -> str:
        row = self.row(job_id, caller)
        if row.model_file is None:
            raise _no_model(row)
        return str(row.model_file)

    def report(self, job_id: str, caller: Caller = LOCAL_ADMIN) -> str:
        """As JSON."""
        row = self.row(job_id, caller)
        if report := read_first(self._database, sa.select(reports.c.data).filter_by(job_id=job_id)):
            return str(report.data)
        raise _no_model(row)

    def newest(self, device_type: DeviceType) -> Row | None:
        query = sa.select(jobs).where(jobs.c.type == device_type).order_by(jobs.c.id.desc())
        return read_first(self._database, query.limit(1))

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
            for event in self._all(_EPOCHS, ids=started):
                histories[event.job_id].append(Epoch.model_validate_json(event.data))
        return histories

    def describe_all(self, rows: Sequence[Row], history: bool = True) -> list[Job]:
        histories = self._histories(rows if history else ())
        queued = [row for row in rows if row.status == "queued"]
        lines = {owner: self.lines.of(owner) for owner in {row.owner for row in queued}}
        absences = {kind: self._workers.why_none_ready(kind) for kind in {j.type for j in queued}}
        described = []
        for row in rows:
            job = row._asdict() | {"history": histories[row.id], "sweep": row.sweep_id}
            if row.status == "queued":
                ahead = lines[row.owner].ahead_of(row)
                waiting = absences[row.type] or _behind(ahead)
                job["progress"] = row.progress | {"jobs_ahead": ahead, "waiting": waiting}
            described.append(Job.model_validate(job))
        return described

    def _all(self, query: sa.Executable, **parameters: object) -> Sequence[Row]:
        return read_all(self._database, query, **parameters)


def _behind(ahead: int) -> str | None:
    return {0: None, 1: "1 job is ahead."}.get(ahead, f"{ahead:,} jobs are ahead.")


def _no_model(row: Row) -> ConflictError:
    return ConflictError(
        "no_model", f"Only a job that succeeded has a model; {row.id} is {row.status}."
    )
