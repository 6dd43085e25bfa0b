"""Labelled utterances, with optional span labels, from files, directories or Python objects."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from kbgate import limits
from kbgate.atomic_io import PathLike, Paths
from kbgate.errors import KbgateError
from kbgate.files.cells import parse_literal, split_list
from kbgate.files.columns import ColumnSelector, TableOptions, format_cells
from kbgate.files.corpus_files import find_corpus_files
from kbgate.files.memory_rows import convert_columns, convert_rows, is_column_table
from kbgate.files.row_batch import CellRowBatch, RowBatch, format_cell, make_line_error, normalize_category
from kbgate.files.spans import SpanError, contains_spans, parse_markup, read_spans
from kbgate.files.spans import SpanLabel as SpanLabel
from kbgate.files.streams import get_display_name
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS, Table, open_table

logger = logging.getLogger(__name__)

TEXT_TOO_LONG_MESSAGE = f"the text exceeds the limit of {limits.MAX_TEXT_LENGTH:,} characters. Shorten or remove it."
_GOLD_IDS = ColumnSelector(None, "gold_ids")

# Paths, a DataFrame, or an iterable of (text, label) pairs, dicts or Examples.
type CorpusSource = Paths | Iterable[Any]


@dataclass(frozen=True, slots=True)
class Example:
    """An utterance, its label and its source location. ``label`` is None only in results of ``read_texts``.

    ``entities`` is sorted and has no overlaps. It is None if the spans are unknown, or invalid as ``span_error`` says.
    ``gold_ids`` holds the acceptable entity IDs of the whole row, or None if they are unknown.
    """

    text: str
    label: str | None
    path: str = ""
    line: int = 0
    entities: tuple[SpanLabel, ...] | None = None
    gold_ids: tuple[str, ...] | None = None
    span_error: SpanError | None = None


def read_corpus(
    paths: CorpusSource, options: TableOptions = DEFAULT_TABLE_OPTIONS, *, name: str = "rows"
) -> list[Example]:
    """Read files, directories or Python objects, which messages call ``name``. Every text must have a label."""
    examples: list[Example] = []
    for source in _split_source(paths):
        reader = _CorpusReader(options, require_labels=True)
        rows = list(reader.iter_examples(source, name))
        if not rows:
            raise KbgateError(
                f"{source} has no labelled texts. Check the file path." if _is_path(source) else f"{name} has no texts."
            )
        # Inline markup cannot distinguish a row with no slots from a corpus whose spans were never labelled.
        if reader.has_inline_spans and not any(row.entities or row.span_error for row in rows):
            rows = [replace(row, entities=None) for row in rows]
        if invalid := [row for row in rows if row.span_error]:
            message = "Ignoring the invalid span labels of %d row(s). The first: %s, line %d: %s"
            cause = invalid[0].span_error and invalid[0].span_error.message
            logger.warning(message, len(invalid), invalid[0].path, invalid[0].line, cause)
        examples += rows
    return examples


def read_texts(
    path: CorpusSource, options: TableOptions = DEFAULT_TABLE_OPTIONS, *, name: str = "rows"
) -> Iterator[Example]:
    """Stream the examples of ``path``. A text without a label has ``label=None``."""
    for source in _split_source(path):
        yield from _CorpusReader(options, require_labels=False).iter_examples(source, name)


def list_source_paths(*sources: CorpusSource | None) -> list[PathLike]:
    """Return the paths among ``sources``, omitting rows that are Python objects. No iterator is consumed."""
    collections = [source for source in sources if _is_path(source) or isinstance(source, Collection)]
    return [part for source in collections for part in _split_source(source) if _is_path(part)]


def list_corpus_files(path: CorpusSource, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> list[PathLike]:
    """Return the files that ``read_corpus`` reads for ``path``."""
    return [file.path for source in list_source_paths(path) for file in find_corpus_files(source, options)]


@contextmanager
def open_text_table(path: PathLike, options: TableOptions = DEFAULT_TABLE_OPTIONS) -> Iterator[Table]:
    """Open a file as a table with all its columns, or a corpus directory as one table of texts and labels."""
    if not Path(path).is_dir():
        with open_table(path, options, ["text"]) as table:
            yield table
        return
    examples = read_corpus(path, options)
    lines, cells = [example.line for example in examples], [(example.text, example.label) for example in examples]
    yield Table.from_batch(CellRowBatch(get_display_name(path), ("text", "label"), lines, cells))


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _split_source(source: Any) -> list[Any]:
    """Return the paths of ``source``, or else a list that holds its table or its list of rows."""
    if _is_path(source) or is_column_table(source):
        return [source]
    items = list(source)
    return items if all(map(_is_path, items)) else [items]


@dataclass
class _CorpusReader:
    options: TableOptions
    require_labels: bool
    has_inline_spans: bool = False

    def iter_examples(self, source: Any, name: str) -> Iterator[Example]:
        if _is_path(source):
            for path, label, file_format in find_corpus_files(source, self.options):
                options = replace(self.options, format=self.options.format or file_format)
                with open_table(path, options, ["text", "label", "entities"]) as table:
                    yield from self._read_table(table, label)
        elif is_column_table(source):
            yield from self._read_table(Table.from_batch(convert_columns(source, name), self.options))
        elif all(isinstance(row, Example) for row in source):
            yield from self._validate_examples(source, name)
        else:
            yield from self._read_table(Table.from_batch(convert_rows(source, name), self.options))

    def _validate_examples(self, examples: Sequence[Example], name: str) -> Iterator[Example]:
        rows = [(example.text, example.label, example.span_error or example.entities) for example in examples]
        for row in self._read_table(Table.from_batch(convert_rows(rows, name))):
            original = examples[row.line - 1]
            path, line = (original.path, original.line) if original.path else (row.path, row.line)
            yield replace(row, path=path, line=line, gold_ids=original.gold_ids)

    def _read_table(self, table: Table, file_label: str | None = None) -> Iterator[Example]:
        text_column = table.require_column("text")
        batches = (batch for batch in table.iter_batches() if batch.line_numbers)
        first_batch = next(batches, None)
        span_selector = table.options.get_selector("entities")
        # Annotation tools export spans in a column named "label", beside the column of intents.
        if (
            first_batch
            and table.options.label_column is None
            and (column := _find_spans_under_label_header(first_batch))
        ):
            table.columns = [header for header in table.columns if header != column]
            span_selector = ColumnSelector("entities", span_selector.identifier or column)
        is_required = self.require_labels and file_label is None
        label_column = (table.require_column if is_required else table.find_column)("label")
        if label_column == text_column:
            raise KbgateError(f"{table.file}: {text_column!r} is both the text and the label column. Select another.")
        self.has_inline_spans |= table.has_inline_spans
        blank_lines: list[int] = []
        span_column = None
        for batch in chain([first_batch], batches) if first_batch else ():
            # Resolved for each batch, since only some rows of a JSON file may have spans.
            batch_span_column = _select_span_column(batch, span_selector, text_column)
            span_column = span_column or batch_span_column
            labels = _get_labels(batch, label_column) if label_column else repeat(file_label)
            yield from self._read_batch(batch, text_column, labels, batch_span_column, blank_lines)
        if first_batch and span_selector.identifier and not span_column:
            raise span_selector.make_missing_error(table.columns, table.file)
        if blank_lines:
            message = "%s: skipped %d row(s) with no text, the first on line %d."
            logger.warning(message, table.file, len(blank_lines), blank_lines[0])

    def _read_batch(
        self,
        batch: RowBatch,
        text_column: str,
        labels: Iterable[str | None],
        span_column: str | None,
        blank_lines: list[int],
    ) -> Iterator[Example]:
        span_cells = batch.get_parsed_values(span_column) if span_column else repeat(None)
        id_column = _GOLD_IDS.find_first_column(batch.columns)
        id_cells = batch.get_values(id_column) if id_column else repeat(None)
        rows = zip(batch.line_numbers, batch.get_strings(text_column), labels, span_cells, id_cells, strict=False)
        for line, source, label, span_cell, id_cell in rows:
            raw_text, spans = (
                _strip_markup(source, batch.file, line) if span_column == text_column else (source, span_cell)
            )
            if not (text := raw_text.strip()):
                blank_lines.append(line)
            elif len(text) > limits.MAX_TEXT_LENGTH:
                raise make_line_error(batch.file, line, TEXT_TOO_LONG_MESSAGE)
            elif self.require_labels and not label:
                raise make_line_error(batch.file, line, "the text has no label. Add one, or remove the row.")
            else:
                gold_ids = None if id_cell in (None, "") else split_list(id_cell)
                if isinstance(entities := read_spans(spans, raw_text), SpanError):
                    yield Example(text, label or None, batch.file, line, None, gold_ids, entities)
                else:
                    yield Example(text, label or None, batch.file, line, entities, gold_ids)


def _find_spans_under_label_header(batch: RowBatch) -> str | None:
    selector = ColumnSelector("label", None)
    headers = (header for header in batch.columns if selector.match_headers([header]))
    return next((header for header in headers if any(map(contains_spans, batch.get_parsed_values(header)))), None)


def _select_span_column(batch: RowBatch, selector: ColumnSelector, text_column: str) -> str | None:
    """Return the column of span labels. A header such as "annotated" is not enough: it may hold yes or no."""
    column = selector.find_first_column(batch.columns)
    if column is None or selector.identifier or column == "entities":
        return column
    pairs = zip(batch.get_parsed_values(column), batch.get_values(text_column), strict=True)
    return column if any(cell == text or "[" in str(cell) or "{" in str(cell) for cell, text in pairs) else None


def _strip_markup(source: str, file: str, line: int) -> tuple[str, Any]:
    try:
        return parse_markup(source)
    except KbgateError as error:
        raise make_line_error(file, line, str(error)) from error


def _get_labels(batch: RowBatch, column: str) -> list[str]:
    """Return the labels in ``column``. A list with one element, as annotation tools write, is that label."""
    values = batch.get_values(column)
    if set(map(type, values)) <= {str} and not any("[" in value for value in set(values)):
        return batch.get_categories(column)
    labels = []
    for line, value in zip(batch.line_numbers, map(parse_literal, values), strict=True):
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, dict | list) for item in items):
            problem = f"{column!r} contains an object or a nested list, expected a label. Select another column."
            raise make_line_error(batch.file, line, problem)
        if len(names := list(dict.fromkeys(map(format_cell, items)))) > 1:
            problem = f"multi-label rows are not supported, got {format_cells(names)}. Keep one label per row."
            raise make_line_error(batch.file, line, problem)
        labels.append(normalize_category(names[0]) if names else "")
    return labels
