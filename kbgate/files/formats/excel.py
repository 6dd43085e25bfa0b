"""Excel workbooks."""

import datetime
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.headers import RawRows, build_contents, choose_header, find_header
from kbgate.files.row_batch import ROW_BATCH_SIZE, TableContents, iter_batch_slices, measure_rows
from kbgate.files.streams import ByteStream

_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="(?:[A-Z]+\d+:)?([A-Z]{1,3})(\d{1,9})"')
_DIMENSION_SEARCH_BYTES = 4096
_MIME_TYPE_SEARCH_BYTES = 100


def read_table(source: ByteStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read ``options.sheet``, or else the only visible sheet whose header matches ``selectors``."""
    try:
        seekable = source.get_seekable_source()
        with seekable.open("rb") if isinstance(seekable, Path) else seekable as stream:
            if source.head.startswith(b"PK"):
                _check_workbook_size(stream, source.name)
            stream.seek(0)
            workbook = CalamineWorkbook.from_filelike(stream)
        visible_worksheet = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == visible_worksheet]
        if options.sheet is not None:
            names = [_resolve_sheet_name(workbook.sheet_names, options.sheet, source.name)]
        is_ods = b"opendocument" in source.head[:_MIME_TYPE_SEARCH_BYTES]  # calamine has no merged cells for .ods
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=not is_ods) for name in names}
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        hint = "Save it again as .xlsx, with no password."
        raise KbgateError(f"{source.name} is not a readable workbook ({error}). {hint}") from error
    samples = {name: next(_iter_batches(sheet), RawRows([], [])).get_sample() for name, sheet in sheets.items()}
    name = _choose_sheet(samples, selectors, source.name)
    header = choose_header(samples[name], selectors, options.header)
    contents = build_contents(source.name, samples[name], header, _iter_batches(sheets[name]))
    return contents._replace(row_count=sheets[name].height)


def _check_workbook_size(stream: IO[bytes], file: str) -> None:
    with zipfile.ZipFile(stream) as archive:
        if "agent.json" in archive.namelist():
            raise KbgateError(f"{file} is a zipped Dialogflow agent. Extract it, and pass the directory.")
        if sum(member.file_size for member in archive.infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise KbgateError(f"{file} decompresses to over {limits.MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        # calamine allocates the whole used range, so one distant cell could exhaust memory.
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and name.endswith(".xml"):
                with archive.open(name) as member:
                    last_cell = _DIMENSION.search(member.read(_DIMENSION_SEARCH_BYTES))
                if last_cell and _parse_column_letters(last_cell[1]) * int(last_cell[2]) > limits.MAX_SHEET_CELLS:
                    raise KbgateError(
                        f"{file} has a sheet that extends to cell {b''.join(last_cell.groups()).decode()}, over the "
                        f"limit of {limits.MAX_SHEET_CELLS:,} cells. Delete unused rows and columns, or save it as CSV."
                    )


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(letters)))


def _resolve_sheet_name(names: list[str], sheet: str, file: str) -> str:
    for name in names:
        if name.strip().casefold() == sheet.strip().casefold():
            return name
    if sheet.isdecimal() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise KbgateError(f"{file} has no sheet {sheet!r}. Pass --sheet with one of {', '.join(map(repr, names))}.")


def _choose_sheet(samples: dict[str, RawRows], selectors: Sequence[ColumnSelector], file: str) -> str:
    if not samples:
        raise KbgateError(f"{file} has no visible sheet. Select a hidden one with --sheet.")
    scores = {name: (bool(rows.cells), find_header(rows, selectors) is not None) for name, rows in samples.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and samples[best[0]].cells:
        raise KbgateError(f"{file}: the sheet is ambiguous: {' or '.join(map(repr, best))}. Select one with --sheet.")
    return best[0]


def _iter_batches(sheet: Any) -> Iterator[RawRows]:
    for batch in batched(enumerate(_iter_rows(sheet), 1), ROW_BATCH_SIZE, strict=False):
        lines, cells = [line for line, _ in batch], [row for _, row in batch]
        yield from (RawRows(lines[rows], cells[rows]) for rows in iter_batch_slices(measure_rows(cells)))


def _iter_rows(sheet: Any) -> Iterator[list[str]]:
    """Yield the rows of ``sheet`` from row 1, copying a vertically merged cell into each row that it covers."""
    if sheet.start is None:
        return
    merges: dict[int, list[tuple[int, int]]] = {}  # first row -> (column, last row)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if left == right and sheet.start[1] <= left <= sheet.end[1]:
            merges.setdefault(top, []).append((left - sheet.start[1], bottom))
    active_merges: list[tuple[int, int, str]] = []  # column, last row, text
    for index, values in enumerate(sheet.iter_rows()):
        row = [value if isinstance(value, str) else _format_typed_cell(value) for value in values]
        if active_merges or index in merges:
            active_merges = [merge for merge in active_merges if merge[1] >= index]
            if any(row):
                for column, _, text in active_merges:
                    row[column] = text
            active_merges += [(column, bottom, row[column]) for column, bottom in merges.get(index, ())]
        yield row


def _format_typed_cell(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}" if abs(value) < 1e15 else f"{value:.0f}"  # Excel keeps 15 significant digits
    if isinstance(value, datetime.time) and not value.second:
        return value.isoformat("minutes")
    return str(value)
