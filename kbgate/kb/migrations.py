"""Migration of a format-1 knowledge base to the current format, inside the caller's write transaction.

Every retained version is converted, so version numbers, diffs and rollbacks are unaffected. Source digests are kept:
they identify rolled-back content, and a concurrent refresh compares them.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Column, ColumnElement, Connection, MetaData, Table, func, literal_column, or_, select

from kbgate.kb import format_1, schema
from kbgate.kb.bulk import BATCH_SIZE, insert_columns, insert_tuples
from kbgate.kb.checksums import store_checksums
from kbgate.kb.connection import generate_id
from kbgate.kb.fact_rows import FactRows, append_derived_rows, build_stored_columns
from kbgate.kb.queries import VersionView
from kbgate.kb.schema import facts, settings, versions
from kbgate.kb.verification import verify_database
from kbgate.progress import track_task
from kbgate.text.normalization import NormalizationOptions, normalize_names

logger = logging.getLogger(__name__)

_KEY_VERSION = 2
_converted_facts = Table(
    "converted_facts",
    MetaData(),
    *(Column(column.name, column.type) for column in (*schema.staged.c, *facts.c["source", "since", "until"])),
    prefixes=["TEMPORARY"],
)


class _Period(NamedTuple):
    """The versions from ``since`` to ``until`` (exclusive; None is the latest), whose keys use ``options``."""

    since: int
    until: int | None
    options: NormalizationOptions

    def clip_validity(self, table: Table) -> tuple[ColumnElement[Any], ColumnElement[Any], ColumnElement[bool]]:
        """Return the ``since`` and ``until`` of a row of ``table`` in this period, and whether it has any."""
        since: ColumnElement[Any] = func.max(table.c.since, self.since)
        until = table.c.until if self.until is None else func.min(func.ifnull(table.c.until, self.until), self.until)
        return since, until, or_(until.is_(None), since < until)


def migrate_database(connection: Connection, path: Path) -> bool:
    """Convert the database to the current format. Return False if it already has that format."""
    view = VersionView(connection)
    if view.get_format_version() == schema.FORMAT_VERSION:
        return False
    logger.info("Migrating %s to format %d.", path, schema.FORMAT_VERSION)
    connection.exec_driver_sql("SAVEPOINT format_1_views")
    format_1.create_views(connection)
    verify_database(view, path)  # otherwise the new checksums would certify existing damage
    periods, name_count = list(_iter_periods(view)), view.get_type_counts().total()
    connection.exec_driver_sql("ROLLBACK TO format_1_views")
    connection.exec_driver_sql("RELEASE format_1_views")

    _convert_facts(connection, periods, name_count)
    for table in (schema.blocks, schema.removals):
        _convert_keys(connection, table, periods)
    _convert_sources(connection)
    _convert_versions(connection)
    schema.metadata.create_all(connection)
    connection.exec_driver_sql(f"PRAGMA user_version = {schema.FORMAT_VERSION}")
    store_checksums(connection)
    return True


def _iter_periods(view: VersionView) -> Iterator[_Period]:
    def get_key_options(number: int) -> NormalizationOptions:
        options = VersionView(view.connection, number).get_normalization()
        return replace(options, min_length=1, version=_KEY_VERSION)  # keys do not depend on min_length

    for options, group in groupby(range(view.oldest_number, view.version_number + 1), get_key_options):
        numbers = list(group)
        since = 0 if numbers[0] == view.oldest_number else numbers[0]
        yield _Period(since, None if numbers[-1] == view.version_number else numbers[-1] + 1, options)


def _convert_facts(connection: Connection, periods: list[_Period], name_count: int) -> None:
    _converted_facts.create(connection)
    with track_task("Migrating names", name_count) as advance:
        for period in periods:
            since, until, is_in_period = period.clip_validity(facts)
            query = select(*facts.c["type", "entity", "alias", "source"], since, until).where(is_in_period)
            for batch in connection.execute(query).partitions(BATCH_SIZE):
                types, entities, aliases, *other_columns = map(list, zip(*batch, strict=True))
                names = [alias or entity for entity, alias in zip(entities, aliases, strict=True)]
                keys = normalize_names(names, period.options)
                rows = FactRows(keys, types, entities, aliases, [""] * len(keys), [""] * len(keys))
                origin_indices = append_derived_rows(rows, period.options)
                for column in other_columns:
                    column += [column[index] for index in origin_indices]
                insert_columns(connection, _converted_facts, [*build_stored_columns(rows), *other_columns])
                advance(len(batch))
    facts.drop(connection)  # before the new table is filled, so that its pages are reused
    facts.create(connection)
    sorted_rows = select(_converted_facts).order_by(*(_converted_facts.c[column.name] for column in facts.primary_key))
    connection.execute(facts.insert().from_select(_converted_facts.c.keys(), sorted_rows))
    connection.execute(_converted_facts.delete())


def _convert_keys(connection: Connection, table: Table, periods: list[_Period]) -> None:
    """Recompute the keys of the blocks or removals in ``table``, merging the rows whose keys become equal."""
    rows: list[Any] = []
    for period in periods:
        since, until, is_in_period = period.clip_validity(table)
        old_rows = connection.execute(
            select(*schema.get_content_columns(table), since, until).where(is_in_period)
        ).all()
        keys = normalize_names([row.name for row in old_rows], period.options)
        rows += [(key, *row[1:]) for key, row in zip(keys, old_rows, strict=True)]
    merged: list[Any] = []
    for *identity, name, since_number, until_number in sorted(rows, key=lambda row: (row[:-3], row[-2])):
        previous = merged[-1] if merged and merged[-1][:-3] == identity else None
        if previous is None or (previous[-1] is not None and previous[-1] <= since_number):
            merged.append([*identity, name, since_number, until_number])
        elif previous[-1] is not None:
            previous[-1] = None if until_number is None else max(previous[-1], until_number)
    connection.execute(table.delete())
    insert_tuples(connection, table, merged)


def _convert_sources(connection: Connection) -> None:
    profile: ColumnElement[str] = literal_column(f"'{format_1.SOURCE_PROFILE}'")
    query = select(*(profile if column.name == "profile" else column for column in schema.sources.c))
    rows = connection.execute(query).all()
    schema.sources.drop(connection)
    schema.sources.create(connection)
    insert_tuples(connection, schema.sources, rows)


def _convert_versions(connection: Connection) -> None:
    """Record the new key version, and invalidate every compiled index and running linker."""
    is_normalization = settings.c.name == schema.NORMALIZATION_SETTING
    for stored in connection.scalars(select(settings.c.value).where(is_normalization).distinct()).all():
        options = replace(NormalizationOptions.from_json(orjson.loads(stored)), version=_KEY_VERSION)
        update = settings.update().where(is_normalization, settings.c.value == stored)
        connection.execute(update.values(value=orjson.dumps(options.to_json()).decode()))
    connection.execute(schema.changed_keys.delete())
    for number in connection.scalars(select(versions.c.number)).all():
        # No changed keys are recorded between these versions, so their distance must exceed MAX_EDITS.
        values = {"commit_id": generate_id(), "edits": number * (schema.MAX_EDITS + 1)}
        connection.execute(versions.update().where(versions.c.number == number).values(values))
