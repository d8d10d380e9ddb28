"""Rows as plain dictionaries, in and out, without SQLAlchemy's work on each value."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, Executable, Table

from stabgap_service.db.database import as_json


def rows_of(conn: Connection, query: Executable) -> list[Any]:
    """The caller's annotation names their shape, which the query's columns decide."""
    result = conn.execute(query)
    # Keys of SQLAlchemy's own subclass of str make encoding as JSON fifty times slower.
    names = list(map(str, result.keys()))
    return [dict(zip(names, row, strict=True)) for row in result]


def insert_rows(conn: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """A row may leave out its optional columns."""
    for _, alike in groupby(rows, key=lambda row: row.keys()):
        _insert_alike(conn, table, list(alike))


def _insert_alike(conn: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    names = [table.c[key].name for key in rows[0]]
    columns = ", ".join(names)
    into = f"INSERT INTO {table.name} ({columns})"
    if conn.dialect.name == "sqlite":
        marks = ", ".join("?" * len(names))
        conn.exec_driver_sql(f"{into} VALUES ({marks})", list(map(itemgetter(*names), rows)))
    else:  # one statement, where executemany would run one for each row
        source = f"json_populate_recordset(NULL::{table.name}, %s::json)"
        conn.exec_driver_sql(f"{into} SELECT {columns} FROM {source}", (as_json(rows),))
