"""Matching of alphabetic names by edit distance and Metaphone code. Both ignore spaces, so words may split or join."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import jellyfish
import numpy as np
from rapidfuzz.distance import OSA

from kbgate.linking.fuzzy.forms import (
    MAX_FORM_LENGTH,
    NUMERALS,
    FormIndex,
    UnitSequence,
    compute_word_information,
    have_different_numbers,
)
from kbgate.linking.fuzzy.odds import OddsModel
from kbgate.linking.fuzzy.signatures import RollingHash, StringArray
from kbgate.linking.fuzzy.spans import COLLOCATION_COST, ENGLISH, Hits, SearchText
from kbgate.text.code_points import IndexArray
from kbgate.text.numerals import restore_english_numerals

_LETTERS = "a-zA-Z\u00c0-\u024f\u0370-\u052f"
_LETTER = re.compile(f"[{_LETTERS}]")
_WORD = re.compile(f"[{_LETTERS}]+|[{NUMERALS}]+")
_PHRASE = re.compile(f"[{_LETTERS}{NUMERALS}]++(?:[ '-][{_LETTERS}{NUMERALS}]++)*+")
_ALPHABETIC_KEY = re.compile(rf"[{NUMERALS}\W]*+[{_LETTERS}][{_LETTERS}{NUMERALS}\W]*+")
_MAX_WORD_COUNT = 12
_MIN_FORM_LENGTH = 4
_MIN_TYPO_LENGTHS = (5, 9, 16)  # for one, two and three edits that change the sound
_LETTERS_PER_RESPELLING = 2  # for each edit that keeps the sound

# Terms of the log-likelihood ratio.
_ERROR_COST = 2.0
_SPACING_COST, _RESPELLING_COST, _TYPO_COST = 1.0, 1.25, 4.5
_FIRST_LETTER_COST = 1.5  # typos are rare there
_INFORMATION_PER_LETTER = 2.8


def is_alphabetic_key(key: str) -> bool:
    """Return True if ``key`` has Latin, Greek or Cyrillic letters, and otherwise only numbers and punctuation."""
    return bool(_ALPHABETIC_KEY.fullmatch(key))


@dataclass(frozen=True)
class EnglishMatcher:
    """Finds keys that a run of words misspells or sounds like."""

    letters: FormIndex
    codes: FormIndex

    @property
    def key_count(self) -> int:
        """The number of indexed keys."""
        return len(self.letters.key_ids)

    @classmethod
    def from_keys(cls, keys: Sequence[tuple[int, str]]) -> Self:
        """Index pairs of key ID and key."""
        forms = [(key_id, form) for key_id, key in keys if len(form := _spell_key(key)) >= _MIN_FORM_LENGTH]
        codes = [(key_id, _encode_sound(form)) for key_id, form in forms if len(form) <= MAX_FORM_LENGTH]
        return cls(FormIndex.from_forms(forms), FormIndex.from_forms(codes))

    def find_hits(self, text: SearchText, keys: StringArray, odds: OddsModel) -> Iterator[Hits]:
        """Yield the spans of ``text`` that resemble ``keys``, including those that are equal to one."""
        if not _LETTER.search(text.joined):
            return
        phrases = [phrase for phrase in _PHRASE.finditer(text.joined) if _LETTER.search(phrase[0])]
        matches = [
            (index, word)
            for index, phrase in enumerate(phrases)
            for word in _WORD.finditer(phrase.string, *phrase.span())
        ]
        phrase_ids, starts, ends = np.array([(index, *word.span()) for index, word in matches]).T
        forms = [_spell_word(word[0]) for _, word in matches]
        words = UnitSequence(forms, text.starts[starts], text.ends[ends - 1])
        spellings = _INFORMATION_PER_LETTER * np.array(list(map(len, forms)))
        sums = words.record_information(text, ENGLISH, compute_word_information(forms, spellings) - COLLOCATION_COST)
        min_information = odds.compute_min_information(_ERROR_COST) - COLLOCATION_COST
        for firsts, counts in text.iter_spans(phrase_ids + text.clauses[starts], _MAX_WORD_COUNT):
            kept = (sums[firsts + counts] - sums[firsts] > min_information).nonzero()[0]
            firsts, counts, key_ids = self._find_candidates(words, firsts[kept], counts[kept], text.bucket_limit)
            if not len(key_ids):
                continue
            lasts = firsts + counts - 1
            spans = [
                text.joined[start:end] for start, end in zip(starts[firsts].tolist(), ends[lasts].tolist(), strict=True)
            ]
            costs, is_typo = np.array(list(map(_compute_cost, spans, keys.get_strings(key_ids), strict=True))).T
            ratios = sums[lasts + 1] - sums[firsts] + COLLOCATION_COST - costs
            yield Hits(words.starts[firsts], words.ends[lasts], key_ids, ratios, costs, is_typo > 0).take(
                np.isfinite(costs)
            )

    def _find_candidates(
        self, words: UnitSequence, firsts: IndexArray, counts: IndexArray, limit: int
    ) -> tuple[IndexArray, IndexArray, IndexArray]:
        """Return the first word, word count and key ID of each pair that shares a signature of letters or sounds."""
        starts, lengths = words.get_ranges(firsts, counts)
        max_length = self.letters.length_counts.nonzero()[0][-1] + len(_MIN_TYPO_LENGTHS)
        kept = ((lengths >= _MIN_FORM_LENGTH) & (lengths <= max_length)).nonzero()[0]
        firsts, counts = firsts[kept], counts[kept]
        spans, form_ids = self.letters.find_pairs(words.hasher, starts[kept], lengths[kept], 2, limit)
        codes = StringArray.from_strings(list(map(_encode_sound, words.join_forms(firsts, counts))))
        code_ranges = codes.get_ranges(np.arange(len(kept)))
        code_spans, code_ids = self.codes.find_pairs(RollingHash(codes.units), *code_ranges, 1, limit)
        pairs = np.union1d(
            spans << 32 | self.letters.key_ids[form_ids], code_spans << 32 | self.codes.key_ids[code_ids]
        )
        return firsts[pairs >> 32], counts[pairs >> 32], pairs & 0xFFFF_FFFF


@lru_cache(maxsize=16_384)
def _spell_word(word: str) -> str:
    return restore_english_numerals(word).replace(" ", "").lower()


@lru_cache(maxsize=16_384)
def _spell_key(key: str) -> str:
    """Return the letters of ``key``, with numbers as English words."""
    return "".join(map(_spell_word, _WORD.findall(key)))


def _encode_sound(form: str) -> str:
    return jellyfish.metaphone(form) if form.isascii() else ""


def _compute_cost(span: str, key: str) -> tuple[float, bool]:
    """Return -log P(span | key), which is infinite past the limits on edits, and whether the sound differs."""
    heard, said = _spell_key(span), _spell_key(key)
    max_respellings = len(said) // _LETTERS_PER_RESPELLING
    if span == key or (distance := OSA.distance(heard, said, score_cutoff=max_respellings)) > max_respellings:
        return 0 if span == key else np.inf, False
    if have_different_numbers(span, key):
        return np.inf, False
    cost = _ERROR_COST + _SPACING_COST * (len(_WORD.findall(span)) != len(_WORD.findall(key)))
    if not distance or "" != _encode_sound(heard) == _encode_sound(said):
        return cost + _RESPELLING_COST * distance, False
    if distance > len(_MIN_TYPO_LENGTHS) or len(said) < _MIN_TYPO_LENGTHS[distance - 1]:
        return np.inf, True
    return cost + _TYPO_COST * distance + _FIRST_LETTER_COST * (heard[0] != said[0]), True
