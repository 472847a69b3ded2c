"""The register of workers. A row counts for as long as its supervisor's heartbeats go on."""

from collections.abc import Collection

import sqlalchemy as sa

from convforge_engine.devices import DeviceType
from convforge_server.ids import new_id
from convforge_server.records import Worker, WorkerStatus
from convforge_server.store.tables import jobs, workers

NOW = sa.extract("epoch", sa.func.now())


class Workers:
    def __init__(self, database: sa.Engine, timeout_seconds: int) -> None:
        self._database = database
        self._alive = workers.c.heartbeat_at >= NOW - timeout_seconds
        self._live_rows = sa.select(workers).where(self._alive).order_by(workers.c.id)

    def add(self, device_type: DeviceType, problem: str | None = None) -> str:
        """Registers a worker that is starting or, with `problem`, a device that cannot have one."""
        worker_id = new_id()
        status: WorkerStatus = "unusable" if problem else "starting"
        row = {"id": worker_id, "type": device_type, "status": status, "problem": problem}
        self._write(sa.insert(workers).values(row | {"heartbeat_at": NOW}))
        return worker_id

    def update(self, worker_id: str, **values: str | int) -> None:
        self._write(sa.update(workers).where(workers.c.id == worker_id).values(values))

    def remove(self, worker_id: str) -> None:
        self._write(sa.delete(workers).where(workers.c.id == worker_id))

    def beat(self, worker_ids: Collection[str]) -> set[str]:
        """Returns those still registered. The rest were taken for dead."""
        beat = sa.update(workers).where(workers.c.id.in_(worker_ids)).values(heartbeat_at=NOW)
        with self._database.begin() as connection:
            return set(connection.scalars(beat.returning(workers.c.id)))

    def silent(self) -> list[str]:
        with self._database.connect() as connection:
            return list(connection.scalars(sa.select(workers.c.id).where(~self._alive)))

    def usable(self) -> list[Worker]:
        running = sa.select(jobs.c.id, jobs.c.worker_id).where(jobs.c.status == "running")
        with self._database.connect() as connection:
            rows = connection.execute(self._live_rows).all()
            held = connection.execute(running).all()
        return [
            Worker(**row._asdict(), jobs=[job.id for job in held if job.worker_id == row.id])
            for row in rows
            if row.status != "unusable"
        ]

    def why_none(self, device_type: DeviceType) -> str | None:
        """None if a worker of this type is ready or starting."""
        return _absence(device_type, self._states(device_type))

    def why_none_ready(self, device_type: DeviceType) -> str | None:
        states = self._states(device_type)
        if "ready" in states:
            return None
        return _absence(device_type, states) or f"The {device_type.upper()} worker is starting."

    def _states(self, device_type: DeviceType) -> dict[WorkerStatus, str | None]:
        """The statuses that workers of this type have, each with a problem if there is one."""
        with self._database.connect() as connection:
            rows = connection.execute(self._live_rows)
            return {row.status: row.problem for row in rows if row.type == device_type}

    def _write(self, statement: sa.Executable) -> None:
        with self._database.begin() as connection:
            connection.execute(statement)


def _absence(device_type: DeviceType, states: dict[WorkerStatus, str | None]) -> str | None:
    if "ready" in states or "starting" in states:
        return None
    advice = states.get("unusable") or f"Start one: convforge-server worker --type {device_type}"
    return f"No {device_type.upper()} worker is running. {advice}"
