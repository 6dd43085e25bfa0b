"""JSON documents: an array or object of rows, possibly inside a wrapper, or the export of another tool."""

from collections.abc import Sequence
from typing import Any

import orjson

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.formats import dialogflow, label_studio, snips
from kbgate.files.formats.json_document import JsonDocument
from kbgate.files.headers import RawRows, build_contents, choose_header
from kbgate.files.row_batch import CellRowBatch, TableContents, format_cell
from kbgate.files.streams import TextStream
from kbgate.formatting import format_list

# Each returns None unless the document has its tool's layout.
_EXPORT_READERS = (snips.read_document, dialogflow.read_document, label_studio.read_document)


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read the rows at ``options.rows``, or else search for them inside wrappers such as ``{"data": [...]}``."""
    document = JsonDocument(text.name, text.read())
    if not isinstance(document.value, dict | list):
        raise KbgateError(f"{text.name} contains a single JSON value. Expected an array of rows, or JSON Lines.")
    if options.rows is not None:
        keys = options.rows.split(".") if options.rows else []
    elif contents := next(filter(None, (read(document, selectors) for read in _EXPORT_READERS)), None):
        return contents
    elif isinstance(document.value, dict) and _is_row(document.value, selectors):
        return document.read_single_row()
    else:
        keys = _find_rows_path(document)
    start, rows = document.find_value(keys)
    # A manifest may address a whole array as the field "value".
    selects_value = any((selector.identifier or "").partition(".")[0] == "value" for selector in selectors)
    if rows and isinstance(rows, list) and all(isinstance(row, list) for row in rows) and not selects_value:
        return _read_arrays(document, start, rows, options, selectors)
    return document.read_rows(start, rows)


def _find_rows_path(document: JsonDocument) -> list[str]:
    value = document.value
    keys: list[str] = []
    while isinstance(value, dict) and not _is_object_of_rows(value):
        candidates = [key for key, item in value.items() if item and isinstance(item, dict | list)]
        candidates = [key for key in candidates if isinstance(value[key], list)] or candidates
        if len(candidates) > 1:
            paths = format_list((".".join([*keys, key]) for key in candidates), separator=" or ")
            raise KbgateError(f"{document.file}: the path of the rows is ambiguous: {paths}. Select one with --rows.")
        if not candidates:
            break
        keys.append(candidates[0])
        value = value[candidates[0]]
    return keys


def _read_arrays(
    document: JsonDocument,
    start: int,
    rows: list[list[Any]],
    options: TableOptions,
    selectors: Sequence[ColumnSelector],
) -> TableContents:
    """Read ``rows`` like the rows of a sheet, of which the first may be a header."""
    lines = [document.get_line(member.start) for member in document.iter_members(start)]
    # Rows may share a line, and header detection needs distinct row numbers.
    raw_rows = RawRows(range(1, len(rows) + 1), [list(map(_format_array_item, row)) for row in rows])
    header = choose_header(sample := raw_rows.get_sample(), selectors, options.header)
    contents = build_contents(document.file, sample, header, [raw_rows])
    for block in contents.blocks:
        batch = block()
        if batch.malformed_rows:
            row = batch.malformed_rows[0]
            raise row._replace(line=lines[row.line - 1]).to_error(document.file)
        cells = list(zip(*map(batch.get_values, batch.columns), strict=True))
        located = CellRowBatch(
            document.file, batch.columns, [lines[number - 1] for number in batch.line_numbers], cells
        )
        return located.to_contents()._replace(first_row=contents.first_row)
    return contents


def _format_array_item(item: Any) -> str:
    return orjson.dumps(item).decode() if isinstance(item, dict | list) else format_cell(item)


def _is_row(value: dict[str, Any], selectors: Sequence[ColumnSelector]) -> bool:
    contains_table = any(isinstance(item, list) and item and isinstance(item[0], dict) for item in value.values())
    fields = [key for key, item in value.items() if isinstance(item, str)]
    return sum(bool(selector.match_headers(fields)) for selector in selectors) > (1 if contains_table else 0)


def _is_object_of_rows(value: dict[str, Any]) -> bool:
    return all(isinstance(item, dict) and str in map(type, item.values()) for item in value.values())
