"""Span labels: parsing of a row's entities cell, and validation against its text."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import Any, NamedTuple

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.cells import parse_literal
from kbgate.files.markup import RASA_MARKUP, MarkedText, RawSpan, align_spans, parse_massive_markup, parse_rasa_markup
from kbgate.files.row_batch import format_cell, normalize_category

_OFFSET = re.compile(r"-?[0-9]{1,18}(?:\.0)?")
_SLOT_KEYS = ("slot", "entity", "label", "labels", "type")
_MAX_QUOTED_LENGTH = 60


class SpanLabel(NamedTuple):
    """``text[start:end]`` fills ``slot``. ``value`` is its canonical form, if that differs, and ``id`` its gold ID."""

    start: int
    end: int
    slot: str
    role: str | None = None
    group: str | None = None
    value: str | None = None
    id: str | None = None

    @property
    def learned_slot(self) -> str:
        """The slot name that a model learns: ``slot``, or ``slot:role``."""
        return f"{self.slot}:{self.role}" if self.role else self.slot

    def describe(self, text: str) -> str:
        """Return the span's part of ``text``, its offsets and its labels, for a message."""
        group = f" in group {self.group!r}" if self.group else ""
        return f"{_quote(text[self.start : self.end])} [{self.start}, {self.end}) as {self.learned_slot!r}{group}"


class SpanError(NamedTuple):
    """Why a row's span labels cannot be used. ``kind`` is a finding kind of ``kbgate check``."""

    kind: str
    message: str


class _InvalidSpansError(Exception):
    """Carries the fields of a ``SpanError``."""


def read_spans(cell: Any, text: str) -> tuple[SpanLabel, ...] | SpanError | None:
    """Return the spans in ``cell``, sorted and with offsets into ``text.strip()``. A blank ``cell`` gives None."""
    if cell is None or isinstance(cell, SpanError):
        return cell
    if isinstance(cell, str) and not cell.strip():
        return None
    try:
        return _validate_spans([_parse_span(item, text) for item in _list_items(parse_literal(cell), text)], text)
    except _InvalidSpansError as error:
        return SpanError(*error.args)


def parse_markup(source: str) -> MarkedText:
    """Parse ``source`` as Rasa's markup if it has any, otherwise as MASSIVE's."""
    return parse_rasa_markup(source) if RASA_MARKUP.search(source) else parse_massive_markup(source)


def contains_spans(cell: Any) -> bool:
    """Return True if ``cell`` is a list of spans, as opposed to a label or a list of labels."""
    value = parse_literal(cell)
    return isinstance(value, list) and any(isinstance(item, dict | list | tuple) for item in value)


def _list_items(cell: Any, text: str) -> Iterable[Any]:
    if isinstance(cell, list | tuple):
        return cell
    if isinstance(cell, dict):
        return [cell] if "start" in cell and "end" in cell else _locate_values(cell, text)
    source = format_cell(cell)
    try:
        spans = [] if source == text else align_spans(parse_markup(source), text)
    except KbgateError as error:
        raise _InvalidSpansError("span-invalid", str(error)) from error
    if spans is None:
        problem = f"{_quote(source)} is neither a JSON list of spans nor the row's text with markup. Correct it."
        raise _InvalidSpansError("span-invalid", problem)
    return spans


def _locate_values(slots: dict[str, Any], text: str) -> list[RawSpan]:
    """Find the values of ``{slot: value}`` in ``text``, longest first, so that none is matched inside another."""
    slots_by_value: defaultdict[str, list[str]] = defaultdict(list)
    for slot, values in slots.items():
        for value in values if isinstance(values, list) else [values]:
            slots_by_value[format_cell(value).strip()].append(slot)
    slots_by_value.pop("", None)
    if len(slots_by_value) > limits.MAX_SLOT_VALUES:
        raise _InvalidSpansError("span-invalid", f"the row has over {limits.MAX_SLOT_VALUES:,} slot values, the limit.")
    spans = []
    for value, names in sorted(slots_by_value.items(), key=lambda item: -len(item[0])):
        starts = [match.start() for match in islice(re.finditer(re.escape(value), text), len(names) + 1)]
        if len(starts) != len(names):
            cause = "is not in the text" if len(starts) < len(names) else "occurs more than once in the text"
            problem = f"the value {_quote(value)} of the slot {names[0]!r} {cause}. Give the span's start and end."
            raise _InvalidSpansError("span-invalid", problem)
        spans += [
            {"start": start, "end": start + len(value), "slot": name} for start, name in zip(starts, names, strict=True)
        ]
        text = text.replace(value, "\0" * len(value))
    return spans


