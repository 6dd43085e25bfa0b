"""Streaming of one source's facts into sorted temporary tables.

Rows are appended in input order and sorted once, on disk. Inserting them directly into the primary key order of
``facts`` would slow down as the table grows.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, compress, groupby
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, case, func, literal_column, select, tuple_

from kbgate.kb.bulk import BATCH_SIZE, insert_columns, insert_tuples, iter_joined_columns
from kbgate.kb.details import encode_details, has_conflicting_attributes, merge_details
from kbgate.kb.fact_rows import FactRows, build_stored_columns, convert_facts
from kbgate.kb.facts import Fact
from kbgate.kb.schema import build_join_filter, staged, staged_entities, unsorted, unsorted_entities
from kbgate.progress import track_task
from kbgate.text.normalization import NormalizationOptions

DUPLICATE_REASON = "duplicate (merged)"
DIGEST_PREFIX = "2:"  # distinguishes these digests from those of format 1
_EMPTY_DETAIL_FIELDS = Fact("", "")[3:]


@dataclass(frozen=True, slots=True)
class StagingSummary:
    """A summary of the staged tables. ``digest`` is independent of input order, batching and exact duplicates."""

    digest: str
    type_counts: Counter[str]  # names and aliases, without derived aliases
    short_name_count: int
    facts_read: int
    facts_kept: int
    skipped: Counter[str]
    conflicts: list[str]  # the entities whose repeated facts have different values for an attribute


def stage_facts(connection: Connection, facts: Iterable[Fact], options: NormalizationOptions) -> StagingSummary:
    """Replace the contents of the tables ``staged`` and ``staged_entities`` with the distinct rows of ``facts``."""
    for table in (unsorted, staged, unsorted_entities, staged_entities):
        table.create(connection, checkfirst=True)
        connection.execute(table.delete())
    skipped: Counter[str] = Counter()
    facts_read = 0
    with track_task("Reading names") as advance:
        for batch in batched(facts, BATCH_SIZE, strict=False):
            rows, valid_facts, _ = convert_facts(batch, options, skipped)
            insert_columns(connection, unsorted, build_stored_columns(rows))
            insert_columns(connection, unsorted_entities, _build_entity_columns(valid_facts, rows))
            facts_read += len(batch)
            advance(len(batch))
    conflicts = _sort_entities(connection)
    _sort_rows(connection, unsorted, staged)
    for table in (unsorted, unsorted_entities):
        connection.execute(table.delete())
    is_short = func.length(staged.c.key) < options.min_length
    counts = func.count(), func.count().filter(staged.c.alias == ""), func.count().filter(is_short)
    query = select(staged.c.type, *counts).where(staged.c.origin_key == "").group_by(staged.c.type)
    count_rows = connection.execute(query).all()
    digest, type_counts = _compute_digest(connection), Counter({row[0]: row[1] for row in count_rows})
    facts_kept, short_name_count = (sum(map(itemgetter(column), count_rows)) for column in (2, 3))
    if duplicate_count := facts_read - skipped.total() - facts_kept:
        skipped[DUPLICATE_REASON] = duplicate_count
    return StagingSummary(digest, type_counts, short_name_count, facts_read, facts_kept, skipped, conflicts)


def _build_entity_columns(facts: Sequence[Fact], rows: FactRows) -> list[list[str]]:
    if all(fact[3:] == _EMPTY_DETAIL_FIELDS for fact in facts):
        return []
    ids, types, names = (column[: len(facts)] for column in (rows.ids, rows.types, rows.entities))
    details = encode_details(facts)
    columns = [ids, types, names, *details]
    if all(ids):
        return columns
    is_stored = list(map(any, zip(ids, *details, strict=True)))
    return [list(compress(column, is_stored)) for column in columns]


def _sort_rows(connection: Connection, source: Table, target: Table) -> None:
    sorted_rows = select(source).order_by(*(source.c[column.name] for column in target.primary_key))
    connection.execute(target.insert().prefix_with("OR IGNORE").from_select(target.c.keys(), sorted_rows))


def _sort_entities(connection: Connection) -> list[str]:
    """Fill ``staged_entities`` with one row for each entity. Return the names of those with conflicting attributes."""
    _sort_rows(connection, unsorted_entities, staged_entities)
    ids = select(*staged_entities.c["id", "type"]).where(staged_entities.c.id != "").distinct().subquery()
    entity_count = sum(
        connection.execute(select(func.count()).select_from(rows).where(*conditions)).scalar_one()
        for rows, conditions in ((ids, ()), (staged_entities, (staged_entities.c.id == "",)))
    )
    if entity_count == connection.execute(select(func.count()).select_from(unsorted_entities)).scalar_one():
        return []
    conflicts = _merge_repeated_entities(connection)
    # The other names of a repeated ID become aliases of its first name.
    same_id = build_join_filter(staged_entities, unsorted, ("type", "id"))
    first_name = select(staged_entities.c.entity).where(same_id).scalar_subquery()
    name = func.coalesce(func.nullif(unsorted.c.alias, ""), unsorted.c.entity)
    update = unsorted.update().where(unsorted.c.id != "", unsorted.c.entity != first_name)
    connection.execute(update.values(entity=first_name, alias=case((name == first_name, ""), else_=name)))
    return conflicts


def _merge_repeated_entities(connection: Connection) -> list[str]:
    identity = _get_identity(unsorted_entities)
    repeated = select(*identity).group_by(*identity).having(func.count() > 1).correlate(None)
    connection.execute(staged_entities.delete().where(tuple_(*_get_identity(staged_entities)).in_(repeated)))
    query = select(unsorted_entities, identity[-1]).where(tuple_(*identity).in_(repeated))
    conflicts = []

    def merge_group(group: Iterable[Any]) -> tuple[str, ...]:
        rows = list(group)
        details = [row[3:-1] for row in rows]
        if has_conflicting_attributes(details):
            conflicts.append(rows[0].entity)
        # A reading belongs to its name, so that of another name is not merged.
        reading = next((row.reading for row in rows if row.reading and row.entity == rows[0].entity), "")
        return (*rows[0][:3], *merge_details(details)[:-1], reading)

    groups = groupby(connection.execute(query.order_by(*identity, literal_column("rowid"))), itemgetter(0, 1, -1))
    for batch in batched((merge_group(group) for _, group in groups), BATCH_SIZE, strict=False):
        insert_tuples(connection, staged_entities, list(batch))
    return conflicts


def _get_identity(table: Table) -> tuple[ColumnElement[str], ...]:
    """Return the expressions that identify an entity: its ID and type, or without an ID, its type and name."""
    empty: ColumnElement[str] = literal_column("''")
    return table.c.id, table.c.type, case((table.c.id == empty, table.c.entity), else_=empty)


def _compute_digest(connection: Connection) -> str:
    digest = hashlib.sha256()
    for table, columns in ((staged, list(staged.primary_key)), (staged_entities, list(staged_entities.c))):
        line = func.printf("%s\x1d" * len(columns) + "\x1e", *columns)
        for [lines] in iter_joined_columns(connection, table, [line], ""):
            digest.update(lines.encode())
    return DIGEST_PREFIX + digest.hexdigest()
