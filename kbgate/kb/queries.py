"""Read queries on one version of a knowledge base."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import orjson
from sqlalchemy import ColumnElement, Connection, Row, Select, Table, and_, case, false, func, or_, select

from kbgate.errors import KbgateError
from kbgate.kb import schema
from kbgate.kb.details import NO_DETAILS, decode_details, merge_details
from kbgate.kb.fact_rows import SAMPLE_HASH_MODULUS
from kbgate.kb.facts import Fact, Redirect
from kbgate.kb.records import DetailSummary, KnowledgeBaseStats, LinkStatus, LookupEntry, SourceRecord, VersionRecord
from kbgate.kb.redirects import RedirectTable
from kbgate.kb.schema import (
    blocks,
    build_join_filter,
    build_version_filter,
    entities,
    facts,
    removals,
    removed_ids,
    sample_thresholds,
    versions,
)
from kbgate.text.normalization import (
    DEFAULT_NORMALIZATION,
    FORMAT_1_NORMALIZATION,
    NormalizationOptions,
    normalize_names,
)

SURFACE_FORM = case((facts.c.alias == "", facts.c.entity), else_=facts.c.alias)
IS_DERIVED = facts.c.origin_key != ""
_VERSIONS_DESCENDING = select(versions).order_by(versions.c.number.desc())
_LATEST_VERSION = _VERSIONS_DESCENDING.limit(1)
# SQL preselects about FACTOR * per_type + MARGIN names of each type, so that Python never reads the whole table.
_OVERSAMPLING_FACTOR = 4
_OVERSAMPLING_MARGIN = 100


class VersionView:
    """Queries on version ``number`` (default: the latest), valid until the transaction of ``connection`` ends."""

    def __init__(self, connection: Connection, number: int | None = None) -> None:
        self.connection = connection
        self.latest_version = VersionRecord(*connection.execute(_LATEST_VERSION).one())
        self.version_number = self.latest_version.number if number is None else number
        self.oldest_number = max(0, self.latest_version.number - schema.RETAINED_VERSIONS)
        if not self.oldest_number <= self.version_number <= self.latest_version.number:
            raise KbgateError(
                f"There is no version {number} in this knowledge base, which retains versions "
                f"{self.oldest_number} to {self.latest_version.number}. Run `kbgate kb log` to list them."
            )

    def get_version(self) -> VersionRecord:
        """Return the record of ``version_number``."""
        is_latest = self.version_number == self.latest_version.number
        version = self.latest_version if is_latest else self.find_version(self.version_number)
        assert version is not None
        return version

    def find_version(self, number: int) -> VersionRecord | None:
        """Return the record of version ``number``, or None if it was pruned."""
        row = self.connection.execute(select(versions).where(versions.c.number == number)).first()
        return VersionRecord(*row) if row else None

    def list_versions(self) -> list[VersionRecord]:
        """Return the restorable versions, newest first."""
        query = _VERSIONS_DESCENDING.where(versions.c.number.between(self.oldest_number, self.version_number))
        return [VersionRecord(*row) for row in self.connection.execute(query)]

    def select_rows(self, table: Table, *conditions: ColumnElement[bool]) -> list[Row[Any]]:
        """Return this version's rows of ``table`` that meet ``conditions``, in primary key order."""
        query = select(*schema.get_content_columns(table)).where(self._filter_version(table), *conditions)
        return list(self.connection.execute(query.order_by(*table.primary_key)))

    def get_setting(self, key: str) -> Any:
        """Return the JSON value stored under ``key``, or None."""
        rows = self.select_rows(schema.settings, schema.settings.c.name == key)
        return orjson.loads(rows[0].value) if rows else None

    def get_normalization(self) -> NormalizationOptions:
        """Return the stored normalization options, or the defaults."""
        stored = self.get_setting(schema.NORMALIZATION_SETTING)
        if stored:
            return NormalizationOptions.from_json(stored)
        return FORMAT_1_NORMALIZATION if self.get_format_version() == 1 else DEFAULT_NORMALIZATION

    def get_format_version(self) -> int:
        """Return the format version of the file."""
        return int(self.connection.exec_driver_sql("PRAGMA user_version").scalar_one())

    def get_sources(self, *conditions: ColumnElement[bool]) -> list[SourceRecord]:
        """Return the sources that meet ``conditions``, sorted by name."""
        return list(map(_parse_source_row, self.select_rows(schema.sources, *conditions)))

    def get_source(self, name: str) -> SourceRecord | None:
        """Return the source called ``name``, or None."""
        return next(iter(self.get_sources(schema.sources.c.name == name)), None)

    def get_type_counts(self) -> Counter[str]:
        """Return the name count of each raw type, summed over sources."""
        type_counts: Counter[str] = Counter()
        for source in self.get_sources():
            type_counts.update(source.counts)
        return type_counts

    def get_redirects(self) -> list[Redirect]:
        """Return the active rules: the user's, then the packs' rules for types that have no user rule."""
        rows = sorted(self.select_rows(schema.redirects), key=lambda row: (row.from_pack, row.type, row.domain))
        overridden_types = {row.type for row in rows if not row.from_pack}
        active_rows = (row for row in rows if not (row.from_pack and row.type in overridden_types))
        return list(dict.fromkeys(Redirect(row.type, row.domain, row.display or None) for row in active_rows))

    def count_redirects_by_owner(self) -> dict[str, int]:
        """Return the rule count of each owner: a file, a manifest or a pack."""
        return dict(Counter(row.owner for row in self.select_rows(schema.redirects)))

    def get_redirect_table(self) -> RedirectTable:
        """Return the active rules as a lookup table."""
        return RedirectTable(self.get_redirects())

    def get_domain_displays(self) -> dict[str, str]:
        """Map each domain to its display text, which defaults to the domain's name."""
        rules = self.get_redirects()
        displays = {rule.domain: rule.display for rule in reversed(rules) if rule.display}
        domains = {rule.domain for rule in rules} if rules else set(self.get_type_counts())
        return {domain: displays.get(domain, domain) for domain in sorted(domains)}

    def get_blocked_names(self) -> dict[str, str]:
        """Map each blocked key to its original spelling."""
        return {row.key: row.name for row in self.select_rows(blocks)}

    def build_visible_filter(self) -> ColumnElement[bool]:
        """Return a filter for the facts that are neither removed nor blocked."""
        exclusions = self._build_blocked_filter(), self._build_removed_filter()
        return and_(self._filter_version(facts), *(~exclusion for exclusion in exclusions))

    def build_linkable_filter(self) -> ColumnElement[bool]:
        """Return a filter for the visible facts whose key has at least ``min_length`` characters."""
        return and_(self.build_visible_filter(), func.length(facts.c.key) >= self.get_normalization().min_length)

    def build_entity_filter(self) -> ColumnElement[bool]:
        """Return the condition that joins a row of ``facts`` to its row of ``entities``."""
        return and_(build_join_filter(entities, facts, schema.ENTITY_KEY_COLUMNS), self._filter_version(entities))

    def select_with_details(self, *columns: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
        """Return a query for ``columns`` of ``facts``, followed by the stored details of each row's entity."""
        details = (func.ifnull(column, "") for column in entities.c[schema.DETAIL_COLUMNS])
        return select(*columns, *details).select_from(facts.outerjoin(entities, self.build_entity_filter()))

    def lookup_name(self, name: str) -> list[LookupEntry]:
        """Return an entry for each fact whose canonical name, alias or derived alias matches ``name``."""
        options, redirect_table = self.get_normalization(), self.get_redirect_table()
        [key] = normalize_names([name], options)
        flags = IS_DERIVED, self._build_removed_filter(), self._build_blocked_filter()
        query = self.select_with_details(*flags, SURFACE_FORM, *facts.c["entity", "type", "source", "id"])
        query = query.where(facts.c.key == key, self._filter_version(facts))
        entries = []
        for row in self.connection.execute(query):
            is_derived, is_removed, is_blocked, surface_form, entity, raw_type, source, entity_id, *details = row
            domains = redirect_table.get_domains(raw_type)
            exclusions: dict[LinkStatus, bool] = {
                "removed": is_removed,
                "blocked": is_blocked,
                "unredirected": not domains,
                "too short": len(key) < options.min_length,
            }
            status: LinkStatus = next(filter(exclusions.get, exclusions), "linked")
            fields = surface_form, entity, raw_type, domains, source, status, entity_id or None
            entries.append(LookupEntry(*fields, *decode_details(*details), is_derived))
        return sorted(entries, key=lambda entry: (entry.type, entry.source, entry.is_derived, -(entry.popularity or 0)))

    def compute_stats(self) -> KnowledgeBaseStats:
        """Count the visible names, and aggregate the sources' counts by type and by domain."""
        query = select(func.count(facts.c.key.distinct()), func.count(), func.count(func.nullif(facts.c.alias, "")))
        query = query.where(~IS_DERIVED, self.build_visible_filter())
        name_count, row_count, alias_count = self.connection.execute(query).one()
        type_counts, redirect_table = self.get_type_counts(), self.get_redirect_table()
        domain_counts: Counter[str] = Counter()
        for raw_type, count in type_counts.items():
            domain_counts.update(dict.fromkeys(redirect_table.get_domains(raw_type), count))
        return KnowledgeBaseStats(
            names=name_count,
            version=self.version_number,
            facts=row_count - alias_count,
            aliases=alias_count,
            sources=len(self.get_sources()),
            blocked=len(self.get_blocked_names()),
            removed=len({row.key for row in self.select_rows(removals)}) + len(self.select_rows(removed_ids)),
            types=dict(type_counts.most_common()),
            domains=dict(domain_counts.most_common()),
            unredirected=redirect_table.filter_unredirected(type_counts),
            normalization=self.get_normalization().to_json(),
        )

    def iter_facts(self, *conditions: ColumnElement[bool]) -> Iterator[Fact]:
        """Yield the distinct visible facts by type and name. An alias of a hidden name becomes a separate fact."""
        columns = facts.c["type", "entity", "id", "alias"]
        query = self.select_with_details(*columns).where(~IS_DERIVED, self.build_visible_filter(), *conditions)
        all_rows = self.connection.execute(query.order_by(*columns, facts.c.source))
        for (raw_type, entity, entity_id), group in groupby(all_rows, itemgetter(0, 1, 2)):
            rows: list[Any] = list(group)
            first_alias, *aliases = dict.fromkeys(row[3] for row in rows)
            details = merge_details([row[4:] for row in rows])  # the sources of one entity may differ
            if not entity_id and details == NO_DETAILS:
                if first_alias:  # the canonical name's row, whose alias is empty, would sort first
                    yield from (Fact(alias, raw_type) for alias in (first_alias, *aliases))
                else:
                    yield Fact(entity, raw_type, aliases)
            else:
                fact = Fact(entity, raw_type, aliases, entity_id or None, *decode_details(*details))
                yield fact._replace(name=first_alias, reading=None) if first_alias else fact

    def sample_names(self, per_type: int, seed: int) -> dict[str, list[str]]:
        """Sample up to ``per_type`` linkable names of each raw type, deterministically for a content and ``seed``."""
        redirect_table = self.get_redirect_table()
        preselected_count = _OVERSAMPLING_FACTOR * per_type + _OVERSAMPLING_MARGIN
        thresholds = [
            {"type": raw_type, "threshold": SAMPLE_HASH_MODULUS * preselected_count // count}
            for raw_type, count in self.get_type_counts().items()
            if redirect_table.get_domains(raw_type)
        ]
        if not thresholds:
            return {}
        sample_thresholds.create(self.connection, checkfirst=True)
        self.connection.execute(sample_thresholds.insert().prefix_with("OR REPLACE"), thresholds)
        seeded_hash = facts.c.lot * random.Random(seed).randrange(1, SAMPLE_HASH_MODULUS) % SAMPLE_HASH_MODULUS
        threshold = select(sample_thresholds.c.threshold).where(sample_thresholds.c.type == facts.c.type)
        query = select(facts.c.type, SURFACE_FORM).where(seeded_hash < threshold.scalar_subquery())
        preselected: dict[str, set[str]] = {}
        for raw_type, name in self.connection.execute(query.where(~IS_DERIVED, self.build_linkable_filter())):
            preselected.setdefault(raw_type, set()).add(name)

        def hash_name(name: str) -> bytes:
            return hashlib.sha256(f"{seed} {name}".encode()).digest()

        return {raw_type: sorted(names, key=hash_name)[:per_type] for raw_type, names in sorted(preselected.items())}

    def _has_rows(self, table: Table) -> bool:
        return self.connection.execute(select(1).select_from(table).limit(1)).first() is not None

    def _filter_version(self, table: Table) -> ColumnElement[bool]:
        return build_version_filter(table, self.version_number)

    def _build_blocked_filter(self) -> ColumnElement[bool]:
        if not self._has_rows(blocks):
            return false()
        blocked_keys = select(blocks.c.key).where(self._filter_version(blocks))
        return or_(facts.c.key.in_(blocked_keys), and_(IS_DERIVED, facts.c.origin_key.in_(blocked_keys)))

    def _build_removed_filter(self) -> ColumnElement[bool]:
        def build_name_filter(key: ColumnElement[str]) -> ColumnElement[bool]:
            scope = removals.c.type.in_(["", facts.c.type]), removals.c.entity.in_(["", facts.c.entity])
            removal = select(1).where(removals.c.key == key, *scope, self._filter_version(removals))
            return removal.correlate(facts).exists()

        conditions: list[ColumnElement[bool]] = []
        if self._has_rows(removals):
            conditions += build_name_filter(facts.c.key), and_(IS_DERIVED, build_name_filter(facts.c.origin_key))
        if self._has_rows(removed_ids):
            same_id = build_join_filter(removed_ids, facts, ("source", "type", "id"))
            conditions.append(select(1).where(same_id, self._filter_version(removed_ids)).correlate(facts).exists())
        # Removals do not apply to the manual source, so `kb add` restores a removed name.
        return and_(or_(*conditions), facts.c.source != schema.MANUAL_SOURCE) if conditions else false()


def _parse_source_row(row: Sequence[Any]) -> SourceRecord:
    name, origin, state, digest, counts, refreshed_at, stored_profile = row
    profile = orjson.loads(stored_profile)
    fields = name, origin, orjson.loads(counts), refreshed_at, orjson.loads(state), digest
    details = DetailSummary.from_json(profile)
    return SourceRecord(*fields, details, profile.get("max_turnover"), profile.get("from_format_1", False))
