"""The log-likelihood ratio of a Chinese span, given that a key was said, under their best alignment."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.fuzzy.spans import FloatArray
from kbgate.text.code_points import IndexArray, encode_code_points, expand_ranges
from kbgate.text.numerals import HAN_DIGITS, HAN_UNITS
from kbgate.text.phonetics.pinyin import MAX_READINGS, TABLE_SIZE, TONE_COST, PinyinTable

_BATCH_SIZE = 20_000
_CHARACTER_RARITY_WEIGHT = 0.6  # a rare character that is the same in both is more evidence than its sound
_TYPICAL_RARITY_TERM = 1.5
_SAME_TONE_BONUS = 0.5
_TONE_RATIOS = np.array((_SAME_TONE_BONUS - TONE_COST, _SAME_TONE_BONUS), np.float32)
_NEAR_SOUND_RATIO = 2.0  # above this, a rarer reading can gain little
_GAP_COST = 4.0
_DIFFERENT_LETTER_RATIO, _SAME_LETTER_RATIO = -4.0, 1.5  # for characters with no reading
_DIFFERENT_NUMBER_RATIO = -50.0  # 第一季 is never 第七季
_IS_NUMERAL = np.zeros(TABLE_SIZE, np.bool_)
_IS_NUMERAL[encode_code_points(HAN_DIGITS + HAN_UNITS + "0123456789")] = True


class Slices(NamedTuple):
    """Slices of ``characters``."""

    characters: NDArray[Any]
    starts: IndexArray
    lengths: IndexArray

    def take(self, indices: IndexArray | slice) -> Slices:
        """Return the slices at ``indices``."""
        return Slices(self.characters, self.starts[indices], self.lengths[indices])


class PinyinAligner:
    """Scores pairs of slices that differ in length by at most 1. ``use_rarity`` favors rare shared characters."""

    def __init__(self, pinyin: PinyinTable, *, use_rarity: bool) -> None:
        self._pinyin = pinyin
        syllables, frequencies = pinyin.syllables[0], pinyin.frequencies
        ratios = pinyin.log_ratios.diagonal()[syllables] + _SAME_TONE_BONUS
        rarities = np.log(np.bincount(syllables, frequencies)[syllables] / frequencies)  # among its homophones
        ratios = ratios + (_CHARACTER_RARITY_WEIGHT * rarities if use_rarity else np.float64(_TYPICAL_RARITY_TERM))
        self._identity_ratios = np.where(syllables > 0, ratios, _SAME_LETTER_RATIO)

    def score_identity(self, characters: NDArray[Any]) -> FloatArray:
        """Return the ratio of each of ``characters`` if it was recognized correctly."""
        return self._identity_ratios.take(characters, mode="clip")

    def score_pairs(self, said: Slices, heard: Slices, *, allow_edge_gaps: bool) -> FloatArray:
        """Return log P(heard | said) - log P(heard) for each pair, with at most one dropped or inserted character."""
        ratios = np.empty(len(said.starts))
        for offset in range(0, len(ratios), _BATCH_SIZE):
            batch = slice(offset, offset + _BATCH_SIZE)
            ratios[batch] = self._score_batch(said.take(batch), heard.take(batch), allow_edge_gaps)
        return ratios

    def _score_batch(self, said: Slices, heard: Slices, allow_edge_gaps: bool) -> FloatArray:
        differences, counts = said.lengths - heard.lengths, np.minimum(said.lengths, heard.lengths)
        offsets = counts.cumsum() - counts
        said_positions, heard_positions = expand_ranges(said.starts, counts), expand_ranges(heard.starts, counts)
        left_pairs = said.characters[said_positions], heard.characters[heard_positions]
        left_aligned = self._score_characters(*left_pairs)
        ratios = np.add.reduceat(left_aligned, offsets)
        ratios[abs(differences) > 1] = -np.inf  # a hash collision
        if not len(gapped := (abs(differences) == 1).nonzero()[0]):
            return ratios
        counts, cells = counts[gapped], expand_ranges(offsets[gapped], counts[gapped])
        is_dropped, ends = (differences[gapped] > 0).repeat(counts), counts.cumsum()
        right_pairs = (
            said.characters[said_positions[cells] + is_dropped],
            heard.characters[heard_positions[cells] + ~is_dropped],
        )
        # The gain from aligning this cell and the later ones at the right end, which puts the gap before it.
        sums = np.cumulative_sum(self._score_characters(*right_pairs) - left_aligned[cells], include_initial=True)
        gains = sums[ends].repeat(counts) - sums[:-1]
        gains += _score_skipped(np.where(is_dropped, left_pairs[0][cells], left_pairs[1][cells]))
        if not allow_edge_gaps:
            gains[ends - counts] = -np.inf
        best = np.maximum.reduceat(gains, ends - counts)
        if allow_edge_gaps:
            best = np.maximum(best, _score_skipped(np.where(is_dropped, *right_pairs)[ends - 1]))
        ratios[gapped] += best - _GAP_COST
        return ratios

    def _score_characters(self, said: NDArray[Any], heard: NDArray[Any]) -> FloatArray:
        """Return the ratio of each pair of characters, under their closest readings."""
        syllables, ratios, different = self._pinyin.syllables, self.score_identity(said), (said != heard).nonzero()[0]
        said, heard = (np.minimum(side[different].astype(np.intp), TABLE_SIZE - 1) for side in (said, heard))
        best = self._score_readings(0, said, 0, heard)
        is_far = best < _NEAR_SOUND_RATIO
        for rank in range(1, MAX_READINGS):
            for said_rank, heard_rank, characters in ((rank, 0, said), (0, rank, heard)):
                if len(pairs := (is_far & (syllables[rank].take(characters) > 0)).nonzero()[0]):
                    alternative = self._score_readings(said_rank, said[pairs], heard_rank, heard[pairs])
                    alternative += self._pinyin.reading_log_ratios[rank].take(characters[pairs])
                    best[pairs] = np.maximum(best[pairs], alternative)
        best[(syllables[0].take(said) == 0) | (syllables[0].take(heard) == 0)] = _DIFFERENT_LETTER_RATIO
        best[_IS_NUMERAL.take(said) & _IS_NUMERAL.take(heard)] = _DIFFERENT_NUMBER_RATIO
        ratios[different] = best
        return ratios

    def _score_readings(self, said_rank: int, said: IndexArray, heard_rank: int, heard: IndexArray) -> FloatArray:
        syllables, tones, log_ratios = self._pinyin.syllables, self._pinyin.tones, self._pinyin.log_ratios
        cells = syllables[said_rank].take(said) * np.intp(len(log_ratios)) + syllables[heard_rank].take(heard)
        is_same_tone = tones[said_rank].take(said) == tones[heard_rank].take(heard)
        return log_ratios.take(cells) + _TONE_RATIOS.take(is_same_tone.view(np.uint8))


def _score_skipped(characters: NDArray[Any]) -> FloatArray:
    """Forbid a gap at a numeral, since 远航 is not 远航2."""
    return _DIFFERENT_NUMBER_RATIO * _IS_NUMERAL.take(characters, mode="clip")


@lru_cache(maxsize=4)
def get_aligners(pinyin: PinyinTable) -> tuple[PinyinAligner, PinyinAligner]:
    """Return the aligners with and without rarity, which the indexes of all requests share."""
    return PinyinAligner(pinyin, use_rarity=True), PinyinAligner(pinyin, use_rarity=False)
