"""Ranking of the records that fit a span: by relations, then match quality, then having an ID, then popularity."""

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from operator import itemgetter
from typing import NamedTuple

from kbgate.kb.record_reader import Record, RecordSet
from kbgate.linking.mentions import MatchKind
from kbgate.text.normalization import NormalizationOptions
from kbgate.text.variants import classify_match

EXACT_ODDS = 100.0  # that a span refers to a record with its match key, and not to something that the KB lacks
_RELATED_ODDS_FACTOR = 100.0
_CONFLICT_ODDS_FACTOR = 0.003
_UNRELATED_SHARE = 0.02  # of all unrelated records of a name together, if it has a related one
# Weights among the related records of a name, or among its unrelated ones.
_VARIANT_WEIGHT = 0.1
_NO_ID_WEIGHT = 0.1
_RESPELLED_WEIGHT = 0.6  # on the popularity of a name in another script or with other accents than the text's
_POPULARITY_EXPONENT = 1.5
_MIN_POPULARITY_RATIO = 0.02


class Span(NamedTuple):
    """A text to resolve, and the raw types that its record may have."""

    text: str
    types: tuple[str, ...]


class NameMatch(NamedTuple):
    """A match key that a span may stand for, with the odds against the KB lacking the span's entity."""

    key: str
    match: MatchKind | None  # None if the span itself has this key
    odds: float
    record_set: RecordSet


class SpanContext(NamedTuple):
    """What the other spans of an utterance name."""

    name_keys: AbstractSet[str]
    referrer_types: Mapping[str, AbstractSet[str]]  # by key, the types of their records that are related to that key
    keys_by_name: Mapping[str, str]  # for the canonical names of records that matched through another name

    def is_related(self, record: Record, key: str) -> bool:
        """Return whether ``record``, which matched ``key``, is related to another span in either direction."""
        if not self.name_keys.isdisjoint(record.related_keys):
            return True
        referrers = self.referrer_types.get(self.keys_by_name.get(record.name, key)) or self.referrer_types.get(key)
        # A song that is related to a name supports the singer with that name, and not a song with it.
        return referrers is not None and record.type not in referrers


class RankedRecord(NamedTuple):
    """A record, and the probability that it is the one meant, given that the span is correct."""

    record: Record
    match: MatchKind
    probability: float
    is_related: bool


def rank_records(
    span: Span,
    names: Sequence[NameMatch],
    options: NormalizationOptions,
    context: SpanContext | None = None,
    has_conflict: bool = False,
) -> list[RankedRecord]:
    """Return the records of ``names``, best first, or none if the span is likelier to be absent from the KB.

    ``has_conflict`` means that another span names, say, a singer who has none of these records.
    """
    groups = []
    for name in names:
        ranked = _rank_name(span, name, options, context)
        factor = _RELATED_ODDS_FACTOR if ranked[0].is_related else _CONFLICT_ODDS_FACTOR if has_conflict else 1
        groups.append((name.odds * factor, ranked))
    groups.sort(key=lambda group: -group[0])
    results, total, seen, limit = [], 1 + sum(odds for odds, _ in groups), set(), 1.0
    if total < 2 and all(name.match for name in names):  # near misses must be likelier than none
        return []
    for odds, ranked in groups:
        for record, match, share, is_related in ranked:
            if (identity := (record.source, record.type, record.id, record.name)) not in seen:
                seen.add(identity)
                limit = min(limit, share * odds / total)
                results.append(RankedRecord(record, match, limit, is_related))
    return results


def _rank_name(
    span: Span, name: NameMatch, options: NormalizationOptions, context: SpanContext | None
) -> list[RankedRecord]:
    """Return the records of one ``name``, best first, with probabilities that sum to at most 1."""
    records, total_count, _ = name.record_set
    ranked = []
    for record in _drop_duplicates(records) if len(records) > 1 else records:
        match = name.match or (
            "variant" if record.is_derived else classify_match(span.text, record.matched_name, options)
        )
        ranked.append(RankedRecord(record, match, 1.0, context is not None and context.is_related(record, name.key)))
    if len(ranked) == 1 and total_count == len(records):
        return ranked
    related, unrelated = ([item for item in ranked if item.is_related == value] for value in (True, False))
    omitted_count = total_count - len(records)  # past the reader's bound, which lists related records first
    if not (related and unrelated):
        return _share_probability(span, ranked, omitted_count, 1)
    return _share_probability(span, related, 0, 1 - _UNRELATED_SHARE) + _share_probability(
        span, unrelated, omitted_count, _UNRELATED_SHARE
    )


def _share_probability(
    span: Span, items: Sequence[RankedRecord], omitted_count: int, probability: float
) -> list[RankedRecord]:
    """Sort ``items``, and divide ``probability`` among them and ``omitted_count`` records like the last one."""
    records, entries = [item.record for item in items], []
    # Counts such as plays are comparable only within a source. Otherwise Zipf's law gives a percentile's weight.
    has_counts = all(record.source == records[0].source and record.raw_popularity is not None for record in records)
    for item, record in zip(items, records, strict=True):
        popularity = (record.raw_popularity or 0) if has_counts else 1 / (1 + _MIN_POPULARITY_RATIO - record.popularity)
        if span.text.casefold() not in record.matched_name.casefold():
            popularity *= _RESPELLED_WEIGHT
        is_variant = record.is_derived or item.match == "variant"
        entries.append(((is_variant, record.id is None, -popularity, span.types.index(record.type)), popularity, item))
    entries.sort(key=itemgetter(0))
    max_popularity, weights, weight = max(map(itemgetter(1), entries)) or 1, [], 1.0
    for (is_variant, lacks_id, *_), popularity, _ in entries:
        popularity_weight = max(popularity / max_popularity, _MIN_POPULARITY_RATIO) ** _POPULARITY_EXPONENT
        weight = min(weight, _VARIANT_WEIGHT**is_variant * _NO_ID_WEIGHT**lacks_id * popularity_weight)
        weights.append(weight)
    scale = probability / (sum(weights) + omitted_count * weight)
    return [
        RankedRecord(item.record, item.match, weight * scale, item.is_related)
        for (_, _, item), weight in zip(entries, weights, strict=True)
    ]


def _drop_duplicates(records: Sequence[Record]) -> list[Record]:
    """Drop each record without an ID whose name and type another record has, since it is identified by those."""
    seen, kept = {(record.name, record.type) for record in records if record.id is not None}, []
    for record in records:
        if record.id is not None or (record.name, record.type) not in seen:
            seen.add((record.name, record.type))
            kept.append(record)
    return kept
