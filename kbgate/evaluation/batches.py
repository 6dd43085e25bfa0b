"""Batches of examples, bounded by rows and by characters."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from kbgate.files.corpus import Example
from kbgate.linking.batching import batch_texts
from kbgate.progress import track_task

_MAX_WINDOW_TEXTS = 100_000
_MAX_WINDOW_CHARACTERS = 5_000_000
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # rows from Python may have one, which no output format can encode


class LogBatch(NamedTuple):
    """Distinct ``texts`` of a log, each with its count of rows and the line of the first."""

    texts: Sequence[str]
    counts: list[int]
    lines: list[int]


def iter_example_batches(
    examples: Sequence[Example], description: str
) -> Iterator[tuple[list[Example], Sequence[str]]]:
    """Yield ``examples`` as batches, each with its texts, and report the progress under ``description``."""
    remaining = iter(examples)
    with track_task(description, len(examples)) as advance:
        for texts in batch_texts(example.text for example in examples):
            yield list(islice(remaining, len(texts))), texts
            advance(len(texts))


def iter_log_batches(examples: Iterable[Example], description: str) -> Iterator[LogBatch]:
    """Stream a log as batches. Repeats are merged within a bounded window, so a text may occur in several batches."""
    with track_task(description) as advance:
        for counts, lines in _iter_windows(examples):
            for texts in batch_texts(iter(counts)):
                batch = LogBatch(texts, [counts[text] for text in texts], [lines[text] for text in texts])
                yield batch
                advance(sum(batch.counts))


def _iter_windows(examples: Iterable[Example]) -> Iterator[tuple[Counter[str], dict[str, int]]]:
    counts, lines, character_count = Counter[str](), dict[str, int](), 0
    for example in examples:
        counts[text := _SURROGATE.sub("\ufffd", example.text)] += 1
        if text not in lines:
            lines[text] = example.line
            character_count += len(text)
            if len(lines) >= _MAX_WINDOW_TEXTS or character_count >= _MAX_WINDOW_CHARACTERS:
                yield counts, lines
                counts, lines, character_count = Counter(), {}, 0
    yield counts, lines
