"""The types that the matchers of all languages share."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kbgate.text.code_points import IndexArray, decode_code_points, expand_ranges
from kbgate.text.normalization import NormalizedTexts
from kbgate.text.phonetics.japanese import KANA, is_japanese_charset

type FloatArray = NDArray[np.floating[Any]]

CHINESE, ENGLISH, JAPANESE = LANGUAGES = range(3)
COLLOCATION_COST = math.log(10)  # adjacent words are more likely together than independent words would be
# Keys drop periods, as in Mr. or 1.5, but one after a long word or a non-Latin character ends a sentence.
_SENTENCE_PERIOD = re.compile(r"(?<=[a-zA-Z]{4})\.(?= )|(?<=[^\0-\x7f])\.")
_CHUNK_SIZE = 1_024  # span starts per chunk, which bounds the memory for a long text
_DEFAULT_INFORMATION = 1.5
_SCAN_BUCKET_LIMIT, _SLOT_BUCKET_LIMIT = 32, 128


class Hits(NamedTuple):
    """Pairs of a span of normalized text and a key that it resembles, as columns."""

    starts: IndexArray
    ends: IndexArray
    key_ids: IndexArray
    log_ratios: FloatArray  # log P(span | the key was meant) - log P(span | ordinary text)
    costs: FloatArray  # the distance between the span and the key, in the same units
    is_typo: NDArray[np.bool_]

    @classmethod
    def concatenate(cls, parts: Sequence[Hits]) -> Self:
        """Join ``parts``, of which there is at least one."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, indices: NDArray[Any]) -> Hits:
        """Return the hits that ``indices``, or a mask, selects."""
        return Hits(*(column[indices] for column in self))


class SearchText:
    """A batch to search. With ``is_slot``, each text is one span; otherwise every substring is."""

    def __init__(self, normalized: NormalizedTexts, *, is_slot: bool) -> None:
        self.normalized, self.is_slot = normalized, is_slot
        self.bucket_limit = _SLOT_BUCKET_LIMIT if is_slot else _SCAN_BUCKET_LIMIT
        source, key_text = normalized.code_points, normalized.key_text
        # The text in the spelling of keys, and the normalized span of each of its code points.
        self.code_points = key_text.code_points if key_text else source
        self.starts = key_text.starts if key_text else np.arange(len(source))
        self.ends = key_text.ends if key_text else self.starts + 1
        self.rows = (self.code_points == 0).cumsum() - 1
        # No span crosses from one clause to the next.
        is_break = source == 0
        if key_text and not is_slot:
            is_break |= key_text.is_break
            if (source == ord(".")).any():
                is_break[[match.start() for match in _SENTENCE_PERIOD.finditer(normalized.decode_joined())]] = True
        self.source_clauses = is_break.cumsum()
        self.clauses = self.source_clauses[self.starts]
        # By language, the evidence that each normalized character gives for a name. Each matcher fills in its script.
        self.information = np.zeros((len(LANGUAGES), len(source)))
        self.information[:, self.starts[self.code_points > ord(" ")]] = _DEFAULT_INFORMATION

    @cached_property
    def joined(self) -> str:
        """``code_points`` as a string."""
        return decode_code_points(self.code_points)

    @cached_property
    def is_japanese(self) -> NDArray[np.bool_]:
        """For each row, whether it has kana and no kanji that only Chinese uses."""
        mask = np.zeros(len(self.normalized.texts), np.bool_)
        if KANA.search(self.joined):
            mask[:] = [bool(KANA.search(text)) and is_japanese_charset(text) for text in self.normalized.texts]
        return mask

    def sum_information(self, language: int, starts: IndexArray, ends: IndexArray) -> FloatArray:
        """Return the log-likelihood ratio of an exact match of each normalized span, in the model of ``language``."""
        sums = np.cumulative_sum(self.information[language], include_initial=True)
        return sums[ends] - sums[starts] + (0 if language == CHINESE else COLLOCATION_COST)

    def get_spellings(self, starts: IndexArray, ends: IndexArray) -> list[str]:
        """Return the normalized spans from ``starts`` to ``ends`` in the spelling of keys."""
        bounds = zip(self.starts.searchsorted(starts).tolist(), self.starts.searchsorted(ends).tolist(), strict=True)
        return [self.joined[start:end] for start, end in bounds]

    def iter_spans(self, groups: IndexArray, max_count: int) -> Iterator[tuple[IndexArray, IndexArray]]:
        """Yield chunks of spans, as the first unit and the number of units, given the ascending group of each unit.

        A span has up to ``max_count`` units of one group. In a slot, it is a whole group.
        """
        remaining = groups.searchsorted(groups, "right") - np.arange(len(groups))
        firsts = (np.diff(groups, prepend=-1) != 0).nonzero()[0] if self.is_slot else np.arange(len(groups))
        if self.is_slot:
            firsts = firsts[remaining[firsts] <= max_count]
        for offset in range(0, len(firsts), _CHUNK_SIZE):
            chunk = firsts[offset : offset + _CHUNK_SIZE]
            counts = remaining[chunk].clip(max=max_count)
            yield (
                (chunk, counts) if self.is_slot else (chunk.repeat(counts), expand_ranges(np.ones_like(counts), counts))
            )
