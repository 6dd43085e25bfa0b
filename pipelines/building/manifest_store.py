"""Storage of manifests in a knowledge base's settings, so that a refresh does not require the manifest files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kbgate.kb.records import SourceRecord
from kbgate.kb.store import Change, KnowledgeBase
from kbgate.kb_sources.manifest import Manifest, parse_manifest

_SETTING_KEY = "manifests"


@dataclass(frozen=True)
class StoredManifest:
    """``pending`` names the sources that have never loaded. A refresh retries them, but not dropped sources."""

    manifest: Manifest
    pending: frozenset[str]


def load_stored_manifests(kb: KnowledgeBase) -> dict[str, StoredManifest]:
    """Return the manifests stored in ``kb``, by identity."""
    manifests = {}
    for identity, entry in (kb.get_setting(_SETTING_KEY) or {}).items():
        manifest = parse_manifest(entry["text"], identity, lenient=True)
        manifest = replace(manifest, mirror=entry["mirror"], contact=entry["contact"])
        manifest = replace(manifest, wikidata_url=entry.get("wikidata_url"))
        manifests[identity] = StoredManifest(manifest, frozenset(entry["pending"]))
    return manifests


def save_manifest(change: Change, manifest: Manifest, pending: set[str]) -> None:
    """Store ``manifest`` and its ``pending`` source names, replacing the entry with the same identity."""
    entry = {"text": manifest.text, "mirror": manifest.mirror, "contact": manifest.contact, "pending": sorted(pending)}
    if manifest.wikidata_url:
        entry["wikidata_url"] = manifest.wikidata_url
    change.set_setting(_SETTING_KEY, (change.get_view().get_setting(_SETTING_KEY) or {}) | {manifest.identity: entry})


def clear_pending(change: Change, identity: str, source_name: str) -> None:
    """Remove ``source_name`` from the pending sources of the manifest ``identity``."""
    entries = change.get_view().get_setting(_SETTING_KEY) or {}
    if identity in entries and source_name in entries[identity]["pending"]:
        entries[identity]["pending"].remove(source_name)
        change.set_setting(_SETTING_KEY, entries)


def delete_moved_manifest(change: Change, manifest: Manifest, replaced_sources: Sequence[SourceRecord]) -> None:
    """Delete the entry and redirects of a previous path of ``manifest``, once that path owns no source."""
    view = change.get_view()
    entries = view.get_setting(_SETTING_KEY) or {}
    current_owners = {source.state.get("manifest") for source in view.get_sources()}
    former_owners = {source.state.get("manifest") for source in replaced_sources} - current_owners
    for identity in list(entries):
        if identity in former_owners and Path(identity).name == Path(manifest.identity).name:
            del entries[identity]
            change.replace_redirects(identity, [], allow_shrink=True)
            change.set_setting(_SETTING_KEY, entries)


def owns_source(manifest: Manifest, source: SourceRecord) -> bool:
    """Return True if ``source`` was loaded from ``manifest``, not from another manifest or an import."""
    return source.state.get("manifest") == manifest.identity
