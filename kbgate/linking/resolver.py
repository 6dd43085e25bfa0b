"""The resolver: from the spans of an utterance to KB records, or to none."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

from kbgate.errors import KbgateError
from kbgate.kb.record_reader import RecordQuery
from kbgate.linking.linker import Linker
from kbgate.linking.resolver_ranking import EXACT_ODDS, NameMatch, RankedRecord, Span, SpanContext, rank_records
from kbgate.text.normalization import normalize_names

_CONTEXT_RADIUS = 3  # spans on each side that may be related, which keeps a long text linear
_MAX_NEAR_KEYS = 4
_MAX_CHECKED_RELATED_KEYS = 3
_NEAR_LOG_ODDS_OFFSET = -1.2  # a wrong ID is worse than none


def validate_attributes(attributes: Mapping[str, str] | None) -> None:
    """Reject ``attributes`` that no stored value could equal."""
    if attributes is not None and not isinstance(attributes, Mapping):
        raise KbgateError(f"attributes must be a mapping, such as {{'region': 'CN'}}, got {attributes!r}.")
    for name, value in (attributes or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise KbgateError(f"attributes must map strings to strings, got {name!r}: {value!r}. Convert it with str.")


class Resolver:
    """Resolves the spans of one batch to records that do not contradict ``attributes``. Not thread-safe."""

    def __init__(self, linker: Linker, attributes: Mapping[str, str] | None = None) -> None:
        self._linker, self._attributes = linker, attributes or {}
        self.redirects = linker.redirects
        self._keys: dict[str, str] = {}  # by text
        self._exact_names: dict[Span, list[NameMatch]] = {}
        self._near_names: dict[Span, list[NameMatch]] = {}

    def find_exact_names(self, spans: Sequence[Span]) -> list[list[NameMatch]]:
        """Return for each of ``spans`` its own key, or nothing if that has no record of the span's types."""
        if missing := [span for span in dict.fromkeys(spans) if span not in self._exact_names]:
            self._add_keys(span.text for span in missing)
            self._exact_names.update((span, []) for span in missing)
            missing = [span for span in missing if span.types]
            queries = [RecordQuery(self._keys[span.text], span.types, (), self._attributes) for span in missing]
            for span, query, record_set in zip(missing, queries, self._linker.find_records(queries), strict=True):
                if record_set.records:
                    self._exact_names[span].append(NameMatch(query.key, None, EXACT_ODDS, record_set))
        return list(map(self._exact_names.__getitem__, spans))

    def find_near_names(self, spans: Sequence[Span]) -> list[list[NameMatch]]:
        """Return for each of ``spans`` the other keys that sound or look like it and have a record."""
        if missing := [span for span in dict.fromkeys(spans) if span not in self._near_names]:
            self._add_keys(span.text for span in missing)
            self._near_names.update((span, []) for span in missing)
            self._search_near_names([span for span in missing if span.types])
        return list(map(self._near_names.__getitem__, spans))

    def resolve_rows(self, rows: Sequence[Sequence[Span]], *, search_near: bool) -> list[list[list[RankedRecord]]]:
        """Return the ranked records of each span of each row. ``search_near`` adds near misses."""
        spans = list(dict.fromkeys(span for row in rows for span in row))
        names = dict(zip(spans, self.find_exact_names(spans), strict=True))
        if search_near:
            unmatched = self._drop_restricted([span for span in spans if not names[span]])
            names.update(zip(unmatched, self.find_near_names(unmatched), strict=True))
        distinct_rows = dict.fromkeys(map(tuple, rows))
        results = {
            row: [rank_records(span, names[span], self._linker.normalization) for span in row]
            for row in distinct_rows
            if len(row) < 2 or not _has_relations(names[span] for span in row)
        }
        if related_rows := [row for row in distinct_rows if row not in results]:
            results.update(zip(related_rows, self._resolve_jointly(related_rows, names, search_near), strict=True))
        return [results[tuple(row)] for row in rows]

    def _resolve_jointly(
        self, rows: Sequence[Sequence[Span]], names: Mapping[Span, list[NameMatch]], search_near: bool
    ) -> list[list[list[RankedRecord]]]:
        """Resolve ``rows``, in which the relations of a span's records may name another span."""
        spans, neighbors, options = (
            [span for row in rows for span in row],
            _list_neighbors(rows),
            self._linker.normalization,
        )
        span_names = [names[span] for span in spans]
        self._add_canonical_keys(span_names)
        own_keys = [self._collect_name_keys(span, part) for span, part in zip(spans, span_names, strict=True)]
        name_keys = [set[str]().union(*(own_keys[other] for other in others)) for others in neighbors]
        span_names = self._fetch_related_first(spans, span_names, name_keys)
        contexts = [
            SpanContext(keys, _collect_referrer_types(span_names[other] for other in others), self._keys)
            for keys, others in zip(name_keys, neighbors, strict=True)
        ]
        results = list(map(rank_records, spans, span_names, repeat(options), contexts))

        conflicts = self._find_conflicts(spans, neighbors, results)
        # A related near miss outranks an unrelated exact name.
        near_names: list[list[NameMatch]] = [[] for _ in conflicts]
        if search_near:
            conflict_spans = [spans[index] for index in conflicts]
            conflict_keys = [name_keys[index] for index in conflicts]
            near_names = self._fetch_related_first(conflict_spans, self.find_near_names(conflict_spans), conflict_keys)
            self._add_canonical_keys(near_names)
        for index, near in zip(conflicts, near_names, strict=True):
            exact = [name for name in span_names[index] if name.match is None]
            results[index] = rank_records(spans[index], exact + near, options, contexts[index], has_conflict=True)
        remaining = iter(results)
        return [[next(remaining) for _ in row] for row in rows]

    def _find_conflicts(
        self, spans: Sequence[Span], neighbors: Sequence[Sequence[int]], results: Sequence[list[RankedRecord]]
    ) -> list[int]:
        """Return the indices of the spans whose best record has, say, a singer other than the one that is named."""
        records = {
            index: ranked[0].record
            for index, ranked in enumerate(results)
            if ranked and ranked[0].record.related_keys and not ranked[0].is_related
        }
        keys = list({key for record in records.values() for key in record.related_keys[:_MAX_CHECKED_RELATED_KEYS]})
        record_sets = self._linker.find_records([RecordQuery(key) for key in keys])
        types_by_key = {
            key: {item.type for item in found.records} for key, found in zip(keys, record_sets, strict=True)
        }
        conflicts, get_domains = [], self.redirects.get_domains
        for index, record in records.items():
            related_types = set[str]().union(
                *map(types_by_key.__getitem__, record.related_keys[:_MAX_CHECKED_RELATED_KEYS])
            )
            named_types = {
                raw_type
                for other in neighbors[index]
                for raw_type in ([results[other][0].record.type] if results[other] else spans[other].types)
            } - {record.type}
            # A related name need not have a row. Its type is then assumed to be any other in the record's domains.
            domains = set() if related_types else set(get_domains(record.type))
            if any(name in related_types or not domains.isdisjoint(get_domains(name)) for name in named_types):
                conflicts.append(index)
        return conflicts

    def _fetch_related_first(
        self, spans: Sequence[Span], span_names: Sequence[list[NameMatch]], name_keys: Sequence[set[str]]
    ) -> list[list[NameMatch]]:
        """Query each name with more records than the reader's bound again, so that related ones are included."""
        queries = {
            (index, name.key): RecordQuery(name.key, spans[index].types, name_keys[index], self._attributes)
            for index, names in enumerate(span_names)
            for name in names
            if name.record_set.total_count > len(name.record_set.records)
        }
        if not queries:
            return list(span_names)
        found = dict(zip(queries, self._linker.find_records(list(queries.values())), strict=True))
        return [
            [name._replace(record_set=found.get((index, name.key), name.record_set)) for name in names]
            for index, names in enumerate(span_names)
        ]

    def _search_near_names(self, spans: Sequence[Span]) -> None:
        if not spans:
            return
        found = self._linker.find_near_keys([span.text for span in spans], [span.types for span in spans])
        pairs = [
            (span, near_key)
            for span, near_keys in zip(spans, found, strict=True)
            for near_key in near_keys[:_MAX_NEAR_KEYS]
            if near_key.key != self._keys[span.text]
        ]
        queries = [RecordQuery(near_key.key, span.types, (), self._attributes) for span, near_key in pairs]
        for (span, near_key), record_set in zip(pairs, self._linker.find_records(queries), strict=True):
            if record_set.records:
                log_odds = near_key.log_odds + _NEAR_LOG_ODDS_OFFSET
                odds = 1 / (math.exp(-log_odds) + 1 / EXACT_ODDS)  # below an exact name's, and ordered by log_odds
                self._near_names[span].append(NameMatch(near_key.key, near_key.match, odds, record_set))

    def _drop_restricted(self, spans: list[Span]) -> list[Span]:
        """Drop the ``spans`` that have records outside the attribute restriction, since they were heard correctly."""
        if not self._attributes:
            return spans
        record_sets = self._linker.find_records([RecordQuery(self._keys[span.text], span.types) for span in spans])
        return [span for span, record_set in zip(spans, record_sets, strict=True) if not record_set.records]

    def _collect_name_keys(self, span: Span, names: Sequence[NameMatch]) -> set[str]:
        canonical_keys = (self._keys[record.name] for name in names for record in name.record_set.records)
        return {self._keys[span.text], *(name.key for name in names), *canonical_keys}

    def _add_canonical_keys(self, span_names: Sequence[Sequence[NameMatch]]) -> None:
        self._add_keys(record.name for names in span_names for name in names for record in name.record_set.records)

    def _add_keys(self, texts: Iterable[str]) -> None:
        if missing := [text for text in set(texts) if text not in self._keys]:
            self._keys.update(zip(missing, normalize_names(missing, self._linker.normalization), strict=True))


def _has_relations(span_names: Iterable[Sequence[NameMatch]]) -> bool:
    return any(
        name.record_set.total_count > len(name.record_set.records)
        or any(record.related_keys for record in name.record_set.records)
        for names in span_names
        for name in names
    )


def _list_neighbors(rows: Sequence[Sequence[Span]]) -> list[list[int]]:
    """Return the indices of each span's nearest spans in its row, counting across ``rows``."""
    neighbors: list[list[int]] = []
    for row in rows:
        start, end = len(neighbors), len(neighbors) + len(row)
        for index in range(start, end):
            window = range(max(start, index - _CONTEXT_RADIUS), min(end, index + _CONTEXT_RADIUS + 1))
            neighbors.append([other for other in window if other != index])
    return neighbors


def _collect_referrer_types(span_names: Iterable[Sequence[NameMatch]]) -> dict[str, set[str]]:
    referrer_types: dict[str, set[str]] = {}
    for record in (record for names in span_names for name in names for record in name.record_set.records):
        for key in record.related_keys:
            referrer_types.setdefault(key, set()).add(record.type)
    return referrer_types
