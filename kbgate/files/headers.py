"""Header detection for delimited text and worksheets, and alignment of the data rows to the columns."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from statistics import mode
from typing import NamedTuple

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector
from kbgate.files.row_batch import CellRowBatch, MalformedRow, TableContents, make_line_error

logger = logging.getLogger(__name__)

DEFAULT_COLUMN_NAME = "text"
HEADER_SEARCH_ROWS = 30
SINGLE_COLUMN_SEARCH_ROWS = 5


class RawRows(NamedTuple):
    """Consecutive rows of any width, with their line numbers."""

    line_numbers: Sequence[int]
    cells: Sequence[list[str]]
    malformed_rows: Sequence[MalformedRow] = ()
    blank_count: int = 0  # blank rows that are not in ``cells``

    def get_sample(self) -> RawRows:
        """Return the first ``HEADER_SEARCH_ROWS`` non-blank rows."""
        non_blank = (index for index, row in enumerate(self.cells) if "".join(row).strip())
        indices = list(islice(non_blank, HEADER_SEARCH_ROWS))
        cells = [self.cells[index][: limits.MAX_TABLE_COLUMNS + 1] for index in indices]
        return RawRows([self.line_numbers[index] for index in indices], cells)


class Header(NamedTuple):
    """A header row, which names ``match_count`` of the requested columns."""

    line: int
    cells: list[str]
    match_count: int


def count_non_blank(row: Sequence[str]) -> int:
    """Return the number of non-blank cells in ``row``."""
    return sum(1 for cell in row if cell.strip())


def find_header(sample: RawRows, selectors: Sequence[ColumnSelector]) -> Header | None:
    """Return the first row of ``sample`` that matches the most ``selectors``, if the rows above it can be a title."""
    best, max_width_above = None, 0
    for index, (line, row) in enumerate(zip(sample.line_numbers, sample.cells, strict=True)):
        match_count, width = len({column.find_header_cell(row) for column in selectors} - {None}), count_non_blank(row)
        # A single match such as "name" may be data, unless the rows above are too narrow to be data.
        is_single_column = width == max_width_above == 1 and index < SINGLE_COLUMN_SEARCH_ROWS
        is_plausible = match_count > 1 or max_width_above < width or (is_single_column and best is None)
        if is_plausible and match_count and (best is None or (match_count, width) > _rank_header(best, index == 1)):
            best = Header(line, row, match_count)
        max_width_above = max(max_width_above, width)
    return best


def _rank_header(header: Header, may_be_title: bool) -> tuple[int, float]:
    # A single-cell title such as "Names" ranks below a wider header in the next row.
    return header.match_count, 1 if may_be_title and count_non_blank(header.cells) == 1 else float("inf")


def choose_header(sample: RawRows, selectors: Sequence[ColumnSelector], has_header: bool | None) -> Header | None:
    """Return the header of ``sample``. ``has_header`` overrides detection unless it is None."""
    if has_header is False or not sample.cells:
        return None
    header = find_header(sample, selectors)
    if header is None and (has_header or not selectors):
        index = next((index for index, row in enumerate(sample.cells) if count_non_blank(row) > 1), 0)
        return Header(sample.line_numbers[index], sample.cells[index], 0)
    return header


def build_contents(
    file: str, sample: RawRows, header: Header | None, batches: Iterable[RawRows], separator: str = ""
) -> TableContents:
    """Derive the columns from ``sample`` and ``header``, and align the data rows of ``batches`` to them."""
    if not sample.cells:
        for batch in batches:
            if batch.malformed_rows:
                raise batch.malformed_rows[0].to_error(file)
            if lines := batch.get_sample().line_numbers:
                raise make_line_error(file, lines[0], "too many blank rows precede the table. Delete them.")
        return TableContents([], iter(()))
    header_line, headers = (header.line, header.cells) if header else (0, [])
    body = [row for line, row in zip(sample.line_numbers, sample.cells, strict=True) if line > header_line]
    # A cell beyond the header makes its row malformed, and empty margins are not columns. With no header, use the
    # modal width where a value may contain the separator, and the maximum width for tabs and worksheets.
    width = len(headers) or (max if separator in "\t" else mode)([len(row) for row in body])
    rows = [row[:width] for row in chain([headers], body)]
    indices = sorted({index for row in rows for index, cell in enumerate(row) if cell.strip()}) or [0]
    if indices[-1] >= limits.MAX_TABLE_COLUMNS:
        raise KbgateError(f"{file} has over {limits.MAX_TABLE_COLUMNS:,} columns, the limit. Check its --separator.")
    if not header and len(indices) > 1:
        indices = list(range(indices[-1] + 1))  # so that column numbers equal positions in the file
    if header and sample.line_numbers[0] < header_line:
        logger.info("The header of %s is on line %d; the lines above it are skipped.", file, header_line)
    aligner = _RowAligner(file, _make_column_names(headers, indices), indices, headers, header_line, separator)
    first_row = None if header else [body[0][index] for index in indices if index < len(body[0])]
    return TableContents(aligner.columns, (partial(aligner.align_batch, batch) for batch in batches), first_row)


def _make_column_names(headers: list[str], indices: list[int]) -> list[str]:
    if not headers and len(indices) == 1:
        return [DEFAULT_COLUMN_NAME]
    names: dict[str, None] = {}
    for number, index in enumerate(indices, 1):
        name = (headers[index].strip() if headers else "") or str(number)
        while name in names:
            name = f"{name} ({number})"
        names[name] = None
    return list(names)


@dataclass(frozen=True)
class _RowAligner:
    file: str
    columns: list[str]
    column_indices: list[int]
    headers: list[str]
    header_line: int
    separator: str

    def align_batch(self, batch: RawRows) -> CellRowBatch:
        malformed = [row for row in batch.malformed_rows if row.line > self.header_line]
        if self._is_aligned(batch):
            return CellRowBatch(self.file, self.columns, batch.line_numbers, batch.cells, malformed_rows=malformed)
        lines, cells, blank_count = [], [], batch.blank_count
        for line, row in zip(batch.line_numbers, batch.cells, strict=True):
            # Concatenated files repeat their header.
            if line <= self.header_line or (len(row) > 1 and row == self.headers):
                continue
            if not "".join(row).strip():
                blank_count += 1
            elif (aligned_row := self._align_row(row)) is None:
                problem = (
                    f"the row has a cell outside the table's {len(self.columns)} columns. "
                    "Quote a value that contains the separator, or add a header for the extra column."
                )
                malformed.append(MalformedRow(line, problem, (self.separator or "\t").join(row)))
            else:
                lines.append(line)
                cells.append(aligned_row)
        malformed.sort()
        return CellRowBatch(self.file, self.columns, lines, cells, malformed_rows=malformed, blank_count=blank_count)

    def _is_aligned(self, batch: RawRows) -> bool:
        width = len(self.column_indices)
        return (
            self.column_indices[-1] == width - 1
            and set(map(len, batch.cells)) == {width}
            and batch.line_numbers[0] > self.header_line
            and self.headers not in batch.cells
            and all(map(str.strip, map("".join, batch.cells)))
        )

    def _align_row(self, row: list[str]) -> list[str] | None:
        aligned_row = [row[index] if index < len(row) else "" for index in self.column_indices]
        if aligned_row == row or count_non_blank(aligned_row) == count_non_blank(row):
            return aligned_row
        # An unquoted separator belongs to the last cell only if that is the sole column, or the others are numeric IDs.
        last = len(aligned_row) - 1
        follows_ids = not self.headers and last and self.separator != "\t" and all(map(str.isdecimal, row[:last]))
        if self.separator and (len(self.headers) == 1 or follows_ids):
            return [*row[:last], self.separator.join(row[last:])]
        return None
