"""Batched look-up of the records of match keys, in one version of a knowledge base."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import orjson
from sqlalchemy import func, literal_column, select

from kbgate.kb.engine import BusyError
from kbgate.kb.pinned_version import PinnedVersion
from kbgate.kb.queries import VersionView
from kbgate.kb.record_sets import (
    Record,
    RecordIndex,
    RecordQuery,
    RecordSet,
    build_records,
    find_fact_records,
    merge_record_sets,
    select_records,
)
from kbgate.kb.records import DetailSummary
from kbgate.kb.schema import facts
from kbgate.text.normalization import NormalizationOptions, normalize_names

__all__ = [
    "Record",
    "RecordQuery",
    "RecordReader",
    "RecordSet",
    "find_fact_records",
    "merge_record_sets",
    "select_records",
]

MIN_INDEXED_RECORDS = 200  # below this, iterating over a key's records is faster than an index
_MAX_CACHED_RECORDS = 300_000
_RETRY_COUNT = 3

type _KeyRecords = Sequence[Record] | RecordIndex


class _QueryPlan(NamedTuple):
    """The SQL and settings for the version ``commit_id``. Building them costs more than a small batch."""

    commit_id: str
    sql: str  # its parameter is a JSON list of keys
    linked_types: frozenset[str]
    summaries: dict[str, DetailSummary]
    options: NormalizationOptions


class RecordReader:
    """Reads the version that ``view`` reads from ``path``, also after that file is changed, replaced or deleted.

    Threads and forked processes may share it. ``is_pending`` means that ``view`` is of an uncommitted change.
    """

    def __init__(self, view: VersionView, path: Path, is_pending: bool = False) -> None:
        self._version = PinnedVersion(view, path, is_pending=is_pending)
        self._options = view.get_normalization()
        self._plan: _QueryPlan | None = None
        self._cache: dict[str, _KeyRecords] = {}
        self._cache_size = 0
        self._cache_lock = threading.Lock()

    def open_view(self) -> AbstractContextManager[VersionView]:
        """Open a view of this reader's version."""
        return self._version.open_view()

    def find_records(self, queries: Sequence[RecordQuery]) -> list[RecordSet]:
        """Return the linkable records for each of ``queries``. Only the first query for a key reads the file."""
        cache = self._cache
        missing_keys = list({query.key for query in queries if query.key not in cache})
        loaded = self._load_records(missing_keys) if missing_keys else {}
        results = []
        for query in queries:
            records = cache[query.key] if query.key in cache else loaded[query.key]
            results.append(
                records.select_records(query) if isinstance(records, RecordIndex) else select_records(records, query)
            )
        return results

    def _load_records(self, keys: list[str]) -> dict[str, _KeyRecords]:
        loaded: dict[str, _KeyRecords] = dict.fromkeys(keys, ())
        for key, records in self._read_with_retries(keys).items():
            loaded[key] = RecordIndex(records) if len(records) >= MIN_INDEXED_RECORDS else records
        size = len(loaded) + sum(map(len, loaded.values()))
        with self._cache_lock:
            if self._cache_size + size > _MAX_CACHED_RECORDS:
                self._cache, self._cache_size = {}, 0  # replaced, not cleared, since other threads are reading it
            self._cache.update(loaded)
            self._cache_size += size
        return loaded

    def _read_with_retries(self, keys: list[str]) -> dict[str, list[Record]]:
        for _ in range(_RETRY_COUNT):
            with suppress(BusyError):  # a read without write access overlapped a write
                return self._read_records(keys)
        return self._read_records(keys)

    def _read_records(self, keys: list[str]) -> dict[str, list[Record]]:
        with self.open_view() as view:
            plan = self._plan
            if plan is None or plan.commit_id != view.get_version().commit_id:
                plan = self._plan = _build_plan(view)
            # A later version that replaces this one, such as after a migration, may have other keys.
            stored_keys = keys if plan.options == self._options else normalize_names(keys, plan.options)
            rows = view.connection.exec_driver_sql(plan.sql, (orjson.dumps(stored_keys).decode(),)).all()
        records = build_records([row for row in rows if row[3] in plan.linked_types], plan.summaries, self._options)
        return {key: records[stored] for key, stored in zip(keys, stored_keys, strict=True) if stored in records}


def _build_plan(view: VersionView) -> _QueryPlan:
    keys = select(func.json_each(literal_column("?")).table_valued("value").c.value)
    query = view.select_with_details(*facts.c["key", "entity", "alias", "type", "source", "id", "origin_key"])
    query = query.where(facts.c.key.in_(keys), view.build_linkable_filter())
    sql = str(query.compile(view.connection, compile_kwargs={"literal_binds": True}))
    linked_types = frozenset(filter(view.get_redirect_table().get_domains, view.get_type_counts()))
    summaries = {source.name: source.details for source in view.get_sources()}
    return _QueryPlan(view.get_version().commit_id, sql, linked_types, summaries, view.get_normalization())
