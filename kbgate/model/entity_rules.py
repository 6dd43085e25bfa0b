"""A Rasa project's synonyms and regexes, which a model stores and applies to its entities."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from kbgate.errors import KbgateError
from kbgate.model.results import Entity

logger = logging.getLogger(__name__)

REGEX_TIMEOUT_SECONDS = 0.05  # for one pattern on one text
_MIN_OVERRIDING_SCORE = 0.8  # a model's entity with this score wins over an overlapping match for another slot


class EntityRules:
    """``synonyms`` maps a lower-case text to its value, and ``regexes`` holds (slot, pattern) pairs. Thread-safe."""

    def __init__(self, synonyms: Mapping[str, str], regexes: Sequence[tuple[str, str]]) -> None:
        self._synonyms, self._regexes = dict(synonyms), list(regexes)
        # As in Rasa, a value is also a synonym of itself in any letter case.
        self._values = {value.lower(): value for value in synonyms.values()} | self._synonyms
        self._patterns = [(slot, _compile_pattern(slot, pattern)) for slot, pattern in regexes]
        self._timed_out_slots: set[str] = set()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of ``to_json``."""
        return cls(stored["synonyms"], [(item["slot"], item["pattern"]) for item in stored["regexes"]])

    def to_json(self) -> dict[str, Any]:
        """Return the rules as a model's manifest stores them."""
        regexes = [{"slot": slot, "pattern": pattern} for slot, pattern in self._regexes]
        return {"synonyms": self._synonyms, "regexes": regexes}

    def resolve_value(self, entity: Entity) -> str:
        """Return the canonical value of ``entity``: its record's name, the value of a synonym, or its text."""
        text = entity.text.lower()
        # An alias in the KB is typed and can change daily, so it takes precedence over a synonym.
        if entity.name and entity.match in ("exact", "variant") and entity.name.lower() != text:
            return entity.name
        value = entity.name or entity.text
        return self._values.get(text) or self._values.get(value.lower(), value)

    def add_regex_entities(self, texts: Sequence[str], rows: list[tuple[Entity, ...]]) -> list[tuple[Entity, ...]]:
        """Return the entities in ``rows`` merged with the regex matches in ``texts``, in order and without overlaps."""
        return list(map(self._merge_matches, texts, rows, strict=True)) if self._patterns else rows

    def _merge_matches(self, text: str, entities: tuple[Entity, ...]) -> tuple[Entity, ...]:
        if not (matches := sorted(self._find_matches(text), key=lambda match: (match[0] - match[1], match[0]))):
            return entities
        owners: list[int | None] = [None] * len(text)  # by code point: the index of its entity
        for index, entity in enumerate(entities):
            owners[entity.start : entity.end] = [index] * (entity.end - entity.start)
        merged, match_set, is_taken = dict(enumerate(entities)), set(matches), bytearray(len(text))
        for start, end, slot in matches:
            if 1 in is_taken[start:end]:
                continue
            overlapping = {index: merged[index] for index in owners[start:end] if index is not None and index in merged}
            if any(_overrides_match(entity, (start, end, slot), match_set) for entity in overlapping.values()):
                continue
            # The regex corrects the boundaries of the model's span, which supplies the role.
            slots = [entity.slot for entity in overlapping.values() if split_slot(entity.slot)[0] == slot]
            for index in overlapping:
                del merged[index]
            no_record = None, None, None, None, None
            merged[-1 - start] = Entity(start, end, text[start:end], [*slots, slot][0], *no_record, 1.0, {}, ())
            is_taken[start:end] = b"\1" * (end - start)
        return tuple(sorted(merged.values(), key=lambda entity: entity.start))

    def _find_matches(self, text: str) -> Iterator[tuple[int, int, str]]:
        for slot, pattern in self._patterns:
            try:
                spans = [match.span() for match in pattern.finditer(text, timeout=REGEX_TIMEOUT_SECONDS)]
            except TimeoutError:
                if slot not in self._timed_out_slots:
                    self._timed_out_slots.add(slot)
                    logger.warning("The regex %r is skipped for texts on which it times out. Simplify it.", slot)
            else:
                yield from ((start, end, slot) for start, end in spans if start < end)


def split_slot(slot: str) -> tuple[str, str]:
    """Return the entity name and the role of ``slot``, which is ``entity:role`` or has an empty role."""
    name, _, role = slot.partition(":")
    return name, role


def _overrides_match(entity: Entity, match: tuple[int, int, str], matches: set[tuple[int, int, str]]) -> bool:
    """Return whether the model's ``entity`` is kept instead of ``match``, which overlaps it."""
    (start, end, slot), entity_name = match, split_slot(entity.slot)[0]
    if (entity.start, entity.end, entity_name) in matches and entity.end - entity.start >= end - start:
        return True  # the entity's own regex confirms it
    if entity_name == slot:
        return entity.name is not None
    return entity.score >= _MIN_OVERRIDING_SCORE


def _compile_pattern(slot: str, pattern: str) -> Any:
    import regex  # unlike re, it has a timeout

    try:
        return regex.compile(pattern, regex.IGNORECASE)  # the default of Rasa's RegexEntityExtractor
    except regex.error as error:
        raise KbgateError(f"The regex {slot!r} has the invalid pattern {pattern!r}: {error}. Correct it.") from error
