"""Inserts and scans that transfer many rows in each SQLite call, since the driver's overhead for one row dominates."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, bindparam, func, select, true, tuple_

BATCH_SIZE = 5_000
_ROWS_PER_STATEMENT = 50


def insert_columns(connection: Connection, table: Table, columns: Sequence[Sequence[Any]]) -> None:
    """Insert or replace, in order, the rows of the parallel ``columns``."""
    if not columns or not (row_count := len(columns[0])):
        return
    is_blank = [column[0] == "" and column.count("") == row_count for column in columns]
    bound_columns = [column for column, blank in zip(columns, is_blank, strict=True) if not blank]
    row_sql = f"({', '.join("''" if blank else '?' for blank in is_blank)})"
    statements = list(
        batched(
            chain.from_iterable(zip(*bound_columns, strict=True)),
            _ROWS_PER_STATEMENT * len(bound_columns),
            strict=False,
        )
    )
    for parameters in filter(None, (statements[:-1], statements[-1:])):  # the last may have fewer rows
        rows_sql = ", ".join([row_sql] * (len(parameters[0]) // len(bound_columns)))
        connection.exec_driver_sql(f"INSERT OR REPLACE INTO {table.name} VALUES {rows_sql}", parameters)


def insert_tuples(connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
    """Insert or replace ``rows``, in order."""
    insert_columns(connection, table, list(zip(*rows, strict=True)))


def iter_joined_columns(
    connection: Connection,
    table: Table,
    columns: Sequence[ColumnElement[str]],
    separator: str,
    *conditions: ColumnElement[bool],
) -> Iterator[Sequence[str]]:
    """Yield ``columns`` for batches of the rows that meet ``conditions``, each joined by ``separator``.

    Rows are in primary key order. No value may be empty, since SQLite can omit the separator after an empty one.
    """
    key = list(table.primary_key)
    start = [bindparam(f"start_{column.name}", type_=column.type) for column in key]
    keys = select(*key).where(tuple_(*key) >= tuple_(*start)).order_by(*key)
    selected: list[ColumnElement[Any]] = [and_(true(), *conditions), *columns]
    labeled_columns = [column.label(None) for column in selected]
    is_included, *values = keys.with_only_columns(*labeled_columns).limit(BATCH_SIZE).subquery().c
    batch_query = select(*(func.group_concat(value, separator) for value in values)).where(is_included)
    next_key_query = keys.offset(BATCH_SIZE).limit(1)
    start_key = connection.execute(select(*key).order_by(*key).limit(1)).first()
    while start_key is not None:
        parameters = {parameter.key: value for parameter, value in zip(start, start_key, strict=True)}
        if (batch := connection.execute(batch_query, parameters).one())[0] is not None:
            yield batch
        start_key = connection.execute(next_key_query, parameters).first()
