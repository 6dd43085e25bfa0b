"""Language detection by Unicode script."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import regex

from kbgate.errors import KbgateError

_SCRIPT_PATTERNS = {"kana": regex.compile(r"[\p{Hiragana}\p{Katakana}]")} | {
    name: regex.compile(rf"\p{{{name}}}")
    for name in ("hangul", "han", "cyrillic", "arabic", "thai", "devanagari", "latin")
}
_SCRIPTS_BY_LANGUAGE = {
    "ja": ("kana", "han"),
    "zh": ("han",),
    "ko": ("hangul",),
    "th": ("thai",),
    **dict.fromkeys(("ru", "uk", "bg"), ("cyrillic",)),
    **dict.fromkeys(("ar", "fa", "ur"), ("arabic",)),
    **dict.fromkeys(("hi", "mr", "ne"), ("devanagari",)),
}
# Han characters alone are ambiguous between Chinese and Japanese, unless one language's charsets lack one of them.
_HAN_CHARSETS = {"zh": ("gb2312", "big5"), "ja": ("shift_jis",)}
_MIN_CHINESE_HAN_COUNT = 6  # Japanese text rarely has this many Han characters and no kana
_DOMINANT_RATIO = 0.9


def detect_script(text: str) -> str | None:
    """Return the most specific script in ``text``: Latin occurs in every language, and Han also in Japanese."""
    return next((name for name, pattern in _SCRIPT_PATTERNS.items() if pattern.search(text)), None)


def detect_dominant_script(texts: Sequence[str]) -> str | None:
    """Return the script of at least 90% of the ``texts`` that have one, or None."""
    counts = Counter(filter(None, map(detect_script, texts)))
    return next((name for name, count in counts.items() if count >= _DOMINANT_RATIO * counts.total()), None)


def infer_language(text: str, languages: Sequence[str]) -> str:
    """Return which of ``languages`` ``text`` is written in. Raise KbgateError unless exactly one matches."""
    script = detect_script(text)
    if script is None or len(languages) == 1:
        return languages[0]
    matches = [tag for tag in languages if script in _SCRIPTS_BY_LANGUAGE.get(_get_primary_subtag(tag), ("latin",))]
    if script == "han" and len(matches) > 1:
        characters = _SCRIPT_PATTERNS["han"].findall(text)
        matches = [tag for tag in matches if all(_is_encodable(character, tag) for character in characters)] or matches
        if len(characters) >= _MIN_CHINESE_HAN_COUNT:
            matches = [tag for tag in matches if _get_primary_subtag(tag) == "zh"] or matches
    if len(matches) != 1:
        hint = f"Pass --language with one of: {', '.join(matches or languages)}."
        raise KbgateError(f"Cannot infer the language of {text[:40]!r} from its script. {hint}")
    return matches[0]


def infer_languages(texts: Sequence[str], languages: Sequence[str]) -> list[str | None]:
    """Return the language of each of ``texts``, or None if it is ambiguous."""
    inferred: list[str | None] = []
    for text in texts:
        try:
            inferred.append(infer_language(text, languages))
        except KbgateError:
            inferred.append(None)
    return inferred


def _get_primary_subtag(language: str) -> str:
    return language.replace("_", "-").partition("-")[0].lower()


@cache
def _is_encodable(character: str, language: str) -> bool:
    return any(character.encode(charset, "ignore") for charset in _HAN_CHARSETS[_get_primary_subtag(language)])
