"""Verification of key matches against the text: word boundaries, and the punctuation that keys omit."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.candidates import NO_CANDIDATE, CandidateTable, Matches
from kbgate.linking.entries import Entry, EntryTable
from kbgate.linking.overlaps import get_non_boundary_mask
from kbgate.linking.search import Chunk
from kbgate.text.brackets import complete_pairs, is_balanced
from kbgate.text.code_points import IndexArray, encode_code_points
from kbgate.text.keys import KeyText
from kbgate.text.normalization import NormalizedTexts
from kbgate.text.numerals import HAN_DIGIT_VARIANTS, HAN_DIGITS, HAN_UNITS, splits_english_number

_SPACE = ord(" ")
# Two adjacent characters are one number if their ranks add up to at least that of a digit and a unit.
_DIGIT_RANK, _UNIT_RANK = 2, 3


class MatchVerifier:
    """Converts the chunks of one batch to valid matches in the normalized text, with candidate IDs."""

    def __init__(self, normalized: NormalizedTexts, entries: EntryTable, candidates: CandidateTable) -> None:
        self._normalized, self._key_text, self._entries, self._candidates = (
            normalized,
            normalized.key_text,
            entries,
            candidates,
        )
        self._in_word = get_non_boundary_mask(normalized)

    def verify_chunk(self, chunk: Chunk) -> Matches:
        """Return the valid matches of ``chunk``, ordered by end and then start."""
        if self._key_text is None:
            matches = self._verify_unchanged(chunk.key_matches)
        else:
            matches = self._verify_key_matches(chunk.key_matches, self._key_text)
        if len(chunk.literal_matches.starts):
            matches = matches.merge_overlay(self._verify_unchanged(chunk.literal_matches))
        return matches

    def _verify_unchanged(self, matches: Matches) -> Matches:
        starts, ends, entry_ids, weights = matches
        candidate_ids = self._entries.candidate_ids[entry_ids]
        is_invalid = self._in_word[starts] | self._in_word[ends]
        return self._drop_invalid(Matches(starts, ends, candidate_ids, weights), entry_ids, is_invalid)

    def _verify_key_matches(self, matches: Matches, key_text: KeyText) -> Matches:
        key_starts, key_ends, entry_ids, weights = matches
        starts, ends = key_text.starts.take(key_starts), key_text.ends.take(key_ends - 1)
        is_invalid = self._in_word.take(starts) | self._in_word.take(ends)
        candidate_ids = self._entries.candidate_ids.take(entry_ids)
        # Most matches neither contain nor touch a changed character, and need no further check.
        counts = key_text.is_changed.cumsum(dtype=np.int32)
        is_changed = counts.take(ends - 1) != counts.take(starts - 1)
        needs_check = ((is_changed | self._entries.has_affixes.take(entry_ids)) & ~is_invalid).nonzero()[0]
        is_extended = False
        if len(needs_check):
            key_spans = key_starts[needs_check], key_ends[needs_check]
            is_rejected = _splits_token(key_text, key_spans[0]) | _splits_token(key_text, key_spans[1])
            spans, breaks = (starts[needs_check], ends[needs_check]), key_text.is_break.nonzero()[0]
            has_break = breaks.searchsorted(spans[0]) != breaks.searchsorted(spans[1])
            is_rejected |= has_break & ~self._entries.is_respelled.take(entry_ids[needs_check])
            is_invalid[needs_check] = is_rejected
            is_affected = is_changed[needs_check] | key_text.is_changed[spans[0] - 1] | key_text.is_changed[spans[1]]
            # In "smile :) now", the first space is unchanged, since it separates two words of the key text.
            is_affected |= key_text.is_changed.take(spans[1] + 1, mode="clip")
            if len(indices := needs_check[is_affected & ~is_rejected]):
                resolved = self._resolve_spellings(starts[indices], ends[indices], entry_ids[indices])
                is_extended = bool((resolved[0] != starts[indices]).any() or (resolved[1] != ends[indices]).any())
                starts[indices], ends[indices], candidate_ids[indices] = resolved
        valid = self._drop_invalid(Matches(starts, ends, candidate_ids, weights), entry_ids, is_invalid)
        return valid.take((valid.ends << 32 | valid.starts).argsort(kind="stable")) if is_extended else valid

    def _resolve_spellings(self, starts: IndexArray, ends: IndexArray, entry_ids: IndexArray) -> IndexArray:
        """Return ``[3, n]``: each span with its name's outer punctuation, if the text has it, and its candidate ID."""
        text, entries, resolved = self._normalized.decode_joined(), self._entries.entries, list[int]()
        for start, end, entry_id in zip(starts.tolist(), ends.tolist(), entry_ids.tolist(), strict=True):
            if entries[entry_id].affixes:
                start, end = self._extend_span(text, start, end, entries[entry_id])
            candidate_id = self._entries.resolve_spelling(entry_id, text[start:end])
            is_variant = self._candidates.candidates[candidate_id].match == "variant"
            if is_variant and (splits_english_number(text, start - 1) or splits_english_number(text, end)):
                candidate_id = NO_CANDIDATE  # Room 20 is not in "room twenty one"
            resolved += start, end, candidate_id
        return np.array(resolved, np.int64).reshape(-1, 3).T

    def _extend_span(self, text: str, start: int, end: int, entry: Entry) -> tuple[int, int]:
        """Add to the span the outer punctuation of a name of ``entry``, or else the other half of a bracket pair."""
        for prefix, suffix in entry.affixes:
            if text.endswith(prefix, 0, start) and text.startswith(suffix, end):
                extended = start - len(prefix), end + len(suffix)
                spelling = text[extended[0] : extended[1]]
                is_inside_word = self._in_word[extended[0]] or self._in_word[extended[1]]
                if not is_inside_word and (spelling in entry.spellings or is_balanced(spelling)):
                    return extended
        return complete_pairs(text, start, end)

    def _drop_invalid(self, matches: Matches, entry_ids: IndexArray, is_invalid: NDArray[np.bool_]) -> Matches:
        if len(variants := self._candidates.match_ids[matches.ids].nonzero()[0]):
            # 远航2 is not in 远航二十. A name that is spelled like its key may split a numeral, as an exact match may.
            variants = variants[self._entries.is_respelled[entry_ids[variants]]]
            edges = np.array((matches.starts[variants], matches.ends[variants]))
            code_points, ranks = self._normalized.code_points, _build_numeral_ranks()
            rank_sums = ranks.take(code_points[edges - 1], mode="clip") + ranks.take(code_points[edges], mode="clip")
            is_invalid[variants] |= (rank_sums >= _DIGIT_RANK + _UNIT_RANK).any(0)
        valid = np.logical_and(matches.ids, ~is_invalid).nonzero()[0]  # NO_CANDIDATE is 0
        return matches if len(valid) == len(is_invalid) else matches.take(valid)


def _splits_token(key_text: KeyText, positions: IndexArray) -> NDArray[np.bool_]:
    """Mark the ``positions`` that are inside the replacement of one token, such as 十二 for 12."""
    is_same_token = key_text.starts[positions - 1] == key_text.starts[positions]
    return is_same_token & (key_text.code_points[positions - 1] != _SPACE) & (key_text.code_points[positions] != _SPACE)


@cache
def _build_numeral_ranks() -> NDArray[np.uint8]:
    ranks = np.zeros(0x10000, np.uint8)
    ranks[encode_code_points(HAN_DIGITS + "".join(HAN_DIGIT_VARIANTS) + "0123456789")] = _DIGIT_RANK
    ranks[encode_code_points(HAN_UNITS + "零〇")] = _UNIT_RANK
    return ranks
