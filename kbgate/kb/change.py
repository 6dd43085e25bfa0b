"""The edit operations of a change."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import func, or_, select, true

from kbgate.errors import KbgateError
from kbgate.formatting import format_list
from kbgate.kb import format_1, schema
from kbgate.kb.connection import get_timestamp
from kbgate.kb.details import summarize_details
from kbgate.kb.fact_rows import sanitize_text
from kbgate.kb.facts import Fact, Redirect
from kbgate.kb.manual_edits import ManualEditor, build_staged_filter, log_staging_notes, select_staged_rows
from kbgate.kb.queries import IS_DERIVED, VersionView
from kbgate.kb.records import SourceRecord, SourceReport
from kbgate.kb.redirects import check_any_redirected, describe_unredirected
from kbgate.kb.schema import MANUAL_SOURCE, blocks, entities, removals, staged, staged_entities
from kbgate.kb.schema import facts as facts_table
from kbgate.kb.shrinkage import check_max_turnover, check_redirect_shrinkage, check_shrinkage
from kbgate.kb.staging import DIGEST_PREFIX, StagingSummary, stage_facts
from kbgate.kb.versioning import encode_json, get_rolled_back_digests, restore_version, unmark_rolled_back
from kbgate.text.normalization import NormalizationOptions, normalize_names

logger = logging.getLogger(__name__)


class RevisionEditor(ManualEditor):
    """Adds the edits of whole sources, redirects, settings and history to the manual edits."""

    @property
    def changed(self) -> bool:
        """Whether there is anything to commit."""
        return self._revision.changed

    def get_view(self) -> VersionView:
        """Return a view that includes the uncommitted edits."""
        return self._revision.get_view()

    def replace_source(
        self,
        name: str,
        facts: Iterable[Fact],
        *,
        origin: str,
        state: dict[str, Any] | None = None,
        allow_shrink: bool = False,
        max_turnover: float | None = None,
        skip_rolled_back: bool = False,
    ) -> SourceReport:
        """Replace the facts of source ``name``. Set redirects first: at least one type must map to a domain.

        ``state``, such as a checksum, is stored only if the change has something else to commit.
        ``max_turnover`` is the ratio of its names that an update may replace. It is stored, and None keeps it.
        With ``skip_rolled_back``, content that a rollback discarded is ignored, with the status "rolled back".
        """
        if name == MANUAL_SOURCE or not name or name != sanitize_text(name):
            raise KbgateError(f"Invalid source name {name!r}. Use a printable name other than {MANUAL_SOURCE!r}.")
        check_max_turnover(max_turnover)
        with self._revision.open_savepoint() as view:
            old, redirect_table = view.get_source(name), view.get_redirect_table()
            new = stage_facts(view.connection, facts, view.get_normalization())
            source = replace(
                old or SourceRecord(name, "", {}, "", {}, ""),
                origin=sanitize_text(origin),
                counts=new.type_counts,
                refreshed_at=get_timestamp(),
                state=state or {},
                digest=old.digest if old else new.digest,
                max_turnover=old.max_turnover if old and max_turnover is None else max_turnover,
            )
            report = SourceReport(
                name, "unchanged", new.type_counts.total(), 0, 0, new.facts_read, new.facts_kept, dict(new.skipped), {}
            )
            if not old or old.digest != new.digest:
                rolled_back_digests = _find_rolled_back_digests(view, name, new)
                if skip_rolled_back and rolled_back_digests:
                    return replace(report, status="rolled back")
                has_obsolete_names = old is not None and _has_obsolete_names(view, name)
                if old and has_obsolete_names and not allow_shrink:
                    check_shrinkage(view, old, new.type_counts, source.max_turnover)
                if not old and not new.type_counts:
                    raise KbgateError(f"Source {name!r} has no names. Check that {origin} is the intended input.")
                check_any_redirected(name, new.type_counts, redirect_table)
                added, removed = self._apply_staged_names(name, is_new=not old, has_obsolete_names=has_obsolete_names)
                detail_count = self._apply_staged_entities(view, name, is_new=not old)
                unmark_rolled_back(view, name, rolled_back_digests)
                # After a migration, equal content has another digest. It keeps the stored one, since a rollback
                # would otherwise mark that content as discarded.
                if added or removed or detail_count:
                    report = replace(
                        report, status="changed", added=added, removed=removed, details_changed=detail_count
                    )
                    source = replace(source, digest=new.digest, details=summarize_details(view.connection, name))
                    _log_lost_details(old, source)
            changed = self.changed or not old or (old.origin, old.max_turnover) != (source.origin, source.max_turnover)
            self._revision.save_source(source)
            self._revision.changed = changed  # a new timestamp or state alone does not create a version
            unredirected = redirect_table.filter_unredirected(new.type_counts)
            log_staging_notes(view, name, new, unredirected)
            return replace(report, unredirected=unredirected)

    def drop_source(self, name: str) -> int:
        """Delete the source and the redirects called ``name``. Return the number of names removed."""
        with self._revision.open_savepoint() as view:
            owners = view.count_redirects_by_owner()
            known_names = [*(source.name for source in view.get_sources()), *owners]
            if name not in known_names:
                raise KbgateError(f"Unknown source {name!r}. Available sources: {', '.join(known_names) or 'none'}.")
            self._revision.soft_delete_rows(schema.sources, schema.sources.c.name == name)
            if name in owners:
                self.replace_redirects(name, [], allow_shrink=True)
            self._revision.soft_delete_rows(entities, entities.c.source == name)
            return self._revision.soft_delete_rows(facts_table, facts_table.c.source == name)

    def replace_redirects(
        self, owner: str, rules: Iterable[Redirect], from_pack: bool = False, *, allow_shrink: bool = False
    ) -> dict[str, int]:
        """Replace the rules of ``owner``. Return the name count of each stored type that then maps to no domain."""
        owner = sanitize_text(owner)
        displays: dict[tuple[str, str], str] = {}
        for rule in rules:
            pair = sanitize_text(rule.type), sanitize_text(rule.domain)
            if not all(pair):
                raise KbgateError(f"A redirect in {owner} has type {pair[0]!r} and domain {pair[1]!r}. Specify both.")
            displays[pair] = displays.get(pair) or sanitize_text(rule.display or "")
        with self._revision.open_savepoint() as view:
            type_counts = view.get_type_counts()
            old_table = view.get_redirect_table()
            before = old_table.filter_unredirected(type_counts)
            rows = [(owner, *pair, display, int(from_pack)) for pair, display in displays.items()]
            self._revision.replace_rows(schema.redirects, schema.redirects.c.owner == owner, rows)
            if not allow_shrink:
                check_redirect_shrinkage(owner, old_table, view)
            after = view.get_redirect_table().filter_unredirected(type_counts)
        if newly_unredirected := {raw_type: count for raw_type, count in after.items() if raw_type not in before}:
            logger.warning("%s", describe_unredirected(newly_unredirected))
        return after

    def set_setting(self, key: str, value: Any) -> None:
        """Store the JSON ``value`` under ``key``. None deletes the setting."""
        with self._revision.open_savepoint():
            rows = [] if value is None else [(key, encode_json(value))]
            self._revision.replace_rows(schema.settings, schema.settings.c.name == key, rows)

    def set_folding(self, folding: NormalizationOptions) -> None:
        """Set the normalization options to ``folding``, and recompute the keys of the stored names."""
        if folding.min_length < 1:
            raise KbgateError(f"min_length must be at least 1, got {folding.min_length}.")
        with self._revision.open_savepoint() as view:
            old_options = view.get_normalization()
            if folding == old_options:
                return
            self.set_setting(schema.NORMALIZATION_SETTING, folding.to_json())
            if replace(old_options, min_length=folding.min_length) == folding:
                return  # keys do not depend on min_length
            for source in view.get_sources():
                summary = stage_facts(view.connection, _iter_stored_facts(view, source.name), folding)
                self._apply_staged_names(source.name, is_new=False, has_obsolete_names=True)
                self._revision.save_source(replace(source, counts=summary.type_counts))
            for table in (blocks, removals):
                rows = view.select_rows(table)
                keys = normalize_names([row.name for row in rows], folding)
                new_rows = [(key, *row[1:]) for key, row in zip(keys, rows, strict=True)]
                self._revision.replace_rows(table, true(), new_rows)

    def roll_back(self, version: int | None = None) -> int:
        """Restore ``version`` and return its number. None undoes the latest change that is not already undone."""
        return restore_version(self._revision, version)

    def _apply_staged_names(self, source: str, *, is_new: bool, has_obsolete_names: bool) -> tuple[int, int]:
        """Replace the names of ``source`` with the table ``staged``. Return the added and removed counts."""
        obsolete = facts_table.c.source == source, ~build_staged_filter(staged, facts_table)
        removed_count = self._revision.soft_delete_rows(facts_table, *obsolete) if has_obsolete_names else 0
        new_rows = select_staged_rows(staged, source)
        return self._revision.insert_missing_rows(facts_table, new_rows, all_new=is_new), removed_count

    def _apply_staged_entities(self, view: VersionView, source: str, *, is_new: bool) -> int:
        """Replace the entities of ``source`` with the table ``staged_entities``. Return the number that changed."""
        in_source, new_rows = entities.c.source == source, select_staged_rows(staged_entities, source)
        if is_new:
            return self._revision.insert_missing_rows(entities, new_rows, all_new=True)
        removed_count = self._revision.soft_delete_rows(
            entities, in_source, ~build_staged_filter(staged_entities, entities)
        )
        added_count = self._revision.insert_missing_rows(entities, new_rows)
        if not (removed_count and added_count):
            return removed_count + added_count
        is_changed = or_(entities.c.since == view.version_number, entities.c.until == view.version_number)
        changed = select(*entities.c[schema.ENTITY_KEY_COLUMNS]).where(in_source, is_changed).distinct().subquery()
        return view.connection.execute(select(func.count()).select_from(changed)).scalar_one()


def _log_lost_details(old: SourceRecord | None, new: SourceRecord) -> None:
    if old is None:
        return
    stored, kept = ((*source.details.roles, *source.details.attribute_names) for source in (old, new))
    if lost := [name for name in stored if name not in kept]:
        message = "%s: no record has %s any more. If a column or its option is missing, import the source again."
        logger.warning(message, new.name, format_list(map(repr, lost)))


def _has_obsolete_names(view: VersionView, source: str) -> bool:
    conditions = (
        facts_table.c.source == source,
        facts_table.c.until.is_(None),
        ~build_staged_filter(staged, facts_table),
    )
    return view.connection.execute(select(facts_table.c.key).where(*conditions).limit(1)).first() is not None


def _find_rolled_back_digests(view: VersionView, source: str, new: StagingSummary) -> set[str]:
    """Return the digests under which a rollback discarded the staged content of ``source``."""
    discarded, digests = get_rolled_back_digests(view, source), {new.digest}
    if not all(digest.startswith(DIGEST_PREFIX) for digest in discarded):
        query = select(*staged.c["type", "entity", "alias"]).where(staged.c.origin_key == "").distinct()
        rows = view.connection.execute(query).all()
        keys = normalize_names([row.alias or row.entity for row in rows], replace(view.get_normalization(), version=1))
        digests.add(format_1.compute_digest(sorted((key, *row) for key, row in zip(keys, rows, strict=True))))
    return discarded & digests


def _iter_stored_facts(view: VersionView, source: str) -> Iterator[Fact]:
    columns = facts_table.c
    query = select(*columns["entity", "type", "alias", "id"]).where(columns.source == source, columns.until.is_(None))
    for entity, raw_type, alias, entity_id in view.connection.execute(query.where(~IS_DERIVED)):
        yield Fact(entity, raw_type, (alias,) if alias else (), entity_id)
