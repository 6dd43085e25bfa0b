"""Regression testing of a KB or model change: the accuracy difference, and a significance test for each label."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kbgate.evaluation.entity_changes import EntityComparison, compare_entities
from kbgate.evaluation.route_changes import EFFECTS, MentionChange, RouteChange, RouteDiff, Router, diff_routes
from kbgate.files.corpus import Example
from kbgate.formatting import format_count
from kbgate.text.normalization import normalize_text

SIGNIFICANCE_LEVEL = 0.05


class NameEffect(NamedTuple):
    """A changed name, and the count of rows whose label or entities it broke, fixed or otherwise changed."""

    name: str
    change: str
    types: tuple[str, ...]
    sources: tuple[str, ...]
    broken: int
    fixed: int
    changed: int

    def to_json(self) -> dict[str, Any]:
        """Return an item of ``names`` in ``compare --json``."""
        counts = {"broken": self.broken, "fixed": self.fixed, "changed": self.changed}
        return {"name": self.name, "change": self.change, "types": self.types, "sources": self.sources, **counts}


class RecallChange(NamedTuple):
    """One label's change in recall. ``p_value`` is one-sided, for a decrease, and Bonferroni-corrected."""

    label: str
    rows: int
    old_recall: float
    new_recall: float
    broken: int
    fixed: int
    p_value: float

    @property
    def is_regression(self) -> bool:
        """True if recall decreased significantly."""
        return self.p_value < SIGNIFICANCE_LEVEL

    def to_json(self) -> dict[str, Any]:
        """Return an item of ``labels`` in ``compare --json``."""
        recalls = {"old_recall": self.old_recall, "new_recall": self.new_recall}
        sign_test = {"broken": self.broken, "fixed": self.fixed, "p_value": self.p_value, "fell": self.is_regression}
        return {"label": self.label, "rows": self.rows, **recalls, **sign_test}


@dataclass(frozen=True)
class Comparison:
    """Two routers' results on one corpus. If ``labeled_rows`` is 0, the accuracies are None."""

    old: str
    new: str
    rows: int
    labeled_rows: int
    old_accuracy: float | None
    new_accuracy: float | None
    broken: int
    fixed: int
    p_value: float  # McNemar's exact test, two-sided
    max_drop: float
    labels: list[RecallChange]  # only labels with a fixed or broken row, by descending net loss
    names: list[NameEffect]  # by descending count of broken rows
    changes: list[RouteChange]  # in the order of EFFECTS
    entities: EntityComparison | None = None  # None if no row has span labels or gold IDs

    @property
    def drop(self) -> float:
        """The decrease in accuracy, in percentage points."""
        return 100 * (self.broken - self.fixed) / max(self.labeled_rows, 1)

    @property
    def failures(self) -> list[str]:
        """One message for each reason to reject the new router."""
        accuracy_failure = f"Accuracy decreases by {self.drop:.2f} points, and --max-drop is {self.max_drop:g}."
        label_failures = [
            f"Recall of {change.label!r} decreases from {change.old_recall:.1%} to {change.new_recall:.1%} "
            f"(p = {change.p_value:.2g})."
            for change in self.labels
            if change.is_regression
        ]
        failures = [accuracy_failure, *label_failures] if self.drop > self.max_drop else label_failures
        return failures + (self.entities.list_failures(self.max_drop) if self.entities else [])

    @property
    def has_labels(self) -> bool:
        """True if a row has a label, span labels or gold IDs. Otherwise the comparison cannot fail."""
        return bool(self.labeled_rows or self.entities)

    @property
    def passed(self) -> bool:
        """True if ``failures`` is empty."""
        return not self.failures

    @property
    def summary(self) -> str:
        """The result for the labels in one sentence, and that for the entities on a second line."""
        return self._summarize_labels() + (f"\n{self.entities.summary}" if self.entities else "")

    def _summarize_labels(self) -> str:
        if not self.labeled_rows:
            return f"{len(self.changes):,} of {self.rows:,} routes changed."
        return (
            f"Accuracy changes from {self.old_accuracy:.2%} to {self.new_accuracy:.2%} on "
            f"{format_count(self.labeled_rows, 'row')}: "
            f"{self.fixed:,} fixed, {self.broken:,} broken (p = {self.p_value:.2g})."
        )

    def to_json(self) -> dict[str, Any]:
        """Return the output of ``compare --json``."""
        return {
            "passed": self.passed,
            "failures": self.failures,
            "drop": self.drop,
            "old": self.old,
            "new": self.new,
            "rows": self.rows,
            "labelled_rows": self.labeled_rows,
            "old_accuracy": self.old_accuracy,
            "new_accuracy": self.new_accuracy,
            "broken": self.broken,
            "fixed": self.fixed,
            "p_value": self.p_value,
            "max_drop": self.max_drop,
            "labels": [change.to_json() for change in self.labels],
            "names": [effect.to_json() for effect in self.names],
            "changes": [change.to_json() for change in self.changes],
            "entities": self.entities and self.entities.to_json(),
        }


