"""A JSON document whose values can be located by line. Rows are converted to JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

from kbgate.errors import KbgateError
from kbgate.files.formats.json_lines import DECODER, TOO_DEEP_MESSAGE, infer_columns, is_too_deep, parse_rows
from kbgate.files.row_batch import ROW_BATCH_SIZE, RowBlock, TableContents, iter_batch_slices, make_line_error

_DELIMITERS = re.compile(r"[\s,:]*")
_LINE_BREAKS = re.compile(r"\n\s*")


class JsonMember(NamedTuple):
    """A value at ``[start, end)`` of a document's text. ``key`` is None unless the value is in an object."""

    key: str | None
    start: int
    end: int


class JsonDocument:
    """A parsed JSON document that can locate its values by line number."""

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.text = text
        self._cursor = (0, 1)  # the position and line number of the last call of get_line
        try:
            self.value = DECODER.decode(text)
        except json.JSONDecodeError as error:
            cause = "a second value starts after the first" if error.msg == "Extra data" else error.msg.lower()
            problem = f"this is not valid JSON ({cause}, column {error.colno}). Correct the syntax."
            raise make_line_error(file, error.lineno, problem) from error
        except RecursionError as error:
            raise KbgateError(f"{file}: {TOO_DEEP_MESSAGE}") from error
        if is_too_deep(self.value):
            raise KbgateError(f"{file}: {TOO_DEEP_MESSAGE}")

    def find_value(self, keys: Sequence[str]) -> tuple[int, Any]:
        """Return the start position and the value of the array or object at the path ``keys``."""
        start, value = self._skip_delimiters(0), self.value
        for key in keys:
            if not isinstance(value, dict) or not isinstance(value.get(key), dict | list):
                raise KbgateError(f"{self.file} has no array or object at {'.'.join(keys)!r}. Check the path.")
            start, value = self.locate_keys(start)[key], value[key]
        return start, value

    def locate_keys(self, start: int) -> dict[str, int]:
        """Return the start position of each value in the object at ``start``."""
        return {str(member.key): member.start for member in self.iter_members(start)}

    def iter_items(self, start: int, items: list[Any]) -> Iterator[tuple[int, Any]]:
        """Yield each of ``items``, the array at ``start``, with its line number."""
        return zip((self.get_line(member.start) for member in self.iter_members(start)), items, strict=True)

    def get_line(self, position: int) -> int:
        """Return the line number of ``position``, in time proportional to its distance from the previous one."""
        previous, line = self._cursor
        line += self.text.count("\n", previous, position) - self.text.count("\n", position, previous)
        self._cursor = (position, line)
        return line

    def read_rows(self, start: int, value: Any) -> TableContents:
        """Return the rows of ``value``, the array or object at ``start``."""
        is_scalar_array = isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)
        contents = infer_columns(self._iter_blocks(self.iter_members(start)))
        return contents._replace(first_row=[] if is_scalar_array else None, row_count=len(value))

    def read_single_row(self) -> TableContents:
        """Return the whole document as a table of one row."""
        return infer_columns(self._iter_blocks([JsonMember(None, self._skip_delimiters(0), len(self.text))]))

    def iter_members(self, start: int) -> Iterator[JsonMember]:
        """Yield the members of the array or object at ``start``."""
        position = self._skip_delimiters(start + 1)
        while self.text[position] not in "]}":
            key = None
            if self.text[start] == "{":
                key, position = DECODER.raw_decode(self.text, position)
                position = self._skip_delimiters(position)
            end = DECODER.raw_decode(self.text, position)[1]
            yield JsonMember(key, position, end)
            position = self._skip_delimiters(end)

    def _skip_delimiters(self, position: int) -> int:
        return _DELIMITERS.match(self.text, position).end()  # type: ignore[union-attr]

    def _iter_blocks(self, members: Iterable[JsonMember]) -> Iterator[RowBlock]:
        for batch in batched(members, ROW_BATCH_SIZE, strict=False):
            for rows in iter_batch_slices(member.end - member.start for member in batch):
                lines = [self.get_line(member.start) for member in batch[rows]]
                yield partial(parse_rows, self.file, lines, [self._format_row(row).encode() for row in batch[rows]])

    def _format_row(self, member: JsonMember) -> str:
        source = _LINE_BREAKS.sub("", self.text[member.start : member.end])
        key = "" if member.key is None else f'"key":{json.dumps(member.key)},'
        if not source.startswith("{"):
            return f'{{{key}"value":{source}}}'
        # A row's key is often its ID or name, so it becomes the field "key" unless the row already has that field.
        return f"{{{key}{source[1:]}" if key and '"' in source and "key" not in DECODER.decode(source) else source
