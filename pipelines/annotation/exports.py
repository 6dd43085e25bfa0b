"""Conversion of annotated JSON Lines to the format of the output's suffix."""

import gzip
import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from kbgate.errors import KbgateError
from kbgate.files.writers import write_csv, write_xlsx
from kbgate.progress import Advance, track_task

_SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")
_UNSUPPORTED_SUFFIXES = (".parquet", ".xls", ".ods", ".zip", ".bz2", ".csv.gz", ".tsv.gz", ".xlsx.gz")
_GZIP_LEVEL = 6
# orjson writes a Fragment verbatim, so 1.10 stays 1.10.
_DECODER = json.JSONDecoder(parse_int=orjson.Fragment, parse_float=orjson.Fragment)

type _FlatRow = tuple[dict[str, str], dict[str, str]]  # the input's cells and the added cells, by column


def check_output_format(output: Path) -> None:
    """Reject an ``output`` whose suffix denotes an unsupported format."""
    if output.name.lower().endswith(_UNSUPPORTED_SUFFIXES):
        raise KbgateError(f"Cannot write {output}: unsupported format. Use .jsonl, .jsonl.gz, .csv, .tsv or .xlsx.")


def convert_jsonl(jsonl_path: Path, suffix: str, row_count: int, added_fields: frozenset[str]) -> Path:
    """Return a file in the format of ``suffix``: ``jsonl_path`` itself, or a new file in the same directory."""
    converted_path = jsonl_path.with_name("converted.part")
    if suffix == ".gz":
        with (
            jsonl_path.open("rb") as source,
            converted_path.open("wb") as stream,
            gzip.GzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0) as target,
        ):
            shutil.copyfileobj(source, target)
    elif suffix in _SPREADSHEET_SUFFIXES:
        with track_task("Writing", 2 * row_count) as advance:
            _write_spreadsheet(converted_path, suffix, partial(_read_flat_rows, jsonl_path, added_fields, advance))
    else:
        return jsonl_path
    return converted_path


def _write_spreadsheet(path: Path, suffix: str, read_rows: Callable[[], Iterator[_FlatRow]]) -> None:
    # The header is the union of all rows' columns, so the rows are read twice.
    input_columns: dict[str, str] = {}
    added_columns: dict[str, str] = {}
    for input_cells, added_cells in read_rows():
        input_columns |= input_cells
        added_columns |= added_cells
    if conflicts := input_columns.keys() & added_columns.keys():
        raise KbgateError(f"The input already has a column {min(conflicts)!r}, which annotate adds. Rename it.")
    header = [*input_columns, *added_columns]
    merged_rows = (input_cells | added_cells for input_cells, added_cells in read_rows())
    rows = ([cells.get(column, "") for column in header] for cells in merged_rows)
    if suffix == ".xlsx":
        write_xlsx(path, header, rows)
    else:
        write_csv(path, header, rows, "\t" if suffix == ".tsv" else ",")


def _read_flat_rows(jsonl_path: Path, added_fields: frozenset[str], advance: Advance) -> Iterator[_FlatRow]:
    with jsonl_path.open(encoding="utf-8", newline="\n") as stream:
        for line in stream:
            yield _flatten_row(_DECODER.decode(line), added_fields)
            advance(1)


def _flatten_row(row: dict[str, Any], added_fields: frozenset[str]) -> _FlatRow:
    """Split ``row`` into its input cells and a human-readable form of its ``added_fields``."""
    input_cells = {name: _encode_cell(value) for name, value in row.items() if name not in added_fields}
    added_cells = {
        "mentions": "; ".join(f"{mention['text']} ({'|'.join(mention['types'])})" for mention in row["mentions"]),
        "domains": "|".join(row["domains"]),
    }
    for name, value in row.items():
        if name in added_fields and name not in added_cells:
            added_cells.update(_flatten_value(name, value))
    return input_cells, added_cells


def _flatten_value(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield a dotted column name and a cell for each value that is nested in the objects of ``value``."""
    if isinstance(value, dict):
        for key, nested_value in value.items():
            yield from _flatten_value(f"{name}.{key}", nested_value)
    elif name.endswith(".entities"):
        yield name, "; ".join(map(_format_entity, value))
    else:
        yield name, _encode_cell(value)


def _format_entity(entity: dict[str, Any]) -> str:
    """Return ``text (slot)``, followed by `` = name`` and `` [id]`` if the entity has them."""
    name = "" if entity["name"] is None else f" = {entity['name']}"
    record_id = "" if entity["id"] is None else f" [{entity['id']}]"
    return f"{entity['text']} ({entity['slot']}){name}{record_id}"


def _encode_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else orjson.dumps(value).decode()
