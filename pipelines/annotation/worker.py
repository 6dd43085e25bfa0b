"""Annotation of one block of rows, in the main process, a worker process or a Ray actor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import orjson

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.corpus import TEXT_TOO_LONG_MESSAGE
from kbgate.files.headers import DEFAULT_COLUMN_NAME
from kbgate.files.row_batch import MalformedRow, RowBatch, RowBlock, format_cell, make_line_error
from kbgate.linking.search import TooManyMatchesError
from kbgate.model.annotator import Annotator
from kbgate.pipelines.annotation.jsonl_writer import JsonlWriter
from kbgate.pipelines.opening import InferenceConfig, load_classifier, open_linker


class AnnotatedBlock(NamedTuple):
    """The JSON Lines of a block's valid rows, and its malformed rows."""

    lines: bytes
    row_count: int
    malformed_rows: Sequence[MalformedRow]

    def encode_rejects(self) -> bytes:
        """Return the lines of the rejects file, one for each malformed row."""
        records = ({"line": line, "problem": cause, "content": content} for line, cause, content in self.malformed_rows)
        return b"".join(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)


@dataclass(frozen=True)
class WorkerConfig(InferenceConfig):
    """The picklable arguments from which each worker of a job loads an identical annotator."""

    kb: Path | None = None
    model: Path | None = None
    spans: bool = False
    fuzzy: bool = False
    entities: bool = True
    attributes: Mapping[str, str] | None = None
    text_column: str = DEFAULT_COLUMN_NAME
    expected_versions: dict[str, str | None] | None = None  # the result of get_versions when the job started


class Worker:
    """Annotates blocks. It loads lazily, so that a load error is reported as the error of the first block."""

    def __init__(self, config: WorkerConfig) -> None:
        self.config = config

    @cached_property
    def annotator(self) -> Annotator:
        config = self.config
        classifier = None if config.model is None else load_classifier(config.model, config)
        source = classifier or open_linker(config.kb, config.cnprobase)
        annotator = Annotator(
            source,
            language=config.language,
            task=config.task,
            spans=config.spans,
            entities=config.entities,
            attributes=config.attributes,
            fuzzy=config.fuzzy,
        )
        if config.expected_versions not in (None, get_versions(annotator)):
            raise KbgateError(
                "The knowledge base or the model changed before a worker loaded it. "
                "Rerun the job with --overwrite, on a copy if it changes often."
            )
        return annotator

    @cached_property
    def added_fields(self) -> frozenset[str]:
        """The names of the fields that are added to each row."""
        return frozenset(self.annotator.annotate_texts([""])[0].to_json()) - {"text"}

    @cached_property
    def _writer(self) -> JsonlWriter:
        return JsonlWriter(self.annotator)

    def annotate_block(self, block: RowBlock) -> AnnotatedBlock:
        """Parse ``block`` and annotate its valid rows."""
        rows = block()
        if not rows.line_numbers:
            return AnnotatedBlock(b"", 0, rows.malformed_rows)
        self._check_field_conflicts(rows)
        try:
            return self._annotate_rows(rows, check_matches=False)
        except TooManyMatchesError:
            return self._annotate_rows(rows, check_matches=True)

    def _annotate_rows(self, rows: RowBatch, *, check_matches: bool) -> AnnotatedBlock:
        """With ``check_matches``, first link each text alone, to find the rows that exceed the limit on matches."""
        texts, json_rows = rows.get_values(self.config.text_column), rows.to_json_lines()
        malformed_rows = list(rows.malformed_rows)
        if check_matches or set(map(type, texts)) != {str} or max(map(len, texts)) > limits.MAX_TEXT_LENGTH:
            errors = list(
                map(partial(self._find_text_error, check_matches=check_matches), texts, json_rows, strict=True)
            )
            for line_number, error, json_row in zip(rows.line_numbers, errors, json_rows, strict=True):
                malformed_rows += [MalformedRow(line_number, error, json_row.decode())] if error else []
            is_valid = [error is None for error in errors]
            texts, json_rows = list(map(format_cell, compress(texts, is_valid))), list(compress(json_rows, is_valid))
        return AnnotatedBlock(self._writer.encode_rows(json_rows, texts), len(texts), sorted(malformed_rows))

    def _find_text_error(self, text: object, json_row: bytes, *, check_matches: bool) -> str | None:
        column = self.config.text_column
        if isinstance(text, dict | list) or (text is None and column not in orjson.loads(json_row)):
            return f"the row has no text in the field {column!r}. Correct or remove the row."
        if len(cell := format_cell(text)) > limits.MAX_TEXT_LENGTH:
            return TEXT_TOO_LONG_MESSAGE
        if check_matches:
            try:
                self.annotator.linker.link_batch([cell])
            except TooManyMatchesError as error:
                return str(error)
        return None

    def _check_field_conflicts(self, rows: RowBatch) -> None:
        for field in sorted(self.added_fields.intersection(rows.columns)):
            line_numbers = compress(rows.line_numbers, (field in orjson.loads(row) for row in rows.to_json_lines()))
            message = f"the row already has a field {field!r}, which annotate would overwrite. Rename or remove it."
            raise make_line_error(rows.file, next(line_numbers), message)


def get_versions(annotator: Annotator) -> dict[str, str | None]:
    """Return the knowledge base's commit id and the model's id, under the keys that a checkpoint stores."""
    model_id = None if annotator.classifier is None else annotator.classifier.id
    return {"knowledge base": annotator.linker.commit_id, "model": model_id}
