"""Version history: writing a new version, pruning old ones, and rollback."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import orjson
from sqlalchemy import ColumnElement, Connection, Insert, Select, Table, and_, func, literal, null, or_, select, tuple_

from kbgate.errors import KbgateError
from kbgate.kb import schema
from kbgate.kb.checksums import account_bulk_insert, install_triggers
from kbgate.kb.connection import generate_id, get_timestamp, is_in_transaction
from kbgate.kb.queries import IS_DERIVED, VersionView
from kbgate.kb.records import SourceRecord
from kbgate.kb.schema import (
    build_exists_filter,
    build_join_filter,
    build_version_filter,
    changed_keys,
    entities,
    facts,
    rolled_back,
    versions,
)

_MAX_ROLLED_BACK_DIGESTS = 1_000


class Revision:
    """The uncommitted next version of a knowledge base, in the open transaction of ``connection``.

    Its row counts exclude derived aliases.
    """

    def __init__(self, connection: Connection, description: str) -> None:
        self.connection = connection
        self.previous = VersionView(connection).latest_version
        self.number = self.previous.number + 1
        self.undo_to: int | None = self.previous.number
        self.description = description
        self.changed = False
        self.added_count = self.removed_count = 0
        self._written_tables: set[Table] = set()  # since the last call of _record_dependent_keys
        install_triggers(connection)
        connection.exec_driver_sql("SAVEPOINT revision")
        self._write_version_row()

    def get_view(self) -> VersionView:
        """Return a view that includes the uncommitted writes."""
        self._write_version_row()
        return VersionView(self.connection)

    @contextmanager
    def open_savepoint(self) -> Iterator[VersionView]:
        """Yield a view, and roll back the block's writes if it raises."""
        view = self.get_view()
        saved_state = self.changed, self.added_count, self.removed_count
        self.connection.exec_driver_sql("SAVEPOINT step")
        try:
            yield view
            self._record_dependent_keys()
        except BaseException:
            self.changed, self.added_count, self.removed_count = saved_state
            if is_in_transaction(self.connection):
                self.connection.exec_driver_sql("ROLLBACK TO step")
            raise
        finally:
            if is_in_transaction(self.connection):
                self.connection.exec_driver_sql("RELEASE step")

    def insert_missing_rows(self, table: Table, query: Select[Any], *, all_new: bool = False) -> int:
        """Insert the rows of ``query`` that ``table`` lacks, and return their count. ``all_new`` skips that check."""
        rows = query.subquery()
        conditions = [] if all_new else [~build_exists_filter(table, rows, self.number)]
        if "key" in table.c:
            self._record_changed_keys(select(rows.c.key).where(*conditions))
        names = [column.name for column in schema.get_content_columns(table)]
        derived_count = self._count_rows(rows, rows.c.origin_key != "", *conditions) if table is facts else 0
        values = select(*(rows.c[name] for name in names), literal(self.number), null()).where(*conditions)
        with account_bulk_insert(self.connection, table, values) if all_new else nullcontext():
            row_count = self.connection.execute(_build_upsert(table).from_select(table.c.keys(), values)).rowcount
        self._mark_written(table, row_count)
        self.added_count += row_count - derived_count if table is facts else 0
        return row_count - derived_count

    def soft_delete_rows(self, table: Table, *conditions: ColumnElement[bool]) -> int:
        """Set ``until`` on the current rows of ``table`` that meet ``conditions``, and return their count."""
        conditions = (table.c.until.is_(None), *conditions)
        if "key" in table.c:
            self._record_changed_keys(select(table.c.key).where(*conditions))
        derived_count = self._count_rows(facts, IS_DERIVED, *conditions) if table is facts else 0
        row_count = self.connection.execute(table.update().where(*conditions).values(until=self.number)).rowcount
        self._mark_written(table, row_count)
        self.removed_count += row_count - derived_count if table is facts else 0
        return row_count - derived_count

    def insert_rows(self, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
        """Insert ``rows``, which must not already be in ``table``."""
        if not rows:
            return
        names = [column.name for column in schema.get_content_columns(table)]
        values = [dict(zip(names, row, strict=True), since=self.number) for row in rows]
        self.connection.execute(_build_upsert(table), values)
        if "key" in table.c:
            key_rows = [{"version": self.number, "key": row["key"]} for row in values]
            self.connection.execute(_build_upsert(changed_keys), key_rows)
        self._mark_written(table, len(rows))

    def replace_rows(self, table: Table, scope: ColumnElement[bool], rows: Sequence[tuple[Any, ...]]) -> None:
        """Replace the rows of ``table`` within ``scope`` by ``rows``, if they differ. Compares them in memory."""
        if set(map(tuple, VersionView(self.connection).select_rows(table, scope))) != set(rows):
            self.soft_delete_rows(table, scope)
            self.insert_rows(table, rows)

    def save_source(self, source: SourceRecord) -> None:
        """Insert or replace the row of ``source``."""
        profile = source.details.to_json() | {
            "max_turnover": source.max_turnover,
            "from_format_1": source.from_format_1,
        }
        state, counts = encode_json(source.state), encode_json(source.counts)
        row = source.name, source.origin, state, source.digest, counts, source.refreshed_at, encode_json(profile)
        self.replace_rows(schema.sources, schema.sources.c.name == source.name, [row])

    def commit(self) -> None:
        """Commit the transaction. It adds a version, and prunes the history, only if ``changed`` is set."""
        if self.changed:
            self._prune_history(self.get_view())
        else:
            self.connection.exec_driver_sql("ROLLBACK TO revision")
        self.connection.exec_driver_sql("COMMIT")

    def _mark_written(self, table: Table, row_count: int) -> None:
        if row_count:
            self.changed = True
            self._written_tables.add(table)

    def _count_rows(self, rows: Any, *conditions: ColumnElement[bool]) -> int:
        return self.connection.execute(select(func.count()).select_from(rows).where(*conditions)).scalar_one()

    def _record_dependent_keys(self) -> None:
        """Record the keys whose index entries changed through rows of tables other than ``facts``."""
        tables, self._written_tables = self._written_tables, set()
        is_recorded = changed_keys.c.version == self.number
        if not tables or self._count_rows(changed_keys, is_recorded) > schema.MAX_EDITS:
            return
        conditions = []
        if tables & {schema.blocks, schema.removals}:
            conditions.append(and_(IS_DERIVED, facts.c.origin_key.in_(select(changed_keys.c.key).where(is_recorded))))
        for table, query in (
            (entities, self._select_relation_changes()),
            (schema.removed_ids, self._select_id_changes()),
        ):
            if table in tables and self.connection.execute(query.limit(1)).first():
                conditions.append(tuple_(*(facts.c[column.name] for column in query.selected_columns)).in_(query))
        if conditions:
            self._record_changed_keys(select(facts.c.key).where(facts.c.until.is_(None), or_(*conditions)))

    def _select_relation_changes(self) -> Select[Any]:
        """Select the entities whose related names or reading differ from the previous version."""
        other = entities.alias()
        is_equal = build_join_filter(other, entities, (*schema.ENTITY_KEY_COLUMNS, "related", "reading"))
        is_missing = {
            number: ~select(1).where(is_equal, build_version_filter(other, number)).correlate(entities).exists()
            for number in (self.previous.number, self.number)
        }
        return select(*entities.c[schema.ENTITY_KEY_COLUMNS]).where(
            or_(entities.c.related != "", entities.c.reading != ""),
            or_(
                and_(entities.c.since == self.number, is_missing[self.previous.number]),
                and_(entities.c.until == self.number, is_missing[self.number]),
            ),
        )

    def _select_id_changes(self) -> Select[Any]:
        columns = schema.removed_ids.c
        is_changed = or_(columns.since == self.number, columns.until == self.number)
        return select(*columns["source", "type", "id"]).where(is_changed)

    def _record_changed_keys(self, keys: Select[Any]) -> None:
        # Above MAX_EDITS the index is recompiled, so further keys need not be recorded.
        rows = keys.distinct().limit(schema.MAX_EDITS + 1).add_columns(literal(self.number))
        self.connection.execute(_build_upsert(changed_keys).from_select(["key", "version"], rows))

    def _write_version_row(self) -> None:
        if self.connection.closed or not is_in_transaction(self.connection):
            raise KbgateError("This change is closed, or a storage error rolled it back. Start a new change.")
        query = select(func.count()).where(changed_keys.c.version == self.number)
        row = {
            "number": self.number,
            # Regenerated on each write, so data read from an uncommitted state never matches the committed ID.
            "commit_id": generate_id(),
            "created_at": get_timestamp(),
            "description": self.description,
            "added": self.added_count,
            "removed": self.removed_count,
            "edits": self.previous.edits + max(self.connection.execute(query).scalar_one(), 1),
            "undo_to": self.undo_to,
        }
        self.connection.execute(_build_upsert(versions), row)

    def _prune_history(self, view: VersionView) -> None:
        oldest = view.find_version(view.oldest_number)
        if oldest and self.number > schema.RETAINED_VERSIONS:
            for table in schema.VERSIONED_TABLES:
                if table is not facts or oldest.removed:  # avoids a full scan of facts
                    self.connection.execute(table.delete().where(table.c.until <= oldest.number))
        # A compiled index is usable only while the keys changed since its version are recorded.
        is_expired = versions.c.edits < view.latest_version.edits - schema.MAX_EDITS
        expired_numbers = select(versions.c.number).where(is_expired)
        self.connection.execute(changed_keys.delete().where(changed_keys.c.version.in_(expired_numbers)))
        self.connection.execute(versions.delete().where(is_expired, versions.c.number < view.oldest_number))


def restore_version(revision: Revision, version: int | None) -> int:
    """Restore ``version`` and return its number. None undoes the latest change that is not already undone."""
    previous = revision.previous
    number = previous.undo_to if version is None else version
    if number is None or not max(0, previous.number - schema.RETAINED_VERSIONS) <= number <= previous.number:
        cause = "no earlier change to undo" if version is None else f"no version {version} to restore"
        raise KbgateError(f"There is {cause}. Run `kbgate kb log` to list the history.")
    with revision.open_savepoint() as view:
        _mark_rolled_back(view, number)
        for table in schema.VERSIONED_TABLES:
            revision.soft_delete_rows(table, table.c.since > number, ~build_exists_filter(table, table, number))
            deleted_rows = select(*schema.get_content_columns(table)).where(table.c.until.is_not(None))
            revision.insert_missing_rows(table, deleted_rows.where(build_version_filter(table, number)))
        for source in view.get_sources():
            unmark_rolled_back(view, source.name, [source.digest])
        if version is None:
            # The next rollback continues from the restored version, even if this one changed no rows.
            restored = view.find_version(number)
            revision.undo_to = restored.undo_to if restored else None
            revision.changed = True
    revision.description = f"roll back to version {number}"
    return number


def get_rolled_back_digests(view: VersionView, source: str) -> set[str]:
    """Return the digests of the contents of ``source`` that a rollback discarded."""
    return set(view.connection.scalars(select(rolled_back.c.digest).where(rolled_back.c.source == source)))


def unmark_rolled_back(view: VersionView, source: str, digests: Collection[str]) -> None:
    """Allow a refresh to accept the content of ``source`` that has any of ``digests`` again."""
    view.connection.execute(
        rolled_back.delete().where(rolled_back.c.source == source, rolled_back.c.digest.in_(digests))
    )


def encode_json(value: Any) -> str:
    """Return ``value`` as JSON text for a column."""
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError as error:
        raise KbgateError(f"Cannot store {value!a:.200} as JSON: {error}. If it is a file, rename that.") from error


def _mark_rolled_back(view: VersionView, restored_number: int) -> None:
    """Record the source digests stored after ``restored_number``, so that a refresh does not reapply them."""
    columns = schema.sources.c
    discarded = select(columns.name, columns.digest, columns.state, literal(view.version_number))
    discarded = discarded.where(columns.since > restored_number)
    view.connection.execute(_build_upsert(rolled_back).from_select(rolled_back.c.keys(), discarded))
    newest_first = select(rolled_back.c.version).order_by(rolled_back.c.version.desc())
    cutoff = newest_first.offset(_MAX_ROLLED_BACK_DIGESTS).limit(1).scalar_subquery()
    view.connection.execute(rolled_back.delete().where(rolled_back.c.version < cutoff))


def _build_upsert(table: Table) -> Insert:
    # A row may be inserted, soft-deleted and inserted again within one version.
    return table.insert().prefix_with("OR REPLACE")
