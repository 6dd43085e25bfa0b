"""The SQLite schema of a knowledge base. Table and column names are part of the file format.

A row of a versioned table is valid from version ``since`` (inclusive) to version ``until`` (exclusive). Any retained
version can therefore be read, compared or restored with a filter, and a change writes only the rows that differ.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import orjson
from sqlalchemy import Column, ColumnElement, FromClause, Integer, MetaData, Table, Text, and_, func, or_, select

APPLICATION_ID = 0x4B424754  # "KBGT"
FORMAT_VERSION = 2
MANUAL_SOURCE = "manual"
LIST_SEPARATOR = "\x1f"  # joins the items of a stored list; stored text has no control characters
NORMALIZATION_SETTING = "folding"
RETAINED_VERSIONS = 50
MAX_EDITS = 10_000  # the number of changed keys above which the index is recompiled

metadata = MetaData()

_KeyColumn = partial(Column, type_=Text, primary_key=True)
_TextColumn = partial(Column, type_=Text, nullable=False)
_IntegerColumn = partial(Column, type_=Integer, nullable=False)


def _define_versioned_table(name: str, keys: list[str], *columns: Column[Any]) -> Table:
    validity = Column("since", Integer, primary_key=True), Column("until", Integer)
    return Table(name, metadata, *map(_KeyColumn, keys), *columns, *validity, sqlite_with_rowid=False)


# One row for an entity's canonical name (alias is empty) and one for each alias. key is that name, normalized.
# A derived row repeats another row under the key of its undecorated name. An empty id means that there is none.
facts = _define_versioned_table(
    "facts",
    ["key", "source", "type", "entity", "alias", "id"],
    _TextColumn("origin_key"),  # the key of the row that this row is derived from, or empty
    _IntegerColumn("commonness"),  # the key's Zipf frequency, in tenths
    _IntegerColumn("lot"),  # the sample hash: a checksum of the key, for deterministic sampling in SQL
)
# One row for each entity that has an ID or any of these details. An absent detail is empty.
# popularity is text, because SQLite's formatting of a REAL, and hence its checksum, varies between versions.
ENTITY_KEY_COLUMNS = ("source", "id", "type", "entity")  # id precedes type, since fewer ties sort faster
DETAIL_COLUMNS = ("popularity", "related", "attributes", "reading")
entities = _define_versioned_table("entities", list(ENTITY_KEY_COLUMNS), *map(_TextColumn, DETAIL_COLUMNS))
sources = _define_versioned_table(
    "sources", ["name"], *map(_TextColumn, ("origin", "state", "digest", "counts", "refreshed_at", "profile"))
)
redirects = _define_versioned_table(
    "redirects", ["owner", "type", "domain"], _TextColumn("display"), _IntegerColumn("from_pack")
)
settings = _define_versioned_table("settings", ["name"], _TextColumn("value"))
blocks = _define_versioned_table("blocks", ["key"], _TextColumn("name"))
# An empty type or entity is a wildcard.
removals = _define_versioned_table("removals", ["key", "type", "entity"], _TextColumn("name"))
removed_ids = _define_versioned_table("removed_ids", ["source", "id", "type"], _TextColumn("name"))
VERSIONED_TABLES = (facts, entities, sources, redirects, settings, blocks, removals, removed_ids)

identity = Table("identity", metadata, _KeyColumn("id"))
versions = Table(
    "versions",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    *map(_TextColumn, ("commit_id", "created_at", "description")),
    *map(_IntegerColumn, ("added", "removed")),
    _IntegerColumn("edits"),  # the cumulative count of changed keys: the distance between two versions
    Column("undo_to", Integer),  # the version that a rollback restores by default
)
changed_keys = Table(
    "touched", metadata, Column("version", Integer, primary_key=True), _KeyColumn("key"), sqlite_with_rowid=False
)
rolled_back = Table(
    "rolled_back", metadata, *map(_KeyColumn, ("source", "digest")), _TextColumn("state"), _IntegerColumn("version")
)

checksums = Table("checksums", metadata, _KeyColumn("name"), _IntegerColumn("value"))  # one row for each other table

# Staging tables for one source: its rows in input order, then sorted and deduplicated.
_temporary_metadata = MetaData()


def _define_temporary_table(name: str, *columns: Column[Any], rowid: bool = False) -> Table:
    return Table(name, _temporary_metadata, *columns, prefixes=["TEMPORARY"], sqlite_with_rowid=rowid)


def _define_staging_tables(table: Table, name: str) -> tuple[Table, Table]:
    columns = [column for column in table.c if column.name not in ("source", "since", "until")]
    unsorted_columns = (Column(column.name, column.type) for column in columns)
    sorted_columns = (Column(column.name, column.type, primary_key=column.primary_key) for column in columns)
    unsorted_table = _define_temporary_table(f"unsorted_{name}", *unsorted_columns, rowid=True)
    return unsorted_table, _define_temporary_table(f"staged_{name}", *sorted_columns)


unsorted, staged = _define_staging_tables(facts, "names")
unsorted_entities, staged_entities = _define_staging_tables(entities, "entities")
sample_thresholds = _define_temporary_table("sample_thresholds", _KeyColumn("type"), _IntegerColumn("threshold"))


def get_content_columns(table: FromClause) -> list[ColumnElement[Any]]:
    """Return the columns of ``table`` except ``since`` and ``until``."""
    return [column for column in table.c if column.name not in ("since", "until")]


def build_version_filter(table: FromClause, version: int) -> ColumnElement[bool]:
    """Return a filter for the rows of ``table`` that are valid at ``version``."""
    return and_(table.c.since <= version, or_(table.c.until.is_(None), table.c.until > version))


def build_exists_filter(table: Table, rows: FromClause, version: int) -> ColumnElement[bool]:
    """Return a filter for those ``rows`` whose content also exists in ``table`` at ``version``."""
    stored = table.alias()
    equalities = [column == rows.c[column.name] for column in get_content_columns(stored)]
    query = select(1).select_from(stored).where(*equalities, build_version_filter(stored, version))
    return query.correlate(rows).exists()


def build_join_filter(left: FromClause, right: FromClause, names: Iterable[str]) -> ColumnElement[bool]:
    """Return a filter for the rows of ``left`` and ``right`` that are equal in the columns ``names``."""
    return and_(*(left.c[name] == right.c[name] for name in names))


def build_entity_identity(table: Table) -> ColumnElement[str]:
    """Return the ``ENTITY_KEY_COLUMNS`` of ``table`` as one string, joined by ``LIST_SEPARATOR``."""
    return func.printf(LIST_SEPARATOR.join(["%s"] * len(ENTITY_KEY_COLUMNS)), *table.c[ENTITY_KEY_COLUMNS])


def build_in_filter(column: ColumnElement[str], values: Iterable[str]) -> ColumnElement[bool]:
    """Return ``column IN values``, using one bind variable for any number of ``values``."""
    return column.in_(select(func.json_each(orjson.dumps(list(values)).decode()).table_valued("value").c.value))
