"""The plan step: selecting the sources to fetch, and resolving their manifests' settings."""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kbgate.errors import KbgateError
from kbgate.kb.records import SourceRecord
from kbgate.kb.store import KnowledgeBase
from kbgate.kb_sources.base import Source
from kbgate.kb_sources.http.rate_limit import get_host
from kbgate.kb_sources.manifest import Manifest, read_manifest_text
from kbgate.kb_sources.web import validate_url
from kbgate.pipelines.building.manifest_store import load_stored_manifests, owns_source
from kbgate.pipelines.guard import GuardChoice

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class BuildOptions:
    """``force`` ignores the stored checksums and accepts rolled-back content.

    ``record_fields`` adds IDs, popularity and related names to the sources that were stored without them.
    """

    dry_run: bool = False
    allow_shrink: bool = False
    force: bool = False
    mirror: str | None = None
    index: bool = True
    guard: GuardChoice = "stored"
    record_fields: bool = False


@dataclass(frozen=True, eq=False)
class FetchTask:
    """A ``source`` to fetch. ``stored`` is the knowledge base's record of that name at planning time."""

    source: Source
    manifest: Manifest
    stored: SourceRecord | None
    options: BuildOptions

    @property
    def keeps_record_fields(self) -> bool:
        """Whether to store IDs, popularity and relations. An upgrade alone must not start to publish them."""
        if self.source.record_fields is not None:
            return self.source.record_fields
        if self.stored is None or not owns_source(self.manifest, self.stored):
            return True
        return self.options.record_fields or self.stored.state.get("record_fields", False)

    @property
    def previous_checksums(self) -> dict[str, Any]:
        """The stored checksums, or none if they were recorded with other settings."""
        state = self.stored.state if self.stored and not self.options.force else {}
        checksums = dict(state.get("checksums", {}))
        expected = self.build_state(checksums)
        return checksums if all(state.get(key) == expected.get(key) for key in ("definition", "record_fields")) else {}

    def build_state(self, checksums: dict[str, Any]) -> dict[str, Any]:
        """Return the state to store with the source's names."""
        state = {"manifest": self.manifest.identity, "definition": self.settings_digest, "checksums": checksums}
        return state | ({"record_fields": True} if self.keeps_record_fields else {})

    @property
    def settings_digest(self) -> str:
        """A digest of the source's settings. Stored checksums are valid only while it is unchanged."""
        settings = self.source.model_dump_json(exclude_unset=True)
        return hashlib.sha256(f"{self.manifest.identity!a}{settings}".encode()).hexdigest()


def plan_build(
    kb: KnowledgeBase, manifest: Manifest, options: BuildOptions, *, overwrite: bool
) -> tuple[Manifest, list[FetchTask]]:
    """Return ``manifest`` with its overrides applied, and a task for each of its sources."""
    if stored_manifest := load_stored_manifests(kb).get(manifest.identity):
        old = stored_manifest.manifest
        manifest = replace(manifest, mirror=manifest.mirror or old.mirror, contact=manifest.contact or old.contact)
        manifest = replace(manifest, wikidata_url=manifest.wikidata_url or old.wikidata_url)
    manifest = _apply_overrides(manifest, options)
    records = {record.name: record for record in kb.sources()}
    tasks = [FetchTask(source, manifest, records.get(source.name), options) for source in manifest.sources]
    for task in tasks:
        if task.stored and not owns_source(manifest, task.stored) and not overwrite:
            raise KbgateError(
                f"Source {task.stored.name!r} already exists, with names from {task.stored.origin}. "
                "Rename the source in the manifest, or pass --overwrite to replace it."
            )
    return manifest, tasks


def plan_refresh(kb: KnowledgeBase, options: BuildOptions, source_names: Sequence[str]) -> list[FetchTask]:
    """Return a task for each of ``source_names``, or if that is empty, for every source of the stored manifests."""
    records = {record.name: record for record in kb.sources()}
    tasks = []
    for stored_manifest in load_stored_manifests(kb).values():
        manifest = _apply_overrides(stored_manifest.manifest, options)
        with suppress(KbgateError, OSError):  # a refresh does not require the manifest file
            if read_manifest_text(manifest.identity) != manifest.text:
                logger.warning("%s has changed since it was built. Apply it with `kbgate kb build`.", manifest.identity)
        for source in manifest.sources:
            record = records.get(source.name)
            if owns_source(manifest, record) if record else source.name in stored_manifest.pending:
                tasks.append(FetchTask(source, manifest, record, options))
    known_names = [task.source.name for task in tasks]
    if not known_names:
        raise KbgateError(f"{kb.path} has no source from a manifest. Run `kbgate kb build`, or reimport a file.")
    if unknown := [name for name in source_names if name not in known_names]:
        raise KbgateError(f"No stored manifest defines source {unknown[0]!r}. Choose from: {', '.join(known_names)}.")
    return [task for task in tasks if not source_names or task.source.name in source_names]


def _apply_overrides(manifest: Manifest, options: BuildOptions) -> Manifest:
    """Resolve the mirror, contact and Wikidata URL from ``options``, else the environment, else ``manifest``."""
    mirror_override = options.mirror or os.environ.get("KBGATE_MIRROR")
    if (mirror := mirror_override or manifest.mirror) and not get_host(mirror):
        if "://" in mirror:
            raise KbgateError("Invalid mirror. Use a directory, or an http:// or https:// URL without a password.")
        mirror = str((Path.cwd() if mirror_override else manifest.base_directory) / Path(mirror).expanduser())
    if wikidata_url := os.environ.get("KBGATE_WIKIDATA_URL") or manifest.wikidata_url:
        try:
            validate_url(wikidata_url)
        except ValueError as error:
            raise KbgateError(f"KBGATE_WIKIDATA_URL or wikidata_url {error}.") from None
    contact = os.environ.get("KBGATE_CONTACT") or manifest.contact
    return replace(manifest, mirror=mirror, contact=contact, wikidata_url=wikidata_url)
