"""The register of workers. A row counts for as long as its supervisor's heartbeats go on."""

import socket
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from convforge_server.ids import new_id
from convforge_server.records import Worker, WorkerStatus, WorkerType
from convforge_server.store.database import Row, read_all
from convforge_server.store.tables import jobs, workers

NOW = sa.extract("epoch", sa.func.now())
NAMES: dict[WorkerType, str] = {"gpu": "GPU", "cpu": "CPU", "dataset": "dataset"}
_RUNNING = sa.select(*jobs.c["id", "turn", "type", "worker_id"]).where(jobs.c.status == "running")


class Workers:
    def __init__(self, database: sa.Engine, timeout_seconds: int) -> None:
        self._database = database
        self._alive = workers.c.heartbeat_at >= NOW - timeout_seconds
        self._register = sa.select(workers.c.id, self._alive.label("alive"))
        self._live_rows = sa.select(workers).where(self._alive).order_by(workers.c.id)

    def add(self, worker_type: WorkerType, problem: str | None = None) -> str:
        """Registers a worker that is starting or, with `problem`, a device that cannot have one."""
        worker_id = new_id()
        status: WorkerStatus = "unusable" if problem else "starting"
        row = {"id": worker_id, "type": worker_type, "status": status, "problem": problem}
        self._write(
            sa.insert(workers).values(row | {"host": socket.gethostname(), "heartbeat_at": NOW})
        )
        return worker_id

    def update(self, worker_id: str, **values: str | int | None) -> None:
        self._write(sa.update(workers).where(workers.c.id == worker_id).values(values))

    def remove(self, worker_id: str) -> None:
        self._write(sa.delete(workers).where(workers.c.id == worker_id))

    def beat(self, worker_ids: Collection[str]) -> set[str]:
        """Returns those still registered. The rest were taken for dead."""
        beat = sa.update(workers).where(workers.c.id.in_(worker_ids)).values(heartbeat_at=NOW)
        with self._database.begin() as connection:
            return set(connection.scalars(beat.returning(workers.c.id)))

    def registered(self) -> dict[str, bool]:
        """Every worker's id, with whether its heartbeats go on."""
        return {row.id: row.alive for row in read_all(self._database, self._register)}

    def running_jobs(self) -> Sequence[Row]:
        """Each one's `id`, `turn`, `type` and `worker_id`."""
        return read_all(self._database, _RUNNING)

    def all(self) -> list[Worker]:
        """Leaves out the rows that only say why a device has no worker."""
        rows, held = read_all(self._database, self._live_rows), self.running_jobs()
        return [
            Worker(**row._asdict(), jobs=[job.id for job in held if job.worker_id == row.id])
            for row in rows
            if row.pid or row.status != "unusable"
        ]

    def why_none(self, worker_type: WorkerType) -> str | None:
        """None if a worker of this type is ready or starting."""
        return _absence(worker_type, self._states(worker_type))

    def why_none_ready(self, worker_type: WorkerType) -> str | None:
        states = self._states(worker_type)
        if "ready" in states:
            return None
        return _absence(worker_type, states) or f"The {NAMES[worker_type]} worker is starting."

    def _states(self, worker_type: WorkerType) -> dict[WorkerStatus, str | None]:
        """The statuses that workers of this type have, each with a problem if there is one."""
        rows = read_all(self._database, self._live_rows)
        return {row.status: row.problem for row in rows if row.type == worker_type}

    def _write(self, statement: sa.Executable) -> None:
        with self._database.begin() as connection:
            connection.execute(statement)


def _absence(worker_type: WorkerType, states: dict[WorkerStatus, str | None]) -> str | None:
    if "ready" in states or "starting" in states:
        return None
    advice = states.get("unusable") or f"Start one: convforge-server worker --type {worker_type}"
    return f"No {NAMES[worker_type]} worker is running. {advice}"
