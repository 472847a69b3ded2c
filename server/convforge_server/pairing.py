"""Ties a file store to one database.

A process with the right database and the wrong store would save models where no other finds them.
One with the right store and the wrong database would sweep away every file.
"""

import sqlalchemy as sa

from convforge_server.errors import StartupError
from convforge_server.files import Files
from convforge_server.ids import new_id
from convforge_server.store.database import read_all
from convforge_server.store.tables import installation

MARKER = "installation"  # a file that holds the database's id


def pair(database: sa.Engine, files: Files) -> None:
    """Each step is safe to repeat, should the process be killed before the next."""
    if not read_all(database, sa.select(installation)):
        with database.begin() as transaction:
            transaction.execute(sa.insert(installation).values(id=new_id(), has_store=False))
    [ours] = read_all(database, sa.select(installation))
    try:
        marker = files.read(MARKER)
    except FileNotFoundError:
        if ours.has_store:
            raise StartupError(
                f"This database's files are not in {files.location}. Set CONVFORGE_STORAGE_URL as "
                "for the other servers, and check that a shared folder is mounted. If they are "
                f"lost for good, put a file there named {MARKER} that holds {ours.id}"
            ) from None
        _claim(files, marker := ours.id.encode())
    if marker.strip() != ours.id.encode():
        raise StartupError(
            f"The files in {files.location} belong to another database. Check "
            "CONVFORGE_DATABASE_URL and CONVFORGE_STORAGE_URL or, to start afresh, remove them."
        )
    if not ours.has_store:
        with database.begin() as transaction:
            transaction.execute(sa.update(installation).values(has_store=True))


def _claim(files: Files, marker: bytes) -> None:
    if any(map(files.keys, ("jobs", "datasets", "uploads"))):
        raise StartupError(
            f"{files.location} holds files that are not this database's. Choose an empty place "
            "with CONVFORGE_STORAGE_URL."
        )
    try:
        files.write(MARKER, marker)
    except FileNotFoundError:  # only then, since keys to a bucket may not allow making one
        files.create()
        files.write(MARKER, marker)
