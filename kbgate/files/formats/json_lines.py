"""JSON Lines. Each row keeps its source text, so that values are passed through unchanged."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import orjson

from kbgate import limits
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.row_batch import MalformedRow, RowBatch, RowBlock, TableContents
from kbgate.files.streams import UNDECODABLE, UNDECODABLE_MESSAGE, TextStream

DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # keeps numbers as written: 1.10 is not 1.1
TOO_DEEP_MESSAGE = f"the JSON is nested deeper than the limit of {limits.MAX_NESTING} levels. Flatten it."
_STRING_OR_NULL = {str, type(None)}


@dataclass(frozen=True)
class JsonRowBatch(RowBatch):
    """Rows that are JSON objects, whose fields may differ."""

    records: Sequence[dict[str, Any]]
    sources: Sequence[bytes]

    def get_values(self, column: str) -> list[Any]:
        values = self.get_parsed_values(column)
        if set(map(type, values)) <= _STRING_OR_NULL:
            return values
        return [_restore_spelling(value, source, column) for value, source in zip(values, self.sources, strict=True)]

    def get_parsed_values(self, column: str) -> list[Any]:
        return list(map(dict.get, self.records, repeat(column)))

    def to_json_lines(self) -> list[bytes]:
        return list(map(bytes.strip, self.sources))


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read one JSON object from each line of ``text``."""
    return infer_columns(partial(_parse_block, text.name, line, block) for line, block in text.iter_blocks())


def infer_columns(blocks: Iterator[RowBlock]) -> TableContents:
    """Return ``blocks`` as a table whose columns are the fields of the first non-blank block."""
    for block in blocks:
        batch = block()
        if batch.line_numbers:
            return TableContents(batch.columns, chain([block], blocks))
        if batch.malformed_rows:
            raise batch.malformed_rows[0].to_error(batch.file)
    return TableContents([], iter(()))


def is_too_deep(value: Any) -> bool:
    """Return True if the lists and objects in ``value`` nest deeper than ``limits.MAX_NESTING``."""
    level = [value]
    for _ in range(limits.MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = list(chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers))
    return True


def _restore_spelling(value: Any, source: bytes, column: str) -> Any:
    """Return ``value`` with its numbers as strings, spelled as in ``source``, which is parsed again only if needed."""
    if type(value) in _STRING_OR_NULL or (type(value) is list and set(map(type, value)) <= _STRING_OR_NULL):
        return value
    return str(value) if type(value) is int and value else DECODER.decode(source.decode())[column]


def _parse_block(file: str, first_line: int, block: str) -> JsonRowBatch:
    if block.isspace():
        return JsonRowBatch(file, [], [], [], [], blank_count=block.count("\n"))
    sources = block.removesuffix("\n").encode("utf-8", "surrogatepass").split(b"\n")
    return parse_rows(file, range(first_line, first_line + len(sources)), sources)


def parse_rows(file: str, line_numbers: Sequence[int], sources: list[bytes]) -> JsonRowBatch:
    """Parse each of ``sources`` as a JSON object, falling back to a slower path if any is blank or malformed."""
    try:
        records = list(map(orjson.loads, sources))
    except orjson.JSONDecodeError:
        return _parse_row_by_row(file, line_numbers, sources)
    # Each nesting level takes two characters, so short rows need no depth check.
    has_long_row = max(map(len, sources)) > 2 * limits.MAX_NESTING
    if set(map(type, records)) != {dict} or (has_long_row and is_too_deep(records)):
        return _parse_row_by_row(file, line_numbers, sources)
    return JsonRowBatch(file, list(dict.fromkeys(chain.from_iterable(records))), line_numbers, records, sources)


def _parse_row_by_row(file: str, line_numbers: Sequence[int], sources: list[bytes]) -> JsonRowBatch:
    lines, valid_sources, records, malformed = [], [], [], []
    for line, source in zip(line_numbers, sources, strict=True):
        # Concatenated files contain byte-order marks after the first line.
        if not (text := source.decode("utf-8", "surrogatepass").lstrip("\ufeff").strip()):
            continue
        record = _parse_row(text)
        if isinstance(record, str):
            malformed.append(MalformedRow(line, record, text.replace(UNDECODABLE, "\ufffd")))
        else:
            lines.append(line)
            valid_sources.append(text.encode())
            records.append(record)
    columns, blank_count = list(dict.fromkeys(chain.from_iterable(records))), len(sources) - len(lines) - len(malformed)
    return JsonRowBatch(file, columns, lines, records, valid_sources, malformed_rows=malformed, blank_count=blank_count)


def _parse_row(text: str) -> dict[str, Any] | str:
    """Return the object in ``text``, or an error message."""
    if UNDECODABLE in text:
        return UNDECODABLE_MESSAGE
    try:
        record = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        return f"this is not valid JSON ({error.msg}, column {error.colno}). Correct or remove the row."
    if not isinstance(record, dict):
        return 'the row is not a JSON object. Write it as {"text": ...}.'
    return TOO_DEEP_MESSAGE if is_too_deep(record) else record
