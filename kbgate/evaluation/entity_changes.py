"""The entity metrics of two classifiers, and the rows whose slots or IDs differ."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kbgate.evaluation.entity_metrics import (
    EntityMetrics,
    check_ids,
    compute_entity_metrics,
    count_slot_errors,
    infer_id_types,
)
from kbgate.evaluation.route_changes import (
    EFFECTS,
    Effect,
    MentionChange,
    ParsedPair,
    RouteChange,
    Router,
    diff_mentions,
    has_overlap,
)
from kbgate.files.corpus import Example
from kbgate.formatting import format_count
from kbgate.linking.mentions import Mention
from kbgate.model.results import Entity, ParsedPrediction


@dataclass(frozen=True)
class EntityComparison:
    """The results on the rows that have span labels or gold IDs. ``changes`` is in the order of ``EFFECTS``."""

    rows: int
    old: EntityMetrics
    new: EntityMetrics
    changes: list[RouteChange]

    @property
    def broken(self) -> int:
        """The count of rows that lost a correct ID or have more slot errors."""
        return sum(change.effect == "broken" for change in self.changes)

    @property
    def fixed(self) -> int:
        """The count of rows that gained a correct ID or have fewer slot errors."""
        return sum(change.effect == "fixed" for change in self.changes)

    @property
    def ratios(self) -> list[tuple[str, float, float]]:
        """The display name, old value and new value of each metric that the rows have the labels for."""
        new_ratios = self.new.ratios
        return [(name, ratio, new_ratios[name]) for name, ratio in self.old.ratios.items()]

    @property
    def summary(self) -> str:
        """The result in one sentence."""
        metrics = "; ".join(f"{name} from {old:.2%} to {new:.2%}" for name, old, new in self.ratios)
        return f"Entities on {format_count(self.rows, 'row')}: {self.fixed:,} fixed, {self.broken:,} broken. {metrics}."

    def list_failures(self, max_drop: float) -> list[str]:
        """Return a message for each metric that decreases by more than ``max_drop`` percentage points."""
        # Rounding keeps a decrease that equals max_drop from exceeding it by a floating-point error.
        drops = {name: round(100 * (old - new), 9) for name, old, new in self.ratios}
        return [
            f"{name} decreases by {drop:.2f} points, and --max-drop is {max_drop:g}."
            for name, drop in drops.items()
            if drop > max_drop
        ]

    def to_json(self) -> dict[str, Any]:
        """Return ``entities`` in ``compare --json``."""
        metrics = {"rows": self.rows, "old": self.old.to_json(), "new": self.new.to_json()}
        changes = [change.to_json() for change in self.changes]
        return metrics | {"broken": self.broken, "fixed": self.fixed, "changes": changes}


def compare_entities(old: Router, new: Router, pairs: Sequence[ParsedPair]) -> EntityComparison:
    """Score both predictions of ``pairs``, which ``old`` and ``new`` made."""
    old_results, new_results = [(row.example, row.old) for row in pairs], [(row.example, row.new) for row in pairs]
    id_types = infer_id_types([*old_results, *new_results])  # one side may have lost every record of a type
    changed = [(row, effect) for row in pairs if (effect := _classify_change(*row, id_types))]
    mention_changes = diff_mentions(old, new, [row.example.text for row, _ in changed])
    is_same_model = old.classifier.id == new.classifier.id
    changes = [
        RouteChange(row.example, effect, row.old, row.new, _find_causes(row, mentions, is_same_model))
        for (row, effect), mentions in zip(changed, mention_changes, strict=True)
    ]
    return EntityComparison(
        rows=len(pairs),
        old=compute_entity_metrics(old_results, id_types),
        new=compute_entity_metrics(new_results, id_types),
        changes=sorted(changes, key=lambda change: EFFECTS.index(change.effect)),
    )


def _classify_change(
    example: Example, old: ParsedPrediction, new: ParsedPrediction, id_types: Collection[str]
) -> Effect | None:
    """Return None if the slots and IDs are equal. A row that is better in one and worse in the other is broken."""
    if list(map(_get_identity, old.entities)) == list(map(_get_identity, new.entities)):
        return None
    slot_gain = count_slot_errors(example, old) - count_slot_errors(example, new)
    id_gain = bool(check_ids(example, new, id_types)) - bool(check_ids(example, old, id_types))
    if min(slot_gain, id_gain) < 0:
        return "broken"
    return "fixed" if slot_gain or id_gain else "changed"


def _find_causes(row: ParsedPair, mentions: Sequence[MentionChange], is_same_model: bool) -> tuple[MentionChange, ...]:
    """Return the changed ``mentions`` that overlap a changed entity, or else the spans with another record."""
    common = set(map(_get_identity, row.old.entities)) & set(map(_get_identity, row.new.entities))
    entities = [entity for entity in (*row.old.entities, *row.new.entities) if _get_identity(entity) not in common]
    causes = [change for change in mentions if any(has_overlap(change.mention, entity) for entity in entities)]
    return tuple(causes or (is_same_model and (mentions or list(_iter_reranked(row)))) or ())


def _iter_reranked(row: ParsedPair) -> Iterator[MentionChange]:
    old_entities = {(entity.start, entity.end): entity for entity in row.old.entities}
    for new in row.new.entities:
        if (old := old_entities.get((new.start, new.end))) and old.id != new.id:
            record = new if new.name else old
            mention = Mention(new.start, new.end, new.text, (str(record.type),), (), sources=(str(record.source),))
            yield MentionChange("reranked", mention)


def _get_identity(entity: Entity) -> tuple[int, int, str, str | None]:
    return entity.start, entity.end, entity.slot, entity.id
