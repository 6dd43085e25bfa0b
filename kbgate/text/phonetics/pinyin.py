"""Mandarin readings of characters, and a model of which syllables a speech recognizer confuses.

The model is P(heard | said) ∝ P(heard) ** 0.56 * exp(-cost), where the cost sums one term for each articulatory
feature that differs. The constants are maximum-likelihood estimates on real recognizer errors, rounded.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kbgate.text.normalization import normalize_text

TABLE_SIZE = 0xA001  # covers the unified ideographs; the last column stands for every higher code point
MAX_READINGS = 3
_FIRST_HAN = 0x3400
TONE_COST = 0.8
_DIGIT_CHARACTERS = dict(zip("0123456789", "零一二三四五六七八九", strict=True))
_MIN_FREQUENCY = 1e-7
_MIN_SYLLABLE_FREQUENCY = 1e-4
_FREQUENCY_EXPONENT = 0.56
_RARE_READING_RATIO = 0.05  # the least probability of a listed reading: names use rare ones, such as 单 shàn

# Pairs of initials within one group have that group's cost. The lowest cost applies.
_INITIAL_COSTS = (
    (1.3, ("z zh", "c ch", "s sh", "n l", "l r")),
    (2.8, ("b p f", "b m", "m n", "d t", "d l", "g k h", "f h", "j q x", "z c s zh ch sh")),
    (3.0, ("b d g", "p t k", "d z zh j", "t c ch q", "s sh x")),
)
_OTHER_INITIAL_COST = 4.7
_NASAL_CODA_COST = 1.0  # -n and -ng
_CODA_COST, _MEDIAL_COST, _NUCLEUS_COST = 2.5, 2.6, 2.1
_MAX_COST = 6.2  # recognizers also make errors that are unrelated to the sound
# Finals whose spelling omits or changes the nucleus.
_PHONEMIC_FINALS = {"in": "ien", "ing": "ieng", "vn": "ven", "ong": "ueng", "iong": "veng", "ao": "au", "iao": "iau"}
_FINAL = re.compile(r"([iuv]?)([aeê]?)(.*)")
_INITIAL_CLASSES = ("z c s zh ch sh", "j q x", "n l r", "b p", "d t", "g k h")


@dataclass(frozen=True, eq=False)
class PinyinTable:
    """Readings by code point, most frequent first. Syllable 0 means that there is no such reading."""

    syllables: NDArray[np.int16]  # [MAX_READINGS, TABLE_SIZE], without tones
    tones: NDArray[np.int8]  # [MAX_READINGS, TABLE_SIZE]
    reading_log_ratios: NDArray[np.float16]  # [MAX_READINGS, TABLE_SIZE], relative to the first reading
    frequencies: NDArray[np.float32]  # [TABLE_SIZE], of characters in running text
    log_ratios: NDArray[np.float32]  # [said syllable, heard syllable]: log P(heard | said) - log P(heard)
    sound_classes: NDArray[np.int16]  # by syllable; the most easily confused syllables share a class
    bigrams: NDArray[np.uint32]  # sorted pairs of code points, 16 bits each, that occur inside words
    bigram_cohesions: NDArray[np.float16]  # log(1 + P(pair inside a word) / P(first) / P(second))

    def get_cohesions(self, code_points: NDArray[np.uint32]) -> NDArray[np.float64]:
        """Return how strongly each of ``code_points`` forms a common word with the next one."""
        clipped = code_points.clip(max=TABLE_SIZE - 1)
        pairs = clipped << 16 | np.append(clipped[1:], np.uint32(0))
        indices = self.bigrams[:-1].searchsorted(pairs)
        return np.where(self.bigrams[indices] == pairs, self.bigram_cohesions[indices], 0).astype(np.float64)


@cache
def build_pinyin_table() -> PinyinTable:
    """Build the table from pypinyin's dictionaries and wordfreq's Chinese frequencies, in about a second."""
    import wordfreq  # both are slow to import
    from pypinyin.contrib.tone_convert import to_finals, to_initials, to_tone3

    word_frequencies = wordfreq.get_frequency_dict("zh", "small")
    frequencies_by_character = _count_readings(word_frequencies)
    parsed = {
        reading: (to_initials(reading), to_finals(reading), int(to_tone3(reading, neutral_tone_with_five=True)[-1]))
        for reading in {reading for counts in frequencies_by_character.values() for reading in counts}
    }
    parts = [("", "?"), *sorted({(initial, final) for initial, final, _ in parsed.values()})]
    syllable_ids = {part: index for index, part in enumerate(parts)}
    cells, frequencies = [], np.full(TABLE_SIZE, _MIN_FREQUENCY, np.float32)
    for code_point, counts in frequencies_by_character.items():
        frequencies[code_point] = max(sum(counts.values()), _MIN_FREQUENCY)
        readings: dict[int, tuple[int, float]] = {}
        ranked = sorted(counts, key=counts.__getitem__, reverse=True)
        for reading in ranked:
            ratio = (counts[reading] + _MIN_FREQUENCY) / (counts[ranked[0]] + _MIN_FREQUENCY)
            readings.setdefault(syllable_ids[parsed[reading][:2]], (parsed[reading][2], ratio))
        cells += [(rank, code_point, syllable, *rest) for rank, (syllable, rest) in enumerate(readings.items())]
    columns = np.array([cell for cell in cells if cell[0] < MAX_READINGS]).T
    values = np.zeros((3, MAX_READINGS, TABLE_SIZE))
    values[:, columns[0].astype(int), columns[1].astype(int)] = columns[2:]
    syllables, tones = values[0].astype(np.int16), values[1].astype(np.int8)
    reading_log_ratios = np.log(values[2].clip(_RARE_READING_RATIO)).astype(np.float16)
    bigram_columns = _compute_cohesions(word_frequencies, frequencies)
    frequencies /= frequencies.sum()

    syllable_frequencies = np.bincount(syllables[0], frequencies, len(parts)).clip(_MIN_SYLLABLE_FREQUENCY)
    weights = np.exp(-_compute_syllable_costs(parts)) * syllable_frequencies**_FREQUENCY_EXPONENT
    log_ratios = np.log(weights / weights.sum(1, keepdims=True) / syllable_frequencies).astype(np.float32)
    sound_classes = _assign_sound_classes(parts)
    return PinyinTable(syllables, tones, reading_log_ratios, frequencies, log_ratios, sound_classes, *bigram_columns)


def _compute_cohesions(
    word_frequencies: Mapping[str, float], frequencies: NDArray[np.float32]
) -> tuple[NDArray[np.uint32], NDArray[np.float16]]:
    """Return the bigrams of the words and their cohesions, given the ``frequencies`` of characters per word."""
    counts: dict[int, float] = defaultdict(float)
    for word, frequency in word_frequencies.items():
        for first, second in pairwise(map(ord, word)):
            if _FIRST_HAN <= first < TABLE_SIZE and _FIRST_HAN <= second < TABLE_SIZE:
                counts[first << 16 | second] += frequency
    bigrams = np.array(sorted(counts), np.uint32)
    expected = frequencies[bigrams >> 16] * frequencies[bigrams & 0xFFFF] / frequencies.sum()
    return bigrams, np.log1p([counts[bigram] for bigram in bigrams.tolist()] / expected).astype(np.float16)


def _count_readings(word_frequencies: Mapping[str, float]) -> dict[int, dict[str, float]]:
    """Return the frequency of each reading of each code point. Readings that no word uses have a frequency of 0."""
    from pypinyin.constants import PHRASES_DICT, PINYIN_DICT

    # pypinyin lists obsolete readings too, so those after the second are kept only if a word uses them.
    listed = {code: readings.split(",")[:2] for code, readings in PINYIN_DICT.items() if code < TABLE_SIZE - 1}
    counts: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for word, frequency in word_frequencies.items():
        phrase = PHRASES_DICT.get(word)
        for index, code_point in enumerate(map(ord, word)):
            if code_point in listed:
                counts[code_point][phrase[index][0] if phrase else listed[code_point][0]] += frequency
    result = {code: dict.fromkeys(readings, 0.0) | counts.get(code, {}) for code, readings in listed.items()}
    return result | {ord(digit): result[ord(character)] for digit, character in _DIGIT_CHARACTERS.items()}


def _compute_syllable_costs(parts: Sequence[tuple[str, str]]) -> NDArray[np.float64]:
    """Return the symmetric matrix of substitution costs for ``parts``, the initial and final of each syllable."""
    initials = np.array([initial for initial, _ in parts])
    costs = np.where(initials[:, None] != initials, _OTHER_INITIAL_COST, 0)
    for cost, groups in _INITIAL_COSTS:
        for group in groups:
            members = np.ix_(*[np.isin(initials, group.split())] * 2)
            costs[members] = costs[members].clip(max=cost)
    medials, nuclei, codas = np.array([_split_final(final) for _, final in parts]).T
    is_nasal = np.isin(codas, ("n", "ng"))
    costs += _MEDIAL_COST * (medials[:, None] != medials) + _NUCLEUS_COST * (nuclei[:, None] != nuclei)
    costs += np.where(is_nasal[:, None] & is_nasal, _NASAL_CODA_COST, _CODA_COST) * (codas[:, None] != codas)
    costs[0] = costs[:, 0] = _MAX_COST
    return costs.clip(max=_MAX_COST)


def _split_final(final: str) -> tuple[str, ...]:
    """Return the medial, nucleus and coda of ``final``. The vowels o and e are one phoneme."""
    match = _FINAL.fullmatch(_PHONEMIC_FINALS.get(final, final).replace("o", "e"))
    assert match is not None
    return match.groups()


def _assign_sound_classes(parts: Sequence[tuple[str, str]]) -> NDArray[np.int16]:
    initial_classes = {initial: group for group in _INITIAL_CLASSES for initial in group.split()}
    names = [
        f"{initial_classes.get(initial, initial)}:{'-'.join(_split_final(final))}".replace("ng", "n").replace("v", "i")
        for initial, final in parts
    ]
    return np.unique(names, return_inverse=True)[1].astype(np.int16)


def sample_confusable_character(character: str, random: np.random.Generator) -> str:
    """Return another character that a recognizer may write for ``character``, or itself if it has no reading."""
    table, code_point = build_pinyin_table(), min(ord(character), TABLE_SIZE - 1)
    if not table.syllables[0, code_point]:
        return character
    code_points, cumulative = _get_confusions(int(table.syllables[0, code_point]), int(table.tones[0, code_point]))
    while True:
        heard = chr(code_points[cumulative.searchsorted(random.random() * float(cumulative[-1]))])
        if normalize_text(heard) != normalize_text(character):
            return heard


@cache
def _get_confusions(syllable: int, tone: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return the characters in common use, and their cumulative weights as substitutes for one reading."""
    table, code_points = build_pinyin_table(), _get_common_code_points()
    log_ratios = table.log_ratios[syllable, table.syllables[0, code_points]]
    weights = table.frequencies[code_points] * np.exp(log_ratios - TONE_COST * (table.tones[0, code_points] != tone))
    return code_points, weights.cumsum().astype(np.float32)


@cache
def _get_common_code_points() -> NDArray[np.int64]:
    code_points = np.flatnonzero(build_pinyin_table().frequencies > 10 * _MIN_FREQUENCY)
    return code_points[code_points >= _FIRST_HAN]
