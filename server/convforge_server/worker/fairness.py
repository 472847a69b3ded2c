"""When a long job gives way to another user's. The queue itself shares out only the starts."""

import math
import time

import sqlalchemy as sa

from convforge_server.store.database import Row, read_all
from convforge_server.store.tables import jobs

CHECK_SECONDS = 0.5

_SAME_TYPE = jobs.c.type == sa.bindparam("type")
_WORKERS_HELD = (
    sa.select(jobs.c.owner, sa.func.count().label("held"))
    .where(jobs.c.status == "running", _SAME_TYPE, jobs.c.id != sa.bindparam("id"))
    .group_by(jobs.c.owner)
)
_WAITING_OWNERS = sa.select(jobs.c.owner).where(jobs.c.status == "queued", _SAME_TYPE).distinct()


class Fairness:
    """One worker's. Once a job has given way, its owner's jobs pass for as long as a turn lasts,
    so that a user with many short jobs gets as much time as one with a long job."""

    def __init__(self, database: sa.Engine, turn_seconds: float) -> None:
        self._database = database
        self._turn_seconds = turn_seconds
        self._check_at = math.inf
        self._resting_owner: str | None = None
        self._resting_until = -math.inf

    @property
    def someone_rests(self) -> bool:
        return time.monotonic() < self._resting_until

    def must_pass(self, job: Row) -> bool:
        """Asked before a job starts, while someone rests."""
        return job.owner == self._resting_owner and self._has_rival(job)

    def begin_turn(self) -> None:
        self._check_at = time.monotonic() + self._turn_seconds

    def must_give_way(self, job: Row) -> bool:
        """Asked between slices of steps."""
        if time.monotonic() < self._check_at:
            return False
        self._check_at = time.monotonic() + CHECK_SECONDS
        return self._has_rival(job)

    def gave_way(self, job: Row) -> None:
        self._resting_owner = job.owner
        self._resting_until = time.monotonic() + self._turn_seconds

    def _has_rival(self, job: Row) -> bool:
        """Whether another user waits who has no more of the other workers than this job's owner."""
        rows = read_all(self._database, _WORKERS_HELD, type=job.type, id=job.id)
        held = {row.owner: row.held for row in rows}
        return any(
            owner != job.owner and held.get(owner, 0) <= held.get(job.owner, 0)
            for (owner,) in read_all(self._database, _WAITING_OWNERS, type=job.type)
        )
