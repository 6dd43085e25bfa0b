"""Batches of table rows, independent of the file format."""

import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, repeat
from operator import itemgetter, length_hint
from typing import Any, NamedTuple

import orjson

from kbgate.errors import KbgateError

ROW_BATCH_SIZE = 2_000
BATCH_LENGTH = 200_000  # characters; the memory for linking and prediction grows with a batch's text length

# A batch that is parsed when called, so that a worker process can do the parsing.
type RowBlock = Callable[[], RowBatch]


class MalformedRow(NamedTuple):
    """A row that cannot be parsed: its line number, the cause with a hint, and its source text."""

    line: int
    problem: str
    content: str

    def to_error(self, file: str) -> KbgateError:
        """Return the error that reports this row of ``file``."""
        return make_line_error(file, self.line, self.problem)


class TableContents(NamedTuple):
    """The result of a format's reader."""

    columns: Sequence[str]
    blocks: Iterator[RowBlock]
    first_row: Sequence[str] | None = None  # set only if the table has no header
    row_count: int | None = None  # approximate; set only if known without reading all blocks
    has_inline_spans: bool = False  # if True, a row with no markup may have no slots or may be unannotated


@dataclass(frozen=True)
class RowBatch(ABC):
    """Consecutive rows with their line numbers, and the malformed and blank rows omitted from among them."""

    file: str
    columns: Sequence[str]
    line_numbers: Sequence[int]
    malformed_rows: Sequence[MalformedRow] = field(default=(), kw_only=True)
    blank_count: int = field(default=0, kw_only=True)

    @abstractmethod
    def get_values(self, column: str) -> list[Any]:
        """Return ``column`` as stored. JSON and Parquet values may be lists, and a missing value is None."""

    def get_parsed_values(self, column: str) -> list[Any]:
        """Return ``column`` like ``get_values``, but faster, since a number need not keep its spelling."""
        return self.get_values(column)

    @abstractmethod
    def to_json_lines(self) -> list[bytes]:
        """Return each row as a single-line JSON object with no surrounding whitespace."""

    def get_categories(self, column: str) -> list[str]:
        """Return a ``column`` of labels or types, normalized by ``normalize_category``."""
        strings = self.get_strings(column)
        return list(map({value: normalize_category(value) for value in set(strings)}.__getitem__, strings))

    def get_strings(self, column: str) -> list[str]:
        """Return ``column`` as strings. A missing value is the empty string."""
        values = self.get_values(column)
        if set(map(type, values)) <= {str}:
            return values
        for line, value in zip(self.line_numbers, values, strict=True):
            if isinstance(value, dict | list):
                problem = f"{column!r} contains a list or an object, expected a single value. Select another column."
                raise make_line_error(self.file, line, problem)
        return [format_cell(value) for value in values]


@dataclass(frozen=True)
class CellRowBatch(RowBatch):
    """Rows that each have one cell for each column."""

    cells: Sequence[Sequence[Any]]

    def get_values(self, column: str) -> list[Any]:
        return list(map(itemgetter(self.columns.index(column)), self.cells))

    def to_json_lines(self) -> list[bytes]:
        return [orjson.dumps(record, str) for record in map(dict, map(zip, repeat(self.columns), self.cells))]

    def to_contents(self) -> TableContents:
        """Return these rows as a table, in blocks of bounded size."""
        slices = iter_batch_slices(measure_rows(self.cells))
        make_batch = partial(CellRowBatch, self.file, self.columns)
        blocks = (partial(make_batch, self.line_numbers[rows], self.cells[rows]) for rows in slices)
        return TableContents(self.columns, blocks, row_count=len(self.cells))


def iter_batch_slices(lengths: Iterable[int]) -> Iterator[slice]:
    """Split rows of these ``lengths`` into batches within ``ROW_BATCH_SIZE`` and ``BATCH_LENGTH``, or of one row."""
    offsets, start = list(accumulate(lengths, initial=0)), 0
    while start < len(offsets) - 1:
        stop = min(bisect_right(offsets, offsets[start] + BATCH_LENGTH) - 1, start + ROW_BATCH_SIZE)
        yield slice(start, start := max(stop, start + 1))


def measure_rows(rows: Iterable[Sequence[Any]]) -> Iterator[int]:
    """Yield the total length of the cells of each of ``rows``. A number or None has length 0."""
    return (sum(map(length_hint, row)) for row in rows)


def make_line_error(file: str, line: int, problem: str) -> KbgateError:
    """Return an error that locates ``problem`` at the 1-based ``line`` of ``file``."""
    return KbgateError(f"{file}, line {line}: {problem}")


def normalize_category(value: str) -> str:
    """Strip a label or type and apply NFC, since macOS stores accents and voicing marks decomposed."""
    return unicodedata.normalize("NFC", value.strip())


def format_cell(value: Any) -> str:
    """Return a scalar ``value`` as text: None is empty, and booleans are lower case as in JSON."""
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)
