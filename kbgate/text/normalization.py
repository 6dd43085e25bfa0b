"""Normalization of names and texts: NFKC, casefolding, traditional to simplified Chinese, no invisible characters.

Version 2 also removes Latin accents and unifies regional Han characters, and its match keys follow ``keys.py``.
Most code points normalize to exactly one code point in any context, so a batch needs only one table lookup.
The irregular ones (ligatures, combining marks, invisible characters) are normalized cluster by cluster.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any, Self

import numpy as np
import regex
from numpy.typing import NDArray

from kbgate.text.characters import SYMBOL_VARIANTS, simplify_character, strip_latin_accents, unify_regional_variant
from kbgate.text.code_points import IndexArray as IndexArray
from kbgate.text.code_points import decode_code_points, encode_code_points, splice_spans
from kbgate.text.keys import KeyText, build_key_text

NORMALIZATION_VERSION = 2
_MIN_KEY_LENGTH = 2  # a name that would be reduced below this length keeps its punctuation and digits

# Sentinels in the lookup table, above every code point.
_IRREGULAR = 0xFFFF_FFFE
_UNCOMPUTED = 0xFFFF_FFFF
_MAX_COMBINING_MARKS = 30  # as in Unicode's stream-safe format: normalizing a longer run takes quadratic time
_WHITESPACE = regex.compile(r"\p{White_Space}")
_LINE_BREAK = regex.compile(r"[\n\v\f\r\x85\u2028\u2029]")
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cc}--\p{White_Space}\x00]", regex.VERSION1)
_SPOKEN_SYMBOLS_ONLY = re.compile(r"\0[^\w\0+&@%]*+[+&@%][^\w\0]*+(?=\0)")
_SURROGATE = regex.compile(r"\p{Cs}")
_COMBINING = regex.compile(r"[\p{M}\u1161-\u1175\u11a8-\u11c2]")  # marks, and Hangul vowels and final consonants


@dataclass(frozen=True, slots=True)
class NormalizationOptions:
    """The name-matching options, which each KB stores."""

    casefold: bool = True
    simplify: bool = True  # convert traditional Chinese characters to simplified
    min_length: int = 2  # names with a shorter match key are not linked
    version: int = NORMALIZATION_VERSION  # 1 for KBs and models of format 1

    def to_json(self) -> dict[str, Any]:
        """Return the options under their stored keys."""
        stored = {"casefold": self.casefold, "simplify": self.simplify, "min_length": self.min_length}
        return stored if self.version == 1 else stored | {"version": self.version}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the result of ``to_json``."""
        return cls(stored["casefold"], stored["simplify"], stored["min_length"], stored.get("version", 1))


DEFAULT_NORMALIZATION = NormalizationOptions()
FORMAT_1_NORMALIZATION = NormalizationOptions(version=1)  # the defaults of a KB or model that stores no options


@dataclass(frozen=True, slots=True)
class OffsetMap:
    """The span of each normalized code point in the NUL-joined original texts."""

    starts: IndexArray
    ends: IndexArray
    bounds: IndexArray  # positions of the NUL separators in the original


