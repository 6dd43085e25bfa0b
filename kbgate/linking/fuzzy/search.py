"""Fuzzy search for one linker: hits of all indexes, checked against its exact indexes and turned into mentions."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.candidates import NO_MATCHES, CandidateTable, Matches
from kbgate.linking.entries import EntryTable
from kbgate.linking.fuzzy.loader import FuzzyLayer
from kbgate.linking.fuzzy.selection import merge_fuzzy_matches, select_spans
from kbgate.linking.fuzzy.spans import FloatArray, SearchText
from kbgate.linking.mentions import MAX_MENTION_ENTITIES, MatchKind, NearKey
from kbgate.linking.overlaps import get_non_boundary_mask
from kbgate.linking.search import IndexMatcher
from kbgate.text.code_points import IndexArray, expand_ranges
from kbgate.text.normalization import NormalizedTexts

_MAX_KEYS_PER_SPAN = 32
_MAX_LOG_ODDS_GAP = 3.0  # a mention omits the names that are 20 times less likely than its best one
_MIN_COST, _HALVING_COST = 1.0, 12.0  # a mention's score halves at this cost, and is always below an exact one's
_UNRESOLVED, _NOT_LINKED = 0, -1


class _ResolvedLayer:
    """A layer with the exact entry ID and weight of each key, which are looked up on its first hit."""

    def __init__(self, layer: FuzzyLayer) -> None:
        self.index, self.stale_keys, self.base = layer
        key_count = len(self.index.log_type_sizes)
        self.entry_ids, self.weights = np.zeros(key_count, np.int32), np.zeros(key_count, np.float32)


class _LinkedHits(NamedTuple):
    """Hits whose keys link, as columns."""

    spans: IndexArray  # start << 32 | end
    layer_ids: NDArray[np.int8]
    key_ids: NDArray[np.int32]
    languages: NDArray[np.int8]
    log_ratios: FloatArray
    costs: FloatArray
    log_odds: FloatArray
    is_typo: NDArray[np.bool_]

    def take(self, indices: IndexArray) -> _LinkedHits:
        return _LinkedHits._make(column[indices] for column in self)

    def sort_by_span(self) -> tuple[_LinkedHits, IndexArray]:
        """Return the hits by span and then best first, and the bounds of each span's hits."""
        hits = self.take(np.lexsort((-self.log_odds, self.spans)))
        return hits, np.diff(hits.spans, prepend=-1, append=-1).nonzero()[0]


_NO_HITS = _LinkedHits._make(np.empty((len(_LinkedHits._fields), 0), np.int64))


class _LinkedKey(NamedTuple):
    near_key: NearKey
    entry_id: int
    weight: float


