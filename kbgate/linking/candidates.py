"""Candidate generation: the distinct candidates of a linker, matches as columns, and the matches of providers."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.errors import KbgateError
from kbgate.kb.redirects import RedirectTable
from kbgate.linking.mentions import (
    MATCH_KINDS,
    MAX_MENTION_ENTITIES,
    Candidate,
    MatchKind,
    Mention,
    MentionProvider,
    TypeSet,
)
from kbgate.linking.scoring import compute_ambiguity_term, compute_weights
from kbgate.text.normalization import IndexArray, NormalizedTexts, normalize_names
from kbgate.text.word_frequency import get_zipf_frequencies

NO_CANDIDATE = 0  # the candidate ID of a name that maps to no domain
_INITIAL_CAPACITY = 64


class CandidateTable:
    """One linker's distinct candidates and type sets. IDs are assigned on first use, and both lists are append-only."""

    def __init__(self, redirects: RedirectTable) -> None:
        self.redirects = redirects
        self._lock = threading.Lock()
        self._id_by_candidate: dict[Candidate, int] = {}
        self._id_by_type_set: dict[TypeSet, int] = {}
        self.candidates: list[Candidate] = []
        self.type_sets: list[TypeSet] = []
        self.type_set_ids = np.zeros(_INITIAL_CAPACITY, np.int64)  # indexed by candidate ID
        self.match_ids = np.zeros(_INITIAL_CAPACITY, np.int64)
        self.ambiguity_terms = np.ones(_INITIAL_CAPACITY, np.float32)
        self._intern_candidate(Candidate((), (), (), ()))

    def intern_fields(
        self,
        types: Collection[str],
        sources: Collection[str],
        entities: Sequence[str] = (),
        entity_count: int = 0,
        match: MatchKind = "exact",
        domains: Collection[str] | None = None,
    ) -> int:
        """Return the ID of a candidate. ``entities`` are best first, and ``domains`` default to those of ``types``."""
        type_set = self._build_type_set(types, domains)
        if not type_set.domains:
            return NO_CANDIDATE
        listed, total = tuple(entities[:MAX_MENTION_ENTITIES]), max(entity_count, len(entities))
        count = total if total > len(listed) else None
        return self._intern_candidate(Candidate(*type_set, listed, tuple(sorted(sources)), match, count))

    def intern_type_set(self, types: Collection[str]) -> int:
        """Return the ID of the type set of ``types``."""
        candidate_id = self.intern_fields(types, ())  # first, since it may reallocate type_set_ids
        return self.type_set_ids.item(candidate_id)

    def intern_mention(self, mention: Mention, provider_name: str) -> int:
        """Return the candidate ID of a provider's ``mention``. A type with no redirect uses ``mention.domains``."""
        redirects = self.redirects.domains_by_type
        domains_by_type = {raw_type: redirects.get(raw_type) or mention.domains for raw_type in mention.types}
        types = {raw_type for raw_type, domains in domains_by_type.items() if domains}
        domains = {domain for domains in domains_by_type.values() for domain in domains}
        sources = set(mention.sources or (provider_name,))
        return self.intern_fields(types, sources, sorted(set(mention.entities)), domains=domains)

    def intern_union(self, first_id: int, second_id: int) -> int:
        """Return the ID of the union of two candidates, with the match kind of the first."""
        first, second = self.candidates[first_id], self.candidates[second_id]
        entities = list(dict.fromkeys(first.entities + second.entities))
        omitted_count = sum(part.entity_count - len(part.entities) for part in (first, second) if part.entity_count)
        types, domains, sources = (
            {*first.types, *second.types},
            {*first.domains, *second.domains},
            {*first.sources, *second.sources},
        )
        return self.intern_fields(types, sources, entities, len(entities) + omitted_count, first.match, domains)

    def _build_type_set(self, types: Collection[str], domains: Collection[str] | None) -> TypeSet:
        if domains is None:
            domains = {domain for raw_type in types for domain in self.redirects.get_domains(raw_type)}
        return TypeSet(tuple(sorted(types)), tuple(sorted(domains)))

    def _intern_candidate(self, candidate: Candidate) -> int:
        with self._lock:
            if (candidate_id := self._id_by_candidate.get(candidate)) is not None:
                return candidate_id
            candidate_id = len(self.candidates)
            if candidate_id == len(self.type_set_ids):
                self.type_set_ids, self.match_ids = np.tile(self.type_set_ids, 2), np.tile(self.match_ids, 2)
                self.ambiguity_terms = np.tile(self.ambiguity_terms, 2)
            type_set = TypeSet(candidate.types, candidate.domains)
            if type_set not in self._id_by_type_set:
                self._id_by_type_set[type_set] = len(self.type_sets)
                self.type_sets.append(type_set)
            self.type_set_ids[candidate_id] = self._id_by_type_set[type_set]
            self.match_ids[candidate_id] = MATCH_KINDS.index(candidate.match)
            self.ambiguity_terms[candidate_id] = compute_ambiguity_term(len(candidate.domains))
            self.candidates.append(candidate)
            self._id_by_candidate[candidate] = candidate_id
            return candidate_id