@dataclass(frozen=True)
class NormalizedTexts:
    """A batch of ``texts``, normalized and concatenated, with a NUL separator before and after each text."""

    texts: Sequence[str]
    options: NormalizationOptions
    code_points: NDArray[np.uint32]
    bounds: IndexArray  # [n + 1] separator positions: text i is code_points[bounds[i] + 1 : bounds[i + 1]]
    offset_map: OffsetMap | None = None  # None if normalization changed no offset

    @cached_property
    def key_text(self) -> KeyText | None:
        """The form in which match keys are searched, or None if that is ``code_points``."""
        return None if self.options.version == 1 else build_key_text(self.code_points)

    def decode_joined(self) -> str:
        """Return ``code_points`` as one string, separators included."""
        return decode_code_points(self.code_points)

    def decode_texts(self) -> list[str]:
        """Return the normalized form of each text."""
        return self.decode_joined().split("\0")[1:-1]

    def to_key_text(self, kept_marks: str = "") -> NormalizedTexts:
        """Return these texts in the spelling of match keys, except that the punctuation ``kept_marks`` is kept."""
        key_text = self.key_text
        if key_text and kept_marks and any(map(self.decode_joined().__contains__, kept_marks)):
            key_text = build_key_text(self.code_points, kept_marks)
        if key_text is None:
            return self
        starts, ends, source = key_text.starts, key_text.ends, self.offset_map
        if source is not None:
            starts, ends = source.starts[starts], source.ends[ends - 1]
        bounds, offset_map = (key_text.code_points == 0).nonzero()[0], OffsetMap(starts, ends, (source or self).bounds)
        return NormalizedTexts(self.texts, self.options, key_text.code_points, bounds, offset_map)

    def to_original_spans(self, rows: IndexArray, starts: IndexArray, ends: IndexArray) -> tuple[IndexArray, ...]:
        """Convert ``starts`` and ``ends`` in ``code_points`` to offsets in the original texts of ``rows``."""
        text_starts = (self.offset_map or self).bounds[rows] + 1
        if self.offset_map is None:
            return starts - text_starts, ends - text_starts
        return self.offset_map.starts[starts] - text_starts, self.offset_map.ends[ends - 1] - text_starts

    def to_normalized_spans(self, rows: IndexArray, starts: IndexArray, ends: IndexArray) -> tuple[IndexArray, ...]:
        """Convert ``starts`` and ``ends`` in the original texts of ``rows`` to positions in ``code_points``."""
        text_starts = (self.offset_map or self).bounds[rows] + 1
        spans = starts + text_starts, ends + text_starts
        return tuple(map(self.offset_map.starts.searchsorted, spans)) if self.offset_map else spans


def normalize_text(text: str, options: NormalizationOptions = DEFAULT_NORMALIZATION) -> str:
    """Normalize ``text``. Whitespace becomes a space or a line feed, and a lone surrogate becomes U+FFFD."""
    return normalize_batch([text], options).decode_joined()[1:-1]


def normalize_names(names: Sequence[str], options: NormalizationOptions = DEFAULT_NORMALIZATION) -> list[str]:
    """Return the match key of each of ``names``, which is empty for a blank name."""
    normalized = normalize_batch(names, options)
    key_text = normalized.to_key_text()
    if key_text is normalized:
        return list(map(str.strip, normalized.decode_texts()))
    keys, joined = key_text.decode_texts(), normalized.decode_joined()
    # Names such as !!!, 《山》 and 10 would be lost or confused with others, so their key is their normalized form.
    for row in (key_text.bounds[1:] - key_text.bounds[:-1] <= _MIN_KEY_LENGTH).nonzero()[0].tolist():
        keys[row] = joined[normalized.bounds[row] + 1 : normalized.bounds[row + 1]].strip()
    for match in _SPOKEN_SYMBOLS_ONLY.finditer(joined):
        keys[normalized.bounds.searchsorted(match.start())] = match[0][1:].strip()
    return keys


def find_literal_keys(keys: Sequence[str], options: NormalizationOptions) -> list[int]:
    """Return the indices of the match ``keys`` that keep their punctuation or digits, so occur in no key text."""
    code_points = encode_code_points("\0".join(("", *keys, "")))
    if options.version == 1 or (key_text := build_key_text(code_points)) is None:
        return []
    rows = sorted(set(((code_points == 0).nonzero()[0].searchsorted(key_text.is_changed.nonzero()[0]) - 1).tolist()))
    new_keys = normalize_names([keys[row] for row in rows], options)
    return [row for row, key in zip(rows, new_keys, strict=True) if key == keys[row]]


