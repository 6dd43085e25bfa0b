"""``kb remove``, ``block``, ``unblock`` and ``configure``."""

from pathlib import Path
from typing import Annotated

import typer

import kbgate
from kbgate.cli.kb.changes import DryRun, echo_change, open_change
from kbgate.cli.kb.name_arguments import MAX_LISTED_NAMES, Names, NamesFile, check_name_arguments
from kbgate.cli.options import AsJson, KbPath
from kbgate.cli.output import echo_json, echo_table
from kbgate.errors import KbgateError
from kbgate.formatting import format_list

app = typer.Typer()


@app.command("remove")
def remove_names(
    kb: KbPath,
    names: Names = None,
    type_: Annotated[str | None, typer.Option("--type", metavar="TYPE", help="Only for this raw type.")] = None,
    file: NamesFile = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="Remove only the record with this ID; repeatable.")
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The source of the records that --id names.")
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Remove names and their aliases, or records by ID. A refresh does not restore them; kb add does.

    Example: kbgate kb remove 山海 --type film --kb kb.sqlite
    """
    if ids:
        if names or file:
            raise KbgateError("--id cannot be combined with NAME or --from. Pass only the IDs, or only the names.")
        with open_change(kb, f"remove ID {format_list(ids, MAX_LISTED_NAMES)}", dry_run) as change:
            removed_names = change.remove_ids(ids, type_, source)
        echo_change(f"Removed {format_list(removed_names, MAX_LISTED_NAMES)}.", change, as_json)
        return
    if source:
        raise KbgateError("--source requires --id, because a name is removed from every source.")
    names = _collect_names(names, file)
    summary = format_list(names, MAX_LISTED_NAMES)
    with open_change(kb, f"remove {summary}", dry_run) as change:
        change.remove(names, type_)
    echo_change(f"Removed {summary}.", change, as_json)


@app.command("block")
def block_names(
    kb: KbPath,
    names: Names = None,
    file: NamesFile = None,
    list_only: Annotated[bool, typer.Option("--list", help="List the blocked names instead.")] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Prevent names from linking, whether they come from a source, a request or CN-Probase.

    Example: kbgate kb block 今天 你好 --kb kb.sqlite
    """
    if list_only:
        if names or file:
            raise KbgateError("--list cannot be combined with NAME or --from. Omit it to block the names.")
        blocked = kbgate.KnowledgeBase.open(kb).get_blocked_names()
        if as_json:
            echo_json(blocked)
        else:
            echo_table([(name,) for name in blocked])
        return
    names = _collect_names(names, file)
    with open_change(kb, f"block {format_list(names, MAX_LISTED_NAMES)}", dry_run) as change:
        count = change.block(names)
    echo_change(f"Names blocked: {count:,}.", change, as_json, blocked=count)


@app.command("unblock")
def unblock_names(
    kb: KbPath, names: Names = None, file: NamesFile = None, dry_run: DryRun = False, as_json: AsJson = False
) -> None:
    """Remove names from the blocklist.

    Example: kbgate kb unblock 今天 --kb kb.sqlite
    """
    names = _collect_names(names, file)
    with open_change(kb, f"unblock {format_list(names, MAX_LISTED_NAMES)}", dry_run) as change:
        count = change.unblock(names)
    echo_change(f"Names unblocked: {count:,}.", change, as_json, unblocked=count)


@app.command("configure")
def configure_normalization(
    kb: KbPath,
    casefold: Annotated[bool | None, typer.Option(help="Whether matching ignores letter case.")] = None,
    simplify: Annotated[bool | None, typer.Option(help="Whether traditional characters match simplified.")] = None,
    min_length: Annotated[int | None, typer.Option(min=1, metavar="N", help="Minimum length of a linked name.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Show or set the normalization options, which are stored in the knowledge base.

    Example: kbgate kb configure --no-simplify --kb kb.sqlite
    """
    from kbgate.text.normalization import NormalizationOptions

    arguments = {"casefold": casefold, "simplify": simplify, "min_length": min_length}
    updates = {option: value for option, value in arguments.items() if value is not None}
    if not updates:
        options = kbgate.KnowledgeBase.open(kb).normalization.to_json()
        if as_json:
            echo_json(options)
        else:
            echo_table([(option, str(value).lower()) for option, value in options.items()])
        return
    summary = ", ".join(f"{option} = {str(value).lower()}" for option, value in updates.items())
    with open_change(kb, f"configure {summary}", dry_run, create=True) as change:
        change.set_folding(NormalizationOptions.from_json(change.get_view().get_normalization().to_json() | updates))
    echo_change(f"Normalization: {summary}.", change, as_json)


def _collect_names(arguments: list[str] | None, file: Path | None) -> list[str]:
    names = check_name_arguments(arguments, file)
    if file:
        from kbgate.files.name_lists import read_names

        names += [fact.name for fact in read_names(file, type="any", names_only=True)]
    return list(dict.fromkeys(names))
