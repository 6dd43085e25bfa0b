"""The apply step: writing the fetched sources to a knowledge base in one guarded change."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kbgate.errors import KbgateError
from kbgate.kb.facts import Redirect
from kbgate.kb.shrinkage import DEFAULT_MAX_TURNOVER, check_redirect_shrinkage
from kbgate.kb.store import Change, KnowledgeBase
from kbgate.kb_sources.manifest import Manifest
from kbgate.pipelines.building.fetch import FetchedFacts, FetchResult
from kbgate.pipelines.building.manifest_store import clear_pending, delete_moved_manifest, owns_source, save_manifest
from kbgate.pipelines.building.plan import BuildOptions, FetchTask
from kbgate.pipelines.changes import guarded_change
from kbgate.pipelines.guard import Guard

_IDENTITY_REDIRECTS_OWNER = "own-types"


@dataclass(frozen=True, slots=True)
class SourceOutcome:
    """The result for one source. ``names`` is its name count after the change."""

    source: str
    status: Literal["changed", "unchanged", "rolled back", "dropped", "failed"]
    names: int
    added: int = 0
    removed: int = 0
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "status": self.status,
            "names": self.names,
            "added": self.added,
            "removed": self.removed,
            "error": self.error,
        }


@dataclass(frozen=True, slots=True)
class BuildResult:
    """The result of a build or refresh. ``version`` is None after a dry run, or if nothing changed."""

    sources: Sequence[SourceOutcome]
    changed: bool
    version: int | None

    def raise_for_failures(self) -> None:
        """Raise if any source failed. The other sources' changes remain committed."""
        if errors := [f"\n  {outcome.source}: {outcome.error}" for outcome in self.sources if outcome.error]:
            raise KbgateError(f"{len(errors)} of {len(self.sources)} sources failed (not updated):{''.join(errors)}")

    def to_json(self) -> dict[str, Any]:
        sources = [outcome.to_json() for outcome in self.sources]
        return {"sources": sources, "changed": self.changed, "version": self.version}


def apply_build(
    kb: KnowledgeBase, manifest: Manifest, results: Mapping[FetchTask, FetchResult], options: BuildOptions
) -> BuildResult:
    """Store ``manifest``, its redirects and ``results`` in ``kb``, and drop the sources that it no longer lists."""
    with _open_change(kb, f"build {Path(manifest.identity).name}", options) as change:
        view = change.get_view()
        # With no rules each type is its own domain, so a pack's first rules would unlink the user's existing names.
        if manifest.is_pack and not view.count_redirects_by_owner() and (raw_types := view.get_type_counts()):
            identity_rules = [Redirect(raw_type, raw_type) for raw_type in raw_types]
            change.replace_redirects(_IDENTITY_REDIRECTS_OWNER, identity_rules, from_pack=True)
        old_redirects = view.get_redirect_table()
        change.replace_redirects(manifest.identity, manifest.redirects, from_pack=manifest.is_pack, allow_shrink=True)
        outcomes = [_apply_result(change, *item, options, is_build=True) for item in results.items()]
        if all(outcome.error for outcome in outcomes):
            BuildResult(outcomes, False, None).raise_for_failures()
        delete_moved_manifest(change, manifest, [task.stored for task in results if task.stored])
        listed = {source.name for source in manifest.sources}
        owned = {source.name for source in change.get_view().get_sources() if owns_source(manifest, source)}
        outcomes += [SourceOutcome(name, "dropped", 0, 0, change.drop_source(name)) for name in sorted(owned - listed)]
        if not options.allow_shrink:  # last, since the names of a dropped source need no redirects
            check_redirect_shrinkage(manifest.identity, old_redirects, change.get_view())
        save_manifest(change, manifest, pending=listed - owned)
    return BuildResult(tuple(outcomes), change.changed, change.version)


def apply_refresh(
    kb: KnowledgeBase, description: str, results: Mapping[FetchTask, FetchResult], options: BuildOptions
) -> BuildResult:
    """Store ``results`` in ``kb``. The write lock is acquired only if there are fetched facts or a new guard."""
    has_facts = any(isinstance(result, FetchedFacts) for result in results.values())
    if not has_facts and not isinstance(options.guard, Guard):
        return BuildResult(tuple(_report_unapplied(*item) for item in results.items()), False, None)
    with _open_change(kb, description, options) as change:
        outcomes = [_apply_result(change, *item, options, is_build=False) for item in results.items()]
    return BuildResult(tuple(outcomes), change.changed, change.version)


def _open_change(kb: KnowledgeBase, description: str, options: BuildOptions) -> AbstractContextManager[Change]:
    return guarded_change(kb, description, dry_run=options.dry_run, index=options.index, guard=options.guard)


def _apply_result(
    change: Change, task: FetchTask, result: FetchResult, options: BuildOptions, *, is_build: bool
) -> SourceOutcome:
    if not isinstance(result, FetchedFacts):
        return _report_unapplied(task, result)
    source, manifest = task.source, task.manifest
    current = change.get_view().get_source(source.name)
    if (current and current.digest) != (task.stored and task.stored.digest):
        message = f"Source {source.name!r} was modified concurrently during the fetch. Rerun the command."
        return _report_unapplied(task, KbgateError(message))
    max_turnover = source.max_turnover
    if max_turnover is None and current and current.max_turnover is not None:
        max_turnover = DEFAULT_MAX_TURNOVER  # the key was deleted, and None would keep the stored value
    credit = f"; credit: {source.credit}" if source.credit else ""
    try:
        report = change.replace_source(
            source.name,
            result,
            origin=f"{source.get_origin(manifest.base_directory)} (in {manifest.identity}{credit})",
            state=task.build_state(result.checksums),
            allow_shrink=options.allow_shrink or source.allow_shrink,
            max_turnover=max_turnover,
            skip_rolled_back=not (is_build or options.force),
        )
    except KbgateError as error:
        return _report_unapplied(task, error)
    if report.status == "rolled back":
        return replace(_report_unapplied(task, None), status=report.status)
    clear_pending(change, manifest.identity, source.name)
    return SourceOutcome(source.name, report.status, report.names, report.added, report.removed)


def _report_unapplied(task: FetchTask, error: FetchResult) -> SourceOutcome:
    outcome = SourceOutcome(task.source.name, "unchanged", task.stored.names if task.stored else 0)
    return replace(outcome, status="failed", error=str(error)) if error else outcome
