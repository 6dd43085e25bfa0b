"""``kb build`` and ``kb refresh``."""

from typing import TYPE_CHECKING, Annotated

import typer

from kbgate.cli.kb.changes import AllowShrink, DryRun, NoIndex, echo_outcome
from kbgate.cli.kb.guard import add_guard_options, echo_guard_failure
from kbgate.cli.options import AsJson, KbPath
from kbgate.cli.output import echo_json
from kbgate.pipelines.guard import GuardChoice

if TYPE_CHECKING:
    from kbgate.pipelines.building.apply import BuildResult

app = typer.Typer()

Force = Annotated[bool, typer.Option("--force", help="Refetch unchanged sources, and accept rolled-back content.")]
RecordFields = Annotated[
    bool, typer.Option("--record-fields", help="Add IDs, popularity and related names to sources built without them.")
]
Mirror = Annotated[
    str | None, typer.Option(metavar="URL", help="A server or directory that replaces raw.githubusercontent.com.")
]


@app.command("build")
@add_guard_options
def build_kb(
    manifest: Annotated[
        str,
        typer.Argument(metavar="MANIFEST_OR_PACK", help="A TOML file, or a pack: zh, en, ja, zh-wikidata, cnprobase."),
    ],
    kb: KbPath,
    mirror: Mirror = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace sources with the same names.")] = False,
    allow_shrink: AllowShrink = False,
    force: Force = False,
    record_fields: RecordFields = False,
    no_index: NoIndex = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    guard: GuardChoice,
) -> None:
    """Load the sources and redirects of a manifest or a built-in pack, and store the manifest for kb refresh.

    Example: kbgate kb build zh --kb kb.sqlite
    """
    from kbgate.pipelines.building import BuildOptions, build

    options = BuildOptions(dry_run, allow_shrink, force, mirror, not no_index, guard, record_fields)
    with echo_guard_failure(as_json):
        _report_result(build(manifest, kb, options, overwrite=overwrite), as_json)


@app.command("refresh")
@add_guard_options
def refresh_kb(
    kb: KbPath,
    source: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this source; repeatable.")] = None,
    mirror: Mirror = None,
    allow_shrink: AllowShrink = False,
    force: Force = False,
    record_fields: RecordFields = False,
    no_index: NoIndex = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    guard: GuardChoice,
) -> None:
    """Refetch the built sources. If one fails, it keeps its names, the others proceed, and the exit status is 1.

    Example: kbgate kb refresh --kb kb.sqlite --dry-run
    """
    from kbgate.pipelines.building import BuildOptions, refresh

    options = BuildOptions(dry_run, allow_shrink, force, mirror, not no_index, guard, record_fields)
    with echo_guard_failure(as_json):
        _report_result(refresh(kb, options, sources=source or ()), as_json)


def _report_result(result: BuildResult, as_json: bool) -> None:
    if as_json:
        echo_json(result.to_json())
    else:
        for outcome in result.sources:
            has_changes = outcome.added or outcome.removed
            counts = f" ({outcome.added:,} added, {outcome.removed:,} removed)" if has_changes else ""
            status = "skipped, content was rolled back" if outcome.status == "rolled back" else outcome.status
            typer.echo(f"{outcome.source}: {status}; names: {outcome.names:,}{counts}")
        echo_outcome(f"Sources: {len(result.sources)}.", changed=result.changed, version=result.version)
    result.raise_for_failures()
