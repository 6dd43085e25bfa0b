"""Look-up of the records behind a match key: those of the KB, and those of per-request facts."""

from collections.abc import Sequence
from functools import cached_property

from kbgate.kb.facts import Fact
from kbgate.kb.record_reader import Record, RecordQuery, RecordSet, find_fact_records, merge_record_sets, select_records
from kbgate.linking.entries import EntryRecord
from kbgate.linking.index import REQUEST_SOURCE, is_linkable_key
from kbgate.linking.index_cache import LinkerSnapshot
from kbgate.text.normalization import normalize_names


class RecordLookup:
    """The linkable records of ``snapshot`` and of ``request_facts``."""

    def __init__(self, snapshot: LinkerSnapshot, request_facts: Sequence[Fact]) -> None:
        self._snapshot, self._request_facts = snapshot, request_facts
        self._has_popularity = snapshot.has_popularity or any(fact.popularity is not None for fact in request_facts)

    def find_records(self, queries: Sequence[RecordQuery]) -> list[RecordSet]:
        """Return the best records for each of ``queries``."""
        reader = self._snapshot.record_reader
        results = reader.find_records(queries) if reader else [RecordSet()] * len(queries)
        for index, query in enumerate(queries if self._request_facts else ()):
            if records := self._request_records.get(query.key):
                results[index] = merge_record_sets(select_records(records, query), results[index])
        return results

    def find_popular_records(self, key: str, types: Sequence[str]) -> list[EntryRecord]:
        """Return the best records of ``key`` that have one of ``types``, or none if no record has a popularity."""
        records = self.find_records([RecordQuery(key, types)])[0].records if self._has_popularity else ()
        return [
            EntryRecord(record.type, record.source, record.name, record.matched_name, record.is_derived)
            for record in records
        ]

    @cached_property
    def _request_records(self) -> dict[str, list[Record]]:
        snapshot = self._snapshot
        return {
            key: [record for record in records if self._is_linkable(record)]
            for key, records in find_fact_records(self._request_facts, snapshot.normalization, REQUEST_SOURCE).items()
            if is_linkable_key(key, snapshot.normalization, snapshot.blocked)
        }

    def _is_linkable(self, record: Record) -> bool:
        snapshot = self._snapshot
        if record.is_derived and normalize_names([record.matched_name], snapshot.normalization)[0] in snapshot.blocked:
            return False
        return bool(snapshot.redirects.get_domains(record.type))
