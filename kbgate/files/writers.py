"""CSV and Excel writers, with reversible escaping so that a spreadsheet evaluates no cell as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import orjson

from kbgate.atomic_io import PathLike, check_output_file, write_atomically
from kbgate.errors import KbgateError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
XLSX_MAX_ROWS = 1_048_576
XLSX_MAX_CELL_LENGTH = 32_767
# Characters that are invalid in XML, and text that resembles their escape sequence (ECMA-376, ST_Xstring).
_NEEDS_XML_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
# Leading apostrophes are matched too, so that a value such as '=1 round-trips. Negative numbers are not escaped.
_FORMULA = re.compile(r"'*(?!-[0-9]+(\.[0-9]+)?\Z)[=+\-@＝＋－＠\t\r\n]")


def escape_formula(cell: str) -> str:
    """Prefix ``cell`` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Invert ``escape_formula``."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def encode_csv(rows: Iterable[Sequence[str]], separator: str = ",") -> bytes:
    """Return ``rows`` as UTF-8 CSV with formulas escaped."""
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(map(escape_formula, row) for row in rows)
    return text.getvalue().encode()


def check_table_output(
    path: Path, *, overwrite: bool, inputs: Iterable[PathLike], suffixes: Sequence[str] = TABLE_SUFFIXES
) -> None:
    """Reject a ``path`` that has none of ``suffixes``, exists without ``overwrite``, or is one of ``inputs``."""
    if path.suffix.lower() not in suffixes:
        raise KbgateError(f"Cannot write a table to {path}. Use one of these suffixes: {', '.join(suffixes)}.")
    check_output_file(path, overwrite=overwrite, inputs=inputs)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write ``rows`` atomically, in the format of the suffix of ``path``. None is an empty cell, or null."""
    suffix, cells = path.suffix.lower(), (["" if value is None else str(value) for value in row] for row in rows)
    with write_atomically(path) as temporary_path:
        if suffix == ".jsonl":
            with temporary_path.open("wb") as stream:
                stream.writelines(orjson.dumps(dict(zip(header, row, strict=True))) + b"\n" for row in rows)
        elif suffix == ".xlsx":
            write_xlsx(temporary_path, header, cells)
        else:
            write_csv(temporary_path, header, cells, "\t" if suffix == ".tsv" else ",")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]], separator: str = ",") -> None:
    """Write ``header`` and ``rows`` to ``path``, delimited by ``separator``, with formulas escaped."""
    # Without a byte-order mark, Excel decodes the file with the system code page.
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows(map(escape_formula, row) for row in chain([header], rows))


def write_xlsx(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Write ``header`` and ``rows`` to ``path`` as a single-sheet workbook of string cells."""
    from zipfile import ZIP_DEFLATED, ZipFile

    from lxml.etree import SerialisationError
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.writer.excel import ExcelWriter

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.freeze_panes = "A2"

    def make_string_cell(value: str) -> object:
        value = _NEEDS_XML_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", value)
        if not value.startswith(("=", "#")):
            return value or None
        # openpyxl would store these as a formula or an error value.
        cell = WriteOnlyCell(sheet, value)
        cell.data_type = "s"
        return cell

    try:
        for row_number, row in enumerate(chain([header], rows), 1):
            if row_number > XLSX_MAX_ROWS or max(map(len, row), default=0) > XLSX_MAX_CELL_LENGTH:
                raise KbgateError(
                    f"Row {row_number:,} exceeds Excel's limits of {XLSX_MAX_ROWS:,} rows and "
                    f"{XLSX_MAX_CELL_LENGTH:,} characters per cell. Write .csv or .jsonl instead."
                )
            sheet.append([make_string_cell(value) for value in row])
        sheet.close()
        # Workbook.save leaves its archive open after an error, which prints a traceback when it is finalized.
        with ZipFile(path, "w", ZIP_DEFLATED) as archive:
            ExcelWriter(workbook, archive).save()
    except SerialisationError as error:
        hint = "Check the free space in TMPDIR, which holds the worksheet, or write .csv or .jsonl instead."
        raise KbgateError(f"Cannot write {path.name}: {error}. {hint}") from error
    finally:
        with suppress(Exception):  # it is already closed, or its stream has failed
            sheet.close()
