"""Reads datasets, built in and uploaded. `convforge_server.datasets` alone writes them."""

from typing import NamedTuple

import sqlalchemy as sa

from convforge_engine.data.dataset import DatasetInfo
from convforge_engine.data.named import NAMED
from convforge_engine.data.stored import Summary
from convforge_server.errors import ConflictError, NotFoundError
from convforge_server.records import LOCAL_ADMIN, Caller, Dataset, DatasetProgress, Page
from convforge_server.store.database import Row, read_all, read_first
from convforge_server.store.tables import datasets
from convforge_server.store.workers import Workers

_KEY = sa.bindparam("key", type_=sa.String)
_OWN = datasets.c.owner == sa.bindparam("user")
_OFFERED = _OWN | datasets.c.shared
_VISIBLE = _OFFERED | sa.bindparam("admin", type_=sa.Boolean)
# A name never stands for another user's private upload, even to an admin.
_BY_ID_OR_NAME = (
    sa.select(datasets)
    .where((datasets.c.id == _KEY) & _VISIBLE | (datasets.c.name == _KEY) & _OFFERED)
    .order_by((datasets.c.id == _KEY).desc(), _OWN.desc(), datasets.c.uploaded_at.desc())
    .limit(1)
)


class Trainable(NamedTuple):
    id: str
    name: str
    info: DatasetInfo


class DatasetQueries:
    def __init__(self, database: sa.Engine, workers: Workers) -> None:
        self._database = database
        self._workers = workers

    def row(self, key: str, caller: Caller = LOCAL_ADMIN) -> Row:
        """The upload with this id, or else the latest with this name: one's own, or shared."""
        if row := read_first(self._database, _BY_ID_OR_NAME, key=key, **caller._asdict()):
            return row
        raise NotFoundError("dataset_not_found", f"There is no dataset {key!r}.")

    def ready_row(self, key: str, caller: Caller = LOCAL_ADMIN) -> Row:
        row = self.row(key, caller)
        if row.status != "ready":
            state = f"failed: {row.error['message']}" if row.error else "is still being decoded."
            raise ConflictError("dataset_not_ready", f"Dataset {row.id} {state}")
        return row

    def trainable(self, key: str, caller: Caller) -> Trainable:
        if key in NAMED:
            return Trainable(key, key, NAMED[key])
        row = self.ready_row(key, caller)
        return Trainable(row.id, row.name, Summary.model_validate(row.summary).info)

    def get(self, key: str, caller: Caller = LOCAL_ADMIN) -> Dataset:
        return _built_in(key) if key in NAMED else self.describe(self.row(key, caller))

    def page(self, caller: Caller, after: str | None, limit: int) -> Page[Dataset]:
        """The built-in datasets by name, then the uploads, newest first."""
        names = sorted(NAMED)
        query = sa.select(datasets).where(_VISIBLE).order_by(datasets.c.id.desc()).limit(limit + 1)
        if after in names:
            names = names[names.index(after) + 1 :]
        elif after:
            names, query = [], query.where(datasets.c.id < after)
        rows = read_all(self._database, query, **caller._asdict())
        found = [*map(_built_in, names), *map(self.describe, rows)]
        return Page[Dataset](data=found[:limit], has_more=len(found) > limit)

    def describe(self, row: Row) -> Dataset:
        progress = None
        if row.status == "processing":
            progress = row.progress or DatasetProgress(
                stage="queued", waiting=self._workers.why_none_ready("dataset")
            )
        return Dataset.model_validate(
            {**(row.summary or {}), **row._asdict(), "progress": progress}
        )


def _built_in(name: str) -> Dataset:
    info = NAMED[name]
    return Dataset(
        id=name,
        name=name,
        built_in=True,
        status="ready",
        classes=info.classes,
        examples=sum(info.splits.values()),
        splits=dict(info.splits),
        held_out=info.held_out,
        **info.image._asdict(),
    )
