"""Retrieval and word statistics for the matchers that compare strings: English and Japanese."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Self

import numpy as np

from kbgate.linking.fuzzy.signatures import (
    HashArray,
    RollingHash,
    SignatureTable,
    StringArray,
    compute_edit_signatures,
    compute_whole_signatures,
)
from kbgate.linking.fuzzy.spans import FloatArray, SearchText
from kbgate.text.code_points import IndexArray, expand_ranges
from kbgate.text.numerals import HAN_DIGITS, HAN_UNITS
from kbgate.text.word_frequency import get_zipf_frequencies

MAX_FORM_LENGTH = 64
NUMERALS = f"0-9{HAN_DIGITS}{HAN_UNITS}"
_NUMBER = re.compile(f"[{NUMERALS}]+")
_MAX_DELETION_LENGTH = 9
_MIN_EDIT_LENGTH = 4
_BUILD_BATCH_SIZE = 50_000
_UNKNOWN_WORD_INFORMATION = (16.0, 30.0)  # the bounds for a word that is rarer than one in a million


@dataclass(frozen=True)
class FormIndex:
    """*Forms* of keys, such as their letters or their readings, with the signatures to find near ones."""

    forms: StringArray
    key_ids: IndexArray  # indexed by form
    table: SignatureTable
    length_counts: IndexArray  # the number of forms of each length

    @classmethod
    def from_forms(cls, pairs: Sequence[tuple[int, str]]) -> Self:
        """Index ``pairs`` of key ID and form, except forms that are empty or longer than ``MAX_FORM_LENGTH``."""
        pairs = [pair for pair in pairs if 0 < len(pair[1].encode("utf-16-le")) <= 2 * MAX_FORM_LENGTH]
        forms = StringArray.from_strings([form for _, form in pairs])
        parts: list[HashArray] = []
        for ids in map(np.array, batched(range(len(pairs)), _BUILD_BATCH_SIZE)):
            starts, lengths = forms.get_ranges(ids)
            hasher, starts = RollingHash(forms.units[starts[0] : starts[-1] + lengths[-1]]), starts - starts[0]
            targets = lengths * (lengths >= _MIN_EDIT_LENGTH)
            edit = compute_edit_signatures(hasher, starts, lengths, targets, _MAX_DELETION_LENGTH)
            parts += compute_whole_signatures(hasher, starts, lengths).pack_entries(ids), edit.pack_entries(ids)
        length_counts = np.bincount(forms.get_ranges(np.arange(len(pairs)))[1], minlength=MAX_FORM_LENGTH + 2)
        key_ids = np.array([key_id for key_id, _ in pairs], np.int64)
        return cls(forms, key_ids, SignatureTable.from_entries(parts), length_counts)

    def find_pairs(
        self, hasher: RollingHash, starts: IndexArray, lengths: IndexArray, max_length_difference: int, limit: int
    ) -> tuple[IndexArray, IndexArray]:
        """Return the pairs of slice index and form ID that share a signature."""
        targets = lengths + np.arange(-max_length_difference, max_length_difference + 1)[:, None]
        is_queried = (targets >= _MIN_EDIT_LENGTH) & (self.length_counts.take(targets, mode="clip") > 0)
        queried = is_queried.nonzero()[1]
        edit = compute_edit_signatures(
            hasher, starts[queried], lengths[queried], targets[is_queried], _MAX_DELETION_LENGTH
        )
        whole = compute_whole_signatures(hasher, starts, lengths)
        return self.table.find_pairs(whole, edit._replace(indices=queried[edit.indices]), limit)


class UnitSequence:
    """The words or morae of a batch: their ``forms``, and their spans in the normalized text."""

    def __init__(self, forms: Sequence[str], starts: IndexArray, ends: IndexArray) -> None:
        self.starts, self.ends = starts, ends
        self._joined = "".join(forms)
        self._offsets = np.cumsum([0, *map(len, forms)])
        self.hasher = RollingHash(np.frombuffer(self._joined.encode("utf-32-le"), np.uint32))

    def get_ranges(self, firsts: IndexArray, counts: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Return the start and length, for ``hasher``, of ``counts`` units from each of ``firsts``."""
        return self._offsets[firsts], self._offsets[firsts + counts] - self._offsets[firsts]

    def join_forms(self, firsts: IndexArray, counts: IndexArray) -> list[str]:
        """Return the form of ``counts`` units from each of ``firsts``."""
        bounds = zip(self._offsets[firsts].tolist(), self._offsets[firsts + counts].tolist(), strict=True)
        return [self._joined[start:end] for start, end in bounds]

    def record_information(self, text: SearchText, language: int, information: FloatArray) -> FloatArray:
        """Store each unit's ``information`` in ``text``. Return the cumulative sums, starting with 0."""
        lengths = (self.ends - self.starts).clip(1)
        text.information[language, expand_ranges(self.starts, lengths)] = (information / lengths).repeat(lengths)
        return np.append(0, information.cumsum())


def have_different_numbers(span: str, key: str) -> bool:
    """Return True if both have numbers and those differ, which makes ``span`` another title and not a typo."""
    span_numbers, key_numbers = _NUMBER.findall(span), _NUMBER.findall(key)
    return bool(span_numbers and key_numbers) and span_numbers != key_numbers


def compute_word_information(words: Sequence[str], spelling_information: FloatArray) -> FloatArray:
    """Return -log P of each of ``words`` in running text. A rare word is as unlikely as its spelling."""
    distinct = list(set(words))
    zipf_by_word = dict(zip(distinct, get_zipf_frequencies(distinct), strict=True))
    zipf_values = np.array([zipf_by_word[word] for word in words]) / 10
    return np.where(
        zipf_values, (9 - zipf_values) * math.log(10), spelling_information.clip(*_UNKNOWN_WORD_INFORMATION)
    )
