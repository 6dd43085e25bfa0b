"""The key text: normalized text reduced to what a speaker says, in which the match keys of names are searched.

Punctuation and spaces are dropped, except for one space between two words or two numbers. Numbers get one spelling,
and spoken symbols become words. No rule reads past the adjacent words, so a name has the same key in any sentence.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from kbgate.text import numerals
from kbgate.text.code_points import (
    CodePoints,
    IndexArray,
    decode_code_points,
    encode_code_points,
    expand_ranges,
    splice_spans,
)

SPOKEN_SYMBOLS = {"+": "plus", "&": "and", "@": "at", "%": "percent", "#": "sharp", "♯": "sharp"}
APOSTROPHES = "'‘’‛`′ʻʼʹ"
MIDDLE_DOTS = "·・‧•∙⋅"
# Character sets for the regex module, version 1. Currency and mathematical symbols are part of a key.
SEPARATOR_SET = rf"[\s\p{{P}}\p{{So}}\p{{Sk}}~∼|<>−{APOSTROPHES}{MIDDLE_DOTS}--[&@%°○\ufffd]]"
JOINER_SET = rf"[\p{{Pd}}−_:/{APOSTROPHES}]"
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Bopomofo", "Thai", "Lao", "Khmer", "Myanmar")

# Character classes. The order allows range tests: those from _INNER_MARK up are separators.
_UNCOMPUTED, _OTHER, _DIGIT_VARIANT, _HIGH_UNIT, _DIGIT, _LETTER, _SYMBOL, _INNER_MARK, _JOINER, _BREAK = range(10)
_CLASS_PATTERNS = {
    _DIGIT_VARIANT: f"[{''.join(numerals.HAN_DIGIT_VARIANTS)}]",
    _HIGH_UNIT: "[百千]",  # the second character of a compound numeral
    _DIGIT: r"\p{Nd}",
    _SYMBOL: "[+&@%]",
    _INNER_MARK: f"[.#♯{APOSTROPHES}]",
    _JOINER: rf"[ \n{JOINER_SET}{MIDDLE_DOTS}]",
    _BREAK: SEPARATOR_SET,
    _LETTER: rf"[\p{{L}}\p{{M}}--[{''.join(rf'\p{{{script}}}' for script in _UNSPACED_SCRIPTS)}\u3000-\u30ff]]",
}
_CLASSIFIER = regex.compile("|".join(f"({pattern})" for pattern in _CLASS_PATTERNS.values()), regex.VERSION1)

_ALPHABETIC = "[a-zA-Z\u00c0-\u02af\u0370-\u052f\u1e00-\u1fff]"  # Latin, Greek and Cyrillic
_NUMBER_WORD = f"(?<!{_ALPHABETIC})(?:{'|'.join(numerals.NUMERALS_BY_WORD)})(?!{_ALPHABETIC})"
_INNER_APOSTROPHE = f"(?<={_ALPHABETIC})[{APOSTROPHES}](?={_ALPHABETIC})"
_INITIALISM_PERIOD = rf"(?<={_ALPHABETIC})(?<!{_ALPHABETIC}.)\.(?={_ALPHABETIC}(?!{_ALPHABETIC}))"
_TOKEN_RULES: dict[str, Callable[[str], str]] = {
    # 10,000 is one number, but 110,119 may be a list.
    r"[1-9]\d{0,2}(?:,000)+(?!\d)|\d+": lambda digits: numerals.spell_digits(digits.replace(",", "")),
    _NUMBER_WORD: numerals.NUMERALS_BY_WORD.__getitem__,
    numerals.COMPOUND_NUMERAL_PATTERN: numerals.spell_compound_numeral,
    f"[{''.join(numerals.HAN_DIGIT_VARIANTS)}]": numerals.HAN_DIGIT_VARIANTS.__getitem__,
    f"[+&@%]|(?<={_ALPHABETIC})[#♯]": SPOKEN_SYMBOLS.__getitem__,
    f"{_INNER_APOSTROPHE}|{_INITIALISM_PERIOD}": lambda _mark: "",
}
_TOKEN = re.compile("|".join(f"({pattern})" for pattern in _TOKEN_RULES))
_TOKEN_SPELLERS = tuple(_TOKEN_RULES.values())
_MAX_CACHED_TOKEN_LENGTH = 32  # a run of digits may be as long as its text
_NUMBER_PUNCTUATION = [ord(mark) for mark in ".:/"]  # kept between digits, so that 1.10, 1:10 and 110 differ

_MAY_START_TOKEN = np.ones((_BREAK + 1, _BREAK + 1), np.bool_)  # by the class of the previous character, and its own
_MAY_START_TOKEN[_DIGIT, _DIGIT] = _MAY_START_TOKEN[_LETTER, _LETTER] = False
_MAY_START_TOKEN[:, _INNER_MARK] = np.arange(_BREAK + 1) == _LETTER


def _hash_words(code_points: CodePoints, starts: IndexArray, ends: IndexArray) -> IndexArray:
    return (
        code_points[starts] << 10 ^ code_points[starts + 1] << 5 ^ code_points[ends - 1] ^ (ends - starts) << 13
    ) & 0xFFFF


_IS_NUMBER_WORD_HASH = np.zeros(0x10000, np.bool_)
for _word in numerals.NUMERALS_BY_WORD:
    _IS_NUMBER_WORD_HASH[_hash_words(encode_code_points(_word), np.array([0]), np.array([len(_word)]))] = True


class KeyText(NamedTuple):
    """The key form of some source code points."""

    code_points: CodePoints
    starts: IndexArray  # the source span of each code point
    ends: IndexArray
    is_changed: NDArray[np.bool_]  # indexed by source position: dropped or replaced
    is_break: NDArray[np.bool_]  # indexed by source position: punctuation that never joins the parts of a name
    number_marks: IndexArray = np.empty(0, np.int64)  # the source positions of the punctuation inside numbers


def build_key_text(code_points: CodePoints, kept_marks: str = "") -> KeyText | None:
    """Return the key form of normalized ``code_points``, which start and end with NUL, or None if it is identical.

    The punctuation in ``kept_marks`` is not dropped.
    """
    classes = _classify_characters(code_points, kept_marks)
    if classes.item(classes.argmax()) == _OTHER:
        return None
    positions = (classes - np.uint8(_DIGIT_VARIANT) <= _INNER_MARK - _DIGIT_VARIANT).nonzero()[0]
    if not len(positions):  # no word or number, as in most Chinese and Japanese texts: every separator is dropped
        starts = (is_kept := classes == _OTHER).nonzero()[0]
        return KeyText(code_points[starts], starts, starts + 1, ~is_kept, classes == _BREAK)
    token_starts, token_ends, replacements = _find_tokens(code_points, classes, positions)
    in_token = expand_ranges(token_starts, token_ends - token_starts) if replacements else token_starts
    is_changed = classes >= _INNER_MARK
    is_changed[in_token] = False
    gap_starts, gap_marks = _find_kept_gaps(code_points, classes, is_changed)
    is_changed[in_token] = True
    is_kept, output = ~is_changed, code_points
    if len(gap_starts):
        output = code_points.copy()
        output[gap_starts], is_kept[gap_starts] = gap_marks, True
        is_changed[gap_starts] = code_points[gap_starts] != gap_marks
    spliced = splice_spans(output, is_kept, token_starts, token_ends, replacements)
    return KeyText(*spliced, is_changed, classes == _BREAK, gap_starts[gap_marks != ord(" ")])


@cache
def _get_class_table(kept_marks: str) -> NDArray[np.uint8]:
    """Return the class of each code point. ``_classify_characters`` fills the table lazily."""
    table = np.zeros(0x110000, np.uint8)
    table[encode_code_points(kept_marks)] = _OTHER
    return table


def _classify_characters(code_points: CodePoints, kept_marks: str) -> NDArray[np.uint8]:
    table = _get_class_table(kept_marks)
    classes = table.take(code_points)
    if classes.item(classes.argmin()) != _UNCOMPUTED:
        return classes
    class_by_group = (_OTHER, *_CLASS_PATTERNS)
    for code_point in set(code_points[classes == _UNCOMPUTED].tolist()):
        match = _CLASSIFIER.match(chr(code_point))
        table[code_point] = class_by_group[(match and match.lastindex) or 0]
    return table.take(code_points)


def _find_tokens(
    code_points: CodePoints, classes: NDArray[np.uint8], positions: IndexArray
) -> tuple[IndexArray, IndexArray, list[str]]:
    """Return the spans to respell and their replacements. Set their ``classes`` to those of the replacements."""
    text, candidates = decode_code_points(code_points), _find_token_candidates(code_points, classes, positions)
    spans, replacements, symbols = list[int](), list[str](), dict[int, int]()
    end = 0
    for start in candidates:
        if start < end or not (match := _TOKEN.match(text, start)):
            continue
        token, end = match[0], match.end()
        if token in SPOKEN_SYMBOLS:
            symbols[start], classes[start] = len(replacements), _LETTER
        elif not token.isdecimal():
            classes[start:end] = _DIGIT if token[0].isdecimal() else _OTHER
        spans += start, end
        spell_token = _spell_token if len(token) <= _MAX_CACHED_TOKEN_LENGTH else _spell_token.__wrapped__
        replacements.append(spell_token(match.lastindex or 0, token))
    for position, index in symbols.items():
        has_left_word = classes[position - 1] == _LETTER and position - 1 not in symbols
        replacements[index] = replacements[index].join(
            (" " * int(has_left_word), " " * int(classes[position + 1] == _LETTER))
        )
    offsets = np.array(spans, np.int64)
    return offsets[::2], offsets[1::2], replacements


def _find_token_candidates(code_points: CodePoints, classes: NDArray[np.uint8], positions: IndexArray) -> list[int]:
    """Return the ``positions`` at which a token may start. A regular expression is too slow to try them all."""
    own, previous = classes[positions], classes[positions - 1]
    is_candidate = _MAY_START_TOKEN[previous, own]
    if len(words := (is_candidate & (own == _LETTER)).nonzero()[0]):
        word_ends = positions[(own == _LETTER) & (classes[positions + 1] != _LETTER)] + 1
        is_candidate[words] = _IS_NUMBER_WORD_HASH[_hash_words(code_points, positions[words], word_ends)]
    return (positions - (own == _HIGH_UNIT))[is_candidate].tolist()


@lru_cache(maxsize=4096)
def _spell_token(group: int, token: str) -> str:
    return _TOKEN_SPELLERS[group - 1](token)


def _find_kept_gaps(
    code_points: CodePoints, classes: NDArray[np.uint8], is_separator: NDArray[np.bool_]
) -> tuple[IndexArray, CodePoints]:
    """Return the start of each run of separators between two words or two numbers, and its replacement."""
    edges = (is_separator[1:] != is_separator[:-1]).nonzero()[0] + 1
    starts, ends = edges[::2], edges[1::2]
    left = classes[starts - 1]
    kept = ((left == classes[ends]) & (left >= _DIGIT)).nonzero()[0]
    starts, marks = starts[kept], np.full(len(kept), ord(" "), np.uint32)
    for index in ((left[kept] == _DIGIT) & (ends[kept] - starts == 1)).nonzero()[0].tolist():
        if (mark := code_points.item(starts[index])) in _NUMBER_PUNCTUATION:
            marks[index] = mark
    return starts, marks
