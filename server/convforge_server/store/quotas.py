"""The limit on what each user keeps stored."""

import time
from collections.abc import Callable

import sqlalchemy as sa

from convforge_server.errors import QuotaError
from convforge_server.settings import MB, Settings
from convforge_server.store.database import read_all
from convforge_server.store.tables import datasets, jobs

# Adding up takes time in proportion to the rows, so a long sum is kept for as much longer.
MANY_ROWS = 200
SECONDS_KEPT_PER_ROW = 1e-4

_SUMS = sa.union_all(
    *(
        sa.select(
            sa.func.count().label("rows"), sa.func.sum(table.c.stored_bytes).label("bytes")
        ).where(table.c.owner == sa.bindparam("owner"))
        for table in (jobs, datasets)
    )
)


def good_until(rows: int) -> float:
    """When a figure that has just been worked out from so many rows is too old to use."""
    return time.monotonic() + rows * SECONDS_KEPT_PER_ROW if rows > MANY_ROWS else 0


class Quotas:
    def __init__(self, database: sa.Engine, settings: Settings) -> None:
        self._database = database
        self._limit = settings.max_stored_mb * MB
        self._below_limit_until: dict[str, float] = {}

    def stored_bytes(self, owner: str) -> int:
        """Of the user's uploads, models and checkpoints."""
        sums = read_all(self._database, _SUMS, owner=owner)
        stored = sum(int(each.bytes or 0) for each in sums)
        rows = sum(each.rows for each in sums)
        self._below_limit_until[owner] = good_until(rows) if stored < self._limit else 0
        return stored

    def check_storage(self, owner: str, more_bytes: int) -> None:
        self.meter(owner)(more_bytes)

    def meter(self, owner: str) -> Callable[[int], None]:
        """As `check_storage`, for something that grows. It asks the database only once."""
        stored = self.stored_bytes(owner)

        def check(more_bytes: int) -> None:
            if stored + more_bytes > self._limit:
                raise QuotaError(
                    "storage_limit",
                    f"A user may store {self._limit / MB:,.0f} MB; {owner} has {stored / MB:,.1f} "
                    "MB, and no room for this. Delete datasets or finished jobs, or send less.",
                )

        return check

    def check_not_full(self, owner: str) -> None:
        """Quick enough for every submission."""
        now = time.monotonic()
        if until := self._below_limit_until.get(owner):
            if now < until:
                return
            self._below_limit_until[owner] = now + 1  # other threads go on while this one adds up
        self.check_storage(owner, 1)
