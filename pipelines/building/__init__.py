"""Building a knowledge base from a manifest or pack, and refreshing it, in three steps: plan, fetch and apply."""

from collections.abc import Sequence

from kbgate.atomic_io import PathLike
from kbgate.kb.store import KnowledgeBase
from kbgate.kb_sources.manifest import load_manifest
from kbgate.pipelines.building.apply import BuildResult, apply_build, apply_refresh
from kbgate.pipelines.building.fetch import fetch_sources
from kbgate.pipelines.building.plan import BuildOptions, plan_build, plan_refresh

DEFAULT_BUILD_OPTIONS = BuildOptions()


def build(
    manifest: PathLike,
    kb: KnowledgeBase | PathLike,
    options: BuildOptions = DEFAULT_BUILD_OPTIONS,
    *,
    overwrite: bool = False,
) -> BuildResult:
    """Load ``manifest``, a TOML path or a pack name, into ``kb`` as one version. Raise if every source fails.

    Sources that the manifest no longer lists are dropped. ``overwrite`` replaces same-named sources of other origins.
    """
    parsed_manifest = load_manifest(manifest)
    kb = KnowledgeBase.open(kb, create=True)
    resolved_manifest, tasks = plan_build(kb, parsed_manifest, options, overwrite=overwrite)
    with fetch_sources(tasks, kb.path) as results:
        return apply_build(kb, resolved_manifest, results, options)


def refresh(
    kb: KnowledgeBase | PathLike, options: BuildOptions = DEFAULT_BUILD_OPTIONS, *, sources: Sequence[str] = ()
) -> BuildResult:
    """Fetch ``sources`` (default: all) from the stored manifests. A failed source keeps its names; others proceed."""
    kb = KnowledgeBase.open(kb)
    tasks = plan_refresh(kb, options, [sources] if isinstance(sources, str) else sources)
    description = " ".join(["refresh", *(task.source.name for task in tasks if sources)])
    with fetch_sources(tasks, kb.path) as results:
        return apply_refresh(kb, description, results, options)
