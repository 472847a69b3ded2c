"""Opens the embedded database, which the API, the workers and the queue share."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

LOCK_WAIT_SECONDS = 30

Row = sa.Row[*tuple[Any, ...]]


def open_database(path: Path) -> sa.Engine:
    database = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": LOCK_WAIT_SECONDS, "isolation_level": "IMMEDIATE"},
        pool_size=8,
        max_overflow=-1,
    )
    sa.event.listen(database, "connect", _configure)
    return database


def read_all(database: sa.Engine, query: sa.Executable, **parameters: object) -> Sequence[Row]:
    with database.connect() as connection:
        return connection.execute(query, parameters).all()


@contextmanager
def writing(database: sa.Engine) -> Iterator[sa.Connection]:
    """A transaction that holds the write lock from its start, so that what it reads stays true."""
    with database.begin() as transaction:
        transaction.exec_driver_sql("BEGIN IMMEDIATE")
        yield transaction


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    # A commit then waits for no disk. It survives any process's death, though not a power cut.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")