def normalize_batch(texts: Sequence[str], options: NormalizationOptions = DEFAULT_NORMALIZATION) -> NormalizedTexts:
    """Normalize ``texts``, keeping the mapping to their original offsets."""
    joined = "\0".join(("", *texts, "")) if len(texts) else "\0"
    original = encode_code_points(joined)
    bounds = (original == 0).nonzero()[0]
    if len(bounds) != len(texts) + 1:
        # A NUL inside a text would act as a separator, so substitute another invisible control character.
        return replace(normalize_batch([text.replace("\0", "\1") for text in texts], options), texts=texts)
    normalizer = _get_normalizer(options.casefold, options.simplify, options.version)
    code_points = normalizer.table.take(original)
    if code_points.item(code_points.argmax()) < _IRREGULAR:
        return NormalizedTexts(texts, options, code_points, bounds)
    if (is_uncomputed := code_points == _UNCOMPUTED).any():
        normalizer.fill_table(set(original[is_uncomputed].tolist()))
        code_points = normalizer.table.take(original)
    irregular_positions = (code_points == _IRREGULAR).nonzero()[0]
    if not len(irregular_positions):
        return NormalizedTexts(texts, options, code_points, bounds)
    code_points, starts, ends = _splice_clusters(joined, code_points, irregular_positions, normalizer)
    offset_map = OffsetMap(starts, ends, bounds)
    return NormalizedTexts(texts, options, code_points, (code_points == 0).nonzero()[0], offset_map)


class _Normalizer:
    """A lookup table of normalized code points, filled lazily to keep start-up fast."""

    def __init__(self, casefold: bool, simplify: bool, version: int) -> None:
        self._casefold, self._simplify, self._version = casefold, simplify, version
        self.table = np.full(0x110000, _UNCOMPUTED, np.uint32)
        self.normalize_cluster = lru_cache(maxsize=4096)(self._normalize_cluster)

    def fill_table(self, code_points: set[int]) -> None:
        for character in map(chr, code_points):
            normalized = self._normalize_cluster(character)
            is_regular = len(normalized) == 1 and not _is_combining(character)
            self.table[ord(character)] = ord(normalized) if is_regular else _IRREGULAR

    def _normalize_cluster(self, cluster: str) -> str:
        if self._version > 1:
            cluster = cluster.translate(SYMBOL_VARIANTS)
        normalized = unicodedata.normalize("NFKC", _INVISIBLE.sub("", _SURROGATE.sub("\ufffd", cluster)))
        if self._casefold:
            normalized = unicodedata.normalize("NFKC", normalized.casefold())
        if self._version == 1:
            normalized, convert = _WHITESPACE.sub(" ", normalized), simplify_character
        else:
            lines = _LINE_BREAK.split(strip_latin_accents(normalized))
            normalized, convert = "\n".join(_WHITESPACE.sub(" ", line) for line in lines), unify_regional_variant
        return "".join(map(convert, normalized)) if self._simplify else normalized


_get_normalizer = cache(_Normalizer)


@lru_cache(maxsize=4096)
def _is_combining(character: str) -> bool:
    return bool(_COMBINING.match(unicodedata.normalize("NFKD", character)))


def _find_clusters(joined: str, irregular_positions: list[int]) -> dict[int, int]:
    """Map start to end for each visible irregular character, and each base character with its combining marks."""
    clusters: dict[int, int] = {}
    start = end = mark_count = 0
    for position in irregular_positions:
        if _is_combining(joined[position]):
            base = position - 1
            while base >= end and _INVISIBLE.match(joined[base]):
                base -= 1
            if base >= end:
                start = position if joined[base] == "\0" else base
            elif mark_count == _MAX_COMBINING_MARKS:
                start = position
            mark_count = mark_count + 1 if start in clusters else 0
        elif _INVISIBLE.match(joined[position]):
            continue
        else:
            start, mark_count = position, 0
        clusters[start] = end = position + 1
    return clusters


def _splice_clusters(
    joined: str, code_points: NDArray[np.uint32], irregular_positions: IndexArray, normalizer: _Normalizer
) -> tuple[NDArray[np.uint32], IndexArray, IndexArray]:
    """Replace each cluster by its normalized form. Return the code points, and the original start and end of each."""
    clusters = _find_clusters(joined, irregular_positions.tolist())
    replacements = [normalizer.normalize_cluster(joined[start:end]) for start, end in clusters.items()]
    starts, ends = (np.fromiter(offsets, np.int64, len(clusters)) for offsets in (clusters, clusters.values()))
    is_kept = code_points != _IRREGULAR
    is_kept[starts] = False
    return splice_spans(code_points, is_kept, starts, ends, replacements)
