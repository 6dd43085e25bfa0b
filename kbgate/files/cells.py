"""Table cells that hold a list: separated items, or a JSON or Python literal."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import orjson

from kbgate import limits
from kbgate.files.row_batch import format_cell

LIST_SEPARATOR = "|"
_SEPARATORS = re.compile("[|｜\n]")
_ENUMERATION_COMMAS = re.compile("[、､]")
_LIST_SYNTAX = re.compile(r"[|｜\n、､\[]")
_LITERAL_START = re.compile(r"""\[\s*[\[\]{("'0-9]|\{\s*["'}]""")


def parse_literal(cell: Any) -> Any:
    """Return the list or dict that ``cell`` spells in JSON, or in Python as pandas writes it; otherwise ``cell``."""
    if not isinstance(cell, str) or not _LITERAL_START.match(source := cell.strip()) or source[-1] not in "]}":
        return cell
    try:
        return orjson.loads(source)
    except orjson.JSONDecodeError:
        pass
    try:
        value = ast.literal_eval(source) if len(source) <= limits.MAX_TEXT_LENGTH else None
    except SyntaxError, ValueError, TypeError, MemoryError, RecursionError:
        return cell
    return value if isinstance(value, list | dict) else cell


def split_list(cell: Any) -> tuple[str, ...]:
    """Return the distinct, non-blank items of ``cell``. An item that is an object stands for its field ``name``."""
    if isinstance(cell, str) and not _LIST_SYNTAX.search(cell):
        return (item,) if (item := cell.strip()) else ()
    value = parse_literal(cell)
    if isinstance(value, str):
        # Titles contain the enumeration comma, so it separates items only in a cell with no other separator.
        items = _SEPARATORS.split(value) if _SEPARATORS.search(value) else _ENUMERATION_COMMAS.split(value)
    else:
        members = value if isinstance(value, list) else [value]
        items = [format_cell(member.get("name") if isinstance(member, dict) else member) for member in members]
    return tuple(dict.fromkeys(filter(None, map(str.strip, items))))


def join_list(items: Sequence[str]) -> str:
    """Return a cell that ``split_list`` reads as ``items``: a JSON list if an item contains a separator."""
    cell = LIST_SEPARATOR.join(items)
    return cell if split_list(cell) == tuple(items) else orjson.dumps(list(items)).decode()
