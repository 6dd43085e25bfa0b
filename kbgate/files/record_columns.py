"""The optional columns of a name list: ID, popularity, related names, attributes and reading.

A column that an option names must be valid. A column that is detected by its header is dropped if it is not.
"""

import logging
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions, format_cells
from kbgate.files.record_cells import BATCH_PARSERS, CellError, create_cell_parser
from kbgate.files.row_batch import make_line_error
from kbgate.kb.facts import NO_ATTRIBUTES

logger = logging.getLogger(__name__)

_FLOAT_INTEGER = re.compile(r"[0-9]+\.0")


class RecordColumn(NamedTuple):
    """The column ``header`` in ``role``. ``is_named`` is True if an option selects it."""

    header: str
    role: str
    is_named: bool


type ColumnValues = dict[tuple[str, str], list[Any]]  # (header, role) -> one value for each row


class RecordColumns:
    """Resolves and parses the optional columns of ``file``. ``rejected`` maps a dropped header to the cause."""

    def __init__(self, file: str, options: TableOptions) -> None:
        self.file = file
        self.columns: list[RecordColumn] = []
        self.rejected: dict[str, str] = {}
        self._detects = options.detect_columns is not False
        self._identifiers = {
            "id": [options.id_column],
            "popularity": [options.popularity_column],
            "related": options.related_columns,
            "attribute": options.attribute_columns,
            "reading": [options.reading_column],
        }
        self._unmatched = [
            ColumnSelector(role, name) for role, names in self._identifiers.items() for name in names if name
        ]
        self._detectable_roles = [
            role for role, names in self._identifiers.items() if role != "attribute" and not any(names)
        ]
        self._headers: dict[str, None] = {}
        self._reserved: set[str | None] = set()
        self._undetected: list[RecordColumn] = []
        self._cell_parsers: dict[RecordColumn, Callable[[Any], Any]] = {}
        self._has_float_ids = True  # pandas writes every integer as 18.0 if one is missing from the column
        if len(options.attribute_columns) > limits.MAX_ATTRIBUTE_COUNT:
            raise KbgateError(f"At most {limits.MAX_ATTRIBUTE_COUNT} attribute columns can be stored. Name fewer.")

    @property
    def identifiers(self) -> list[str]:
        """The headers and column numbers that the options name."""
        return [name for names in self._identifiers.values() for name in names if name]

    @property
    def active(self) -> list[RecordColumn]:
        """The columns that have not been rejected."""
        return [column for column in self.columns if column.is_named or column.header not in self.rejected]

    @property
    def unstored(self) -> list[str]:
        """The headers that have no role."""
        used = self._reserved | {column.header for column in self.columns}
        return [header for header in self._headers if header not in used]

    def add_headers(self, headers: Sequence[str], reserved: Iterable[str | None]) -> None:
        """Resolve roles among ``headers``, which may differ between batches of JSON rows. ``reserved`` have others."""
        self._reserved.update(reserved)
        if self._headers.keys() >= set(headers):
            return
        self._headers.update(dict.fromkeys(headers))
        for selector in list(self._unmatched):
            if header := selector.find_first_column(list(self._headers)):
                self.columns.append(RecordColumn(header, str(selector.role), True))
                self._unmatched.remove(selector)
        # An attribute column keeps its detected role too, so that a city can be both related and a filter.
        claimed = self._reserved | {
            column.header for column in self.columns + self._undetected if column.role != "attribute"
        }
        candidates = [header for header in self._headers if header not in claimed]
        for role in list(self._detectable_roles):
            matches = ColumnSelector(role, None).match_headers(candidates)
            if matches and role != "related":
                matches = matches[:1]
                self._detectable_roles.remove(role)
            (self.columns if self._detects else self._undetected).extend(
                RecordColumn(header, role, False) for header in matches
            )

    def check_named_columns(self) -> None:
        """Raise if an option names a column that none of the headers matched."""
        for selector in self._unmatched:
            raise selector.make_missing_error(list(self._headers), self.file)

    def parse_column(self, column: RecordColumn, cells: list[Any], lines: Sequence[int]) -> list[Any]:
        """Return the values of ``cells``. An invalid cell raises if ``column`` is named, and else rejects it."""
        values = BATCH_PARSERS[column.role](cells)
        if values is None:
            values = self._parse_cells(column, cells, lines)
        if column.role == "id" and self._has_float_ids:
            self._has_float_ids = all(map(_FLOAT_INTEGER.fullmatch, filter(None, values)))
        return values

    def _parse_cells(self, column: RecordColumn, cells: list[Any], lines: Sequence[int]) -> list[Any]:
        parse_cell, values = self._cell_parsers.setdefault(column, create_cell_parser(column.role)), []
        try:
            for cell in cells:
                values.append(parse_cell(cell))  # len(values) locates an invalid cell
        except CellError as error:
            if column.is_named:
                problem = (
                    f"the {column.role} column {column.header!r} has {error}. Correct the cell, or leave it blank."
                )
                raise make_line_error(self.file, lines[len(values)], problem) from None
            self.rejected[column.header] = f"line {lines[len(values)]} has {error}. Correct the cell"
        return values

    def build_fields(self, values: ColumnValues, lines: Sequence[int]) -> list[Iterable[Any]]:
        """Return the fields of ``Fact`` from ``id`` to ``reading``, each as an iterable over the rows."""
        by_role: dict[str, dict[str, list[Any]]] = {role: {} for role in self._identifiers}
        for header, role, _ in self.active:
            if (header, role) in values:
                by_role[role][header] = values[header, role]
        ids, popularities, readings = (
            next(iter(by_role[role].values()), repeat(None)) for role in ("id", "popularity", "reading")
        )
        if self._has_float_ids and by_role["id"]:
            ids = [entity_id and entity_id.removesuffix(".0") for entity_id in ids]
        related: Iterable[tuple[str, ...]] = next(iter(by_role["related"].values()), repeat(()))
        if len(by_role["related"]) > 1:
            related = (tuple(dict.fromkeys(chain(*lists))) for lists in zip(*by_role["related"].values(), strict=True))
        attributes = (
            self._merge_attributes(by_role["attribute"], lines) if by_role["attribute"] else repeat(NO_ATTRIBUTES)
        )
        return [ids, popularities, related, attributes, readings]

    def log_summary(self) -> None:
        """Log which columns are detected, rejected and not stored."""
        if detected := [f"{column.header!r} ({column.role})" for column in self.active if not column.is_named]:
            logger.info("%s: using the column(s) %s.", self.file, ", ".join(detected))
        for header, role, is_named in self.columns:
            if not is_named and header in self.rejected:
                logger.warning("%s: the %s column %r is not used: %s.", self.file, role, header, self.rejected[header])
        if self._undetected:
            flags = " ".join(f"--{role}-column {_quote_argument(header)}" for header, role, _ in self._undetected)
            logger.info("%s: columns are not detected for this source. To store more, pass %s.", self.file, flags)
        if self.unstored:
            message = "%s: the column(s) %s are not stored. To store one, pass --attribute-column."
            logger.info(message, self.file, format_cells(self.unstored))

    def _merge_attributes(self, columns: dict[str, list[Any]], lines: Sequence[int]) -> Iterator[dict[str, str]]:
        for line, *cells in zip(lines, *columns.values(), strict=True):
            attributes: dict[str, str] = {}
            for header, cell in zip(columns, cells, strict=True):
                if cell:
                    attributes.update(cell if isinstance(cell, dict) else {header: cell})
            if len(attributes) > limits.MAX_ATTRIBUTE_COUNT:
                problem = f"the row has over {limits.MAX_ATTRIBUTE_COUNT} attributes, the limit. Store fewer."
                raise make_line_error(self.file, line, problem)
            yield attributes


def _quote_argument(header: str) -> str:
    return header if header.isalnum() else shlex.quote(header)
