"""Batches of texts, bounded by row count and by characters so that memory does not follow text length."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched

import numpy as np

from kbgate.errors import KbgateError
from kbgate.formatting import format_list

MAX_BATCH_TEXTS = 2_000
MAX_BATCH_CHARACTERS = 100_000


def batch_texts(texts: Iterable[str], single_text_method: str = "predict") -> Iterator[Sequence[str]]:
    """Validate ``texts`` and yield them in order, in batches. The error for one string names ``single_text_method``."""
    if isinstance(texts, str):
        hint = f"For one text, call {single_text_method}."
        raise KbgateError(f"texts must be an iterable of strings, got one string. {hint}")
    # Iterating over a DataFrame or a dict of columns would yield the column names.
    if hasattr(texts, "columns") or (isinstance(texts, Mapping) and any(map(_is_column, texts.values()))):
        columns = format_list(map(str, getattr(texts, "column_names", getattr(texts, "columns", texts))), limit=8)
        raise KbgateError(
            f"texts must be one column, got a {type(texts).__name__} with the columns {columns}. "
            "Pass the text column, such as table['text']."
        )
    for batch in batched(texts, MAX_BATCH_TEXTS):
        try:
            character_count = sum(map(str.__len__, batch))
        except TypeError:
            value = next(value for value in batch if not isinstance(value, str))
            raise KbgateError(f"texts must contain only strings, got {value!r}. Drop missing values.") from None
        if character_count <= MAX_BATCH_CHARACTERS:
            yield batch
        else:
            yield from _split_by_characters(batch)


def _is_column(value: object) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _split_by_characters(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    start = character_count = 0
    for index, text in enumerate(texts):
        if character_count + len(text) > MAX_BATCH_CHARACTERS and index > start:
            yield texts[start:index]
            start, character_count = index, 0
        character_count += len(text)
    yield texts[start:]
