"""The frequency of a name as an ordinary word, in tenths of a Zipf value (log10 of uses per billion words).

今天 has 54. Anything used less than about once per million words has 0.
"""

import importlib.util
import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from kbgate.text.normalization import normalize_names
from kbgate.text.numerals import HAN_DIGITS, HAN_UNITS, restore_english_numerals

_MIN_ZIPF = 30
_MAX_ZIPF = 90  # a relative frequency of 1
_COLLOCATION_BONUS = 10  # the words of a phrase co-occur more often than independent words would
_ENGLISH_KEY = re.compile(f"[{HAN_DIGITS}{HAN_UNITS}]*+[\0-\x7f][\0-\x7f{HAN_DIGITS}{HAN_UNITS}]*+")
_JIEBA_TOTAL_COUNT = 60_101_967  # the sum of the counts in jieba's dictionary
_JIEBA_FREQUENT_ENTRY = re.compile(rb"\n([^ ]+) ([6-9]\d|\d{3,}) ")  # a count of 60 corresponds to _MIN_ZIPF


def get_zipf_frequencies(keys: Sequence[str]) -> list[int]:
    """Return the frequency of each of ``keys``. Each language's word list is loaded on first use."""
    keys = normalize_names(keys)  # a KB's keys may preserve case and script, which the word lists do not
    is_english = list(map(_ENGLISH_KEY.fullmatch, keys))
    cjk_table = {} if all(is_english) else _load_cjk_table()
    return [
        _estimate_english_frequency(key) if english else cjk_table.get(key, 0)
        for key, english in zip(keys, is_english, strict=True)
    ]


def _estimate_english_frequency(key: str) -> int:
    if not key.isascii():
        key = restore_english_numerals(key)
    table = _load_wordfreq_table("en")
    if " " not in key:
        return table.get(key, 0)
    words = key.split()
    frequency = sum(table.get(word, 0) for word in words) - (_MAX_ZIPF - _COLLOCATION_BONUS) * (len(words) - 1)
    return frequency if frequency >= _MIN_ZIPF else 0


@cache
def _load_cjk_table() -> Mapping[str, int]:
    # Importing jieba is slower than parsing its dictionary, and would involve its cache file.
    spec = importlib.util.find_spec("jieba")
    assert spec is not None and spec.origin is not None
    entries = _JIEBA_FREQUENT_ENTRY.findall(Path(spec.origin).with_name("dict.txt").read_bytes())
    chinese_table = _build_zipf_table({word.decode(): int(count) / _JIEBA_TOTAL_COUNT for word, count in entries})
    return {**_load_wordfreq_table("ja"), **chinese_table}


@cache
def _load_wordfreq_table(language: str) -> Mapping[str, int]:
    import wordfreq  # slow to import, and not needed to link stored names

    return _build_zipf_table(wordfreq.get_frequency_dict(language, "small"))


def _build_zipf_table(frequencies: Mapping[str, float]) -> dict[str, int]:
    zipf_values = {frequency: round(10 * math.log10(frequency)) + _MAX_ZIPF for frequency in set(frequencies.values())}
    # Ascending, so that the more frequent of two spellings with the same key overwrites the other.
    words = sorted(frequencies, key=frequencies.__getitem__)
    return dict(zip(normalize_names(words), (zipf_values[frequencies[word]] for word in words), strict=True))
