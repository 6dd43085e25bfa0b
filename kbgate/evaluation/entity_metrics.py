"""Metrics of parsed predictions: slot F1, span F1, frame accuracy and ID accuracy."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

from kbgate.files.corpus import Example
from kbgate.model.results import Entity, ParsedPrediction

type ParsedExample = tuple[Example, ParsedPrediction]
type SlotSet = set[tuple[int, int, str]]


class SlotMetrics(NamedTuple):
    """One slot's count of gold ``spans``, precision, recall and F1."""

    slot: str
    spans: int
    precision: float
    recall: float
    f1: float


class EntityMetrics(NamedTuple):
    """Ratios in [0, 1], each None if no row has the labels for it. The F1 scores are micro-averaged."""

    span_rows: int  # the rows with span labels
    slot_f1: float | None  # over exact (start, end, slot)
    span_f1: float | None  # over exact (start, end)
    frame_accuracy: float | None  # the label and every slot are correct
    id_rows: int  # the rows with gold IDs
    id_accuracy: float | None
    slots: list[SlotMetrics]

    @property
    def ratios(self) -> dict[str, float]:
        """The metrics that are not None, by display name."""
        ratios = {"Slot F1": self.slot_f1, "Span F1": self.span_f1, "Frame accuracy": self.frame_accuracy}
        ratios["ID accuracy"] = self.id_accuracy
        return {name: ratio for name, ratio in ratios.items() if ratio is not None}

    def to_json(self) -> dict[str, Any]:
        """Return the metrics under their output keys."""
        return {
            "span_rows": self.span_rows,
            "slot_f1": self.slot_f1,
            "span_f1": self.span_f1,
            "frame_accuracy": self.frame_accuracy,
            "id_rows": self.id_rows,
            "id_accuracy": self.id_accuracy,
            "slots": [
                {"slot": slot, "spans": span_count, "precision": precision, "recall": recall, "f1": f1}
                for slot, span_count, precision, recall, f1 in self.slots
            ],
        }


def has_entity_labels(example: Example) -> bool:
    """Return whether the spans or the IDs of ``example`` are known."""
    return example.entities is not None or example.gold_ids is not None


def compute_entity_metrics(results: Sequence[ParsedExample], id_types: Collection[str] | None = None) -> EntityMetrics:
    """Score ``results``. ``id_types`` are the types that ``gold_ids`` refer to, by default ``infer_id_types``."""
    labeled = [(example, prediction) for example, prediction in results if example.entities is not None]
    slots = [(get_gold_slots(example), get_predicted_slots(prediction)) for example, prediction in labeled]
    spans = [({slot[:2] for slot in gold}, {slot[:2] for slot in predicted}) for gold, predicted in slots]
    id_types = infer_id_types(results) if id_types is None else id_types
    id_outcomes = [outcome for result in results if (outcome := check_ids(*result, id_types)) is not None]
    return EntityMetrics(
        span_rows=len(labeled),
        slot_f1=_compute_f1(slots),
        span_f1=_compute_f1(spans),
        frame_accuracy=_compute_mean([is_frame_correct(*result) for result in labeled]),
        id_rows=len(id_outcomes),
        id_accuracy=_compute_mean(id_outcomes),
        slots=_compute_slot_metrics(slots),
    )


def get_gold_slots(example: Example) -> SlotSet:
    """Return the start, end and slot of each span label of ``example``."""
    return {(span.start, span.end, span.learned_slot) for span in example.entities or ()}


def get_predicted_slots(prediction: ParsedPrediction) -> SlotSet:
    """Return the start, end and slot of each entity of ``prediction``."""
    return {(entity.start, entity.end, entity.slot) for entity in prediction.entities}


def count_slot_errors(example: Example, prediction: ParsedPrediction) -> int:
    """Return the count of missed and spurious slots, which is 0 if ``example`` has no span labels."""
    return 0 if example.entities is None else len(get_gold_slots(example) ^ get_predicted_slots(prediction))


def is_frame_correct(example: Example, prediction: ParsedPrediction) -> bool:
    """Return whether the label and all slots of ``prediction`` equal those of ``example``."""
    return prediction.label == example.label and get_gold_slots(example) == get_predicted_slots(prediction)


def infer_id_types(results: Iterable[ParsedExample]) -> set[str]:
    """Return the types of the entities and candidates whose ID is among the ``gold_ids`` of their row."""
    return {
        str(raw_type)
        for example, prediction in results
        for entity in prediction.entities
        for raw_type, record_id in ((entity.type, entity.id), *((item.type, item.id) for item in entity.candidates))
        if record_id in (example.gold_ids or ())
    }


def check_ids(example: Example, prediction: ParsedPrediction, id_types: Collection[str]) -> bool | None:
    """Return whether ``prediction`` has the gold IDs of ``example``, or None if it has none.

    With ``gold_ids``, exactly one entity of ``id_types`` (of any type, if that is empty) must have an ID, and that ID
    must be listed. If the list is empty, none may have one. A span label's ``id`` needs an overlapping entity with it.
    """
    if example.gold_ids is not None:
        entities = [entity for entity in prediction.entities if not id_types or entity.type in id_types]
        ids = [entity.id for entity in entities if entity.id is not None]
        return len(ids) == 1 and ids[0] in example.gold_ids if example.gold_ids else not ids
    outcomes = [
        any(
            entity.id == span.id and entity.start < span.end and span.start < entity.end
            for entity in prediction.entities
        )
        for span in example.entities or ()
        if span.id is not None
    ]
    return all(outcomes) if outcomes else None


def format_entities(entities: Iterable[Entity] | None) -> str:
    """Return predicted ``entities`` as ``slot=text #id``, separated by commas."""
    return ", ".join(_format_slot(entity.slot, entity.text, entity.id) for entity in entities or ()) or "no entities"


def format_gold_entities(example: Example) -> str:
    """Return the span labels and the gold IDs of ``example``, in the notation of ``format_entities``."""
    text, spans = example.text, example.entities or ()
    parts = [_format_slot(span.learned_slot, text[span.start : span.end], span.id) for span in spans]
    if example.gold_ids is not None:
        parts.append(" or ".join(f"#{gold_id}" for gold_id in example.gold_ids) or "no ID")
    return ", ".join(parts) or "no entities"


def _format_slot(slot: str, text: str, entity_id: str | None) -> str:
    return f"{slot}={text}" + ("" if entity_id is None else f" #{entity_id}")


def _compute_slot_metrics(pairs: Sequence[tuple[SlotSet, SlotSet]]) -> list[SlotMetrics]:
    gold = Counter(slot for slots, _ in pairs for *_, slot in slots)
    predicted = Counter(slot for _, slots in pairs for *_, slot in slots)
    correct = Counter(slot for first, second in pairs for *_, slot in first & second)
    return [
        SlotMetrics(
            slot,
            gold[slot],
            precision=correct[slot] / max(predicted[slot], 1),
            recall=correct[slot] / max(gold[slot], 1),
            f1=2 * correct[slot] / (gold[slot] + predicted[slot]),
        )
        for slot in sorted(gold | predicted)
    ]


def _compute_f1[T](pairs: Sequence[tuple[AbstractSet[T], AbstractSet[T]]]) -> float | None:
    if not pairs:
        return None
    total = sum(len(gold) + len(predicted) for gold, predicted in pairs)
    return 2 * sum(len(gold & predicted) for gold, predicted in pairs) / total if total else 1.0


def _compute_mean(outcomes: Sequence[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None
