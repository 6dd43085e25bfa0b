"""Slot values for a model without span labels: what fills the wordings that usually surround a KB name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from kbgate.evaluation.batches import LogBatch
from kbgate.linking.batching import MAX_BATCH_TEXTS
from kbgate.linking.linker import Linker
from kbgate.linking.resolver import Resolver
from kbgate.linking.resolver_ranking import Span
from kbgate.model.results import Entity, ParsedPrediction
from kbgate.pipelines.feedback.observations import (
    FUZZY_MATCHES,
    MAX_EXAMPLE_LENGTH,
    BoundedCounter,
    FuzzyMatch,
    Observation,
)

MIN_TEMPLATE_NAMES = 3
MIN_TEMPLATE_PRECISION = 0.3  # the ratio of a template's distinct fillers that are KB names
_MAX_CONTEXT_LENGTH = 30
_FINAL_PUNCTUATION = " .!?。！？"

type _Template = tuple[str, str]  # the text before and after a name


class _Row(NamedTuple):
    spans: tuple[tuple[int, int], ...]  # of the entities
    only_type: str | None  # set if the row has exactly one entity


class _Filler(NamedTuple):
    template: _Template
    text: str
    row_count: int
    example: str


class TemplateObserver:
    """Learns templates such as "play {}" from the rows with one entity, and collects their other fillers."""

    def __init__(self, linker: Linker) -> None:
        self._linker = linker
        self.counter = BoundedCounter[str, _Row]()

    def add_batch(self, batch: LogBatch, predictions: Sequence[ParsedPrediction]) -> None:
        """Count the texts of ``batch``, with the entities of their ``predictions``."""
        for text, count, prediction in zip(batch.texts, batch.counts, predictions, strict=True):
            if len(text) <= MAX_EXAMPLE_LENGTH:
                self.counter.add(text.rstrip(_FINAL_PUNCTUATION), _describe_row(prediction.entities), count)

    def iter_observations(self) -> Iterable[Observation]:
        """Yield the fillers that are not KB names of their template's types."""
        type_counts: defaultdict[_Template, Counter[str]] = defaultdict(Counter)
        for text, row, _ in self.counter:
            if row.only_type:
                [(start, end)] = row.spans
                if 0 < start + len(text[end:]) <= _MAX_CONTEXT_LENGTH:
                    type_counts[text[:start], text[end:]][row.only_type] += 1
        templates = {key: counts for key, counts in type_counts.items() if counts.total() >= MIN_TEMPLATE_NAMES}
        fillers = list(self._iter_fillers(templates))
        filler_counts = Counter(filler.template for filler in fillers)
        precisions = {key: counts.total() / (counts.total() + filler_counts[key]) for key, counts in templates.items()}
        types = {key: tuple(name for name, _ in counts.most_common()) for key, counts in templates.items()}
        reliable = (filler for filler in fillers if precisions[filler.template] >= MIN_TEMPLATE_PRECISION)
        for batch in batched(reliable, MAX_BATCH_TEXTS):
            rows = [[Span(filler.text, types[filler.template])] for filler in batch]
            results = Resolver(self._linker).resolve_rows(rows, search_near=True)
            for (template, text, count, example), [ranked] in zip(batch, results, strict=True):
                if not ranked:
                    yield Observation(text, types[template][0], None, count, precisions[template], example)
                elif (best := ranked[0]).match in FUZZY_MATCHES:
                    fuzzy_match = FuzzyMatch(best.record.name, best.record.id, best.match)
                    yield Observation(text, best.record.type, fuzzy_match, count, precisions[template], example)

    def _iter_fillers(self, templates: Iterable[_Template]) -> Iterator[_Filler]:
        """Match each text with its longest template, and yield the filler unless entities cover most of it."""
        suffixes: defaultdict[str, set[str]] = defaultdict(set)
        for prefix, suffix in templates:
            suffixes[prefix].add(suffix)
        for text, row, count in self.counter:
            spans = [
                (start, end)
                for start in range(min(len(text), _MAX_CONTEXT_LENGTH + 1))
                if text[:start] in suffixes
                for end in range(max(start, len(text) - _MAX_CONTEXT_LENGTH - 1) + 1, len(text) + 1)
                if text[end:] in suffixes[text[:start]]
            ]
            if spans:
                start, end = min(spans, key=lambda span: span[1] - span[0])
                covered = sum(max(0, min(end, last) - max(start, first)) for first, last in row.spans)
                if 2 * covered <= end - start:
                    yield _Filler((text[:start], text[end:]), text[start:end].strip(), count, text)


def _describe_row(entities: Sequence[Entity]) -> _Row:
    return _Row(
        tuple((entity.start, entity.end) for entity in entities), entities[0].type if len(entities) == 1 else None
    )
