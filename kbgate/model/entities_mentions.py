"""Entities for a model without span labels: the mentions that ``MentionSelector`` keeps, as spans to resolve."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.linker import Linker
from kbgate.linking.mentions import MentionBatch, select_texts
from kbgate.linking.resolver import Resolver
from kbgate.linking.resolver_ranking import Span
from kbgate.model.entities_selection import MIN_MENTION_PROBABILITY, MentionSelector
from kbgate.model.entities_slots import ChosenSpan, has_overlap
from kbgate.model.fuzzy_mentions import add_fuzzy_mentions, get_fuzzy_mask
from kbgate.text.normalization import IndexArray

_MIN_FUZZY_AFFINITY = 0.5  # a fuzzy mention is a coincidence unless the label calls for its domain
_CERTAIN_PROBABILITY = 0.95  # a row with such an exact mention is spared the fuzzy search


def choose_mentions(
    selector: MentionSelector, linker: Linker, batch: MentionBatch, label_ids: IndexArray
) -> list[ChosenSpan]:
    """Return the mentions of ``batch`` that are likely to be slot values, by row and start."""
    return _convert_mentions(selector, linker, batch, label_ids, np.ones(len(batch.rows), bool))


def add_fuzzy_spans(
    chosen: list[ChosenSpan],
    selector: MentionSelector,
    linker: Linker,
    batch: MentionBatch,
    label_ids: IndexArray,
    resolver: Resolver,
) -> list[ChosenSpan]:
    """Return ``chosen`` with the fuzzy mentions that suit the label and resolve, instead of the spans they overlap."""
    is_searched = selector.get_label_affinities()[label_ids] >= _MIN_FUZZY_AFFINITY
    is_searched[[value.row for value in chosen if value.probability >= _CERTAIN_PROBABILITY]] = False
    if not len(rows := is_searched.nonzero()[0]):
        return chosen
    batch, label_ids = add_fuzzy_mentions(select_texts(batch, is_searched), linker), label_ids[rows]
    if not (is_fuzzy := get_fuzzy_mask(batch)).any():
        return chosen
    is_eligible = is_fuzzy & (selector.compute_affinities(batch, label_ids) >= _MIN_FUZZY_AFFINITY)
    fuzzy = _convert_mentions(selector, linker, batch, label_ids, is_eligible)
    fuzzy_by_row = defaultdict[int, list[ChosenSpan]](list)
    for value, [ranked] in zip(
        fuzzy, resolver.resolve_rows([[value.span] for value in fuzzy], search_near=True), strict=True
    ):
        if ranked:
            fuzzy_by_row[row := int(rows[value.row])].append(value._replace(row=row))
    kept = [
        value for value in chosen if not any(has_overlap(value, other) for other in fuzzy_by_row.get(value.row, ()))
    ]
    return sorted(kept + [value for values in fuzzy_by_row.values() for value in values])


def _convert_mentions(
    selector: MentionSelector,
    linker: Linker,
    batch: MentionBatch,
    label_ids: IndexArray,
    is_eligible: NDArray[np.bool_],
) -> list[ChosenSpan]:
    probabilities, texts, chosen = selector.compute_probabilities(batch, label_ids), batch.normalized.texts, []
    kept = (is_eligible & (probabilities >= MIN_MENTION_PROBABILITY)).nonzero()[0]
    columns = batch.rows, batch.starts, batch.ends, batch.type_set_ids, label_ids[batch.rows], probabilities
    for row, start, end, type_set_id, label_id, probability in zip(
        *(column[kept].tolist() for column in columns), strict=True
    ):
        types = selector.select_types(batch.type_sets[type_set_id], label_id, linker.redirects)
        chosen.append(ChosenSpan(row, start, end, None, probability, Span(texts[row][start:end], types)))
    return chosen
