"""Japanese matching by reading, across kanji, hiragana and katakana."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import OSA

from kbgate.linking.fuzzy.forms import FormIndex, UnitSequence, compute_word_information, have_different_numbers
from kbgate.linking.fuzzy.odds import OddsModel
from kbgate.linking.fuzzy.signatures import StringArray
from kbgate.linking.fuzzy.spans import COLLOCATION_COST, JAPANESE, FloatArray, Hits, SearchText
from kbgate.text.code_points import IndexArray
from kbgate.text.phonetics.japanese import KANA, KANJI, is_japanese_charset, normalize_reading, read_words

_MODIFIERS = "ぁぃぅぇぉゃゅょゎァィゥェォャュョヮーｧｨｩｪｫｬｭｮｰﾞﾟ\u3099\u309a"  # never start a mora
_MORA = re.compile(f".[{_MODIFIERS}]*")
_VOICING_MARK = re.compile("[\u3099\u309a]")
_MIN_FORM_LENGTH = 2
_MIN_EDIT_LENGTH = 5  # shorter readings one kana apart are different words, such as パス and バス

# Terms of the log-likelihood ratio.
_SCRIPT_COST, _HOMOPHONE_COST = 1.0, 2.5  # kana for kanji or other kana; other kanji
_VOICING_COST, _EDIT_COST = 3.0, 7.0  # compounds voice their second part, as in せんぼんざくら
_SPLIT_WORD_COST, _SPLIT_HIRAGANA_COST = 4.0, 1.0  # for an edge inside a word; MeCab often misplaces those in hiragana
_INFORMATION_PER_KANA, _MIN_INFORMATION_PER_KANA = 4.2, 2.5

_normalize_unit = lru_cache(maxsize=16_384)(normalize_reading)


@dataclass(frozen=True)
class JapaneseMatcher:
    """Finds keys that are read like a span, or one kana differently."""

    readings: FormIndex

    @property
    def key_count(self) -> int:
        """The number of indexed readings."""
        return len(self.readings.key_ids)

    @classmethod
    def from_readings(cls, readings: Sequence[tuple[int, str]]) -> Self:
        """Index pairs of key ID and reading."""
        forms = sorted({(key_id, normalize_reading(reading)) for key_id, reading in readings})
        return cls(FormIndex.from_forms([pair for pair in forms if len(pair[1]) >= _MIN_FORM_LENGTH]))

    def find_hits(self, text: SearchText, keys: StringArray, odds: OddsModel) -> Iterator[Hits]:
        """Yield the spans of ``text`` that are read like ``keys``, including those that are equal to one."""
        if not (units := _read_units(text, requires_kana=odds.is_minor)):
            return
        rows, starts, ends, readings, words = zip(*units, strict=True)
        forms = list(map(_normalize_unit, readings))
        sequence = UnitSequence(forms, *text.normalized.to_normalized_spans(*map(np.array, (rows, starts, ends))))
        is_boundary = np.array([*map(bool, words), True])
        is_hiragana = np.array([*("ぁ" <= reading[0] <= "ゖ" for reading in readings), False])
        edge_costs = np.where(is_hiragana, _SPLIT_HIRAGANA_COST, _SPLIT_WORD_COST) * ~is_boundary
        word_counts = np.append(0, is_boundary.cumsum())
        kanji_counts = np.cumsum([0, *(bool(KANJI.search(word)) for word in words)])
        min_length = (odds.compute_min_information(_SCRIPT_COST) - COLLOCATION_COST) / _INFORMATION_PER_KANA
        sums = None
        for firsts, stops, form_ids, edit_costs in self._find_candidates(text, sequence, min_length):
            if sums is None:  # only now, since it loads word frequencies
                sums = sequence.record_information(text, JAPANESE, _compute_information(forms, words, is_boundary))
            key_ids = self.readings.key_ids[form_ids]
            key_strings = keys.get_strings(key_ids)
            key_has_kanji = np.array([bool(KANJI.search(key)) for key in key_strings])
            is_homophone = key_has_kanji & (kanji_counts[stops] > kanji_counts[firsts])
            split_costs = edge_costs[firsts] + edge_costs[stops]
            # The same reading in another script is the same word or phrase, however common it is.
            is_one_word = (word_counts[stops] - word_counts[firsts] == 1) & (split_costs == 0)
            is_same_word = is_one_word & ~is_homophone & (edit_costs == 0)
            floors = np.where(is_same_word, _INFORMATION_PER_KANA, _MIN_INFORMATION_PER_KANA)
            floors *= self.readings.forms.get_ranges(form_ids)[1]
            costs = np.where(is_homophone, _HOMOPHONE_COST, _SCRIPT_COST) + edit_costs + split_costs
            ratios = np.maximum(sums[stops] - sums[firsts] + COLLOCATION_COST, floors) - costs
            spans = sequence.starts[firsts], sequence.ends[stops - 1]
            hits = Hits(*spans, key_ids, ratios, costs, edit_costs == _EDIT_COST)
            is_renumbered = list(map(have_different_numbers, text.get_spellings(*spans), key_strings, strict=True))
            yield hits.take((edit_costs == 0) | ~np.array(is_renumbered))

    def _find_candidates(
        self, text: SearchText, sequence: UnitSequence, min_length: float
    ) -> Iterator[tuple[IndexArray, IndexArray, IndexArray, FloatArray]]:
        """Yield the first unit, the stop unit, the form ID and the edit cost of readings of at least ``min_length``."""
        max_count = int(self.readings.length_counts.nonzero()[0][-1]) + 1
        for firsts, counts in text.iter_spans(text.source_clauses[sequence.starts], max_count):
            ranges = sequence.get_ranges(firsts, counts)
            spans, form_ids = self.readings.find_pairs(sequence.hasher, *ranges, 1, text.bucket_limit)
            is_long_enough = self.readings.forms.get_ranges(form_ids)[1] >= min_length
            spans, form_ids = spans[is_long_enough], form_ids[is_long_enough]
            firsts, counts = firsts[spans], counts[spans]
            heard, said = sequence.join_forms(firsts, counts), self.readings.forms.get_strings(form_ids)
            costs = np.array(list(map(_compute_edit_cost, heard, said, strict=True)))
            if len(kept := np.isfinite(costs).nonzero()[0]):
                yield firsts[kept], firsts[kept] + counts[kept], form_ids[kept], costs[kept]


def _compute_edit_cost(heard: str, said: str) -> float:
    if heard == said:
        return 0
    if len(said) < _MIN_EDIT_LENGTH or OSA.distance(heard, said, score_cutoff=1) > 1:
        return np.inf
    heard, said = (_VOICING_MARK.sub("", unicodedata.normalize("NFD", reading)) for reading in (heard, said))
    return _VOICING_COST if heard == said else _EDIT_COST


def _read_units(text: SearchText, *, requires_kana: bool) -> list[tuple[int, int, int, str, str]]:
    """Return the row, original span and reading of each mora or indivisible word, and the word that it starts, if any.

    MeCab reads the original text, since normalization converts kanji to simplified Chinese.
    """
    units: list[tuple[int, int, int, str, str]] = []
    texts, is_read = text.normalized.texts, text.is_japanese
    if not requires_kana:
        is_read = is_read | np.array([KANJI.search(row) and is_japanese_charset(row) for row in texts], np.bool_)
    for row in is_read.nonzero()[0].tolist():
        for start, word, reading in read_words(texts[row]):
            for part in _MORA.findall(word) if reading == word and KANA.search(word) else (word,):
                end = start + len(part)
                if part[0] in _MODIFIERS and units and (units[-1][0], units[-1][2]) == (row, start):
                    units[-1] = (row, units[-1][1], end, units[-1][3] + part, units[-1][4])
                elif part[0].isalnum():
                    units.append((row, start, end, part if reading == word or not word else reading, word))
                start, word, reading = end, "", ""
    return units


def _compute_information(forms: Sequence[str], words: Sequence[str], is_boundary: NDArray[np.bool_]) -> FloatArray:
    """Spread the information of each word over its units."""
    word_ids: IndexArray = np.append(0, is_boundary[1:-1].cumsum())
    limits = _INFORMATION_PER_KANA * np.bincount(word_ids, list(map(len, forms)))
    information = compute_word_information([word for index, word in enumerate(words) if word or not index], limits)
    return ((np.minimum(information, limits + COLLOCATION_COST) - COLLOCATION_COST) / np.bincount(word_ids))[word_ids]
