"""The tokens that the slot tagger labels: words, numbers and single characters. Whitespace is never a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import regex
from numpy.typing import NDArray

from kbgate.text.code_points import expand_ranges
from kbgate.text.normalization import IndexArray, NormalizationOptions, NormalizedTexts, normalize_batch

type HashArray = NDArray[np.uint32]

AFFIX_LENGTH = 3
# A later pattern overrides an earlier one. Class 0 is any other character, such as a Han character.
_CLASS_PATTERNS = (
    r"[\p{L}\p{M}--\u2e80-\uffff--\p{Line_Break=Complex_Context}]",  # a letter of a script with spaces
    r"\p{Nd}",
    r"[\x00\n ]",
    r"[\p{P}\p{S}]",
    r"\p{Hiragana}",
    r"[\p{Katakana}ー]",
    r"[〇零一二两三四五六七八九十百千万亿]",
)
_LETTER, _DIGIT, _SEPARATOR = 1, 2, 3


@dataclass(frozen=True)
class TokenBatch:
    """The tokens of a batch of texts as columns, in text order."""

    normalized: NormalizedTexts
    rows: IndexArray
    bounds: IndexArray  # [text + 1] text i has the tokens bounds[i] : bounds[i + 1]
    starts: IndexArray  # positions in normalized.code_points
    ends: IndexArray
    classes: HashArray
    hashes: HashArray
    prefix_hashes: HashArray
    suffix_hashes: HashArray

    def __len__(self) -> int:
        return len(self.rows)

    def find_tokens(self, rows: IndexArray, starts: IndexArray, ends: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return the half-open range of tokens that overlap each span of the original texts. It may be empty."""
        starts, ends = self.normalized.to_normalized_spans(rows, starts, ends)
        return self.ends.searchsorted(starts, "right"), self.starts.searchsorted(ends)

    def to_original_spans(self, first_tokens: IndexArray, last_tokens: IndexArray) -> tuple[IndexArray, ...]:
        """Return the offsets in the original texts of the inclusive token ranges."""
        rows = self.rows[first_tokens]
        return self.normalized.to_original_spans(rows, self.starts[first_tokens], self.ends[last_tokens])


def tokenize_texts(texts: Sequence[str], options: NormalizationOptions) -> TokenBatch:
    """Split ``texts`` into runs of letters, runs of digits, and single other characters."""
    normalized = normalize_batch(texts, options)
    code_points = normalized.code_points
    classes = _build_class_table().take(code_points, mode="clip")
    continues = np.zeros(len(classes) + 1, bool)
    continues[1:-1] = (classes[1:] == classes[:-1]) & ((classes[1:] == _LETTER) | (classes[1:] == _DIGIT))
    if normalized.offset_map:  # one original character, such as ㍿, must not be split between two slots
        continues[1:-1] |= normalized.offset_map.starts[1:] == normalized.offset_map.starts[:-1]
    starts, ends = (~continues[:-1]).nonzero()[0], (~continues[1:]).nonzero()[0] + 1
    is_token = classes[starts] != _SEPARATOR
    starts, ends = starts[is_token], ends[is_token]
    positions, tokens, offsets = enumerate_ranges(starts, ends)
    characters, first_characters = code_points[positions], (offsets == 0).nonzero()[0]
    reverse_offsets = ends[tokens] - 1 - positions
    forward, backward = (mix_hashes(characters, values.astype(np.uint32)) for values in (offsets, reverse_offsets))
    parts = forward, forward * (offsets < AFFIX_LENGTH), backward * (reverse_offsets < AFFIX_LENGTH)
    hashes = (np.add.reduceat(part, first_characters, dtype=np.uint32) for part in parts)
    bounds = starts.searchsorted(normalized.bounds)
    rows = np.arange(len(texts)).repeat(np.diff(bounds))
    return TokenBatch(normalized, rows, bounds, starts, ends, classes[starts].astype(np.uint32), *hashes)


def enumerate_ranges(starts: IndexArray, ends: IndexArray) -> tuple[IndexArray, IndexArray, IndexArray]:
    """Return every value of the half-open ranges, the index of its range, and its offset in that range."""
    values, range_indices = expand_ranges(starts, ends - starts), np.arange(len(starts)).repeat(ends - starts)
    return values, range_indices, values - starts[range_indices]


def mix_hashes(first: HashArray, *others: HashArray | int) -> HashArray:
    """Hash the arguments elementwise. The result depends on their order, and its high bits are uniform."""
    for other in others:
        first = (first ^ (first >> 15)) * np.uint32(0x85EBCA6B) + other
        first = (first ^ (first >> 13)) * np.uint32(0x9E3779B1)
    return first


@cache
def _build_class_table() -> NDArray[np.uint8]:
    table = np.zeros(0x10000, np.uint8)  # lookups clip higher code points to the last entry, which is class 0
    characters = str(np.arange(len(table), dtype="<u4").data, "utf-32-le", "surrogatepass")
    for character_class, pattern in enumerate(_CLASS_PATTERNS, 1):
        for run in regex.finditer(f"{pattern}+", characters, regex.VERSION1):
            table[run.start() : run.end()] = character_class
    return table
