"""The canonical spelling of numbers in match keys, which is in Chinese numerals.

A run of digits or a number word is never split by a match, so rewriting it loses no match. Converting the other way
would: 三十 is not a number in 张三十分高兴.
"""

import re
import unicodedata
from string import ascii_lowercase

HAN_DIGITS = "零一二三四五六七八九"
HAN_UNITS = "十百千万"
HAN_DIGIT_VARIANTS = {"〇": "零", "两": "二"}
_DIGIT = "[一二两三四五六七八九]"
_TENS = f"{_DIGIT}十{_DIGIT}?"
_HUNDREDS_REMAINDER = f"(?:{_TENS}|[零〇]{_DIGIT})"
# The numerals from 101 to 9999 that are not round. They are also read digit by digit, which is the canonical form.
COMPOUND_NUMERAL_PATTERN = (
    f"{_DIGIT}(?:百{_HUNDREDS_REMAINDER}|千(?:{_DIGIT}百{_HUNDREDS_REMAINDER}?|[零〇](?:{_TENS}|{_DIGIT})))"
)
_ROUND_UNITS = ("", "十", "百", "千", "万", "十万", "百万", "千万")  # indexed by the number of zeros
_ENGLISH_UNITS = "zero one two three four five six seven eight nine"
_ENGLISH_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_ENGLISH_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
# I, V, X and XI are more often words or letters.
_ROMAN_NUMERALS = {"ii": 2, "iii": 3, "iv": 4, "vi": 6, "vii": 7, "viii": 8, "ix": 9, "xii": 12, "xiii": 13}


def spell_digits(digits: str) -> str:
    """Spell ``digits`` by place value if the number is round or below 100, and otherwise digit by digit."""
    spelled = "".join(HAN_DIGITS[unicodedata.decimal(digit)] for digit in digits)
    first, remainder = spelled[0], spelled[1:].rstrip("零")
    if first == "零" or len(spelled) > (2 if remainder else len(_ROUND_UNITS)):
        return spelled
    return (first + _ROUND_UNITS[len(spelled) - 1] + remainder).replace("一十", "十")


def spell_compound_numeral(numeral: str) -> str:
    """Spell a match of ``COMPOUND_NUMERAL_PATTERN`` digit by digit: 一百零一 becomes 一零一."""
    value = digit = 0
    for character in numeral:
        if (number := int(unicodedata.numeric(HAN_DIGIT_VARIANTS.get(character, character)))) < len(HAN_DIGITS):
            digit = number
        else:
            value, digit = value + digit * number, 0
    return spell_digits(str(value + digit))


_ENGLISH_NUMERALS = {
    word: spell_digits(str(value))
    for words, values in ((f"{_ENGLISH_UNITS} {_ENGLISH_TEENS}", range(20)), (_ENGLISH_TENS, range(20, 100, 10)))
    for word, value in zip(words.split(), values, strict=True)
} | {"hundred": "百", "thousand": "千"}
NUMERALS_BY_WORD = _ENGLISH_NUMERALS | {word: spell_digits(str(value)) for word, value in _ROMAN_NUMERALS.items()}
_WORDS_BY_NUMERAL = {numeral: word for word, numeral in _ENGLISH_NUMERALS.items()}
_NUMERAL = re.compile("|".join(sorted(_WORDS_BY_NUMERAL, key=len, reverse=True)))
_ENGLISH_WORD_PAIR = re.compile(
    f"(?<![a-z])(?:(?:{_ENGLISH_TENS.replace(' ', '|')})[ -](?:{'|'.join(_ENGLISH_UNITS.split()[1:])})"
    f"|(?:{'|'.join(_ENGLISH_NUMERALS)})[ -](?:hundred|thousand)"
    f"|(?:hundred|thousand)[ -](?:{'|'.join(_ENGLISH_NUMERALS)}))(?![a-z])"
)
_MAX_WORD_LENGTH = max(map(len, _ENGLISH_NUMERALS))


def splits_english_number(text: str, position: int) -> bool:
    """Return whether ``text[position]`` separates two words of one number, as in ``twenty-one`` or ``two hundred``."""
    if text[position] not in " -":
        return False
    word_start = max(position - _MAX_WORD_LENGTH, 0)
    word_start += len(text[word_start:position].rstrip(ascii_lowercase))
    return word_start < position and _ENGLISH_WORD_PAIR.match(text, word_start) is not None


def restore_english_numerals(key: str) -> str:
    """Replace the numerals of a match ``key`` by English words: ``this一`` becomes ``this one``."""
    return " ".join(_NUMERAL.sub(lambda match: f" {_WORDS_BY_NUMERAL[match[0]]} ", key).split())
