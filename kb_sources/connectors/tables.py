"""Tables and JSON, in any format that ``kbgate.files`` supports."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.name_lists import read_names
from kbgate.files.row_batch import format_cell
from kbgate.files.tables import open_table
from kbgate.kb.facts import Fact
from kbgate.kb_sources.base import FetchContext, NameRules, NonEmptyStr, OneOrMore
from kbgate.kb_sources.documents import Document, FileSource

logger = logging.getLogger(__name__)
NameOrNumber = Annotated[NonEmptyStr, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class ColumnRules(NameRules):
    """The type and name rules of one column. A string is shorthand for ``{ type = "..." }``."""

    type: NonEmptyStr

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        return {"type": value} if isinstance(value, str) else value


class TableSource(FileSource):
    """``kind = "table"`` or ``"json"``: a name list as ``kb import`` reads it, or one type for each of ``columns``."""

    type: NonEmptyStr | None = None
    name_column: NameOrNumber | None = None
    type_column: NameOrNumber | None = None
    aliases_column: NameOrNumber | None = None
    columns: dict[NonEmptyStr, ColumnRules] = Field(default_factory=dict)
    format: str | None = None
    separator: str | None = None
    header: bool | None = None
    sheet: NameOrNumber | None = None
    rows: str | None = None
    id_column: NameOrNumber | None = None
    popularity_column: NameOrNumber | None = None
    related_columns: OneOrMore[NameOrNumber] | None = None
    attribute_columns: OneOrMore[NameOrNumber] | None = None
    reading_column: NameOrNumber | None = None

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        has_column_key = any(value for key, value in self if key.endswith(("_column", "_columns")))
        if self.columns and (self.type or has_column_key):
            raise ValueError("columns sets each column's type; remove type and the keys that end in _column(s)")
        if self.type and self.type_column:
            raise ValueError("set type or type_column, not both")
        try:
            self._build_table_options()
        except KbgateError as error:
            raise ValueError(str(error)) from None
        return self

    def read(self, visit: FetchContext) -> Iterable[Fact] | None:
        # parse takes no context, so a copy carries the resolved setting.
        return FileSource.read(self.model_copy(update={"record_fields": visit.record_fields}), visit)

    def drop_implicit_fields(self, facts: Iterable[Fact]) -> Iterable[Fact]:
        return facts  # the reader detected no columns

    def read_documents(self, documents: list[Document], context: FetchContext) -> Iterator[Fact]:
        # Files may have different columns, but a type that is in no file indicates a typo or a schema change.
        unmatched_keys = {rules.type: key for key, rules in self.columns.items()}
        for fact in super().read_documents(documents, context):
            unmatched_keys.pop(fact.type, None)
            yield fact
        if unmatched_keys:
            raise KbgateError(f"No names were found in {', '.join(map(repr, unmatched_keys.values()))}. Check columns.")

    def parse(self, path: Path) -> Iterable[Fact]:
        return self._read_columns(path) if self.columns else self._read_name_list(path)

    def _read_name_list(self, path: Path) -> Iterator[Fact]:
        name_list = read_names(path, type=self.type, options=self._build_table_options())
        yield from name_list
        for reason, count in name_list.skipped.items():
            logger.info("%s: rows skipped (%s): %d.", self.name, reason, count)

    def _build_table_options(self) -> TableOptions:
        return TableOptions(
            format=self.format,
            encoding=self.encoding,
            separator=self.separator,
            header=self.header,
            sheet=self.sheet,
            rows=self.rows,
            name_column=self.name_column,
            type_column=self.type_column,
            aliases_column=self.aliases_column,
            id_column=self.id_column,
            popularity_column=self.popularity_column,
            related_columns=self.related_columns or (),
            attribute_columns=self.attribute_columns or (),
            reading_column=self.reading_column,
            detect_columns=self.record_fields,
        )

    def _read_columns(self, path: Path) -> Iterator[Fact]:
        with open_table(path, self._build_table_options(), list(self.columns)) as table:
            if not any(_resolve_field_path(key, table.columns, table.file) for key in self.columns):
                raise ColumnSelector(None, next(iter(self.columns))).make_missing_error(table.columns, table.file)
            for batch in table.iter_batches():
                for key, rules in self.columns.items():
                    if field_path := _resolve_field_path(key, batch.columns, batch.file):
                        names = _extract_names(batch.get_values(field_path[0]), field_path[1:])
                        yield from rules.apply_rules(Fact(name, rules.type) for name in names)


def _resolve_field_path(key: str, headers: Sequence[str], file_name: str) -> list[str]:
    """Split a ``key`` such as ``album.title`` into one of ``headers`` and nested fields, or return [] if none match."""
    for header, *nested_fields in ([key], key.split(".")):
        selector = ColumnSelector(None, header)
        if selector.match_headers(headers) or 0 < (selector.column_number or 0) <= len(headers):
            return [str(selector.find_column(headers, file_name)), *nested_fields]
    return []


def _extract_names(value: Any, fields: Sequence[str]) -> Iterator[str]:
    """Yield the names at the path ``fields`` in ``value``. Lists are flattened, and ``*`` matches every key."""
    if isinstance(value, list):
        for item in value:
            yield from _extract_names(item, fields)
    elif isinstance(value, dict):
        if fields:
            yield from _extract_names(list(value.values()) if fields[0] == "*" else value.get(fields[0]), fields[1:])
    elif not fields and (name := format_cell(value).strip()):
        yield name
