"""Inline span markup. Each parser returns the plain text and its spans, as objects with ``start`` and ``end``."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, count
from typing import Any

import orjson

from kbgate.errors import KbgateError

type RawSpan = dict[str, Any]  # not yet validated
type MarkedText = tuple[str, list[RawSpan]]

# [text](entity), [text](entity:value), [text]{...} and [text][{...}, {...}]. No group may contain the bracket that
# starts a match, which keeps matching linear. The first form of the value has balanced parentheses.
RASA_MARKUP = re.compile(
    r"\[(?P<text>[^\[\]]+)\]"
    r"(?:\((?P<entity>[^:()]+)(?::(?P<value>(?:[^()]|\([^()]*\))++|[^)\[]++))?\)"
    r"|(?P<json>\{[^{}]+\}|\[\s*\{[^\[\]]+\]))"
)
_MASSIVE_MARKUP = re.compile(r"\[(?P<slot>[^\[\]:]+):(?P<text>[^\[\]]+)\]")
_MINDMELD_TOKEN = re.compile(r"[{\[]|(?:\|[^{}\[\]]*+)?[}\]]|\|[^{}\[\]]*|[^{}\[\]|]+")


def join_chunks(chunks: Iterable[tuple[str, Sequence[RawSpan]]]) -> MarkedText:
    """Concatenate (text, annotations) ``chunks``. Each annotation becomes a span over the text of its chunk."""
    parts, spans, position = [], [], 0
    for text, annotations in chunks:
        spans += [annotation | {"start": position, "end": position + len(text)} for annotation in annotations]
        parts.append(text)
        position += len(text)
    return "".join(parts), spans


def parse_rasa_markup(source: str) -> MarkedText:
    """Parse ``fly to [Rome](city)`` and ``[Rome]{"entity": "city", "role": "to"}``."""
    return _parse_matches(source, RASA_MARKUP, _get_rasa_annotations)


def parse_massive_markup(source: str) -> MarkedText:
    """Parse ``fly to [city : Rome]``."""
    return _parse_matches(source, _MASSIVE_MARKUP, lambda match: [{"slot": match["slot"]}])


def parse_mindmeld_markup(source: str) -> MarkedText:
    """Parse ``fly to {Rome|city|to}`` and groups in square brackets. Of nested entities, the outermost is kept."""
    parts: list[str] = []
    spans: list[RawSpan] = []
    open_brackets: list[tuple[str, int, int]] = []  # closing bracket, start offset, group number
    position, entity_depth, group_numbers = 0, 0, count(1)
    for token in _MINDMELD_TOKEN.findall(source):
        if token in ("{", "["):
            open_brackets.append(("}", position, 0) if token == "{" else ("]", position, next(group_numbers)))
            entity_depth += token == "{"
        elif token[-1] not in "}]":
            parts.append(token)
            position += len(token)
        elif token[0] != "|" or not open_brackets or open_brackets[-1][0] != token[-1]:
            raise KbgateError(f"the markup has an unexpected {token[-1]!r}. Write each entity as {{text|entity}}.")
        else:
            start = open_brackets.pop()[1]
            entity_depth -= token[-1] == "}"
            if token[-1] == "}" and not entity_depth:
                slot, _, role = token[1:-1].partition("|")
                group = open_brackets[-1][2] if open_brackets else None
                spans.append({"start": start, "end": position, "slot": slot, "role": role, "group": group})
    if open_brackets:
        raise KbgateError(f"the markup lacks a closing {open_brackets[-1][0]!r}. Add it.")
    return "".join(parts), spans


def align_spans(marked: MarkedText, text: str) -> list[RawSpan] | None:
    """Return the spans of ``marked`` with offsets into ``text``, or None if the texts differ by more than spaces."""
    source, spans = marked
    if source == text:
        return spans
    if "".join(source.split()) != "".join(text.split()):
        return None
    ranks = list(accumulate((not character.isspace() for character in source), initial=0))
    offsets = [*(offset for offset, character in enumerate(text) if not character.isspace()), len(text)]
    # An end offset may include the following spaces, which validation trims.
    return [span | {"start": offsets[ranks[span["start"]]], "end": offsets[ranks[span["end"]]]} for span in spans]


def _parse_matches(
    source: str, pattern: re.Pattern[str], get_annotations: Callable[[Any], list[RawSpan]]
) -> MarkedText:
    chunks: list[tuple[str, Sequence[RawSpan]]] = []
    position = 0
    for match in pattern.finditer(source):
        chunks += [(source[position : match.start()], ()), (match["text"], get_annotations(match))]
        position = match.end()
    return join_chunks([*chunks, (source[position:], ())])


def _get_rasa_annotations(match: re.Match[str]) -> list[RawSpan]:
    if match["entity"]:
        return [{"entity": match["entity"], "value": match["value"]}]
    try:
        value = orjson.loads(match["json"])
    except orjson.JSONDecodeError as error:
        raise KbgateError(f"the entity markup {match['json'][:80]} is not valid JSON. Correct it.") from error
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
