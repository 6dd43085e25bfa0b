"""The name index: an automaton over keys, with each key's weight and entry, and the related pairs of keys.

The index holds no redirects and no popularity, so editing them never invalidates it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, case, func, or_, select

from kbgate.kb.fact_rows import convert_facts
from kbgate.kb.facts import Fact
from kbgate.kb.queries import IS_DERIVED, VersionView
from kbgate.kb.scans import iter_relations
from kbgate.kb.schema import build_in_filter, facts
from kbgate.linking.automata import Automaton, CompiledAutomaton, OverlayAutomaton
from kbgate.linking.entries import FIELD_SEPARATOR, RECORD_SEPARATOR, EntryRecord, format_entry, truncate_entry
from kbgate.linking.relations import RelationIndex
from kbgate.linking.scoring import compute_weights
from kbgate.progress import Advance, track_task
from kbgate.text.normalization import NormalizationOptions, find_literal_keys, normalize_names
from kbgate.text.word_frequency import get_zipf_frequencies

REQUEST_SOURCE = "request"
_BATCH_SIZE = 5_000
_MAX_UNTRUNCATED_ENTRY_LENGTH = 500


@dataclass(frozen=True, slots=True)
class NameIndex:
    """``weights`` and ``entry_ids`` are indexed by key. An empty entry marks a key that no longer links."""

    automaton: Automaton
    weights: NDArray[np.float32]
    entry_ids: NDArray[np.uint32]
    entries: Sequence[str]
    max_key_length: int
    # The keys that keep their punctuation or digits, which are searched in the normalized text instead of the key text.
    literal_automaton: Automaton | None
    literal_key_indices: NDArray[np.uint32]
    relations: RelationIndex | None


def index_all_names(view: VersionView) -> NameIndex:
    """Index every linkable name in ``view``."""
    with track_task("Indexing names", view.get_type_counts().total()) as advance:
        relations = RelationIndex.from_batches(iter_relations(view))
        return _build_index(
            _query_entries(view), view.get_normalization(), relations, CompiledAutomaton.from_keys, advance
        )


def index_changed_keys(view: VersionView, keys: Sequence[str]) -> NameIndex:
    """Index ``keys`` as they are in ``view``. A key that ``view`` does not link gets an empty entry."""
    rows: dict[str, Sequence[Any]] = {key: (key, "", 0) for key in keys}
    rows.update((row[0], row) for row in _query_entries(view, build_in_filter(facts.c.key, keys)))
    relations = RelationIndex.from_batches(iter_relations(view, keys))
    return _build_index(rows.values(), view.get_normalization(), relations, OverlayAutomaton)


def index_facts(request_facts: Sequence[Fact], options: NormalizationOptions, blocked: frozenset[str]) -> NameIndex:
    """Index ``request_facts``, which no KB stores, except those whose key is in ``blocked``."""
    records_by_key: dict[str, list[EntryRecord]] = {}
    relation_rows = []
    rows, valid_facts, fact_indices = convert_facts(request_facts, options, Counter())
    for key, raw_type, entity, alias, _, origin_key, fact_index in zip(*rows, fact_indices, strict=True):
        if is_linkable_key(key, options, blocked) and origin_key not in blocked:
            record = EntryRecord(raw_type, REQUEST_SOURCE, entity, alias, bool(origin_key))
            records_by_key.setdefault(key, []).append(record)
            relation_rows += [(key, raw_type, name) for name in valid_facts[fact_index].related]
    relations = None
    if relation_rows:
        subject_keys, types, related_names = zip(*relation_rows, strict=True)
        relations = RelationIndex.from_batches([(subject_keys, types, normalize_names(related_names, options))])
    keys = list(records_by_key)
    entries = map(format_entry, keys, records_by_key.values(), strict=True)
    return _build_index(
        zip(keys, entries, get_zipf_frequencies(keys), strict=True), options, relations, OverlayAutomaton
    )


def is_linkable_key(key: str, options: NormalizationOptions, blocked: frozenset[str]) -> bool:
    """Return whether the ``key`` of a per-request name is long enough and not ``blocked``."""
    return len(key) >= options.min_length and key not in blocked


def _query_entries(view: VersionView, *conditions: ColumnElement[bool]) -> Iterable[Sequence[Any]]:
    short_record = facts.c.type + FIELD_SEPARATOR + facts.c.source
    full_record = short_record + FIELD_SEPARATOR + facts.c.entity + FIELD_SEPARATOR + facts.c.alias
    full_record += case((IS_DERIVED, f"{FIELD_SEPARATOR}1"), else_=f"{FIELD_SEPARATOR}0") + f"{FIELD_SEPARATOR}0"
    needs_names = facts.c.alias != ""
    if view.get_normalization().version > 1:
        needs_names = or_(needs_names, facts.c.entity != facts.c.key)
    # Each row gets the form that it needs. Only a key with rows of both forms is read again, for its full records.
    scope = view.build_linkable_filter()
    entry = func.group_concat(case((needs_names, full_record), else_=short_record), RECORD_SEPARATOR)
    is_mixed = func.avg(needs_names).not_in([0, 1])
    commonness = func.max(facts.c.commonness).label("commonness")
    query = select(facts.c.key, entry.label("entry"), is_mixed.label("is_mixed"), commonness)
    groups = query.where(scope, *conditions).group_by(facts.c.key).subquery()
    full_entry = select(func.group_concat(full_record, RECORD_SEPARATOR)).where(scope, facts.c.key == groups.c.key)
    final_entry = case((groups.c.is_mixed, full_entry.scalar_subquery()), else_=groups.c.entry)
    result = view.connection.execute(select(groups.c.key, final_entry, groups.c.commonness))
    return chain.from_iterable(result.partitions(_BATCH_SIZE))


def _build_index(
    rows: Iterable[Sequence[Any]],
    options: NormalizationOptions,
    relations: RelationIndex | None,
    build_automaton: Callable[[list[str]], Automaton],
    advance: Advance = lambda _step_count: None,
) -> NameIndex:
    """Index ``rows`` of key, entry and Zipf frequency."""
    keys: list[str] = []
    literal_indices: list[int] = []
    weights, entry_ids = [np.empty(0, np.float32)], [np.empty(0, np.uint32)]
    id_by_entry: dict[str, int] = {}
    for batch in batched(rows, _BATCH_SIZE):
        batch_keys, entries, zipf_frequencies = (list(map(itemgetter(column), batch)) for column in range(3))
        literal_indices += (len(keys) + index for index in find_literal_keys(batch_keys, options))
        keys += batch_keys
        weights.append(compute_weights(batch_keys, zipf_frequencies))
        entries = [truncate_entry(entry) if len(entry) > _MAX_UNTRUNCATED_ENTRY_LENGTH else entry for entry in entries]
        entry_ids.append(np.array([id_by_entry.setdefault(entry, len(id_by_entry)) for entry in entries], np.uint32))
        advance(len(batch))
    return NameIndex(
        automaton=build_automaton(keys),
        weights=np.concatenate(weights),
        entry_ids=np.concatenate(entry_ids),
        entries=list(id_by_entry),
        max_key_length=max(map(len, keys), default=0),
        literal_automaton=build_automaton([keys[index] for index in literal_indices]) if literal_indices else None,
        literal_key_indices=np.array(literal_indices, np.uint32),
        relations=relations,
    )
