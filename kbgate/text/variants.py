"""Comparison of a text with a name that has the same match key."""

from functools import lru_cache
from itertools import accumulate
from typing import Literal

import regex

from kbgate.text.keys import APOSTROPHES, JOINER_SET, MIDDLE_DOTS, SEPARATOR_SET
from kbgate.text.normalization import DEFAULT_NORMALIZATION, NormalizationOptions, normalize_batch

_ALPHANUMERIC = "[a-zA-Z0-9]"
_GAP = regex.compile(rf"{SEPARATOR_SET}+", regex.VERSION1)
# An initial or a common abbreviation, whose period does not end a sentence. "I" is more often the pronoun.
_ABBREVIATION = r"(?i:(?:^|[ .])(?:[a-hj-z]|mrs?|ms|dr|prof|st|mt|jr|sr|vs|vol|pt|feat|ft))"
# The gaps that a text may add to a name: they join its parts, and do not end a clause.
_JOINING_GAP = regex.compile(
    rf"(?<={_ABBREVIATION})\. ?|(?<=(?i:^no| no))\. ?(?=\d)| #(?=\d)"
    rf"| +| *[{MIDDLE_DOTS}] *|(?<={_ALPHANUMERIC})(?:\.|\s+)(?={_ALPHANUMERIC})|(?<=\d),(?=000)|(?<=[a-zA-Z])[#♯] *"
    rf"|(?<={_ALPHANUMERIC}) ?{JOINER_SET} ?| ?{JOINER_SET} ?(?={_ALPHANUMERIC})",
    regex.VERSION1,
)
_WORD_SPACE = regex.compile(rf"(?<={_ALPHANUMERIC}|\p{{Cyrillic}}|\p{{Greek}}) +")
_CONTRACTION = regex.compile(rf"[a-zA-Z]+[{APOSTROPHES}][a-zA-Z]{{1,2}}")
_AFFIXES = regex.compile(
    rf"({SEPARATOR_SET}*+).*?((?<![a-zA-Z](?=[#♯])){SEPARATOR_SET}*)", regex.VERSION1 | regex.DOTALL
)


@lru_cache(maxsize=16_384)
def classify_match(
    text: str, name: str, options: NormalizationOptions = DEFAULT_NORMALIZATION
) -> Literal["exact", "variant"]:
    """Return "exact" if ``text`` and ``name`` differ at most in width, case, accents and script, or else "variant"."""
    if text == name:
        return "exact"
    normalized_text, normalized_name = normalize_batch([text, name], options).decode_texts()
    return "exact" if normalized_text.strip() == normalized_name.strip() else "variant"


def is_valid_variant(text: str, name: str) -> bool:
    """Return whether ``text`` may stand for ``name``, given that both are normalized and have the same key.

    A text may omit any punctuation, but it may have a clause break only where the name has punctuation too.
    """
    if not any(map(str.isalnum, text)):  # & is not the name "And"
        return False
    if _CONTRACTION.fullmatch(text) and name.isalpha():  # "we'll" is not the name "Well"
        return False
    breaks = _find_gaps(text, _JOINING_GAP)
    if not breaks:
        return True
    gaps = _find_gaps(name, _WORD_SPACE)
    return len(breaks) <= len(gaps) and _get_key_offsets(text, breaks) <= _get_key_offsets(name, gaps)


def get_affixes(name: str) -> tuple[str, str]:
    """Return the punctuation at the start and at the end of the normalized ``name``, which its key omits."""
    if name[:1].isalnum() and name[-1:].isalnum():
        return "", ""
    match = _AFFIXES.fullmatch(name)
    assert match is not None
    return match[1], match[2]


def _find_gaps(text: str, excluded: regex.Pattern[str]) -> list[int]:
    """Return the start of each run of separators inside ``text`` that is not a full match of ``excluded``."""
    starts = []
    for gap in _GAP.finditer(text):
        # Lookarounds must see the adjacent characters, which the endpos of fullmatch would hide.
        match = excluded.match(text, gap.start())
        if gap.start() > 0 and gap.end() < len(text) and not (match and match.end() == gap.end()):
            starts.append(gap.start())
    return starts


def _get_key_offsets(text: str, positions: list[int]) -> set[int]:
    """Convert ``positions`` in ``text`` to counts of the preceding key characters other than spaces."""
    key_text = normalize_batch([text]).to_key_text()
    counts = [0, *accumulate(code_point != ord(" ") for code_point in key_text.code_points.tolist())]
    rows = key_text.bounds[:1]
    return {counts[index] for index in key_text.to_normalized_spans(rows, *[rows + positions] * 2)[0].tolist()}
