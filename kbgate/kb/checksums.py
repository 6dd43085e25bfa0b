"""Content checksums, which detect damage that leaves SQLite's structure valid.

A table's checksum is the sum of the CRC-32s of its rows, history included. Triggers update it in the same transaction
as the rows, so a change costs time only for the rows that it writes, and never hides earlier damage.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    LargeBinary,
    Select,
    Table,
    Text,
    case,
    cast,
    func,
    literal_column,
    or_,
    select,
)

from kbgate.kb import schema
from kbgate.kb.schema import checksums

_CHECKSUMMED_TABLES = [table for table in schema.metadata.tables.values() if table is not checksums]
_TRIGGER_TERMS = {"INSERT": "+ {NEW}", "DELETE": "- {OLD}", "UPDATE": "+ {NEW} - {OLD}"}


def store_checksums(connection: Connection) -> None:
    """Compute and store the checksums of a new or migrated database."""
    rows = [{"name": table.name, "value": _compute_checksum(connection, table)} for table in _CHECKSUMMED_TABLES]
    connection.execute(checksums.insert(), rows)


def install_triggers(connection: Connection) -> None:
    """Keep the checksums current for every later write on ``connection``."""
    connection.exec_driver_sql("PRAGMA recursive_triggers = ON")  # otherwise REPLACE skips the DELETE trigger
    for table in _CHECKSUMMED_TABLES:
        for operation in _TRIGGER_TERMS:
            _create_trigger(connection, table, operation)


@contextmanager
def account_bulk_insert(connection: Connection, table: Table, rows: Select[Any]) -> Iterator[None]:
    """Checksum the ``rows`` that the block inserts into ``table`` in one pass, which is faster than the trigger.

    Use it inside a savepoint, whose rollback restores the trigger if the block raises.
    """
    total = func.ifnull(func.sum(_build_row_checksum(rows.selected_columns)), 0)
    increment = connection.execute(rows.with_only_columns(total)).scalar_one()
    connection.exec_driver_sql(f"DROP TRIGGER checksum_{table.name}_insert")
    yield
    connection.execute(
        checksums.update().where(checksums.c.name == table.name).values(value=checksums.c.value + increment)
    )
    _create_trigger(connection, table, "INSERT")


def find_checksum_mismatches(connection: Connection) -> list[str]:
    """Return the names of the tables whose rows do not match their stored checksum."""
    stored = {name: value for name, value in connection.execute(select(checksums))}  # noqa: C416
    return [
        table.name for table in _CHECKSUMMED_TABLES if stored.get(table.name) != _compute_checksum(connection, table)
    ]


def _compute_checksum(connection: Connection, table: Table) -> int:
    # Text that was damaged into a BLOB has the same bytes but no longer compares equal. A BLOB sorts after all text.
    is_blob = or_(*(column >= literal_column("x''") for column in table.c if isinstance(column.type, Text)))
    term = case((is_blob, -1), else_=_build_row_checksum(table.c))
    return int(connection.execute(select(func.ifnull(func.sum(term), 0))).scalar_one())


def _build_row_checksum(columns: Iterable[ColumnElement[Any]]) -> ColumnElement[int]:
    values = list(columns)
    return func.crc32(cast(func.printf("%s\x1d" * len(values), *values), LargeBinary))


def _create_trigger(connection: Connection, table: Table, operation: str) -> None:
    # The same expression as _build_row_checksum, as text: compiling it for every trigger would slow down small changes.
    template = "crc32(CAST(printf('{}', {}) AS BLOB))"
    row_checksums = {
        row: template.format("%s\x1d" * len(table.c), ", ".join(f'{row}."{column.name}"' for column in table.c))
        for row in ("OLD", "NEW")
    }
    connection.exec_driver_sql(
        f"CREATE TEMPORARY TRIGGER checksum_{table.name}_{operation.lower()} AFTER {operation} ON main.{table.name} "
        f"BEGIN UPDATE checksums SET value = value {_TRIGGER_TERMS[operation].format_map(row_checksums)} "
        f"WHERE name = '{table.name}'; END"
    )
