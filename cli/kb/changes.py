"""Options, transactions and output shared by the commands that modify a knowledge base."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import kbgate
from kbgate.cli.output import echo_json

if TYPE_CHECKING:
    from kbgate.kb.store import Change

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would change without committing it.")]
AllowShrink = Annotated[bool, typer.Option("--allow-shrink", help="Accept that many names, aliases or IDs disappear.")]
NoIndex = Annotated[bool, typer.Option("--no-index", help="Defer compiling the index until its next use.")]


def open_change(kb: Path, description: str, dry_run: bool, *, create: bool = False) -> AbstractContextManager[Change]:
    """Open an unguarded change on the file ``kb``, which updates the index when it commits."""
    from kbgate.pipelines.changes import open_indexed_change

    return open_indexed_change(kbgate.KnowledgeBase.open(kb, create=create), description, dry_run=dry_run)


def echo_change(summary: str, change: Change, as_json: bool, **json_fields: int) -> None:
    """Print the result of ``change`` as ``summary``, or with ``as_json`` as ``json_fields`` and its version."""
    if as_json:
        echo_json(json_fields | {"changed": change.changed, "version": change.version})
    else:
        echo_outcome(summary, changed=change.changed, version=change.version)


def echo_outcome(summary: str, *, changed: bool, version: int | None) -> None:
    """Print ``summary``, followed by the committed ``version`` or the reason why there is none."""
    uncommitted_reason = "Dry run: nothing was saved." if changed else "Nothing changed."
    typer.echo(f"{summary} {uncommitted_reason if version is None else f'Now at version {version}.'}")


def format_detail(value: object) -> str:
    """Format an entity's ID, popularity, related names, attributes or reading for a table."""
    match value:
        case float():
            return repr(value).removesuffix(".0")
        case tuple():
            return ", ".join(value)
        case dict():
            return ", ".join(f"{name}={text}" for name, text in value.items())
    return "" if value is None else str(value)
