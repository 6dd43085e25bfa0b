"""Corpus rows that are Python objects: a DataFrame, a dict of columns, or a list of tuples or dicts."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from kbgate.errors import KbgateError
from kbgate.files.row_batch import CellRowBatch, make_line_error

TUPLE_COLUMNS = ("text", "label", "entities")
_PANDAS_MISSING_TYPES = ("NAType", "NaTType")


def is_column_table(source: Any) -> bool:
    """Return True for a table of pandas, Polars, PyArrow or Hugging Face datasets, or a mapping of columns."""
    return isinstance(source, Mapping) or hasattr(source, "columns") or hasattr(source, "column_names")


def convert_columns(table: Any, name: str) -> CellRowBatch:
    """Return the rows of ``table``, numbered from 1. ``name`` identifies them in messages."""
    keys = list(table if isinstance(table, Mapping) else getattr(table, "column_names", None) or table.columns)
    if len(set(headers := list(map(str, keys)))) < len(keys):
        raise KbgateError(f"{name}: two columns have the same name. Rename or drop one.")
    columns = [
        column.to_pylist() if hasattr(column, "to_pylist") else column for column in map(table.__getitem__, keys)
    ]
    is_column = (hasattr(column, "__len__") and not isinstance(column, str) for column in columns)
    if not all(is_column) or len(set(map(len, columns))) > 1:
        raise KbgateError(f"{name}: expected columns of equal length, such as {{'text': [...], 'label': [...]}}.")
    return _make_batch(name, headers, list(zip(*columns, strict=True)))


def convert_rows(rows: Sequence[Any], name: str) -> CellRowBatch:
    """Return ``rows``, numbered from 1. Each is a mapping, a named tuple, (text, label) or (text, label, entities)."""
    records: list[Mapping[Any, Any]] = []
    for number, row in enumerate(rows, 1):
        if isinstance(row, Mapping):
            records.append(row)
        elif hasattr(row, "_asdict"):
            records.append(row._asdict())
        elif isinstance(values := _convert_value(row), list | tuple) and len(values) in (2, 3):
            records.append(dict(zip(TUPLE_COLUMNS, values, strict=False)))
        else:
            problem = f"expected a (text, label) pair, a dict or an Example, got {repr(row)[:60]}."
            raise make_line_error(name, number, problem)
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    return _make_batch(name, list(map(str, keys)), [[record.get(key) for key in keys] for record in records])


def _make_batch(name: str, headers: list[str], rows: Sequence[Sequence[Any]]) -> CellRowBatch:
    return CellRowBatch(name, headers, range(1, len(rows) + 1), [list(map(_convert_value, row)) for row in rows])


def _convert_value(value: Any) -> Any:
    """Return NumPy values as Python values, and the missing-value markers of pandas as None."""
    if type(value) is str:
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    is_missing = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in _PANDAS_MISSING_TYPES
    return None if is_missing else value
