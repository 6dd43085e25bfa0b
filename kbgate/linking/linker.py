"""The linker that training, prediction, annotation and the server share."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb.record_reader import RecordQuery, RecordSet
from kbgate.kb.redirects import RedirectTable
from kbgate.kb.store import Change, KnowledgeBase
from kbgate.limits import MAX_TEXT_LENGTH
from kbgate.linking.batching import batch_texts
from kbgate.linking.candidates import CandidateTable, Matches, concatenate_matches, fetch_provider_matches
from kbgate.linking.entries import EntryTable
from kbgate.linking.fuzzy.loader import FuzzyIndexLoader
from kbgate.linking.index import index_facts
from kbgate.linking.index_cache import LinkerSnapshot, load_pending_snapshot, load_snapshot
from kbgate.linking.mentions import Mention, MentionBatch, MentionProvider, NearKey, convert_to_mentions
from kbgate.linking.overlaps import count_compact_positions, limit_nesting, resolve_overlaps
from kbgate.linking.record_lookup import RecordLookup
from kbgate.linking.relations import RelationLayer, RelationMatcher
from kbgate.linking.scoring import compute_scores
from kbgate.linking.search import IndexMatcher, search_batch
from kbgate.linking.verification import MatchVerifier
from kbgate.text.normalization import IndexArray, NormalizationOptions, NormalizedTexts, normalize_batch

if TYPE_CHECKING:
    from kbgate.linking.fuzzy.search import FuzzySearcher

MAX_NESTED_OVERLAPS = 8  # the matches with one end that link_with_overlaps keeps, besides a selected one


class Linker:
    """Finds the names of one KB version in text. It is immutable and thread-safe."""

    def __init__(self, kb: KnowledgeBase | None, *, providers: Sequence[MentionProvider] = ()) -> None:
        self.kb = kb
        self.providers = tuple(providers)
        self._fuzzy_loader = FuzzyIndexLoader(None, None)
        self._set_snapshot(load_snapshot(kb) if kb else LinkerSnapshot(), ())

    @classmethod
    def pending(cls, change: Change, *, providers: Sequence[MentionProvider] = ()) -> Self:
        """Return a linker that includes the edits made so far in the uncommitted ``change``."""
        linker = cls(None, providers=providers)
        linker.kb = change.kb
        return linker._set_snapshot(load_pending_snapshot(change), ())

    @property
    def version(self) -> int:
        """The KB version number, or 0 without a KB."""
        return self._snapshot.version

    @property
    def commit_id(self) -> str:
        """The random ID of the KB version, or an empty string without a KB."""
        return self._snapshot.commit_id

    @property
    def normalization(self) -> NormalizationOptions:
        """The options that names and texts are normalized with."""
        return self._snapshot.normalization

    @property
    def redirects(self) -> RedirectTable:
        """The mapping from raw types to domains."""
        return self._snapshot.redirects

    @property
    def candidate_count(self) -> int:
        """The number of candidates that this linker has interned. A copy from ``with_names`` interns its own."""
        return len(self._candidates.candidates)

    def with_names(self, facts: Iterable[Fact]) -> Self:
        """Return a copy that also matches ``facts``. This linker and the KB are not modified."""
        return copy.copy(self)._set_snapshot(self._snapshot, (*self._request_facts, *facts))

    def refreshed(self) -> Self:
        """Return a linker for the KB that is now at ``kb.path``, or this linker if its commit ID is unchanged."""
        if self.kb is None or self.kb.commit_id == self.commit_id:
            return self
        return copy.copy(self)._set_snapshot(load_snapshot(self.kb, self._snapshot.compiled_index), self._request_facts)

    def link(self, text: str, all_matches: bool = False, *, fuzzy: bool = False) -> list[Mention]:
        """Return the mentions of ``text`` in order. With ``all_matches``, overlaps are not resolved.

        With ``fuzzy``, names also match by sound and despite typos.
        """
        return self.build_mentions(self.link_batch([text], all_matches, fuzzy=fuzzy))[0]

    def link_many(self, texts: Iterable[str], all_matches: bool = False, *, fuzzy: bool = False) -> list[list[Mention]]:
        """Return the mentions of each of ``texts``."""
        batches = (self.link_batch(batch, all_matches, fuzzy=fuzzy) for batch in batch_texts(texts, "link"))
        return [mentions for batch in batches for mentions in self.build_mentions(batch)]

    def link_batch(self, texts: Sequence[str], all_matches: bool = False, *, fuzzy: bool = False) -> MentionBatch:
        """Return the mentions of ``texts`` as columns. Throughput is highest with a few thousand texts per call."""
        normalized = self._normalize_texts(texts)
        relations = self._create_relation_matcher(normalized)
        parts: Iterable[Matches] = self._find_matches(normalized)
        if fuzzy:
            selected, others = self._split_matches(normalized, relations, fuzzy=True, keep_all=all_matches)
            parts = [selected, others] if all_matches else [selected]
        elif not all_matches:
            select_matches = _OverlapSelector(normalized, relations)
            parts = (matches.take(select_matches(matches)) if len(matches.starts) > 1 else matches for matches in parts)
        matches = self._add_provider_matches(concatenate_matches(list(parts)), normalized)
        related_ids = relations.compute_type_set_ids(matches) if relations else np.zeros(len(matches.ids), np.int64)
        if all_matches or self.providers:
            order = np.lexsort((matches.ends, matches.starts))
            matches, related_ids = matches.take(order), related_ids[order]
        return self._build_batch(normalized, matches, related_ids)

    def link_with_overlaps(
        self, texts: Sequence[str], *, fuzzy: bool = False
    ) -> tuple[MentionBatch, NDArray[np.bool_]]:
        """Return the overlapping matches of ``texts``, and the mask of those that ``link_batch`` returns.

        Of the other matches with the same end, only the ``MAX_NESTED_OVERLAPS`` longest are kept.
        """
        normalized = self._normalize_texts(texts)
        relations = self._create_relation_matcher(normalized)
        selected, others = self._split_matches(normalized, relations, fuzzy=fuzzy)
        selected = self._add_provider_matches(selected, normalized)
        matches = concatenate_matches([selected, others])
        related_ids = np.zeros(len(matches.ids), np.int64)
        if relations:
            related_ids[: len(selected.ids)] = relations.compute_type_set_ids(selected)
        order = (matches.starts << 32 | matches.ends).argsort(kind="stable")
        return self._build_batch(normalized, matches.take(order), related_ids[order]), order < len(selected.ids)

    def find_near_keys(
        self, span_texts: Sequence[str], types: Sequence[Collection[str] | None] | None = None
    ) -> list[list[NearKey]]:
        """Return, best first, up to 20 keys that each of ``span_texts`` may be a misrecognition of as a whole.

        ``types`` has the allowed raw types of each span, or None for any. A span's own key is not returned.
        """
        normalized = self._normalize_texts(span_texts)
        return self._get_fuzzy_searcher().find_near_keys(normalized, types or [None] * len(span_texts))

    def load_fuzzy_index(self) -> None:
        """Load or compile the fuzzy index now, instead of on its first use."""
        self._get_fuzzy_searcher()

    def find_records(self, queries: Sequence[RecordQuery]) -> list[RecordSet]:
        """Return the best records for each of ``queries``, from this KB version and the per-request names."""
        return self._records.find_records(queries)

    def build_mentions(self, batch: MentionBatch) -> list[list[Mention]]:
        """Convert the columns of ``batch`` to one list of mentions per text."""
        return convert_to_mentions(batch)

    def _set_snapshot(self, snapshot: LinkerSnapshot, request_facts: tuple[Fact, ...]) -> Self:
        if snapshot.record_reader is not self._fuzzy_loader.reader:
            self._fuzzy_loader = FuzzyIndexLoader(self.kb, snapshot.record_reader, self._fuzzy_loader)
        self._snapshot, self._request_facts = snapshot, request_facts
        self._fuzzy_searcher: FuzzySearcher | None = None
        # Each copy has its own tables, or the candidates of per-request names would accumulate in the original.
        self._candidates = CandidateTable(snapshot.redirects)
        self._records = RecordLookup(snapshot, request_facts)
        self._entries = EntryTable(self._candidates, snapshot.normalization, self._records.find_popular_records)
        compiled_index = snapshot.compiled_index and snapshot.compiled_index.name_index
        request_index = index_facts(request_facts, snapshot.normalization, snapshot.blocked) if request_facts else None
        indexes = [index for index in (compiled_index, snapshot.overlay_index, request_index) if index]
        self._matchers = [IndexMatcher(index, self._entries, is_additive=index is request_index) for index in indexes]
        self._relation_layers = [
            RelationLayer(index.relations, snapshot.overlay_key_hashes[: None if index is compiled_index else 0])
            for index in indexes
            if index.relations
        ]
        return self

    def _get_fuzzy_searcher(self) -> FuzzySearcher:
        if self._fuzzy_searcher is None:
            from kbgate.linking.fuzzy.search import FuzzySearcher  # exact linking starts faster without it

            layers = self._fuzzy_loader.load_layers(self._request_facts, self.normalization)
            self._fuzzy_searcher = FuzzySearcher(layers, self._matchers, self._entries, self._candidates)
        return self._fuzzy_searcher

    def _normalize_texts(self, texts: Sequence[str]) -> NormalizedTexts:
        if (length := max(map(len, texts), default=0)) > MAX_TEXT_LENGTH:
            raise KbgateError(f"A text has {length:,} characters, and the limit is {MAX_TEXT_LENGTH:,}. Split it.")
        return normalize_batch(texts, self._snapshot.normalization)

    def _create_relation_matcher(self, normalized: NormalizedTexts) -> RelationMatcher | None:
        return RelationMatcher(self._relation_layers, normalized, self._candidates) if self._relation_layers else None

    def _find_matches(self, normalized: NormalizedTexts) -> Iterator[Matches]:
        """Yield the valid matches of consecutive texts, in parts of bounded size."""
        verifier = None
        for chunk in search_batch(self._matchers, normalized) if self._matchers else ():
            verifier = verifier or MatchVerifier(normalized, self._entries, self._candidates)
            yield verifier.verify_chunk(chunk)

    def _split_matches(
        self, normalized: NormalizedTexts, relations: RelationMatcher | None, *, fuzzy: bool, keep_all: bool = False
    ) -> tuple[Matches, Matches]:
        """Return the matches that win their overlaps, and the others, whose nesting is limited unless ``keep_all``."""
        select_matches, selected_parts, other_parts = _OverlapSelector(normalized, relations), [], []
        for matches in self._find_matches(normalized):
            indices, is_other = select_matches(matches), limit_nesting(matches.ends, MAX_NESTED_OVERLAPS) | keep_all
            is_other[indices] = False
            selected_parts.append(matches.take(indices))
            other_parts.append(matches.take(is_other.nonzero()[0]))
        selected, others = concatenate_matches(selected_parts), concatenate_matches(other_parts)
        return self._get_fuzzy_searcher().add_matches(normalized, selected, others) if fuzzy else (selected, others)

    def _add_provider_matches(self, matches: Matches, normalized: NormalizedTexts) -> Matches:
        for provider in self.providers:
            provider_matches = fetch_provider_matches(provider, normalized, self._candidates, self._snapshot.blocked)
            matches = matches.merge_overlay(provider_matches, self._candidates.intern_union)
        return matches

    def _build_batch(self, normalized: NormalizedTexts, matches: Matches, related_ids: IndexArray) -> MentionBatch:
        table, rows = self._candidates, normalized.bounds[1:].searchsorted(matches.starts)
        starts, ends = normalized.to_original_spans(rows, matches.starts, matches.ends)
        return MentionBatch(
            normalized=normalized,
            rows=rows,
            normalized_starts=matches.starts,
            normalized_ends=matches.ends,
            scores=compute_scores(matches.weights, table.ambiguity_terms[matches.ids]),
            type_set_ids=table.type_set_ids[matches.ids],
            type_sets=table.type_sets,
            starts=starts,
            ends=ends,
            candidate_ids=matches.ids,
            candidates=table.candidates,
            match_ids=table.match_ids[matches.ids],
            related_type_set_ids=related_ids,
        )


class _OverlapSelector:
    """Chooses among the overlapping matches of one batch: related pairs, then the longest, then the leftmost."""

    def __init__(self, normalized: NormalizedTexts, relations: RelationMatcher | None) -> None:
        self._length, self._relations = len(normalized.code_points), relations
        self._positions = count_compact_positions(normalized)

    def __call__(self, matches: Matches) -> IndexArray:
        starts, ends = matches.starts, matches.ends
        if self._positions is not None:
            starts, ends = self._positions[starts], self._positions[ends]
        selected = resolve_overlaps(starts, ends, self._length)
        if self._relations and len(selected) < len(starts):
            return self._relations.prefer_related(matches, starts, ends, selected)
        return selected
