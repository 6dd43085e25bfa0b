"""Index entries: the facts that share a match key, and the candidate that they give for a spelling in a text.

An *entry* is one string with a record for each fact. A record is ``type, source`` if every fact of the key has the key
as its name, so that millions of keys share a few thousand entries. Otherwise it has all the fields of ``EntryRecord``.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kbgate.limits import MAX_NAME_LENGTH
from kbgate.linking.candidates import NO_CANDIDATE, CandidateTable
from kbgate.linking.mentions import MAX_MENTION_ENTITIES, MatchKind
from kbgate.text.aliases import derive_aliases
from kbgate.text.normalization import NormalizationOptions, normalize_batch, normalize_names
from kbgate.text.variants import get_affixes, is_valid_variant

FIELD_SEPARATOR = "\x1f"
RECORD_SEPARATOR = "\x1e"
UNPARSED = 0  # a reserved entry ID
_INITIAL_CAPACITY = 64
_MAX_CACHED_SPELLINGS = 50_000


class EntryRecord(NamedTuple):
    """One name of an entity. ``entity`` is empty in a short record, where it equals the key."""

    type: str
    source: str
    entity: str = ""
    alias: str = ""  # for a derived alias, the alias that it is derived from, if any
    is_derived: bool = False
    omitted_count: int = 0  # the number of other entities that ``truncate_entry`` replaced by this record


class Entry(NamedTuple):
    """The records of a key that map to a domain, with the normalized spelling of each."""

    key: str  # empty if all records are short
    records: tuple[EntryRecord, ...]
    spellings: tuple[str, ...]
    affixes: tuple[tuple[str, str], ...]  # the spellings' leading and trailing punctuation, longest first


def format_entry(key: str, records: Sequence[EntryRecord]) -> str:
    """Serialize the ``records`` of ``key``."""
    rows: Iterable[Sequence[str]] = (record[:2] for record in records)
    if any(record.alias or record.entity != key for record in records):
        rows = ((*record[:4], str(int(record.is_derived)), str(record.omitted_count)) for record in records)
    return RECORD_SEPARATOR.join(map(FIELD_SEPARATOR.join, rows))


def parse_entry(entry: str) -> list[EntryRecord]:
    """Return the distinct records of ``entry``."""
    records = []
    for record in dict.fromkeys(entry.split(RECORD_SEPARATOR)) if entry else ():
        match record.split(FIELD_SEPARATOR):
            case [raw_type, source, entity, alias, is_derived, omitted_count]:
                records.append(EntryRecord(raw_type, source, entity, alias, is_derived == "1", int(omitted_count)))
            case [raw_type, source, entity, alias]:  # in an index of layout 1
                records.append(EntryRecord(raw_type, source, entity, alias))
            case [raw_type, source]:
                records.append(EntryRecord(raw_type, source))
    return records


def truncate_entry(entry: str) -> str:
    """Keep ``MAX_MENTION_ENTITIES`` entities for each type, source and alias in ``entry``, and count the others."""
    records = sorted(parse_entry(entry))
    groups = defaultdict[tuple[str, ...], list[EntryRecord]](list)
    for record in records:
        groups[record.type, record.source, _get_stored_name(record)].append(record)
    counted = {record.entity for group in groups.values() for record in group[:MAX_MENTION_ENTITIES]}
    kept: list[EntryRecord] = []
    for first, *others in groups.values():
        omitted = {record.entity for record in others} - counted
        counted |= omitted
        kept += first._replace(omitted_count=len(omitted)), *others[: MAX_MENTION_ENTITIES - 1]
    return format_entry("", kept)


def _get_stored_name(record: EntryRecord) -> str:
    """Return the name of ``record`` that has the key, or an empty string for a derived alias, which is not stored."""
    return "" if record.is_derived else record.alias or record.entity


class EntryTable:
    """One linker's parsed entries. IDs are assigned on first use, and the arrays are indexed by them."""

    def __init__(
        self,
        candidates: CandidateTable,
        options: NormalizationOptions,
        find_popular_records: Callable[[str, Sequence[str]], Sequence[EntryRecord]],
    ) -> None:
        self._candidates, self._options, self._find_popular_records = candidates, options, find_popular_records
        self._lock = threading.Lock()
        self._id_by_entry: dict[Entry, int] = {}
        self._candidate_by_spelling: dict[tuple[int, str], int] = {}
        self.entries = [Entry("", (), (), ())]
        self.candidate_ids = np.zeros(_INITIAL_CAPACITY, np.int64)  # for a text that is spelled like the key
        self.is_respelled = np.zeros(_INITIAL_CAPACITY, np.bool_)  # some name is not spelled like the key
        self.has_affixes = np.zeros(_INITIAL_CAPACITY, np.bool_)

    def intern_entry(self, entry: str, key: str) -> int:
        """Return the ID of the serialized ``entry`` of ``key``."""
        records = [record for record in parse_entry(entry) if self._candidates.redirects.get_domains(record.type)]
        return self._intern_records(key if any(record.entity for record in records) else "", records)

    def intern_union(self, first_id: int, second_id: int) -> int:
        """Return the ID of the union of two entries of one key."""
        first, second = self.entries[first_id], self.entries[second_id]
        return self._intern_records(first.key or second.key, (*first.records, *second.records))

    def resolve_spelling(self, entry_id: int, text: str) -> int:
        """Return the candidate ID for the normalized ``text``, whose key has the entry ``entry_id``."""
        if (candidate_id := self._candidate_by_spelling.get((entry_id, text))) is None:
            if len(self._candidate_by_spelling) >= _MAX_CACHED_SPELLINGS:
                self._candidate_by_spelling.clear()
            entry = self.entries[entry_id]
            if not entry.key:
                key = normalize_batch([text], self._options).to_key_text().decode_texts()[0]
                entry = entry._replace(key=key, spellings=(key,) * len(entry.records))
            candidate_id = self._select_records(entry, text)
            if len(text) <= MAX_NAME_LENGTH:  # with added spaces, a span may be as long as its text
                self._candidate_by_spelling[entry_id, text] = candidate_id
        return candidate_id

    def intern_candidate(self, key: str, ranks: dict[EntryRecord, int], match: MatchKind) -> int:
        """Return the ID of the candidate for the records of ``key`` in ``ranks``, where a lower rank is better."""
        types, sources = {record.type for record in ranks}, {record.source for record in ranks}
        if match == "exact" and not any(record.alias and not record.is_derived for record in ranks):
            return self._candidates.intern_fields(types, sources)
        best_ranks: dict[str, int] = {}
        for record in sorted(ranks, key=ranks.__getitem__):
            best_ranks.setdefault(record.entity or key, ranks[record])
        entity_count = len(best_ranks) + sum(record.omitted_count for record in ranks)
        popularity_ranks: dict[str, int] = {}
        if entity_count > 1:
            # The index omits popularity, so that a change of popularity never invalidates it.
            truncated = {_get_stored_name(record): rank for record, rank in ranks.items() if record.omitted_count}
            for record in self._find_popular_records(key, sorted(types)):
                popularity_ranks.setdefault(record.entity, len(popularity_ranks))
                if (name := _get_stored_name(record)) in truncated:
                    best_ranks.setdefault(record.entity, truncated[name])
        names = sorted(best_ranks, key=lambda name: (best_ranks[name], popularity_ranks.get(name, np.inf), name))
        return self._candidates.intern_fields(types, sources, names, entity_count, match)

    def _select_records(self, entry: Entry, text: str) -> int:
        """Return the candidate ID for the records of ``entry`` that ``text`` may stand for."""
        is_valid = {spelling: spelling == text or is_valid_variant(text, spelling) for spelling in set(entry.spellings)}
        ranks = {
            record: 2 if record.is_derived else int(spelling != text)
            for record, spelling in zip(entry.records, entry.spellings, strict=True)
            if is_valid[spelling]
        }
        if not ranks:
            return NO_CANDIDATE
        return self.intern_candidate(entry.key, ranks, "variant" if min(ranks.values()) else "exact")

    def _get_spelling(self, record: EntryRecord, key: str) -> str:
        if self._options.version == 1 or not record.entity:
            return key
        if not record.is_derived:
            return record.alias or record.entity
        aliases = derive_aliases(record.alias or record.entity)
        if len(aliases) == 1:
            return aliases[0]
        return dict(zip(normalize_names(aliases, self._options), aliases, strict=True)).get(key, key)

    def _intern_records(self, key: str, records: Sequence[EntryRecord]) -> int:
        spellings = [self._get_spelling(record, key) for record in records]
        if is_respelled := spellings.count(key) != len(spellings):
            spellings = list(map(str.strip, normalize_batch(spellings, self._options).decode_texts()))
            is_respelled = spellings.count(key) != len(spellings)
        affixes = {get_affixes(spelling) for spelling in set(spellings) - {key}} - {("", "")}
        by_length = sorted(affixes, key=lambda pair: (-sum(map(len, pair)), pair))
        entry = Entry(key, tuple(records), tuple(spellings), tuple(by_length))
        if (entry_id := self._id_by_entry.get(entry)) is not None:
            return entry_id
        candidate_id = self._select_records(entry, key)
        with self._lock:
            entry_id = len(self.entries)
            if entry_id == len(self.candidate_ids):
                self.candidate_ids = np.tile(self.candidate_ids, 2)
                self.is_respelled, self.has_affixes = np.tile(self.is_respelled, 2), np.tile(self.has_affixes, 2)
            self.candidate_ids[entry_id] = candidate_id
            self.is_respelled[entry_id], self.has_affixes[entry_id] = is_respelled, bool(affixes)
            self.entries.append(entry)
            self._id_by_entry[entry] = entry_id
        return entry_id
