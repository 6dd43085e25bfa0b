"""Finding the rows that two classifiers route differently, and the mentions that cause each difference."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from kbgate.errors import KbgateError
from kbgate.evaluation.batches import iter_example_batches
from kbgate.evaluation.entity_metrics import has_entity_labels
from kbgate.files.corpus import Example
from kbgate.linking.batching import batch_texts
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import Mention, MentionBatch
from kbgate.model.classifier import Classifier
from kbgate.model.results import AnyPrediction, Entity, ParsedPrediction

type Effect = Literal["broken", "fixed", "changed"]
type _MentionsBySpan = dict[tuple[int, int], tuple[Mention, tuple[str, ...]]]  # with the types that relations support

EFFECTS: tuple[Effect, ...] = ("broken", "fixed", "changed")


@dataclass(frozen=True)
class Router:
    """A classifier bound to a task and language. If ``use_knowledge`` is False, the model receives no mentions."""

    classifier: Classifier
    task: str
    language: str | None = None
    use_knowledge: bool = True

    @property
    def description(self) -> str:
        """The model's ID prefix, and the KB's file name and version."""
        linker, model = self.classifier.linker, f"model {self.classifier.id[:8]}"
        return f"{model}, {linker.kb.path.name} version {linker.version}" if linker.kb and self.use_knowledge else model

    def check_labels(self, examples: Sequence[Example]) -> None:
        """Reject labeled ``examples`` that share no label with the task, since their accuracy is always 0."""
        gold_labels = {example.label for example in examples} - {None}
        task_labels = self.classifier.model.tasks[self.task].labels
        if gold_labels and gold_labels.isdisjoint(task_labels):
            raise KbgateError(
                f"{examples[0].path} has none of the model's labels, such as {task_labels[0]!r}, "
                "so any change would pass. Check the file and --label-column."
            )

    def link_batch(self, texts: Sequence[str], *, fuzzy: bool = False) -> MentionBatch:
        """Return the mentions that the model receives for ``texts``. ``fuzzy`` adds near misses, if it uses any."""
        model = self.classifier.model
        uses_fuzzy = model.uses_fuzzy or model.tasks[self.task].slots is not None
        return self._predictor.linker.link_batch(texts, fuzzy=fuzzy and uses_fuzzy)

    def predict_batch(self, texts: Sequence[str], *, entities: bool = False) -> Sequence[AnyPrediction]:
        """Return one prediction for each of ``texts``, a batch from ``batch_texts``."""
        if entities:
            return self._predictor.parse_batch(texts, language=self.language, task=self.task).predictions[self.task]
        outputs = self._predictor.predict_batch(self.link_batch(texts), language=self.language, task=self.task)
        return outputs[self.task].to_predictions()

    def find_causal_mentions(self, text: str) -> list[Mention]:
        """Return the mentions whose ablation changes the label of ``text``."""
        classifier = self.classifier
        [language_id] = classifier.infer_language_ids([text], self.language)  # explain rejects an ambiguous script
        explanation = classifier.ablate_mentions(text, classifier.linker.link(text), language_id, self.task)
        return [entry.mention for entry in explanation.mentions if entry.label_without != explanation.prediction.label]

    @cached_property
    def _predictor(self) -> Classifier:
        model = self.classifier.model
        if self.use_knowledge or model.knowledge is None:
            return self.classifier
        # Filtering a batch's mentions would not be enough, since the cascade adds fuzzy ones from the linker.
        return Classifier(replace(model, knowledge=replace(model.knowledge, kb_path=None, providers=())), Linker(None))


class MentionChange(NamedTuple):
    """A mention that only one router finds, or whose types, domains, related types or best record differ."""

    kind: Literal["added", "removed", "retyped", "reranked"]
    mention: Mention

    @property
    def name(self) -> str:
        """The text of the mention or, for a fuzzy match, the KB name, which is what ``kb block`` needs."""
        is_fuzzy = self.mention.match not in ("exact", "variant")
        return self.mention.entities[0] if is_fuzzy and self.mention.entities else self.mention.text


class RouteChange(NamedTuple):
    """A row whose predictions differ. ``effect`` is ``changed`` if its correctness is the same or unknown."""

    example: Example
    effect: Effect
    old: AnyPrediction
    new: AnyPrediction
    causes: tuple[MentionChange, ...]

    def to_json(self) -> dict[str, Any]:
        """Return an item of ``changes`` in ``compare --json``."""
        return {
            "text": self.example.text,
            "label": self.example.label,
            "line": self.example.line,
            "effect": self.effect,
            "old": self.old.to_json(),
            "new": self.new.to_json(),
            "names": [{"name": cause.name, "change": cause.kind} for cause in self.causes],
        }


class ParsedPair(NamedTuple):
    """A row with span labels or gold IDs, and both routers' predictions."""

    example: Example
    old: ParsedPrediction
    new: ParsedPrediction


class RouteDiff(NamedTuple):
    """The rows whose label or abstention changed, and the inputs of the metrics. The counts are by gold label."""

    changes: list[RouteChange]
    gold_counts: Counter[str]  # of in-scope rows
    correct_counts: Counter[str]  # of the new router's predictions
    parsed_pairs: list[ParsedPair]


