"""Entities for a model with span labels: choosing among the tagger's candidate spans with the KB's evidence."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.kb.redirects import RedirectTable
from kbgate.linking.mentions import MentionBatch
from kbgate.linking.resolver import Resolver
from kbgate.linking.resolver_ranking import Span
from kbgate.model.results import PredictionBatch
from kbgate.model.slots import SlotSpans, SlotTagger
from kbgate.text.normalization import IndexArray

MIN_SLOT_PROBABILITY = 0.4
# Factors on the odds of a span that names a record. The longer the name is, the less likely is a coincidence.
_EXACT_FACTOR_PER_BYTE, _NEUTRAL_BYTES, _MAX_EXTRA_BYTES = 1.7, 6, 12
# The near search costs as much as the tagger, so it is spent only on spans that it could promote.
_MIN_NEAR_BYTES, _MIN_WEAK_NEAR_BYTES = 9, 12
_WEAK_PROBABILITY = 0.2
_MAX_WEAK_RANK = 12  # among the candidates of a row
_MAX_GROUP_SIZE = 64  # choosing takes quadratic time, and repetitive text can chain thousands of candidates


class ChosenSpan(NamedTuple):
    """A slot value at ``[start, end)`` of its row's text, with the probability that it is correct."""

    row: int
    start: int
    end: int
    slot: str | None  # None stands for the type of the resolved record
    probability: float
    span: Span


class SlotChooser:
    """Turns the candidates of ``tagger`` into spans without overlaps. Thread-safe."""

    def __init__(self, tagger: SlotTagger) -> None:
        self._tagger = tagger
        self._get_types = lru_cache(maxsize=16_384)(self._compute_types)

    def choose_spans(
        self, matches: MentionBatch, selected: NDArray[np.bool_], output: PredictionBatch, resolver: Resolver
    ) -> list[ChosenSpan]:
        """Return the slot values of a batch, by row and start, given ``Linker.link_with_overlaps`` and the labels."""
        label_ids, is_answered = output.probabilities.argmax(1), output.get_answered_mask()
        tagged, texts = self._tagger.tag(matches, selected, label_ids), matches.normalized.texts
        order, slots, redirects = (
            _select_candidates(tagged, matches, is_answered),
            self._tagger.slot_names,
            resolver.redirects,
        )
        columns = (column[order].tolist() for column in (*tagged, label_ids[tagged.rows]))
        candidates = [
            ChosenSpan(
                row,
                start,
                end,
                slots[slot_id],
                probability,
                Span(texts[row][start:end], self._get_types(slot_id, label_id, redirects)),
            )
            for row, start, end, slot_id, probability, label_id in zip(*columns, strict=True)
        ]
        groups = list(_group_overlapping(candidates))
        factors = iter(_compute_factors(list(filter(_is_undecided, groups)), resolver))
        return [
            span
            for group in groups
            for span in (_choose_in_group(group, next(factors)) if _is_undecided(group) else group)
        ]

    def _compute_types(self, slot_id: int, label_id: int, redirects: RedirectTable) -> tuple[str, ...]:
        """Return the slot's raw types, then those of its domains that the KB gained after training."""
        types, domains = (
            self._tagger.get_slot_types(slot_id, label_id),
            self._tagger.get_slot_domains(slot_id, label_id),
        )
        known_types = {*types, *self._tagger.match_encoder.type_encoder.type_vectorizer.vocabulary}
        new_types = (name for name, values in redirects.domains_by_type.items() if not set(values).isdisjoint(domains))
        return *types, *sorted(set(new_types) - known_types)


def _select_candidates(tagged: SlotSpans, matches: MentionBatch, is_answered: NDArray[np.bool_]) -> IndexArray:
    """Return the indices of the spans that are likely, or that KB evidence could make likely, by row and start."""
    rows, starts, ends, _, probabilities = tagged
    is_alternative = is_answered[rows] & (np.arange(len(rows)) - rows.searchsorted(rows) < _MAX_WEAK_RANK)
    is_match = np.isin(rows << 40 | starts << 20 | ends, matches.rows << 40 | matches.starts << 20 | matches.ends)
    is_long = ends - starts >= 4 - is_match  # no shorter span has a factor above 1
    kept = ((probabilities >= _WEAK_PROBABILITY) | (is_long & (is_match | is_alternative))).nonzero()[0]
    return kept[np.lexsort((starts[kept], rows[kept]))]


def _group_overlapping(candidates: Sequence[ChosenSpan]) -> Iterator[list[ChosenSpan]]:
    """Split ``candidates``, which are sorted by row and start, into groups that overlap transitively."""
    group: list[ChosenSpan] = []
    group_end = 0
    for candidate in candidates:
        if group and (candidate.start >= group_end or candidate.row != group[0].row):
            yield group
            group, group_end = [], 0
        if len(group) < _MAX_GROUP_SIZE:
            group.append(candidate)
            group_end = max(group_end, candidate.end)
    if group:
        yield group


def _is_undecided(group: Sequence[ChosenSpan]) -> bool:
    return len(group) > 1 or group[0].probability < MIN_SLOT_PROBABILITY


def _compute_factors(groups: Sequence[Sequence[ChosenSpan]], resolver: Resolver) -> list[list[float]]:
    """Return for each candidate the factor on its odds, which is above 1 if it names a record exactly or nearly."""
    exact_names = iter(resolver.find_exact_names([candidate.span for group in groups for candidate in group]))
    factors, searches = [], []
    for group in groups:
        lengths = [len(candidate.span.text.encode(errors="replace")) for candidate in group]
        exact_lengths = [length if next(exact_names) else 0 for length in lengths]
        factors.append(
            [
                _EXACT_FACTOR_PER_BYTE ** min(max(length - _NEUTRAL_BYTES, 0), _MAX_EXTRA_BYTES)
                for length in exact_lengths
            ]
        )
        longest_exact = max(exact_lengths)
        for index, (candidate, length) in enumerate(zip(group, lengths, strict=True)):
            min_length = _MIN_NEAR_BYTES if candidate.probability >= _WEAK_PROBABILITY else _MIN_WEAK_NEAR_BYTES
            if length >= min_length and length > longest_exact and candidate.span.types:
                searches.append((factors[-1], index, candidate.span))
    near_names = resolver.find_near_names([span for _, _, span in searches])
    for (group_factors, index, _), names in zip(searches, near_names, strict=True):
        group_factors[index] = 1 + sum(name.odds for name in names)
    return factors


def _choose_in_group(group: Sequence[ChosenSpan], factors: Sequence[float]) -> list[ChosenSpan]:
    """Return the most probable spans that do not overlap, after multiplying each one's odds by its factor."""
    gains = [
        (candidate, candidate.probability * (factor - 1))
        for candidate, factor in zip(group, factors, strict=True)
        if factor > 1
    ]
    scored = []
    for candidate, factor in zip(group, factors, strict=True):
        if (weight := candidate.probability * factor) >= MIN_SLOT_PROBABILITY:
            # Overlapping spans exclude each other, so one's gain in probability is the other's loss.
            total = 1 + sum(gain for other, gain in gains if has_overlap(candidate, other))
            scored.append((weight / total, candidate))
    chosen: list[ChosenSpan] = []
    for probability, candidate in sorted(scored, reverse=True):
        if probability >= MIN_SLOT_PROBABILITY and not any(has_overlap(candidate, other) for other in chosen):
            chosen.append(candidate._replace(probability=probability))
    return sorted(chosen)


def has_overlap(first: ChosenSpan, second: ChosenSpan) -> bool:
    """Return whether two spans of one row overlap."""
    return first.start < second.end and second.start < first.end
