"""Conversion of tagged tokens, in the BIO, IOB1, BIOES, BILOU or BMES scheme, to a text with spans."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain

from kbgate.files.formats.registry import CONLL_TAG
from kbgate.files.markup import MarkedText, RawSpan

# Han, kana, Thai, and CJK and full-width punctuation.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]")


def is_character_level(sentences: Iterable[Sequence[str]]) -> bool:
    """Return True if ``sentences`` are in an unspaced script and every token, even a Latin one, is one character."""
    tokens = set(chain.from_iterable(sentences))
    return all(len(token) == 1 for token in tokens) and any(map(_UNSPACED.match, tokens))


def decode_tags(tokens: Sequence[str], tags: Sequence[str], *, has_spaces: bool) -> MarkedText:
    """Join ``tokens``. If ``has_spaces``, a space separates two tokens unless either is in an unspaced script."""
    parts: list[str] = []
    spans: list[RawSpan] = []
    position, open_slot = 0, ""
    for token, tag in zip(tokens, tags, strict=True):
        if has_spaces and parts and not _UNSPACED.search(parts[-1][-1] + token[0]):
            parts.append(" ")
            position += 1
        parts.append(token)
        start, position = position, position + len(token)
        prefix, slot = match.groups() if (match := CONLL_TAG.fullmatch(tag)) else ("", "")
        if slot and slot == open_slot and prefix in "IMEL":
            spans[-1]["end"] = position
        elif slot:
            spans.append({"start": start, "end": position, "slot": slot})
        open_slot = slot if slot and prefix in "BIM" else ""
    return "".join(parts), spans