class Matches(NamedTuple):
    """Spans of a normalized batch as columns, ordered by end and then by start."""

    starts: IndexArray
    ends: IndexArray
    ids: IndexArray  # entry IDs until the matches are verified, and then candidate IDs
    weights: NDArray[np.float32]

    def take(self, indices: IndexArray) -> Matches:
        """Return the matches at ``indices``, like ``numpy.take``."""
        return Matches(self.starts[indices], self.ends[indices], self.ids[indices], self.weights[indices])

    def merge_overlay(self, overlay: Matches, merge_ids: Callable[[int, int], int] | None = None) -> Matches:
        """Return the union with ``overlay``, whose candidate wins on an equal span unless ``merge_ids`` joins them."""
        if not len(overlay.starts):
            return self
        merged = concatenate_matches((self, overlay))
        span_keys = merged.ends << 32 | merged.starts
        order = span_keys.argsort(kind="stable")
        span_keys = span_keys[order]
        is_last_of_span = np.append(span_keys[1:] != span_keys[:-1], True)
        if merge_ids:
            ids = merged.ids
            for index in (~is_last_of_span).nonzero()[0].tolist():
                ids[order[index + 1]] = merge_ids(ids[order[index]], ids[order[index + 1]])
        return merged.take(order[is_last_of_span])


NO_MATCHES = Matches(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))


def concatenate_matches(parts: Sequence[Matches]) -> Matches:
    """Return the matches of all ``parts``, in order."""
    if len(parts) <= 1:
        return parts[0] if parts else NO_MATCHES
    return Matches(*map(np.concatenate, zip(*parts, strict=True)))


def fetch_provider_matches(
    provider: MentionProvider, normalized: NormalizedTexts, table: CandidateTable, blocked: frozenset[str]
) -> Matches:
    """Return the mentions of ``provider`` whose keys are not ``blocked``. Spans are unsorted and may repeat."""
    records = []
    for row, (text, mentions) in enumerate(zip(normalized.texts, provider.link_many(normalized.texts), strict=True)):
        for mention in mentions:
            if not 0 <= mention.start < mention.end <= len(text):
                raise KbgateError(
                    f"Provider {provider.name} returned the invalid span [{mention.start}, {mention.end}) for a text "
                    f"of {len(text)} characters. Check that service, or link without it."
                )
            if (candidate_id := table.intern_mention(mention, provider.name)) != NO_CANDIDATE:
                records.append((row, mention.start, mention.end, candidate_id))
    if not records:
        return NO_MATCHES
    rows, starts, ends, candidate_ids = np.array(records, np.int64).T
    starts, ends = normalized.to_normalized_spans(rows, starts, ends)
    joined = normalized.decode_joined()
    keys = normalize_names(
        [joined[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)], normalized.options
    )
    matches = Matches(starts, ends, candidate_ids, compute_weights(keys, get_zipf_frequencies(keys)))
    return matches.take(np.flatnonzero([bool(key) and key not in blocked for key in keys]))
