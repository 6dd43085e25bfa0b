"""The differences between two versions of a knowledge base."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Table, or_, select

from kbgate.kb import schema
from kbgate.kb.details import decode_details
from kbgate.kb.queries import IS_DERIVED, VersionView
from kbgate.kb.records import DiffEntry
from kbgate.kb.schema import DETAIL_COLUMNS, build_exists_filter, build_version_filter

# For each table in a diff: the DiffEntry.kind of its rows, and the columns in DiffEntry.fields.
_DIFF_COLUMNS: dict[Table, tuple[Any, tuple[str, ...]]] = {
    schema.settings: ("setting", ("name", "value")),
    schema.redirects: ("redirect", ("type", "domain", "display", "owner")),
    schema.blocks: ("block", ("name",)),
    schema.removals: ("removal", ("name", "type", "entity")),
    schema.removed_ids: ("removal", ("name", "type", "source", "id")),
    schema.facts: ("name", ("entity", "type", "alias", "source", "id")),
    schema.entities: ("detail", ("entity", "type", "source", "id", *DETAIL_COLUMNS)),
}
# Derived aliases, and entities with only an ID, repeat other entries.
_ROW_FILTERS = {
    schema.facts: [~IS_DERIVED],
    schema.entities: [or_(*(column != "" for column in schema.entities.c[DETAIL_COLUMNS]))],
}


def diff_versions(old: VersionView, new: VersionView) -> Iterator[DiffEntry]:
    """Yield the rows removed and added between ``old`` and ``new``, which must share a connection."""
    directions: list[tuple[Any, VersionView, VersionView]] = [("removed", old, new), ("added", new, old)]
    for table, (kind, names) in _DIFF_COLUMNS.items():
        for change, present_in, absent_from in directions:
            query = select(*table.c[names]).where(
                build_version_filter(table, present_in.version_number),
                ~build_version_filter(table, absent_from.version_number),
                *_ROW_FILTERS.get(table, ()),
                ~build_exists_filter(table, table, absent_from.version_number),
            )
            for row in old.connection.execute(query):
                fields = {name: value for name, value in zip(names, row, strict=True) if value}
                if table is schema.entities:
                    details = zip(DETAIL_COLUMNS, decode_details(*row[-len(DETAIL_COLUMNS) :]), strict=True)
                    fields.update((name, value) for name, value in details if name in fields)
                yield DiffEntry(change, kind, fields)
