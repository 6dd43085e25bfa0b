"""Parallel files of tokens, tags and intents: ``seq.in``, ``seq.out`` and ``label``."""

from collections.abc import Sequence
from pathlib import Path

from kbgate.errors import KbgateError
from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.formats.labeled_rows import LabeledRow, build_corpus_table
from kbgate.files.formats.registry import CONLL_TAG
from kbgate.files.formats.tags import decode_tags, is_character_level
from kbgate.files.row_batch import TableContents
from kbgate.files.spans import SpanError
from kbgate.files.streams import TextStream, open_text

TOKENS_FILE = "seq.in"


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read the tokens in ``text``, and the files beside it. Without ``seq.out``, the spans are unknown."""
    sentences = [line.split() for line in _read_lines(text)]
    labels = read_parallel_lines(Path(text.name).with_name("label"), len(sentences), text.name, options)
    tags_path = Path(text.name).with_name("seq.out")
    tag_lines = read_parallel_lines(tags_path, len(sentences), text.name, options) if tags_path.exists() else None
    has_spaces, rows = not is_character_level(sentences), []
    for index, tokens in enumerate(sentences):
        tags = tag_lines[index].split() if tag_lines else []
        error = _check_tags(tokens, tags) if tag_lines else None
        is_tagged = bool(tag_lines) and error is None
        utterance, spans = decode_tags(tokens, tags if is_tagged else ["O"] * len(tokens), has_spaces=has_spaces)
        rows.append(LabeledRow(index + 1, utterance, labels[index], spans if is_tagged else error))
    return build_corpus_table(text.name, rows, selectors)


def read_parallel_lines(path: Path, expected_count: int, main_file: str, options: TableOptions) -> list[str]:
    """Return the lines of ``path``, which must have one for each of the ``expected_count`` texts of ``main_file``."""
    with open_text(path, options.encoding) as text:
        lines = _read_lines(text)
    if len(lines) != expected_count:
        raise KbgateError(
            f"{text.name} has {len(lines):,} lines, but {main_file} has {expected_count:,} texts. "
            "Write one line for each text, in the same order."
        )
    return lines


def _read_lines(text: TextStream) -> list[str]:
    lines = [line.strip() for line in text]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _check_tags(tokens: list[str], tags: list[str]) -> SpanError | None:
    if len(tags) != len(tokens):
        return SpanError("span-invalid", f"seq.out has {len(tags)} tags for {len(tokens)} tokens. Tag each token once.")
    if invalid_tag := next((tag for tag in tags if not CONLL_TAG.fullmatch(tag)), None):
        return SpanError("span-invalid", f"seq.out has the tag {invalid_tag[:40]!r}. Use O, B-slot or I-slot.")
    return None
