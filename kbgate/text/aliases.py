"""Derived aliases: a catalogue's names without their decoration."""

import regex

_BRACKET_PAIRS = ("()", "（）", "[]", "［］", "【】", "〔〕", "〖〗")
_OPENING, _CLOSING = (regex.escape("".join(brackets)) for brackets in zip(*_BRACKET_PAIRS, strict=True))
# Catalogues mix full-width and half-width brackets in one pair. The reverse flag anchors the search at the end.
_BRACKETED_SUFFIX = regex.compile(rf"(?r)([{_OPENING}](?:[^{_OPENING}{_CLOSING}]++|(?1))*+[{_CLOSING}])")
_MARKED_TITLE = regex.compile(r"[《〈「『](?P<title>[^《》〈〉「」『』]+)[》〉」』]")
_TRAILING_ARTICLE = regex.compile(r"(?i)(?P<title>.+), ?(?P<article>the|an?|l[ae]s?|l['’]|el|los|il|der|die|das)")
_LAST_CHARACTERS = frozenset(")）]］】〕〗》〉」』")
_MIN_ALIAS_LENGTH = 2


def derive_aliases(name: str) -> tuple[str, ...]:
    """Return ``name`` without bracketed suffixes and title marks, and with a trailing article moved or dropped.

    ``Long Winter, The (2004)`` gives ``Long Winter, The``, ``The Long Winter`` and ``Long Winter``.
    """
    if name[-1:] not in _LAST_CHARACTERS and "," not in name:
        return ()
    title = name
    while suffix := _BRACKETED_SUFFIX.match(title):
        title = title[: suffix.start()].rstrip()
    if marked := _MARKED_TITLE.fullmatch(title):
        title = marked["title"].strip()
    aliases = [title]
    if inverted := _TRAILING_ARTICLE.fullmatch(title):
        separator = " " * inverted["article"].isalpha()
        aliases += inverted["article"] + separator + inverted["title"], inverted["title"]
    return tuple(alias for alias in aliases if alias != name and sum(map(str.isalnum, alias)) >= _MIN_ALIAS_LENGTH)
