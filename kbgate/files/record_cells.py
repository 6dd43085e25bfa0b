"""Parsers of the cells in a name list's optional columns, by role."""

import math
import re
from collections.abc import Callable
from itertools import repeat
from typing import Any

import orjson

from kbgate import limits
from kbgate.files.cells import parse_literal, split_list
from kbgate.files.columns import format_cells
from kbgate.files.row_batch import format_cell

_NULLS = ("", "null", "nan", "\\n")  # in lower case
_UNITS = {"万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_GROUPED_NUMBER = re.compile(r"[1-9][0-9]{0,2}(?:([,\s])[0-9]{3})+(?:\.[0-9]+)?")
_DECIMAL_COMMA_NUMBER = re.compile(r"[0-9]+,[0-9]+")
_ROUNDED_ID = re.compile(r"[0-9][.,][0-9]+E\+[0-9]+\Z")


class CellError(Exception):
    """A cell that does not fit its column's role. The message describes the cell."""


def create_cell_parser(role: str) -> Callable[[Any], Any]:
    """Return a function that parses each cell of one column of ``role``, or raises ``CellError``."""
    parsers: dict[str, Callable[[Any], Any]] = {
        "id": _parse_id,
        "popularity": _PopularityParser().parse,
        "related": _parse_related,
        "attribute": _parse_attribute,
        "reading": lambda cell: _parse_text(cell, limits.MAX_NAME_LENGTH),
    }
    return parsers[role]


class _PopularityParser:
    """Parses one column, in which a comma may group thousands or mark decimals, but not both."""

    def __init__(self) -> None:
        self._comma_examples: dict[bool, str] = {}  # keyed by whether the comma marks decimals

    def parse(self, cell: Any) -> float | None:
        if (text := format_cell(cell).strip()).lower() in _NULLS:
            return None
        digits = text[:-1].rstrip() if text[-1] in _UNITS else text
        is_decimal_comma = False
        if _GROUPED_NUMBER.fullmatch(digits):
            digits = re.sub(r"[,\s]", "", digits)
        elif is_decimal_comma := bool(_DECIMAL_COMMA_NUMBER.fullmatch(digits)):
            digits = digits.replace(",", ".")
        try:
            value = float(digits) * _UNITS.get(text[-1], 1)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise CellError(f"{format_cells([text])}, expected a non-negative number")
        if "," in text:
            self._comma_examples[is_decimal_comma] = text
            if other := self._comma_examples.get(not is_decimal_comma):
                raise CellError(f"{format_cells([text, other], ' after ')}, so the meaning of its commas is ambiguous")
        return value


def _parse_text(cell: Any, limit: int) -> str | None:
    if isinstance(cell, dict | list):
        raise CellError("a list or an object, expected a single value")
    text = "" if isinstance(cell, float) and math.isnan(cell) else format_cell(cell).strip()
    if len(text) > limit:
        raise CellError(f"a value of {len(text):,} characters, over the limit of {limit:,}")
    return text or None


def _parse_id(cell: Any) -> str | None:
    # pandas stores a column of integers as floats if one is missing.
    entity_id = _parse_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell, limits.MAX_ID_LENGTH)
    if entity_id and _ROUNDED_ID.match(entity_id):
        raise CellError(f"{entity_id!r}, a long number that a spreadsheet has rounded")
    return entity_id


def _parse_related(cell: Any) -> tuple[str, ...]:
    value = parse_literal(cell)
    members = value if isinstance(value, list) else [value]
    if any(isinstance(member, list) or (isinstance(member, dict) and "name" not in member) for member in members):
        raise CellError("a nested list, or an object with no field 'name'")
    names = split_list(value)
    if len(names) > limits.MAX_RELATED_NAMES:
        raise CellError(f"{len(names):,} names, over the limit of {limits.MAX_RELATED_NAMES:,}")
    return tuple(filter(None, map(_parse_text, names, repeat(limits.MAX_NAME_LENGTH))))


def _parse_attribute(cell: Any) -> str | dict[str, str] | None:
    """Return the text of ``cell``. An object holds several attributes, and a deeper value is kept as JSON."""
    if not isinstance(cell, dict):
        return _format_attribute(cell)
    items = ((_format_attribute(key), _format_attribute(value)) for key, value in cell.items())
    return {key: value for key, value in items if key and value}


def _format_attribute(value: Any) -> str | None:
    text = orjson.dumps(value, str).decode() if isinstance(value, dict | list) else value
    return _parse_text(text, limits.MAX_ATTRIBUTE_LENGTH)


def _parse_plain_texts(cells: list[Any], limit: int) -> list[Any] | None:
    if set(map(type, cells)) != {str} or max(map(len, cells)) > limit:
        return None
    return [text or None for text in map(str.strip, cells)]


def _parse_plain_ids(cells: list[Any]) -> list[Any] | None:
    ids = _parse_plain_texts(cells, limits.MAX_ID_LENGTH)
    return None if ids is None or "E+" in "".join(cells) else ids


def _parse_plain_numbers(cells: list[Any]) -> list[Any] | None:
    try:
        values = list(map(float, cells))
    except ValueError, TypeError:
        return None
    return values if math.isfinite(sum(values)) and min(values, default=0) >= 0 else None


def _parse_plain_lists(cells: list[Any]) -> list[Any] | None:
    if set(map(type, cells)) != {str} or max(map(len, cells)) > limits.MAX_NAME_LENGTH or "{" in "".join(cells):
        return None
    return list(map(split_list, cells))


# Each parses a whole batch of ordinary cells, and returns None if any cell needs its cell parser.
BATCH_PARSERS: dict[str, Callable[[list[Any]], list[Any] | None]] = {
    "id": _parse_plain_ids,
    "popularity": _parse_plain_numbers,
    "related": _parse_plain_lists,
    "attribute": lambda cells: _parse_plain_texts(cells, limits.MAX_ATTRIBUTE_LENGTH),
    "reading": lambda cells: _parse_plain_texts(cells, limits.MAX_NAME_LENGTH),
}
