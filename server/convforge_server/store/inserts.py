"""Inserts many rows at once.

PostgreSQL gets them as one JSON value. That is one prepared statement for any number of rows, and
half the work of a parameter for each column of each row.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from convforge_server.store.database import Row, is_postgres

Rows = Sequence[Mapping[str, Any]]  # one at least, all with the same columns


def insert_all(transaction: sa.Connection, table: sa.Table, rows: Rows) -> None:
    transaction.execute(*_insert(transaction, table, rows, read_back=False))


def insert_and_read(transaction: sa.Connection, table: sa.Table, rows: Rows) -> list[Row]:
    """Returns them as stored, in the same order. Each has an `id`."""
    inserted = transaction.execute(*_insert(transaction, table, rows, read_back=True))
    by_id = {row.id: row for row in inserted}
    return [by_id[row["id"]] for row in rows]


def _insert(
    transaction: sa.Connection, table: sa.Table, rows: Rows, read_back: bool
) -> tuple[sa.Insert, Rows]:
    if not is_postgres(transaction.engine):
        return _statement(table, (), read_back), rows
    # Nested as they are, these would be parsed, and PostgreSQL's parser refuses a \u0000.
    documents = [name for name in rows[0] if isinstance(table.c[name].type, sa.JSON)]
    flat = [{**row, **{name: json.dumps(row[name]) for name in documents}} for row in rows]
    listed = json.dumps(flat, ensure_ascii=False)
    return _statement(table, tuple(rows[0]), read_back), [{"rows": listed}]


@cache
def _statement(table: sa.Table, from_json: tuple[str, ...], read_back: bool) -> sa.Insert:
    insert = sa.insert(table)
    if from_json:
        listed = sa.func.json_to_recordset(sa.cast(sa.bindparam("rows", type_=sa.Text), sa.JSON))
        given = listed.table_valued(*(sa.column(name, sa.Text) for name in from_json))
        texts = given.render_derived(with_types=True).c
        typed = sa.select(*(sa.cast(text, table.c[text.name].type) for text in texts))
        insert = insert.from_select(from_json, typed)
    return insert.returning(table) if read_back else insert
