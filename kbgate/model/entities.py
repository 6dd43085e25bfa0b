"""Entity extraction: the spans that the model chooses, each with the KB record that it refers to."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.linker import Linker
from kbgate.linking.mentions import MentionBatch, filter_mentions
from kbgate.linking.resolver import Resolver
from kbgate.linking.resolver_ranking import RankedRecord
from kbgate.model.components import Model
from kbgate.model.entities_mentions import add_fuzzy_spans, choose_mentions
from kbgate.model.entities_selection import MentionSelector
from kbgate.model.entities_slots import ChosenSpan, SlotChooser
from kbgate.model.results import Entity, EntityCandidate, PredictionBatch

MAX_CANDIDATES = 5


class EntityExtractor:
    """Extracts the entities of one task of a model. Thread-safe."""

    def __init__(self, model: Model, task: str) -> None:
        tagger = model.tasks[task].slots
        self._chooser = SlotChooser(tagger) if tagger else MentionSelector(model, task)
        self._searches_near = tagger is not None or model.uses_fuzzy

    def extract_entities(
        self,
        linker: Linker,
        matches: MentionBatch,
        selected: NDArray[np.bool_],
        output: PredictionBatch,
        attributes: Mapping[str, str] | None,
    ) -> list[tuple[Entity, ...]]:
        """Return each row's entities, given the result of ``linker.link_with_overlaps`` and the predicted labels."""
        resolver = Resolver(linker, attributes)
        if isinstance(self._chooser, SlotChooser):
            chosen = self._chooser.choose_spans(matches, selected, output, resolver)
        else:
            batch, label_ids = filter_mentions(matches, selected), output.probabilities.argmax(1)
            chosen = choose_mentions(self._chooser, linker, batch, label_ids)
            if self._searches_near:
                chosen = add_fuzzy_spans(chosen, self._chooser, linker, batch, label_ids, resolver)
        rows = [list(row) for _, row in groupby(chosen, attrgetter("row"))]
        spans = [[value.span for value in row] for row in rows]
        results = resolver.resolve_rows(spans, search_near=self._searches_near)
        entities: list[tuple[Entity, ...]] = [()] * len(output.probabilities)
        for row, row_results in zip(rows, results, strict=True):
            entities[row[0].row] = tuple(map(_build_entity, row, row_results, strict=True))
        if linker.providers:
            _fill_from_providers(entities, linker, filter_mentions(matches, selected), chosen)
        return entities


def _build_entity(value: ChosenSpan, ranked: Sequence[RankedRecord]) -> Entity:
    _, start, end, slot, probability, span = value
    if not ranked:
        return Entity(start, end, span.text, slot or span.types[0], None, None, None, None, None, probability, {}, ())
    record, match, record_probability, _ = ranked[0]
    candidates = tuple(
        EntityCandidate(other.id, other.name, other.type, other.source, probability * other_probability)
        for other, _, other_probability, _ in ranked[1 : 1 + MAX_CANDIDATES]
    )
    fields = record.type, record.id, record.name, record.source, match, probability * record_probability
    return Entity(start, end, span.text, slot or record.type, *fields, dict(record.attributes), candidates)


def _fill_from_providers(
    entities: list[tuple[Entity, ...]], linker: Linker, batch: MentionBatch, chosen: Sequence[ChosenSpan]
) -> None:
    """Give each entity without a record the name and type from a provider's mention of its span, if there is one."""
    provider_names, types = {provider.name for provider in linker.providers}, (value.span.types for value in chosen)
    for row, mentions in enumerate(linker.build_mentions(batch)):
        mention_by_span, filled = {(mention.start, mention.end): mention for mention in mentions}, []
        for entity, span_types in zip(entities[row], types, strict=False):
            mention, fields = mention_by_span.get((entity.start, entity.end)), {}
            if entity.name is None and mention and (sources := provider_names.intersection(mention.sources)):
                for raw_type in [raw_type for raw_type in span_types if raw_type in mention.types][:1]:
                    name = (*mention.entities, mention.text)[0]
                    fields = {"type": raw_type, "name": name, "source": min(sources), "match": mention.match}
            filled.append(entity._replace(**fields))  # type: ignore[arg-type]
        entities[row] = tuple(filled)
