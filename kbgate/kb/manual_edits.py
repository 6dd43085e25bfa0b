"""The edits that persist across imports: added names, removals and blocks."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, Table, and_, literal, or_, select

from kbgate.errors import KbgateError
from kbgate.formatting import format_list
from kbgate.kb import schema
from kbgate.kb.connection import get_timestamp
from kbgate.kb.details import decode_details, summarize_details
from kbgate.kb.fact_rows import sanitize_text
from kbgate.kb.facts import Fact
from kbgate.kb.queries import IS_DERIVED, VersionView
from kbgate.kb.records import SourceRecord
from kbgate.kb.redirects import check_any_redirected, describe_unredirected
from kbgate.kb.schema import (
    MANUAL_SOURCE,
    blocks,
    build_in_filter,
    build_join_filter,
    entities,
    removals,
    removed_ids,
    staged,
    staged_entities,
)
from kbgate.kb.schema import facts as facts_table
from kbgate.kb.staging import DUPLICATE_REASON, StagingSummary, stage_facts
from kbgate.kb.versioning import Revision
from kbgate.text.normalization import normalize_names

logger = logging.getLogger(__name__)


class ManualEditor:
    """Edits ``revision``. Each method is atomic, so a caller may catch its error and continue with other edits."""

    def __init__(self, revision: Revision) -> None:
        self._revision = revision

    def add(self, facts: Iterable[Fact]) -> int:
        """Add ``facts`` to the source ``manual``, which no refresh modifies. Return the number of new names.

        A fact for an entity that ``manual`` already has adds its names and related names, and overrides other details.
        """
        with self._revision.open_savepoint() as view:
            summary = stage_facts(view.connection, _merge_with_stored(view, facts), view.get_normalization())
            if reasons := [reason for reason in summary.skipped if reason != DUPLICATE_REASON]:
                raise KbgateError(f"Nothing was added: a fact has a {reasons[0]}. Specify a valid name and type.")
            redirect_table = view.get_redirect_table()
            check_any_redirected(MANUAL_SOURCE, summary.type_counts, redirect_table)
            rows = select_staged_rows(staged, MANUAL_SOURCE).where(staged.c.origin_key == "").subquery()
            new_types = select(rows.c.type).where(~schema.build_exists_filter(facts_table, rows, view.version_number))
            added_counts = Counter(view.connection.scalars(new_types))
            log_staging_notes(view, MANUAL_SOURCE, summary, redirect_table.filter_unredirected(summary.type_counts))
            self._revision.insert_missing_rows(facts_table, select_staged_rows(staged, MANUAL_SOURCE))
            is_staged = select(1).where(build_join_filter(staged_entities, entities, ("type", "id", "entity"))).exists()
            is_outdated = and_(is_staged, ~build_staged_filter(staged_entities, entities))
            self._revision.soft_delete_rows(entities, entities.c.source == MANUAL_SOURCE, is_outdated)
            new_entities = select_staged_rows(staged_entities, MANUAL_SOURCE)
            if self._revision.insert_missing_rows(entities, new_entities) or added_counts:
                self._update_manual_source(view, added_counts)
            return added_counts.total()

    def remove(self, names: Iterable[str], type: str | None = None) -> None:
        """Hide ``names`` and their aliases in all current and future sources, for ``type`` or for all types."""
        columns = facts_table.c
        with self._revision.open_savepoint() as view:
            names_by_key = _map_keys_to_names(names, view)
            type_filters = [columns.type == type] if type else []
            has_name = build_in_filter(columns.key, names_by_key)
            name_rows = view.select_rows(facts_table, has_name, *type_filters)
            if missing := names_by_key.keys() - {row.key for row in name_rows}:
                name = repr(names_by_key[min(missing)]) + (f" of type {type!r}" if type else "")
                raise KbgateError(f"Unknown name {name}. Check `kbgate kb lookup`; `kbgate kb block` accepts any name.")
            has_entity = build_in_filter(columns.entity, {row.entity for row in name_rows if _is_canonical(row)})
            alias_rows = view.select_rows(facts_table, columns.alias != "", ~IS_DERIVED, has_entity, *type_filters)
            rows = {(key, type or "", ""): name for key, name in names_by_key.items()}
            rows |= {(row.key, type or "", row.entity): row.alias for row in alias_rows}
            stored = {(row.key, row.type, row.entity) for row in view.select_rows(removals)}
            self._revision.insert_rows(removals, [(*row, name) for row, name in rows.items() if row not in stored])
            if any(row.source == MANUAL_SOURCE for row in (*name_rows, *alias_rows)):
                has_origin = build_in_filter(columns.origin_key, names_by_key)
                self._delete_manual_rows(view, or_(has_name, has_origin, has_entity), *type_filters)

    def remove_ids(self, ids: Iterable[str], type: str | None = None, source: str | None = None) -> list[str]:
        """Hide the one entity that has each of ``ids``, also if its source renames it. Return the entities' names."""
        requested = dict.fromkeys(map(sanitize_text, [ids] if isinstance(ids, str) else ids))
        scope = [entities.c[name] == value for name, value in (("type", type), ("source", source)) if value]
        with self._revision.open_savepoint() as view:
            matches: dict[str, list[Row[Any]]] = {entity_id: [] for entity_id in requested}
            for row in view.select_rows(
                entities, entities.c.id != "", build_in_filter(entities.c.id, requested), *scope
            ):
                matches[row.id].append(row)
            stored = {row[:3] for row in view.select_rows(removed_ids)}
            rows = [_get_only_entity(entity_id, candidates, stored) for entity_id, candidates in matches.items()]
            new_rows = [row[:4] for row in rows if row.source != MANUAL_SOURCE and row[:3] not in stored]
            self._revision.insert_rows(removed_ids, new_rows)
            for raw_type in {row.type for row in rows if row.source == MANUAL_SOURCE}:
                manual_ids = [row.id for row in rows if (row.source, row.type) == (MANUAL_SOURCE, raw_type)]
                has_id = build_in_filter(facts_table.c.id, manual_ids)
                self._delete_manual_rows(view, facts_table.c.type == raw_type, has_id)
            return [row.entity for row in rows]

    def block(self, names: Iterable[str]) -> int:
        """Prevent ``names`` from linking, for any source or provider. Return the number of newly blocked names."""
        with self._revision.open_savepoint() as view:
            blocked = view.get_blocked_names()
            rows = [(key, name) for key, name in _map_keys_to_names(names, view).items() if key not in blocked]
            self._revision.insert_rows(blocks, rows)
            return len(rows)

    def unblock(self, names: Iterable[str]) -> int:
        """Remove ``names`` from the blocklist, and return their count."""
        with self._revision.open_savepoint() as view:
            names_by_key = _map_keys_to_names(names, view)
            if missing := names_by_key.keys() - view.get_blocked_names().keys():
                raise KbgateError(f"{names_by_key[min(missing)]!r} is not blocked. See `kbgate kb block --list`.")
            return self._revision.soft_delete_rows(blocks, build_in_filter(blocks.c.key, names_by_key))

    def _delete_manual_rows(self, view: VersionView, *conditions: ColumnElement[bool]) -> None:
        """Delete names from the source ``manual``, to which removals do not apply."""
        rows = view.select_rows(facts_table, facts_table.c.source == MANUAL_SOURCE, *conditions)
        has_key = build_in_filter(facts_table.c.key, {row.key for row in rows})  # avoids more full scans
        self._revision.soft_delete_rows(facts_table, facts_table.c.source == MANUAL_SOURCE, has_key, *conditions)
        get_key = attrgetter(*schema.ENTITY_KEY_COLUMNS)
        identities = {schema.LIST_SEPARATOR.join(get_key(row)) for row in rows if _is_canonical(row)}
        is_deleted = build_in_filter(schema.build_entity_identity(entities), identities)
        self._revision.soft_delete_rows(entities, entities.c.source == MANUAL_SOURCE, is_deleted)
        removed_counts = Counter(row.type for row in rows if not row.origin_key)
        self._update_manual_source(view, {raw_type: -count for raw_type, count in removed_counts.items()})

    def _update_manual_source(self, view: VersionView, count_deltas: Mapping[str, int]) -> None:
        source = view.get_source(MANUAL_SOURCE) or SourceRecord(MANUAL_SOURCE, "kb add", {}, "", {}, "")
        type_counts = Counter(source.counts) + Counter(count_deltas)
        details = summarize_details(view.connection, MANUAL_SOURCE)
        self._revision.save_source(replace(source, counts=type_counts, refreshed_at=get_timestamp(), details=details))


