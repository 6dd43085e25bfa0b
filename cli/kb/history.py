"""``kb log``, ``diff``, ``rollback`` and ``drop-source``."""

from collections import Counter
from typing import Annotated, Any

import typer

import kbgate
from kbgate.cli.kb.changes import DryRun, echo_change, format_detail, open_change
from kbgate.cli.options import AsJson, KbPath
from kbgate.cli.output import echo_json, echo_table, escape_control_characters

app = typer.Typer()

_LABELED_FIELDS = ("id", "popularity", "related", "attributes", "reading")


@app.command("log")
def show_log(kb: KbPath, as_json: AsJson = False) -> None:
    """List the versions that can be compared or restored, newest first.

    Example: kbgate kb log --kb kb.sqlite
    """
    header = ("version", "time", "added", "removed", "change")
    versions = kbgate.KnowledgeBase.open(kb).log()
    rows = [(entry.number, entry.created_at, entry.added, entry.removed, entry.description) for entry in versions]
    if as_json:
        echo_json([dict(zip(header, row, strict=True)) for row in rows])
    else:
        echo_table([header, *rows])


@app.command("diff")
def show_diff(
    kb: KbPath,
    old: Annotated[int | None, typer.Argument(metavar="[OLD]", help="By default, the version before NEW.")] = None,
    new: Annotated[int | None, typer.Argument(metavar="[NEW]", help="By default, the latest version.")] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="Maximum lines per kind; --json prints all.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Show the names, details, redirects, blocks and settings that differ between two versions.

    Example: kbgate kb diff 3 5 --kb kb.sqlite
    """
    counts: Counter[str] = Counter()
    for change, kind, fields in kbgate.KnowledgeBase.open(kb).diff(old, new):
        if as_json:
            echo_json({"change": change, "kind": kind, **fields})
            continue
        counts[group := f"{kind}s {change}"] += 1
        if counts[group] <= top:
            sign = "+" if change == "added" else "-"
            typer.echo("\t".join([sign, kind, *map(escape_control_characters, _format_fields(fields))]))
    if not as_json:
        summary = ", ".join(f"{group}: {count:,}" for group, count in counts.items()).capitalize() or "No differences"
        notice = f" Only the first {top} of each are shown." if max(counts.values(), default=0) > top else ""
        typer.echo(f"{summary}.{notice}")


@app.command("rollback")
def roll_back_version(
    kb: KbPath,
    version: Annotated[int | None, typer.Argument(metavar="[VERSION]", help="The version to restore.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Undo the latest change; repeat to undo earlier ones. A refresh does not reapply the discarded content.

    Example: kbgate kb rollback --kb kb.sqlite
    """
    from kbgate.pipelines.changes import roll_back_keeping_guard

    with open_change(kb, "roll back", dry_run) as change:
        restored = roll_back_keeping_guard(change, version)
        record = change.get_view().get_version()
    summary = f"Restored version {restored}. Names: {record.added:,} added, {record.removed:,} removed."
    echo_change(summary, change, as_json, restored=restored, added=record.added, removed=record.removed)


@app.command("drop-source")
def drop_source(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A name listed by kb sources.")],
    kb: KbPath,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Delete a source or a set of redirects.

    Example: kbgate kb drop-source songs.txt --kb kb.sqlite
    """
    with open_change(kb, f"drop {name}", dry_run) as change:
        count = change.drop_source(name)
    echo_change(f"Dropped {name}. Names removed: {count:,}.", change, as_json, removed=count)


def _format_fields(fields: dict[str, Any]) -> list[str]:
    return [f"{name}: {format_detail(value)}" if name in _LABELED_FIELDS else value for name, value in fields.items()]
