"""Match selection: word boundaries, and overlap resolution (longest first, then leftmost)."""

from functools import cache

import numpy as np
import regex
from numpy.typing import NDArray

from kbgate.text.normalization import IndexArray, NormalizedTexts

_WORD_CHARACTERS = r"[\p{Latin}\p{Greek}\p{Cyrillic}\p{Nd}\u0300-\u036f]+"
_MAX_SEQUENTIAL_SPANS = 48  # up to this count, a Python loop is faster than NumPy's per-call overhead


def get_non_boundary_mask(normalized: NormalizedTexts) -> NDArray[np.bool_]:
    """Mark the positions of ``normalized`` that are inside a word or a number, where no mention may start or end."""
    is_word_character = _build_word_character_table().take(normalized.code_points, mode="clip")
    mask = is_word_character.copy()
    if is_word_character.item(is_word_character.argmax()):  # most Chinese and Japanese texts have none
        mask[1:] &= is_word_character[:-1]
        if (key_text := normalized.key_text) and len(marks := key_text.number_marks):
            mask[marks] = mask[marks + 1] = True
    if normalized.offset_map is not None:
        # A mention may not split the expansion of one character either, such as 会社 in ㍿.
        mask[1:] |= normalized.offset_map.starts[1:] == normalized.offset_map.starts[:-1]
    return mask


def count_compact_positions(normalized: NormalizedTexts) -> IndexArray | None:
    """Map each position of ``normalized`` to one that does not count the spaces that its key text drops, if any.

    Span lengths are compared in these positions, so that spaces between Chinese words change no selection.
    """
    key_text = normalized.key_text
    if key_text is None:
        return None
    if not len(dropped := (key_text.is_changed & (normalized.code_points == ord(" "))).nonzero()[0]):
        return None
    steps = np.ones(len(normalized.code_points), np.int64)
    steps[0] = steps[dropped + 1] = 0
    return steps.cumsum()


def limit_nesting(ends: IndexArray, max_count: int) -> NDArray[np.bool_]:
    """Mark the ``max_count`` longest spans at each of ``ends``. The spans must be sorted by end and then start."""
    is_kept = np.ones(len(ends), np.bool_)
    is_kept[max_count:] = ends[max_count:] != ends[:-max_count]
    return is_kept


def resolve_overlaps(starts: IndexArray, ends: IndexArray, text_length: int) -> IndexArray:
    """Return the ascending indices of the spans to keep. The spans must be sorted by end and then start."""
    coverage = bytearray(text_length)
    if len(starts) <= _MAX_SEQUENTIAL_SPANS:
        by_priority = (starts - ends).argsort(kind="stable")
        return np.array(sorted(_select_greedily(by_priority, starts, ends, coverage)), np.int64)
    is_covered = np.frombuffer(coverage, np.bool_)
    is_selected = np.zeros(len(starts), np.bool_)
    lengths = ends - starts
    for length in np.bincount(lengths).nonzero()[0][::-1].tolist():
        indices = (lengths == length).nonzero()[0]
        if len(indices) <= _MAX_SEQUENTIAL_SPANS:
            is_selected[_select_greedily(indices, starts, ends, coverage)] = True
            continue
        span_starts = starts[indices]
        uncovered = (~(is_covered[span_starts] | is_covered[span_starts + (length - 1)])).nonzero()[0]
        indices, span_starts = indices[uncovered], span_starts[uncovered]
        # A span that overlaps no earlier span of the same length is always selected. The rest need the loop.
        is_leftmost = np.ones(len(indices), np.bool_)
        is_leftmost[1:] = span_starts[1:] - span_starts[:-1] >= length
        is_selected[indices[is_leftmost]] = True
        is_covered[np.arange(length)[:, None] + span_starts[is_leftmost]] = True
        remaining = (~(is_leftmost | is_covered[span_starts])).nonzero()[0]
        is_selected[_select_greedily(indices[remaining], starts, ends, coverage)] = True
    return is_selected.nonzero()[0]


def _select_greedily(indices: IndexArray, starts: IndexArray, ends: IndexArray, coverage: bytearray) -> list[int]:
    selected = []
    for index, start, end in zip(indices.tolist(), starts[indices].tolist(), ends[indices].tolist(), strict=True):
        # Every span selected earlier is at least as long, so an overlap must cover one of the two endpoints.
        if not (coverage[start] or coverage[end - 1]):
            coverage[start:end] = b"\1" * (end - start)
            selected.append(index)
    return selected


@cache
def _build_word_character_table() -> NDArray[np.bool_]:
    # The Basic Multilingual Plane is enough: NFKC maps the mathematical letters above U+FFFF into it.
    table = np.zeros(0x10000, np.bool_)
    all_characters = str(np.arange(len(table), dtype="<u4").data, "utf-32-le", "surrogatepass")
    for match in regex.finditer(_WORD_CHARACTERS, all_characters):
        table[match.start() : match.end()] = True
    return table