def _parse_span(item: Any, text: str) -> SpanLabel:
    fields = _get_fields(item)
    offsets = [format_cell(fields.get(key, fields.get(f"{key}_offset"))) for key in ("start", "end")]
    slot = next((fields[key] for key in _SLOT_KEYS if fields.get(key) is not None), None)
    slot = slot[0] if isinstance(slot, list) and len(slot) == 1 else slot
    names = (slot, fields.get("role"), fields.get("group"))
    slot, role, group = (normalize_category(format_cell(name)) for name in names)
    if not slot or not all(map(_OFFSET.fullmatch, offsets)) or any(isinstance(name, dict | list) for name in names):
        problem = f'{_quote(str(item))} is not a span. Write it as {{"start": 2, "end": 5, "slot": "song"}}.'
        raise _InvalidSpansError("span-invalid", problem)
    start, end = (int(offset.removesuffix(".0")) for offset in offsets)
    location = f"the span [{start}, {end}) of the slot {slot!r}"
    if not 0 <= start <= end <= len(text):
        problem = f"{location} is out of range for a text of {len(text)} characters. Count code points from 0."
        raise _InvalidSpansError("span-range", problem)
    covered = text[start:end]
    if not (trimmed := covered.strip()):
        raise _InvalidSpansError("span-range", f"{location} is empty or blank. Its end is exclusive.")
    if isinstance(expected := fields.get("text"), str) and expected.split() != trimmed.split():
        problem = f"{location} covers {_quote(covered)}, expected {_quote(expected)}. Count code points from 0."
        raise _InvalidSpansError("span-range", problem)
    if any(map(unicodedata.combining, covered[0] + text[end : end + 1])):
        problem = f"{location} separates a letter from its combining mark. Count the mark as a code point."
        raise _InvalidSpansError("span-range", problem)
    start += len(covered) - len(covered.lstrip())
    value = format_cell(fields.get("value")).strip()
    # In other tools' spans, which have no key "slot", "id" identifies the annotation and not an entity.
    gold_id = format_cell(fields.get("id")).strip() if "slot" in fields else ""
    canonical_value = value if value and value != trimmed else None
    return SpanLabel(start, start + len(trimmed), slot, role or None, group or None, canonical_value, gold_id or None)


def _get_fields(item: Any) -> RawSpan:
    match item:
        case dict():
            return item
        case SpanLabel():
            return item._asdict()
        case [start, end, slot]:
            return {"start": start, "end": end, "slot": slot}
    return {}


def _validate_spans(spans: list[SpanLabel], text: str) -> tuple[SpanLabel, ...]:
    spans = sorted(dict.fromkeys(spans), key=lambda span: (span.start, span.end))
    for first, second in pairwise(spans):
        if second.start < first.end:
            descriptions = f"{first.describe(text)} and {second.describe(text)}"
            if (first.start, first.end) == (second.start, second.end):
                raise _InvalidSpansError("span-conflict", f"one span has two labels: {descriptions}. Keep one.")
            raise _InvalidSpansError("span-overlap", f"two spans overlap: {descriptions}. Keep one.")
    if indent := len(text) - len(text.lstrip()):
        spans = [span._replace(start=span.start - indent, end=span.end - indent) for span in spans]
    return tuple(spans)


def _quote(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}…")
