"""Character-level equivalences: accented Latin letters, and regional forms of Han characters."""

import re
import unicodedata
from functools import cache

import opencc
import regex

# Unicode names cover the letters that have no decomposition, such as ø and ł.
_LATIN_LETTER_NAME = re.compile(r"LATIN (SMALL|CAPITAL) (?:LETTER|LIGATURE) (?:DOTLESS )?([A-Z]|AE|OE)(?: WITH .*)?")
_MARKS_AFTER_LATIN = regex.compile(r"(?<=\p{Latin})\p{Mn}+")
# OpenCC treats the gendered and honorific pronouns of Taiwan and Hong Kong as words, so it has no entries for them.
_PRONOUN_VARIANTS = str.maketrans("妳祢牠祂", "你你它他")

# NFKC would turn these into a space with a combining mark, or into letters.
SYMBOL_VARIANTS = str.maketrans("´˜™℠", "'~®®")

_load_converter = cache(opencc.OpenCC)


def strip_latin_accents(text: str) -> str:
    """Remove the diacritics of the Latin letters in ``text``. Other scripts keep their marks, so バ differs from パ."""
    return text if text.isascii() else "".join(map(_get_base_letter, _MARKS_AFTER_LATIN.sub("", text)))


def simplify_character(character: str) -> str:
    """Convert a traditional Chinese ``character`` to simplified, independently of its context."""
    if character.isascii():
        return character
    converter = _load_converter("t2s")
    return str(converter.convert(converter.convert(character)))  # twice, for chains such as 薴 → 苧 → 苎


def unify_regional_variant(character: str) -> str:
    """Convert the Taiwanese, Hong Kong, Japanese or traditional form of ``character`` to simplified Chinese."""
    if character.isascii():
        return character
    character = simplify_character(_load_converter("tw2t").convert(character.translate(_PRONOUN_VARIANTS)))
    # A Japanese form that is also a mainland character, such as 芸 for 藝, has a meaning of its own in Chinese.
    for config in ("hk2t", "jp2t"):
        if not character.encode("gb2312", "ignore"):
            character = simplify_character(_load_converter(config).convert(character))
    return character


def _get_base_letter(character: str) -> str:
    if match := _LATIN_LETTER_NAME.fullmatch(unicodedata.name(character, "")):
        return match[2].lower() if match[1] == "SMALL" else match[2]
    return character