def select_staged_rows(staging_table: Table, source: str) -> Select[Any]:
    """Select the rows of ``staging_table`` as rows of ``source``."""
    return select(staging_table, literal(source).label("source"))


def build_staged_filter(staging_table: Table, table: Table) -> ColumnElement[bool]:
    """Return a filter for the rows of ``table`` whose content is also in ``staging_table``."""
    return select(1).where(build_join_filter(staging_table, table, staging_table.c.keys())).correlate(table).exists()


def log_staging_notes(view: VersionView, source: str, summary: StagingSummary, unredirected: dict[str, int]) -> None:
    """Log the staged names of ``source`` that do not link, and the attribute values that a merge discarded."""
    if unredirected:
        logger.warning("%s: %s", source, describe_unredirected(unredirected))
    if summary.conflicts:
        logger.warning(
            "%s: repeated rows have different values for an attribute, and the first was kept: %s. "
            "Give each entity its own ID.",
            source,
            format_list(summary.conflicts, limit=5),
        )
    if count := summary.short_name_count:
        min_length = view.get_normalization().min_length
        logger.info("%s: names under %d characters are stored but not linked (%d).", source, min_length, count)
    for table, status in ((blocks, "blocked"), (removals, "removed")):
        applies = table is blocks or source != MANUAL_SOURCE
        if applies and (rows := view.select_rows(table, select(1).where(staged.c.key == table.c.key).exists())):
            logger.info("%s: %d of its names remain manually %s, such as %s.", source, len(rows), status, rows[0].name)


