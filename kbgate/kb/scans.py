"""Streaming scans of the linkable names of one version, for building indexes. ``keys`` restricts a scan."""

from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Select, and_, case, func, select

from kbgate.kb.bulk import BATCH_SIZE, iter_joined_columns
from kbgate.kb.queries import IS_DERIVED, SURFACE_FORM, VersionView
from kbgate.kb.schema import (
    LIST_SEPARATOR,
    build_in_filter,
    build_version_filter,
    entities,
    facts,
)
from kbgate.text.normalization import normalize_names

_ROW_SEPARATOR = "\x1e"  # stored text has no control characters


def iter_relations(
    view: VersionView, keys: Collection[str] | None = None
) -> Iterator[tuple[list[str], list[str], list[str]]]:
    """Yield batches of parallel columns: a key, the type of an entity with that key, and the key of a related name."""
    if not _has_role(view, "related"):
        return
    options = view.get_normalization()
    for batch_keys, types, related_lists in _iter_related_lists(view, keys):
        related_names = LIST_SEPARATOR.join(related_lists).split(LIST_SEPARATOR)
        if len(related_names) > len(related_lists):
            counts = [related.count(LIST_SEPARATOR) + 1 for related in related_lists]
            batch_keys, types = (np.array(column, object).repeat(counts).tolist() for column in (batch_keys, types))
        yield batch_keys, types, normalize_names(related_names, options)


def iter_spellings(
    view: VersionView, keys: Collection[str] | None = None
) -> Iterator[tuple[str, str, str, str, str | None, bool]]:
    """Yield the key, type, source, stored name, reading and derived flag of each name. An alias has no reading."""
    reading: Any = None
    if _has_role(view, "reading"):
        stored_reading = select(func.nullif(entities.c.reading, "")).where(view.build_entity_filter())
        reading = case((and_(facts.c.alias == "", ~IS_DERIVED), stored_reading.correlate(facts).scalar_subquery()))
    query = select(*facts.c["key", "type", "source"], SURFACE_FORM, reading, IS_DERIVED)
    rows: Iterable[Any] = view.connection.execute(query.where(*_build_scope(view, keys)))
    yield from rows


def _iter_related_lists(view: VersionView, keys: Collection[str] | None) -> Iterator[list[list[str]]]:
    """Yield batches of three columns: a key, a type and the stored list of related names."""
    # An outer join, so that SQLite reads facts in key order and looks up each entity.
    rows = facts.outerjoin(entities, view.build_entity_filter())
    query = select(facts.c.key, facts.c.type, entities.c.related).select_from(rows)
    query = query.where(*_build_scope(view, keys), func.ifnull(entities.c.related, "") != "")
    if keys is not None:
        yield from _iter_column_batches(view, query)
        return
    is_canonical = and_(facts.c.alias == "", ~IS_DERIVED)
    yield from _iter_column_batches(view, query.where(~is_canonical))
    is_hidden = build_version_filter(facts, view.version_number), is_canonical, ~view.build_linkable_filter()
    hidden_keys = set(view.connection.scalars(select(facts.c.key).where(*is_hidden)))
    yield from _iter_column_batches(view, query.where(is_canonical, build_in_filter(facts.c.key, hidden_keys)))
    # For the other canonical names, recomputing the keys is several times faster than that join's random lookups.
    options, columns = view.get_normalization(), list(entities.c["entity", "type", "related"])
    conditions = build_version_filter(entities, view.version_number), entities.c.related != ""
    for batch in iter_joined_columns(view.connection, entities, columns, _ROW_SEPARATOR, *conditions):
        names, types, related_lists = (column.split(_ROW_SEPARATOR) for column in batch)
        name_keys = normalize_names(names, options)
        if hidden_keys.isdisjoint(name_keys):
            yield [name_keys, types, related_lists]
        elif any(is_kept := [key not in hidden_keys for key in name_keys]):
            yield [list(compress(column, is_kept)) for column in (name_keys, types, related_lists)]


def _iter_column_batches(view: VersionView, query: Select[Any]) -> Iterator[list[list[str]]]:
    for batch in view.connection.execute(query).partitions(BATCH_SIZE):
        yield [list(map(itemgetter(column), batch)) for column in range(len(batch[0]))]


def _has_role(view: VersionView, role: str) -> bool:
    return any(role in source.details.roles for source in view.get_sources())


def _build_scope(view: VersionView, keys: Collection[str] | None) -> list[ColumnElement[bool]]:
    return [view.build_linkable_filter(), *([] if keys is None else [build_in_filter(facts.c.key, keys)])]
