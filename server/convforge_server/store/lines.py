"""Each user's line of unfinished jobs: a job's place in it, and the limit on its length.

A short line is read afresh each time. A long one is kept for a moment, a second for each 10,000
jobs, and added to as jobs arrive, so that no request has to count it.
"""

import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from convforge_server.errors import QuotaError
from convforge_server.store.database import Row, read_all
from convforge_server.store.quotas import good_until
from convforge_server.store.tables import jobs

NEAR_LIMIT = 100  # more submissions than a process handles at once

_GROUP = (jobs.c.status, jobs.c.type, jobs.c.priority)
_MICROSECOND = sa.cast(sa.cast(jobs.c.queued_at * 1e6, sa.BigInteger), sa.String)
# As a few long rows: Python's sqlite3 waits for the interpreter's lock again after every row.
_LINE = (
    sa.select(*_GROUP, sa.func.aggregate_strings(_MICROSECOND, " "))
    .where(
        sa.text("status IN ('queued', 'running', 'paused')"), jobs.c.owner == sa.bindparam("owner")
    )
    .group_by(*_GROUP)
)


class Line:
    def __init__(self, groups: Sequence[Row]) -> None:
        self._arrivals = {
            (status, device_type, priority): sorted(map(int, times.split()))
            for status, device_type, priority, times in groups
        }
        self.waiting = sum(
            len(times) for (status, _, _), times in self._arrivals.items() if status != "running"
        )
        self.good_until = good_until(self.waiting)

    def ahead_of(self, job: Row) -> int:
        """The jobs of its type that are running or will start before it."""
        equals = self._arrivals.setdefault(("queued", job.type, job.priority), [])
        ahead, known = _find(equals, job)
        if not known:
            equals.insert(ahead, int(job.queued_at * 1e6))
            self.waiting += 1
        for (status, device_type, priority), times in self._arrivals.copy().items():
            if device_type == job.type and status == "running":
                ahead += len(times) - _find(times, job)[1]  # it may just have started
            elif device_type == job.type and status == "queued" and priority > job.priority:
                ahead += len(times)
        return ahead


class Lines:
    def __init__(self, database: sa.Engine) -> None:
        self._database = database
        self._kept: dict[str, Line] = {}
        self._last_places: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def of(self, owner: str) -> Line:
        if line := self._kept.get(owner):
            if time.monotonic() < line.good_until:
                return line
            line.good_until = good_until(line.waiting)  # other threads use it while this one reads
        return self._read(owner)

    @contextmanager
    def admitting(self, owner: str, limit: int, count: int = 1) -> Iterator[None]:
        """Wraps a submission. A sweep's places, and the last ones, are counted afresh, in turn."""
        if count == 1 and self.of(owner).waiting + NEAR_LIMIT < limit:
            yield
            return
        with self._last_places[owner]:
            if (waiting := self._read(owner).waiting) + count > limit:
                raise QuotaError(
                    "queue_limit",
                    f"A user may have {limit:,} jobs queued or paused at most, and this would make "
                    f"{waiting + count:,}. Wait for some of yours to start, or cancel some.",
                )
            yield
            if count > 1:
                self._read(owner)

    def _read(self, owner: str) -> Line:
        line = self._kept[owner] = Line(read_all(self._database, _LINE, owner=owner))
        return line


def _find(times: list[int], job: Row) -> tuple[int, bool]:
    """How many are earlier than the job's, and whether its own is there, rounded either way."""
    arrival = int(job.queued_at * 1e6)
    earlier = bisect_left(times, arrival)
    return earlier, earlier < len(times) and times[earlier] <= arrival + 1
