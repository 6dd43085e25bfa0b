"""The records that share a match key, and the selection of a bounded number of them for a query."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.kb.details import compute_quantiles, decode_details, encode_details, get_percentile
from kbgate.kb.fact_rows import convert_facts
from kbgate.kb.facts import NO_ATTRIBUTES, Fact
from kbgate.kb.records import DetailSummary
from kbgate.kb.schema import LIST_SEPARATOR
from kbgate.text.normalization import NormalizationOptions, normalize_names

MAX_RECORDS = 20

# key, entity, alias, type, source, id, origin_key, then the values of schema.DETAIL_COLUMNS
type RecordRow = Sequence[str]


class Record(NamedTuple):
    """An entity that matches a key through ``matched_name``, or if ``is_derived``, through that name undecorated.

    ``popularity`` is the percentile of ``raw_popularity`` in ``source``, from 0 to 1, or 0.5 if there is none.
    ``related_keys`` are the match keys of the names in ``related``.
    """

    name: str
    type: str
    source: str
    id: str | None
    popularity: float
    related: tuple[str, ...]
    attributes: Mapping[str, str]
    matched_name: str
    is_derived: bool
    raw_popularity: float | None = None
    related_keys: tuple[str, ...] = ()


class RecordQuery(NamedTuple):
    """The records of ``key`` that have one of ``types`` (None is any), and no other value for any of ``attributes``."""

    key: str
    types: Collection[str] | None = None
    related_keys: Collection[str] = ()
    attributes: Mapping[str, str] = NO_ATTRIBUTES


class RecordSet(NamedTuple):
    """The best ``MAX_RECORDS`` of ``total_count`` records. The first ``related_count`` have a queried related key.

    Within each group, non-derived matches come first, then records with an ID, then more popular records.
    """

    records: Sequence[Record] = ()
    total_count: int = 0
    related_count: int = 0


def build_records(
    rows: Sequence[RecordRow], summaries: Mapping[str, DetailSummary], options: NormalizationOptions
) -> dict[str, list[Record]]:
    """Convert ``rows`` to the ranked, distinct records of each key. ``summaries`` is keyed by source."""
    related_names = list({name for row in rows if row[8] for name in row[8].split(LIST_SEPARATOR)})
    keys_by_name = (
        dict(zip(related_names, normalize_names(related_names, options), strict=True)) if related_names else {}
    )
    records_by_key: dict[str, list[Record]] = {}
    for key, entity, alias, raw_type, source, entity_id, origin_key, *details in rows:
        raw_popularity, related, attributes, _ = decode_details(*details)
        popularity = get_percentile(raw_popularity, summaries[source])
        related_keys = tuple(map(keys_by_name.__getitem__, related))
        fields = entity, raw_type, source, entity_id or None, popularity, related, attributes, alias or entity
        records_by_key.setdefault(key, []).append(Record(*fields, bool(origin_key), raw_popularity, related_keys))
    for key, records in records_by_key.items():
        if len(records) > 1:
            best_matches: dict[tuple[object, ...], Record] = {}  # several names of an entity may share a key
            for record in sorted(records, key=_get_rank):
                best_matches.setdefault((record.source, record.type, record.id or (record.name,)), record)
            records_by_key[key] = list(best_matches.values())
    return records_by_key


def find_fact_records(
    facts: Sequence[Fact], options: NormalizationOptions, source: str = "request"
) -> dict[str, list[Record]]:
    """Return the ranked records of each key of ``facts``, which no knowledge base stores."""
    rows, valid_facts, fact_indices = convert_facts(facts, options, Counter())
    details = list(zip(*encode_details(valid_facts), strict=True))
    summary = DetailSummary((), (), *compute_quantiles([float(row[0]) for row in details if row[0]]))
    record_rows = [
        (key, entity, alias, raw_type, source, entity_id, origin_key, *details[index])
        for key, raw_type, entity, alias, entity_id, origin_key, index in zip(*rows, fact_indices, strict=True)
    ]
    return build_records(record_rows, {source: summary}, options)


def select_records(records: Sequence[Record], query: RecordQuery) -> RecordSet:
    """Apply ``query`` to the ranked ``records`` of its key, in linear time."""
    if (types := query.types) is not None:
        records = [record for record in records if record.type in types]
    for name, value in query.attributes.items():
        records = [record for record in records if record.attributes.get(name, value) == value]
    is_unrelated = frozenset(query.related_keys).isdisjoint
    related = [record for record in records if record.related_keys and not is_unrelated(record.related_keys)]
    if not related:
        return RecordSet(records[:MAX_RECORDS], len(records))
    ranked = related + [record for record in records if is_unrelated(record.related_keys)]
    return RecordSet(ranked[:MAX_RECORDS], len(records), min(len(related), MAX_RECORDS))


def merge_record_sets(first: RecordSet, second: RecordSet) -> RecordSet:
    """Return the union of two results of one query, from different sources."""
    related = _rank_records(record for result in (first, second) for record in result.records[: result.related_count])
    unrelated = _rank_records(record for result in (first, second) for record in result.records[result.related_count :])
    return RecordSet([*related, *unrelated][:MAX_RECORDS], first.total_count + second.total_count, len(related))


class RecordIndex:
    """Inverted indexes over the many ranked ``records`` of one key, so that a query does not iterate over them."""

    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        positions: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for position, record in enumerate(records):
            positions["type", record.type].append(position)
            for key in record.related_keys:
                positions["related", key].append(position)
            for name, value in record.attributes.items():
                positions["attribute", name].append(position)
                positions["attribute", name, value].append(position)
        self._positions = {
            term: np.array(values) if len(values) > 1 else values[0] for term, values in positions.items()
        }

    def __len__(self) -> int:
        return len(self._records)

    def select_records(self, query: RecordQuery) -> RecordSet:
        """Return the same result as the function ``select_records``."""
        mask = np.ones(len(self), bool)
        if query.types is not None:
            mask = self._build_mask(("type", raw_type) for raw_type in query.types)
        for name, value in query.attributes.items():
            mask &= ~self._build_mask([("attribute", name)]) | self._build_mask([("attribute", name, value)])
        is_related = self._build_mask(("related", key) for key in query.related_keys)
        related, unrelated = (
            np.flatnonzero(mask & group)[:MAX_RECORDS].tolist() for group in (is_related, ~is_related)
        )
        records = [self._records[position] for position in (related + unrelated)[:MAX_RECORDS]]
        return RecordSet(records, int(np.count_nonzero(mask)), len(related))

    def _build_mask(self, terms: Iterable[tuple[str, ...]]) -> NDArray[np.bool_]:
        mask = np.zeros(len(self), bool)
        for term in terms:
            if (positions := self._positions.get(term)) is not None:
                mask[positions] = True
        return mask


def _rank_records(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=_get_rank)[:MAX_RECORDS]


def _get_rank(record: Record) -> tuple[bool, bool, float, bool]:
    return record.is_derived, record.id is None, -record.popularity, record.matched_name != record.name
