"""CoNLL files: a token and its tag on each line, and a blank line after each sentence.

The intent is in a comment ``# intent = ...``, alone on the sentence's last line, or in a parallel file ``FILE.intent``.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from kbgate.files.columns import ColumnSelector, TableOptions
from kbgate.files.formats.labeled_rows import LabeledRow, build_corpus_table
from kbgate.files.formats.registry import CONLL_TAG
from kbgate.files.formats.sequences import read_parallel_lines
from kbgate.files.formats.tags import decode_tags, is_character_level
from kbgate.files.markup import align_spans
from kbgate.files.row_batch import TableContents, make_line_error
from kbgate.files.streams import TextStream

_METADATA = re.compile(r"#\s*([\w-]+)\s*[=:](.*)")


@dataclass
class _Sentence:
    line: int
    tokens: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)


def read_table(text: TextStream, options: TableOptions, selectors: Sequence[ColumnSelector]) -> TableContents:
    """Read each sentence of ``text`` as a row. A comment ``# text = ...`` restores the original spacing."""
    sentences = [sentence for sentence in _iter_sentences(text) if sentence.tokens not in ([], ["-DOCSTART-"])]
    labels = [sentence.metadata.get("intent") or sentence.metadata.get("label", "") for sentence in sentences]
    if not any(labels) and (intents_path := Path(f"{text.name}.intent")).is_file():
        labels = read_parallel_lines(intents_path, len(sentences), text.name, options)
    has_spaces, rows = not is_character_level(sentence.tokens for sentence in sentences), []
    for sentence, label in zip(sentences, labels, strict=True):
        utterance, spans = marked = decode_tags(sentence.tokens, sentence.tags, has_spaces=has_spaces)
        if (original := sentence.metadata.get("text")) and (aligned := align_spans(marked, original)) is not None:
            utterance, spans = original, aligned
        rows.append(LabeledRow(sentence.line, utterance, label, spans))
    return build_corpus_table(text.name, rows, selectors, ("text", "label" if any(labels) else None))


def _iter_sentences(text: TextStream) -> Iterator[_Sentence]:
    for is_blank, group in groupby(enumerate(text, 1), lambda item: item[1].isspace()):
        if not is_blank:
            yield _parse_sentence(list(group), text.name)


def _parse_sentence(lines: list[tuple[int, str]], file: str) -> _Sentence:
    sentence = _Sentence(lines[0][0])
    for line, content in lines:
        *columns, last = content.split()
        is_tag = CONLL_TAG.fullmatch(last) is not None
        if not sentence.tokens and (metadata := _METADATA.match(content)):
            sentence.metadata[metadata[1].lower()] = metadata[2].strip()
        elif is_tag and (columns or content[0].isspace()):
            has_index = len(columns) > 1 and columns[0] == str(len(sentence.tokens) + 1)
            sentence.tokens.append(columns[has_index] if columns else " ")
            sentence.tags.append(last)
        elif not columns and sentence.tokens and line == lines[-1][0]:
            sentence.metadata["intent"] = last
        elif not content.startswith("#"):
            problem = f"expected a token and then a tag such as O or B-song, got {content.strip()[:60]!r}. Correct it."
            raise make_line_error(file, line, problem)
    return sentence
