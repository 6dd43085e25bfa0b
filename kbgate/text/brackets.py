"""Pairing of brackets and quotation marks, so that a mention does not contain only one of a pair."""

import re

# In normalized text, where NFKC has already converted the full-width forms.
_PAIRS = ("()", "[]", "{}", "【】", "〔〕", "〖〗", "《》", "〈〉", "「」", "『』", "“”", "‘’", "«»", '""', "''")
_PAIR_BY_MARK = {mark: (pair[0], pair[1]) for pair in _PAIRS for mark in pair}
_INNER_APOSTROPHE = re.compile(r"(?<=[a-zA-Z])['’](?=[a-zA-Z])")


def is_balanced(text: str) -> bool:
    """Return whether every bracket and quotation mark in the normalized ``text`` has its counterpart."""
    return not any(_find_missing_marks(text))


def complete_pairs(text: str, start: int, end: int) -> tuple[int, int]:
    """Extend ``text[start:end]`` by the adjacent character on each side, if that is a missing counterpart."""
    openings, closings = _find_missing_marks(text[start:end])
    return start - text.endswith(openings, 0, start), end + text.startswith(closings, end)


def _find_missing_marks(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the opening marks and the closing marks that ``text`` lacks."""
    text, openings, closings = _INNER_APOSTROPHE.sub("", text), list[str](), list[str]()
    for opening, closing in {_PAIR_BY_MARK[mark] for mark in _PAIR_BY_MARK.keys() & text}:
        is_odd = opening == closing and text.count(opening) % 2 == 1
        if is_odd or text.count(opening) < text.count(closing):
            openings.append(opening)
        if is_odd or text.count(opening) > text.count(closing):
            closings.append(closing)
    return tuple(openings), tuple(closings)
