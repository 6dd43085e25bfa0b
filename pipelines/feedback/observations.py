"""Slot values of a log that the KB lacks or spells differently, counted in bounded memory."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbgate.evaluation.batches import LogBatch
from kbgate.limits import MAX_NAME_LENGTH
from kbgate.model.components import Task
from kbgate.model.results import ParsedPrediction

COUNTER_CAPACITY = 100_000
FUZZY_MATCHES = ("phonetic", "typo")
MAX_EXAMPLE_LENGTH = 200


class FuzzyMatch(NamedTuple):
    """The record that a slot value matches by sound or despite a typo."""

    name: str
    id: str | None
    match: str


class Observation(NamedTuple):
    """A slot value that no KB name equals, with its likely type, its count of rows, and one of them."""

    text: str
    type: str
    fuzzy_match: FuzzyMatch | None
    row_count: int
    score: float
    example: str


class BoundedCounter[K, V]:
    """Counts keys, and keeps the first value of each. Past twice ``COUNTER_CAPACITY`` keys, the rarest are dropped."""

    def __init__(self) -> None:
        self._counts: dict[K, int] = {}
        self._values: dict[K, V] = {}
        self.was_pruned = False

    def add(self, key: K, value: V, count: int) -> None:
        """Add ``count`` occurrences of ``key``."""
        self._counts[key] = self._counts.get(key, 0) + count
        self._values.setdefault(key, value)
        if len(self._counts) > 2 * COUNTER_CAPACITY:
            # Among equal counts the newest keys stay, since the oldest have had the most time to recur.
            kept = heapq.nlargest(COUNTER_CAPACITY, reversed(self._counts), self._counts.__getitem__)
            self._counts = {key: self._counts[key] for key in reversed(kept)}
            self._values = {key: self._values[key] for key in kept}
            self.was_pruned = True

    def __iter__(self) -> Iterator[tuple[K, V, int]]:
        return ((key, self._values[key], count) for key, count in self._counts.items())


class SlotObserver:
    """Collects the values that the tagger of ``task`` finds in slots that are tied to the KB."""

    def __init__(self, task: Task) -> None:
        assert task.slots
        self._types = {
            (slot, label): task.slots.get_slot_types(slot_id, label_id)
            for slot_id, slot in enumerate(task.slots.slot_names)
            for label_id, label in enumerate(task.labels)
        }
        self._resolved_counts: Counter[tuple[str, str, str | None]] = Counter()  # by slot, label and type
        self.counter = BoundedCounter[tuple[str, str, str, str | None, FuzzyMatch | None], tuple[float, str]]()

    def add_batch(self, batch: LogBatch, predictions: Sequence[ParsedPrediction]) -> None:
        """Count the entities of ``predictions``, which are those of ``batch``."""
        for text, count, prediction in zip(batch.texts, batch.counts, predictions, strict=True):
            values = {}  # a row counts once for a value that it repeats
            for entity in prediction.entities:
                slot, label = entity.slot, prediction.label
                if entity.name is not None and entity.match not in FUZZY_MATCHES:
                    self._resolved_counts[slot, label, entity.type] += 1
                elif len(entity.text) <= MAX_NAME_LENGTH and (entity.name or self._types.get((slot, label))):
                    fuzzy_match = FuzzyMatch(entity.name, entity.id, str(entity.match)) if entity.name else None
                    values[entity.text, slot, label, entity.type, fuzzy_match] = entity.score
            for key, score in values.items():
                self.counter.add(key, (score, text[:MAX_EXAMPLE_LENGTH]), count)

    def iter_observations(self) -> Iterable[Observation]:
        """Yield the counted values."""
        for (text, slot, label, raw_type, fuzzy_match), (score, example), count in self.counter:
            yield Observation(text, raw_type or self._choose_type(slot, label), fuzzy_match, count, score, example)

    def _choose_type(self, slot: str, label: str) -> str:
        """Return the type that ``slot`` most often resolved to in this log, or else one that it is named after."""
        return max(self._types[slot, label], key=lambda name: (self._resolved_counts[slot, label, name], name in slot))