def diff_routes(old: Router, new: Router, examples: Sequence[Example]) -> RouteDiff:
    """Predict ``examples`` with ``old`` and ``new``, and return the differences."""
    diff = RouteDiff([], Counter(), Counter(), [])
    out_of_scope = {*old.classifier.model.out_of_scope, *new.classifier.model.out_of_scope}
    needs_entities = old.use_knowledge and new.use_knowledge and any(map(has_entity_labels, examples))
    changed = []
    for rows, texts in iter_example_batches(examples, "Comparing"):
        # Equal mentions do not imply equal predictions, which also depend on relations, records and near misses.
        predictions = (router.predict_batch(texts, entities=needs_entities) for router in (old, new))
        for example, before, after in zip(rows, *predictions, strict=True):
            if (before.label, before.abstain) != (after.label, after.abstain):
                changed.append((example, before, after))
            if example.label in out_of_scope:
                continue
            if example.label is not None:
                diff.gold_counts[example.label] += 1
                diff.correct_counts[example.label] += after.label == example.label
            if needs_entities and has_entity_labels(example):
                diff.parsed_pairs.append(ParsedPair(example, before, after))
    mention_changes = diff_mentions(old, new, [example.text for example, _, _ in changed])
    is_same_model = old.classifier.id == new.classifier.id
    for (example, before, after), causes in zip(changed, mention_changes, strict=True):
        if is_same_model and len(causes) > 1:  # if no mention is causal on its own, they are jointly causal
            causes = _filter_causal(causes, old, new, example.text) or causes
        elif causes and not is_same_model:
            causes = _filter_causal(causes, old, new, example.text)
        effect = _classify_change(example.label, before.label, after.label, out_of_scope)
        diff.changes.append(RouteChange(example, effect, before, after, tuple(causes)))
    return diff


def diff_mentions(old: Router, new: Router, texts: Sequence[str]) -> Iterator[list[MentionChange]]:
    """Yield the mentions of each of ``texts`` that differ between the routers, or if none do, the near misses."""

    def diff_batch(batch: Sequence[str], fuzzy: bool) -> Iterator[list[MentionChange]]:
        return map(_diff_row_mentions, *(_link_by_span(router, batch, fuzzy) for router in (old, new)), strict=True)

    for batch in batch_texts(texts):
        rows = list(diff_batch(batch, fuzzy=False))
        unexplained = [text for text, changes in zip(batch, rows, strict=True) if not changes]
        fuzzy_rows = diff_batch(unexplained, fuzzy=True) if unexplained else iter(())
        yield from (changes or next(fuzzy_rows) for changes in rows)


def has_overlap(first: Mention, second: Mention | Entity) -> bool:
    """Return whether the spans of ``first`` and ``second`` share a character."""
    return first.start < second.end and second.start < first.end


def _classify_change(gold: str | None, old: str, new: str, out_of_scope: Collection[str]) -> Effect:
    if old == new or gold in out_of_scope or gold not in (old, new):
        return "changed"
    return "broken" if gold == old else "fixed"


def _link_by_span(router: Router, texts: Sequence[str], fuzzy: bool) -> list[_MentionsBySpan]:
    batch = router.link_batch(texts, fuzzy=fuzzy)
    related_types = (batch.type_sets[index].types for index in batch.related_type_set_ids.tolist())
    return [
        {(mention.start, mention.end): (mention, next(related_types)) for mention in mentions}
        for mentions in router.classifier.linker.build_mentions(batch)
    ]


def _diff_row_mentions(old: _MentionsBySpan, new: _MentionsBySpan) -> list[MentionChange]:
    old_types = {span: (mention.types, mention.domains) for span, (mention, _) in old.items()}
    changes = [
        MentionChange("retyped" if span in old else "added", mention)
        for span, (mention, _) in new.items()
        if old_types.get(span) != (mention.types, mention.domains)
    ]
    for removed in (mention for span, (mention, _) in old.items() if span not in new):
        # The longest of overlapping matches is kept, so a shorter one appears or disappears only as a side effect.
        overlapping = [change for change in changes if change.kind == "added" and has_overlap(change.mention, removed)]
        if all(len(change.mention.text) < len(removed.text) for change in overlapping):
            changes = [change for change in changes if change not in overlapping] + [MentionChange("removed", removed)]
    # An added or removed name also changes its neighbors' related types, so those count only as the sole difference.
    return changes or [
        MentionChange("retyped", mention) for span, (mention, related) in new.items() if related != old[span][1]
    ]


def _filter_causal(changes: Sequence[MentionChange], old: Router, new: Router, text: str) -> list[MentionChange]:
    """Return the ``changes`` that overlap a mention on which either router's label for ``text`` depends."""
    causal = [mention for router in (old, new) if router.use_knowledge for mention in router.find_causal_mentions(text)]
    return [change for change in changes if any(has_overlap(change.mention, mention) for mention in causal)]