def compare_routers(old: Router, new: Router, examples: Sequence[Example], max_drop: float = 100) -> Comparison:
    """Compare ``new`` with ``old`` on ``examples``. No metric may decrease by over ``max_drop`` percentage points."""
    diff = diff_routes(old, new, examples)
    broken, fixed = (sum(change.effect == effect for change in diff.changes) for effect in ("broken", "fixed"))
    labeled_count, correct_count = diff.gold_counts.total(), diff.correct_counts.total()
    entities = compare_entities(old, new, diff.parsed_pairs) if diff.parsed_pairs else None
    return Comparison(
        old=old.description,
        new=new.description,
        rows=len(examples),
        labeled_rows=labeled_count,
        old_accuracy=(correct_count + broken - fixed) / labeled_count if labeled_count else None,
        new_accuracy=correct_count / labeled_count if labeled_count else None,
        broken=broken,
        fixed=fixed,
        p_value=min(1.0, 2 * _compute_binomial_cdf(min(fixed, broken), fixed + broken)),
        max_drop=max_drop,
        labels=compute_recall_changes(diff),
        names=_compute_name_effects(_merge_changes(diff.changes, entities.changes if entities else ())),
        changes=sorted(diff.changes, key=lambda change: EFFECTS.index(change.effect)),
        entities=entities,
    )


def compute_recall_changes(diff: RouteDiff) -> list[RecallChange]:
    """Test each label for a decrease in recall, with a one-sided sign test on its fixed and broken rows."""
    counts = Counter((change.example.label, change.effect) for change in diff.changes)
    discordant = {label: (counts[label, "broken"], counts[label, "fixed"]) for label in diff.gold_counts}
    # The Bonferroni correction excludes labels with too few discordant rows to reach significance.
    test_count = max(1, sum(_compute_binomial_cdf(0, sum(pair)) < SIGNIFICANCE_LEVEL for pair in discordant.values()))
    changes = []
    for label, (broken, fixed) in discordant.items():
        if broken or fixed:
            row_count, correct_count = diff.gold_counts[label], diff.correct_counts[label]
            old_recall, new_recall = (correct_count + broken - fixed) / row_count, correct_count / row_count
            p_value = min(1.0, test_count * _compute_binomial_cdf(fixed, fixed + broken))
            changes.append(RecallChange(label, row_count, old_recall, new_recall, broken, fixed, p_value))
    return sorted(changes, key=lambda change: (change.fixed - change.broken, change.label))


def _compute_binomial_cdf(success_count: int, trial_count: int) -> float:
    from scipy.special import bdtr  # the server imports this module but never compares

    return float(bdtr(success_count, trial_count, 0.5))


def _merge_changes(routes: Sequence[RouteChange], entities: Sequence[RouteChange]) -> list[RouteChange]:
    """Return one change for each row. If its route and its entities both changed, a broken one takes precedence."""
    ranks = {change.example: EFFECTS.index(change.effect) for change in routes}
    kept = [change for change in entities if EFFECTS.index(change.effect) < ranks.get(change.example, len(EFFECTS))]
    replaced = {change.example for change in kept}
    return [*(change for change in routes if change.example not in replaced), *kept]


def _compute_name_effects(changes: Sequence[RouteChange]) -> list[NameEffect]:
    first_causes: dict[tuple[str, str], MentionChange] = {}
    counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for change in changes:
        for key, cause in {(normalize_text(cause.name), cause.kind): cause for cause in change.causes}.items():
            first_causes.setdefault(key, cause)
            counts[key][change.effect] += 1
    effects = [
        NameEffect(
            cause.name, cause.kind, cause.mention.types, cause.mention.sources, *map(counts[key].__getitem__, EFFECTS)
        )
        for key, cause in first_causes.items()
    ]
    return sorted(effects, key=lambda effect: (-effect.broken, -effect.fixed, -effect.changed, effect.name))
