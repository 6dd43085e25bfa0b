"""The table reader for name lists, redirects, corpora, table sources and ``annotate``."""

import importlib
import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.files.columns import ROLE_HEADERS, ColumnSelector, TableOptions, format_cells
from kbgate.files.formats.registry import DEFAULT_FORMAT, FORMATS, FileFormat
from kbgate.files.row_batch import CellRowBatch, RowBatch, TableContents
from kbgate.files.streams import ByteStream, TextStream, get_suffix, open_bytes

logger = logging.getLogger(__name__)

DEFAULT_TABLE_OPTIONS = TableOptions()
_SUFFIXES_WITH_HEADER = (".csv", ".tsv", ".xlsx", ".xls")
_HTML_START = re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype\s+html|html)[\s>]", re.IGNORECASE)


class Table:
    """An open table, whose rows can be iterated once."""

    def __init__(self, source: ByteStream, contents: TableContents, options: TableOptions) -> None:
        self.file = source.name
        self.source = source
        self.options = options
        self.columns, self.blocks, self._first_row, self.row_count, self.has_inline_spans = contents
        expects_header = options.header is None and get_suffix(self.file) in _SUFFIXES_WITH_HEADER
        self._possible_header = (contents.first_row or ()) if expects_header else ()
        self.is_plain_list = len(self.columns) == 1 and (contents.first_row is not None or bool(options.header))

    @classmethod
    def from_batch(cls, batch: CellRowBatch, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> Self:
        """Return a table of the rows of ``batch``, which are already in memory."""
        return cls(ByteStream(batch.file, io.BytesIO().read), batch.to_contents(), options)

    def find_column(self, role: str) -> str | None:
        """Return the column for ``role``, which may also be a header or number. Return None if a role has no column."""
        return self.options.get_selector(role).find_column(self.columns, self.file)

    def require_column(self, role: str) -> str:
        """Return the column for ``role``, or raise. The only column of a plain list matches ``name`` and ``text``."""
        selector = self.options.get_selector(role)
        if not self.columns:
            raise KbgateError(f"{self.file} has no rows. Check the file path.")
        if self.is_plain_list and role in ("name", "text") and selector.identifier is None:
            other_headers = (ColumnSelector(other, None).match_headers(self._possible_header) for other in ROLE_HEADERS)
            if self.options.format != "lines" and any(other_headers):
                raise selector.make_missing_error(self._possible_header, self.file)
            column: str | None = self.columns[0]
        else:
            column = selector.find_column(self.columns, self.file)
        if column is None and not self._first_row:
            raise selector.make_missing_error(self.columns, self.file)
        if column is None:
            raise KbgateError(
                f"{self.file} has no {role} column: its first row is {format_cells(self._first_row or ())}. Select one "
                f"with --{role}-column, by header or 1-based column number, such as --{role}-column 1."
                f"{' If each whole line is one value, pass --format lines.' if role in ('name', 'text') else ''}"
            )
        cell = dict(zip(self.columns, self._possible_header, strict=False)).get(column)
        if cell and role in ("name", "text"):
            message = "%s has no known header, so %s is read as a %s. If it is a header, pass --header."
            logger.warning(message, self.file, format_cells([cell]), role)
        return column

    def iter_batches(self) -> Iterator[RowBatch]:
        """Yield the rows in batches. Raise ``KbgateError`` at the first malformed row."""
        for block in self.blocks:
            batch = block()
            if batch.malformed_rows:
                raise batch.malformed_rows[0].to_error(self.file)
            yield batch


@contextmanager
def open_table(
    path: PathLike, options: TableOptions = DEFAULT_TABLE_OPTIONS, columns: Sequence[str] = ()
) -> Iterator[Table]:
    """Open ``path``, or standard input for ``-``, as a table in any registered format.

    ``columns`` lists the roles (such as ``text``), headers or column numbers that the caller will request. They are
    used to detect the header row, the separator and the sheet.
    """
    with open_bytes(path) as source:
        yield Table(source, _read_contents(source, options, list(map(options.get_selector, columns))), options)


def _read_contents(source: ByteStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    stream: ByteStream | TextStream = source
    suffix = get_suffix(source.name)
    for name, file_format in FORMATS.items():
        if file_format.is_binary and (name == options.format or file_format.detect(source.head, suffix)):
            break
    else:
        stream = TextStream(source, options.encoding)
        if not stream.head:
            return TableContents([], iter(()))
        file_format = FORMATS[options.format] if options.format else _detect_text_format(stream)
    return importlib.import_module(f"kbgate.files.formats.{file_format.module}").read_table(stream, options, selectors)


def _detect_text_format(text: TextStream) -> FileFormat:
    if _HTML_START.match(text.head):
        raise KbgateError(
            f"{text.name} is a web page, not a table: possibly a failed download, or an export that must be saved "
            "again as .xlsx or CSV. To read its lines verbatim, pass --format lines."
        )
    text_formats = (entry for entry in FORMATS.values() if not entry.is_binary)
    return next((entry for entry in text_formats if entry.detect(text.head, get_suffix(text.name))), DEFAULT_FORMAT)
