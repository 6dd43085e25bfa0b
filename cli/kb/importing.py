"""``kb import`` and ``kb redirect``."""

from pathlib import Path
from typing import Annotated

import typer

from kbgate.cli.kb.changes import AllowShrink, DryRun, NoIndex, echo_outcome
from kbgate.cli.kb.guard import add_guard_options, echo_guard_failure
from kbgate.cli.options import AsJson, KbPath, add_table_options
from kbgate.cli.output import echo_json
from kbgate.files.columns import TableOptions
from kbgate.formatting import format_count
from kbgate.pipelines.guard import GuardChoice

app = typer.Typer()


@app.command("import")
@add_table_options("name", "type", "aliases")
@add_guard_options
def import_name_file(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A name list with columns such as name and type; - is stdin.")
    ],
    kb: KbPath,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The source to replace; by default, the file's name.")
    ] = None,
    type_: Annotated[str | None, typer.Option("--type", metavar="TYPE", help="The raw type of all names.")] = None,
    allow_shrink: AllowShrink = False,
    max_turnover: Annotated[
        float | None,
        typer.Option(metavar="RATIO", help="The ratio of names that an import may replace; remembered. Default: 0.1."),
    ] = None,
    no_index: NoIndex = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    guard: GuardChoice,
    table: TableOptions,
) -> None:
    """Replace one source's names with those in FILE, creating the knowledge base if necessary.

    Example: kbgate kb import songs.txt --type song --kb kb.sqlite
    """
    from kbgate.pipelines.importing import import_names

    with echo_guard_failure(as_json):
        result = import_names(
            file,
            kb,
            source=source,
            type=type_,
            options=table,
            allow_shrink=allow_shrink,
            max_turnover=max_turnover,
            dry_run=dry_run,
            index=not no_index,
            guard=guard,
        )
    report = result.report
    if as_json:
        echo_json(report.to_json() | {"columns": result.columns, "version": result.version})
        return
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in report.skipped.items())
    skipped = f"{sum(report.skipped.values()):,} skipped" + (f" ({reasons})" if reasons else "")
    details = f" Records with changed details: {report.details_changed:,}." if report.details_changed else ""
    echo_outcome(
        f"{report.source}: {format_count(report.facts_read, 'row')} read, {report.facts_kept:,} kept, {skipped}. "
        f"Names: {report.added:,} added, {report.removed:,} removed.{details}",
        changed=report.status == "changed",
        version=result.version,
    )


@app.command("redirect")
@add_table_options("type", "domain", "display")
@add_guard_options
def import_redirect_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Columns type, domain and optional display.")],
    kb: KbPath,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The rule set to replace; by default, this file's.")
    ] = None,
    allow_shrink: AllowShrink = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    guard: GuardChoice,
    table: TableOptions,
) -> None:
    """Map raw types to domains. Once any rule exists, a type without a rule does not link.

    Example: kbgate kb redirect redirects.csv --kb kb.sqlite
    """
    from kbgate.pipelines.importing import import_redirects

    with echo_guard_failure(as_json):
        result = import_redirects(
            file, kb, source=source, options=table, allow_shrink=allow_shrink, dry_run=dry_run, guard=guard
        )
    if as_json:
        echo_json(result.to_json())
        return
    echo_outcome(f"Rules from {file}: {result.rules:,}.", changed=result.changed, version=result.version)