class FuzzySearcher:
    """Searches ``layers``. The exact ``matchers`` decide what a key links to, so a removed name never matches."""

    def __init__(
        self,
        layers: Sequence[FuzzyLayer],
        matchers: Sequence[IndexMatcher],
        entries: EntryTable,
        candidates: CandidateTable,
    ) -> None:
        self._layers = list(map(_ResolvedLayer, layers))
        self._matchers, self._entries, self._candidates = matchers, entries, candidates
        self._candidate_by_key: dict[tuple[str, MatchKind], int] = {}

    def find_near_keys(
        self, normalized: NormalizedTexts, types: Sequence[Collection[str] | None]
    ) -> list[list[NearKey]]:
        """Return the keys of ``types`` that each whole text resembles, best first, without its own key."""
        text, entries = SearchText(normalized, is_slot=True), self._entries.entries
        results: list[list[NearKey]] = [[] for _ in types]
        hits, bounds = _concatenate_hits(list(self._find_linked_hits(text))).sort_by_span()
        if not len(hits.spans):
            return results
        starts, ends = hits.spans[bounds[:-1]] >> 32, hits.spans[bounds[:-1]] & 0xFFFF_FFFF
        rows, own_keys = (normalized.bounds.searchsorted(starts) - 1).tolist(), text.joined.split("\0")[1:]
        for row, spelling, keys in zip(
            rows, text.get_spellings(starts, ends), self._group_keys(hits, bounds), strict=True
        ):
            if spelling != own_keys[row] and _count_letters(spelling) != _count_letters(own_keys[row]):
                continue  # only the words of one script matched
            allowed_types = types[row]
            results[row] += [
                near_key
                for near_key, entry_id, _ in keys
                if near_key.key != spelling
                and (allowed_types is None or any(record.type in allowed_types for record in entries[entry_id].records))
            ][:MAX_MENTION_ENTITIES]
        return results

    def add_matches(self, normalized: NormalizedTexts, selected: Matches, others: Matches) -> tuple[Matches, Matches]:
        """Add fuzzy matches to the ``selected`` exact ones, and move those that they displace to ``others``."""
        fuzzy = self._find_matches(normalized, selected)
        if not len(fuzzy.ids):
            return selected, others
        return merge_fuzzy_matches(selected, others, fuzzy, len(normalized.code_points))

    def _find_matches(self, normalized: NormalizedTexts, exact: Matches) -> Matches:
        """Return disjoint fuzzy matches, each with more evidence than any of the ``exact`` ones that it overlaps."""
        text, in_word = SearchText(normalized, is_slot=False), get_non_boundary_mask(normalized)
        hits, bounds = _concatenate_hits(
            [_prune_hits(hits, in_word) for hits in self._find_linked_hits(text)]
        ).sort_by_span()
        if not len(hits.spans):
            return NO_MATCHES
        best = hits.take(bounds[:-1])
        starts, ends = best.spans >> 32, best.spans & 0xFFFF_FFFF
        if not len(selected := select_spans(starts, ends, best.log_ratios, best.languages, exact, text)):
            return NO_MATCHES
        starts, ends = starts[selected], ends[selected]
        similarities = 0.5 ** (best.costs[selected].clip(_MIN_COST) / _HALVING_COST)
        is_selected = np.zeros(len(bounds) - 1, np.bool_)
        is_selected[selected] = True
        hits, bounds = hits.take(is_selected.repeat(np.diff(bounds)).nonzero()[0]).sort_by_span()
        spellings = text.get_spellings(starts, ends)
        ids, weights = np.array(list(map(self._merge_keys, spellings, self._group_keys(hits, bounds), strict=True))).T
        matches = Matches(starts, ends, ids.astype(np.int64), (weights * similarities).astype(np.float32))
        return matches.take(ids.nonzero()[0])

    def _find_linked_hits(self, text: SearchText) -> Iterator[_LinkedHits]:
        for layer_id, layer in enumerate(self._layers):
            for language, hits, log_odds in layer.index.find_hits(text, layer.base):
                if len(unresolved := hits.key_ids[layer.entry_ids[hits.key_ids] == _UNRESOLVED]):
                    self._resolve_keys(layer, np.unique(unresolved))
                if len(linked := (layer.entry_ids[hits.key_ids] > 0).nonzero()[0]):
                    hits = hits.take(linked)
                    yield _LinkedHits(
                        hits.starts << 32 | hits.ends,
                        np.full(len(linked), layer_id, np.int8),
                        hits.key_ids.astype(np.int32),
                        np.full(len(linked), language, np.int8),
                        hits.log_ratios.astype(np.float32),
                        hits.costs.astype(np.float32),
                        log_odds[linked].astype(np.float32),
                        hits.is_typo,
                    )

    def _resolve_keys(self, layer: _ResolvedLayer, key_ids: IndexArray) -> None:
        """Look up ``key_ids`` in the exact indexes, and store their entry IDs and weights in ``layer``."""
        keys = layer.index.keys.get_strings(key_ids)
        joined, matches = "\0".join(keys), NO_MATCHES
        lengths = np.array(list(map(len, keys)))
        starts = (lengths + 1).cumsum() - lengths - 1
        for matcher in self._matchers:
            columns = matcher.index.automaton.find_keys(joined)
            indices = starts.searchsorted(columns[0], "right") - 1
            if (is_whole := columns[1] - columns[0] == lengths[indices]).any():
                matches = matcher.merge_matches(matches, columns[:, is_whole], joined)
        entry_ids, indices = np.full(len(keys), _NOT_LINKED), starts.searchsorted(matches.starts)
        for index, entry_id in zip(indices.tolist(), matches.ids.tolist(), strict=True):
            if self._entries.entries[entry_id].records and keys[index] not in layer.stale_keys:
                entry_ids[index] = entry_id
        layer.weights[key_ids[indices]] = matches.weights
        layer.entry_ids[key_ids] = entry_ids  # last, since it marks the keys as resolved for other threads

    def _group_keys(self, hits: _LinkedHits, bounds: IndexArray) -> Iterator[list[_LinkedKey]]:
        """Yield the distinct keys of each span, given the results of ``sort_by_span``."""
        keys, entry_ids, weights = (np.empty(len(hits.spans), dtype) for dtype in (object, np.int32, np.float32))
        for layer_id, layer in enumerate(self._layers):
            indices = (hits.layer_ids == layer_id).nonzero()[0]
            key_ids = hits.key_ids[indices].astype(np.int64)
            keys[indices] = layer.index.keys.get_strings(key_ids)
            entry_ids[indices], weights[indices] = layer.entry_ids[key_ids], layer.weights[key_ids]
        for first, stop in pairwise(bounds.tolist()):
            distinct: dict[str, _LinkedKey] = {}
            columns = (
                column[first:stop].tolist() for column in (keys, hits.is_typo, hits.log_odds, entry_ids, weights)
            )
            for key, is_typo, log_odds, entry_id, weight in zip(*columns, strict=True):
                if key not in distinct:
                    distinct[key] = _LinkedKey(
                        NearKey(key, "typo" if is_typo else "phonetic", log_odds), entry_id, weight
                    )
            yield list(distinct.values())

    def _merge_keys(self, spelling: str, keys: list[_LinkedKey]) -> tuple[int, float]:
        """Return the candidate ID and weight for a span's ``keys``. The ID is 0 if its ``spelling`` is itself one."""
        best = keys[0].near_key
        if any(key.near_key.key == spelling for key in keys):
            return 0, 0
        odds = math.exp(-best.log_odds) + sum(math.exp(key.near_key.log_odds - best.log_odds) for key in keys)
        ids = [self._intern_key(key) for key in keys if key.near_key.log_odds >= best.log_odds - _MAX_LOG_ODDS_GAP]
        if len(ids) > 1:
            parts = [self._candidates.candidates[candidate_id] for candidate_id in ids]
            names = list(dict.fromkeys(name for part in parts for name in part.entities))
            omitted_count = sum(part.entity_count - len(part.entities) for part in parts if part.entity_count)
            types = {raw_type for part in parts for raw_type in part.types}
            sources = {source for part in parts for source in part.sources}
            ids = [self._candidates.intern_fields(types, sources, names, len(names) + omitted_count, best.match)]
        return ids[0], keys[0].weight / odds

    def _intern_key(self, linked_key: _LinkedKey) -> int:
        key, match, _ = linked_key.near_key
        if (candidate_id := self._candidate_by_key.get((key, match))) is None:
            ranks = {record: int(record.is_derived) for record in self._entries.entries[linked_key.entry_id].records}
            candidate_id = self._candidate_by_key[key, match] = self._entries.intern_candidate(key, ranks, match)
        return candidate_id


def _count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def _concatenate_hits(parts: Sequence[_LinkedHits]) -> _LinkedHits:
    return _LinkedHits._make(map(np.concatenate, zip(*parts, strict=True))) if parts else _NO_HITS


def _prune_hits(hits: _LinkedHits, in_word: NDArray[np.bool_]) -> _LinkedHits:
    """Keep the best keys of the best span at each start, so that memory is linear in the length of the text."""
    hits = hits.take((~(in_word[hits.spans >> 32] | in_word[hits.spans & 0xFFFF_FFFF])).nonzero()[0])
    hits, bounds = hits.sort_by_span()
    firsts, starts = bounds[:-1], hits.spans[bounds[:-1]] >> 32
    order = np.lexsort((-hits.log_ratios[firsts], starts))
    kept = order[np.diff(starts[order], prepend=-1) != 0]
    return hits.take(expand_ranges(firsts[kept], np.diff(bounds)[kept].clip(max=_MAX_KEYS_PER_SPAN)))
