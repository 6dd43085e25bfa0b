"""The fuzzy index: keys with their priors, and a matcher for each language that they are in."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.fuzzy.chinese import MAX_KEY_LENGTH, ChineseMatcher
from kbgate.linking.fuzzy.english import EnglishMatcher, is_alphabetic_key
from kbgate.linking.fuzzy.forms import MAX_FORM_LENGTH
from kbgate.linking.fuzzy.japanese import JapaneseMatcher
from kbgate.linking.fuzzy.odds import OddsModel
from kbgate.linking.fuzzy.signatures import StringArray
from kbgate.linking.fuzzy.spans import LANGUAGES, FloatArray, Hits, SearchText
from kbgate.text.aliases import derive_aliases
from kbgate.text.phonetics.japanese import KANA, KANJI, is_japanese_charset, read_name
from kbgate.text.phonetics.pinyin import build_pinyin_table

# A key, its type and source, the name as spelled, its reading, and whether the key is of a derived alias of that name.
type Spelling = tuple[str, str, str, str, str | None, bool]

_LANGUAGE_SAMPLE_SIZE = 200
_MINOR_LANGUAGE_RATIO = 0.1
_MIN_JAPANESE_RATIO = 0.9


@dataclass(frozen=True)
class FuzzyIndex:
    """Keys in descending order of prior, so that a truncated bucket keeps the likeliest."""

    keys: StringArray
    log_type_sizes: NDArray[np.float16]  # by key: the log of the number of names of its smallest type
    chinese: ChineseMatcher | None = None
    english: EnglishMatcher | None = None
    japanese: JapaneseMatcher | None = None

    @classmethod
    def from_spellings(
        cls, spellings: Iterable[Spelling], type_counts: Mapping[str, int], other: FuzzyIndex | None = None
    ) -> Self:
        """Index ``spellings``. Sharing the pinyin table of ``other`` avoids loading pypinyin."""
        groups: dict[tuple[str, str], _NameGroup] = defaultdict(_NameGroup)
        for key, raw_type, source, name, reading, is_derived in spellings:
            group = groups[raw_type, source]
            group.keys.append(key)
            if name != key or reading:
                group.spellings[len(group.keys) - 1] = name, reading, is_derived
        key_ids: dict[str, int] = {}
        log_type_sizes: list[float] = []
        readings: list[tuple[int, str]] = []
        for (raw_type, _), group in sorted(groups.items(), key=lambda item: (type_counts.get(item[0][0], 0), item[0])):
            for key in group.keys:
                key_ids.setdefault(key, len(key_ids))
            log_type_size = math.log(max(type_counts.get(raw_type, 0), 1))
            log_type_sizes += [log_type_size] * (len(key_ids) - len(log_type_sizes))
            readings += [(key_ids[key], reading) for key, reading in group.iter_japanese_readings()]
        keys = StringArray.from_strings(list(key_ids))
        del groups, key_ids
        chinese_ids, alphabetic_keys = _split_by_script(keys)
        english, japanese = EnglishMatcher.from_keys(alphabetic_keys), JapaneseMatcher.from_readings(readings)
        pinyin = other.chinese.pinyin if other and other.chinese else None
        return cls(
            keys,
            np.array(log_type_sizes, np.float16),
            ChineseMatcher.from_keys(keys, chinese_ids, pinyin or build_pinyin_table()) if len(chinese_ids) else None,
            english if english.key_count else None,
            japanese if japanese.key_count else None,
        )

    def find_hits(self, text: SearchText, base: FuzzyIndex | None = None) -> Iterator[tuple[int, Hits, FloatArray]]:
        """Yield a language, hits, and their log odds of being the name. An overlay uses the priors of its ``base``."""
        matchers = self.chinese, self.english, self.japanese
        base_matchers = (base.chinese, base.english, base.japanese) if base else matchers
        for language, matcher, base_matcher in zip(LANGUAGES, matchers, base_matchers, strict=True):
            if matcher is None:
                continue
            key_count = (base_matcher or matcher).key_count
            is_minor = key_count < _MINOR_LANGUAGE_RATIO * len((base or self).log_type_sizes)
            model = OddsModel(language, key_count, is_slot=text.is_slot, is_minor=is_minor)
            for hits in matcher.find_hits(text, self.keys, model):
                log_odds = model.compute_log_odds(hits, self.log_type_sizes[hits.key_ids])
                kept = (log_odds > model.min_log_odds).nonzero()[0]
                yield language, hits.take(kept), log_odds[kept]


@dataclass
class _NameGroup:
    """The keys of one type in one source. ``spellings`` holds, by index, the names that differ from their key."""

    keys: list[str] = field(default_factory=list)
    spellings: dict[int, tuple[str, str | None, bool]] = field(default_factory=dict)

    def iter_japanese_readings(self) -> Iterator[tuple[str, str]]:
        """Yield pairs of key and reading. Names without kana have one only if the whole group looks Japanese."""
        indices = range(0, len(self.keys), len(self.keys) // _LANGUAGE_SAMPLE_SIZE + 1)
        sample = [name for index in indices if KANJI.search(name := self._get_spelling(index)[0])]
        is_japanese = sum(map(is_japanese_charset, sample)) >= _MIN_JAPANESE_RATIO * len(sample)
        yield from ((self.keys[index], reading) for index, (_, reading, _) in self.spellings.items() if reading)
        for index, key in enumerate(self.keys):
            if (KANA.search(key) or (is_japanese and KANJI.search(key))) and len(key) <= MAX_FORM_LENGTH:
                name, _, is_derived = self._get_spelling(index)
                for spelling in derive_aliases(name) if is_derived else (name,):
                    if KANA.search(spelling) or (KANJI.search(spelling) and is_japanese_charset(spelling)):
                        yield key, read_name(spelling)

    def _get_spelling(self, index: int) -> tuple[str, str | None, bool]:
        return self.spellings.get(index) or (self.keys[index], None, False)


def _split_by_script(keys: StringArray) -> tuple[NDArray[np.int64], Sequence[tuple[int, str]]]:
    """Return the IDs of the Chinese keys, and the ID and text of each alphabetic key."""
    starts, lengths = keys.get_ranges(np.arange(len(keys.offsets) - 1))

    def count_units(first: str, last: str) -> NDArray[np.uint32]:
        return np.add.reduceat((keys.units >= ord(first)) & (keys.units <= ord(last)), starts, dtype=np.uint32)

    ids = count_units("A", "\u052f").nonzero()[0]
    alphabetic = [pair for pair in zip(ids.tolist(), keys.get_strings(ids), strict=True) if is_alphabetic_key(pair[1])]
    is_chinese = (count_units("\u3400", "\u9fff") > 0) & (count_units("ぁ", "ヺ") == 0)
    is_chinese[[key_id for key_id, _ in alphabetic]] = False
    return (is_chinese & (lengths > 1) & (lengths <= MAX_KEY_LENGTH)).nonzero()[0], alphabetic
