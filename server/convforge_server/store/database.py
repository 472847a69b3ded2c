"""Opens the database that the API, the workers and the queue share: SQLite, or PostgreSQL."""

import fcntl
import select
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DisconnectionError

LOCK_WAIT_SECONDS = 30
# With these, a server that has vanished gives an error within about 15 s. The URL's own prevail.
POSTGRES_OPTIONS = {
    "application_name": "convforge",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "15000",
}

Row = sa.Row[*tuple[Any, ...]]


def open_sqlite(path: Path) -> sa.Engine:
    database = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": LOCK_WAIT_SECONDS, "isolation_level": "IMMEDIATE"},
        pool_size=8,
        max_overflow=-1,
    )
    sa.event.listen(database, "connect", _configure_sqlite)
    return database


def open_postgres(url: str) -> sa.Engine:
    given = sa.make_url(url)
    database = sa.create_engine(
        given.set(drivername="postgresql+psycopg", query={**POSTGRES_OPTIONS, **given.query}),
        pool_size=10,
        max_overflow=5,
        pool_timeout=10,
        pool_use_lifo=True,
    )
    sa.event.listen(database, "connect", _configure_postgres)
    sa.event.listen(database, "checkout", _replace_if_dropped)
    return database


def is_postgres(database: sa.Engine) -> bool:
    return database.name == "postgresql"


def autocommitting(database: sa.Engine) -> sa.Connection:
    """A connection for statements that stand alone. It saves PostgreSQL two round trips."""
    connection = database.connect()
    if is_postgres(database):
        connection.execution_options(isolation_level="AUTOCOMMIT")
    return connection


def read_all(database: sa.Engine, query: sa.Executable, **parameters: object) -> Sequence[Row]:
    with autocommitting(database) as connection:
        return connection.execute(query, parameters).all()


def read_first(database: sa.Engine, query: sa.Executable, **parameters: object) -> Row | None:
    with autocommitting(database) as connection:
        return connection.execute(query, parameters).first()


@contextmanager
def writing(database: sa.Engine, lock: str = "") -> Iterator[sa.Connection]:
    """A transaction that takes turns with all others that name the same lock.

    On SQLite no other write runs meanwhile. On PostgreSQL others do, so a row that must stay as it
    was read needs `with_for_update`.
    """
    with database.begin() as transaction:
        if is_postgres(database):
            transaction.execute(sa.select(sa.func.pg_advisory_xact_lock(_lock_number(lock))))
        else:
            transaction.exec_driver_sql("BEGIN IMMEDIATE")
        yield transaction


@contextmanager
def upgrading(database: sa.Engine) -> Iterator[None]:
    """Held by one process at a time, on any machine, and over any number of transactions."""
    if not is_postgres(database):
        with Path(str(database.url.database)).with_name("upgrade.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        return
    with autocommitting(database) as connection:
        try:
            # A statement that waited for it would deadlock with the holder's concurrent indexing.
            take = sa.select(sa.func.pg_try_advisory_lock(_lock_number("upgrade")))
            while not connection.scalar(take):
                time.sleep(0.05)
            yield
        finally:
            connection.invalidate()  # the lock ends with the session


def _lock_number(name: str) -> int:
    return zlib.crc32(f"convforge {name}".encode())


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    # A commit then waits for no disk. It survives any process's death, though not a power cut.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")


def _configure_postgres(connection: Any, _: object) -> None:
    # Or a frozen process would keep its locks for ever.
    connection.execute("SET idle_in_transaction_session_timeout = '10s'")
    connection.commit()


def _replace_if_dropped(connection: Any, *_: object) -> None:
    """An idle connection has something to read only once it is lost. A ping costs a round trip."""
    watch = select.poll()
    watch.register(connection, select.POLLIN)
    if watch.poll(0):
        raise DisconnectionError