def _merge_with_stored(view: VersionView, facts: Iterable[Fact]) -> Iterator[Fact]:
    """Yield ``facts``, each completed with the name and details that ``manual`` already has for its entity."""

    def get_identity(raw_type: str, entity_id: object, name: str) -> tuple[str, str, str]:
        stored_id = "" if entity_id is None else sanitize_text(str(entity_id))
        return sanitize_text(raw_type), stored_id, "" if stored_id else sanitize_text(name)

    rows = view.select_rows(entities, entities.c.source == MANUAL_SOURCE)
    stored = {get_identity(row.type, row.id, row.entity): row for row in rows}
    for fact in facts:
        if not stored or (row := stored.get(get_identity(fact.type, fact.id, fact.name))) is None:
            yield fact
            continue
        popularity, related, attributes, reading = decode_details(*row[-len(schema.DETAIL_COLUMNS) :])
        yield fact._replace(
            name=row.entity,
            aliases=(fact.name, *fact.aliases),
            popularity=popularity if fact.popularity is None else fact.popularity,
            related=tuple(dict.fromkeys((*related, *fact.related))),
            attributes={**attributes, **fact.attributes},
            reading=fact.reading or reading,
        )


def _is_canonical(row: Row[Any]) -> bool:
    return not row.alias and not row.origin_key


def _get_only_entity(entity_id: str, candidates: list[Row[Any]], removed: set[tuple[Any, ...]]) -> Row[Any]:
    if not candidates:
        raise KbgateError(f"Unknown ID {entity_id!r}. `kbgate kb lookup NAME` shows the IDs of a name.")
    visible = [row for row in candidates if row[:3] not in removed] or candidates[:1]
    if len(visible) > 1:
        descriptions = (f"{row.entity!r} ({row.type} in {row.source})" for row in visible)
        raise KbgateError(
            f"The ID {entity_id!r} is ambiguous: {format_list(descriptions, limit=5)}. Pass --type or --source."
        )
    return visible[0]


def _map_keys_to_names(names: Iterable[str], view: VersionView) -> dict[str, str]:
    sanitized = [sanitize_text(name) for name in ([names] if isinstance(names, str) else names)]
    names_by_key = dict(zip(normalize_names(sanitized, view.get_normalization()), sanitized, strict=True))
    if "" in names_by_key:
        raise KbgateError(f"The name {names_by_key['']!r} is blank. Each name needs a visible character.")
    return names_by_key
