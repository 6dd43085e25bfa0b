"""The table that the readers of other tools' corpora and entity lists return."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kbgate.files.columns import ColumnSelector
from kbgate.files.row_batch import CellRowBatch, TableContents


class LabeledRow(NamedTuple):
    """An utterance at ``line``. ``spans`` is an entities cell, as ``read_spans`` accepts it."""

    line: int
    text: str
    label: Any
    spans: Any


class NameRow(NamedTuple):
    """An entity at ``line``."""

    line: int
    name: str
    type: str
    aliases: list[str]


def has_role(selectors: Sequence[ColumnSelector], role: str) -> bool:
    """Return True if the caller, who passed ``selectors``, will request the column of ``role``."""
    return any(selector.role == role for selector in selectors)


def build_corpus_table(
    file: str,
    rows: Sequence[LabeledRow],
    selectors: Sequence[ColumnSelector],
    headers: tuple[str, str | None] = ("text", "label"),
) -> TableContents:
    """Return ``rows`` under the text and label ``headers``, and ``entities`` if ``selectors`` has that role."""
    columns = {headers[0]: 1, headers[1]: 2, "entities" if has_role(selectors, "entities") else None: 3}
    indices = {header: index for header, index in columns.items() if header}
    cells = [[row[index] for index in indices.values()] for row in rows]
    contents = CellRowBatch(file, list(indices), [row.line for row in rows], cells).to_contents()
    return contents._replace(has_inline_spans=True)


def build_name_batch(file: str, rows: Sequence[NameRow]) -> CellRowBatch:
    """Return ``rows`` with the columns name, type and aliases."""
    return CellRowBatch(file, ("name", "type", "aliases"), [row.line for row in rows], [row[1:] for row in rows])
