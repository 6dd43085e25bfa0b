"""``kb add``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import kbgate
from kbgate.cli.kb.changes import DryRun, echo_change, open_change
from kbgate.cli.kb.name_arguments import MAX_LISTED_NAMES, Names, check_name_arguments
from kbgate.cli.options import AsJson, KbPath, add_table_options
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.formatting import format_list
from kbgate.kb.facts import Fact

app = typer.Typer()


@app.command("add")
@add_table_options("name", "type", "aliases")
def add_names(
    kb: KbPath,
    names: Names = None,
    type_: Annotated[
        str | None, typer.Option("--type", metavar="TYPE", help="The raw type of the names. Default: FILE's column.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Also add the rows of a name list, as in kb import.")
    ] = None,
    aliases: Annotated[
        list[str] | None, typer.Option("--alias", metavar="ALIAS", help="An alias of NAME; repeatable.")
    ] = None,
    id_: Annotated[str | None, typer.Option("--id", metavar="ID", help="The catalogue ID of NAME.")] = None,
    popularity: Annotated[float | None, typer.Option(metavar="N", help="A non-negative number, such as plays.")] = None,
    related: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A related name, such as the singer; repeatable.")
    ] = None,
    attributes: Annotated[
        list[str] | None, typer.Option("--attribute", metavar="KEY=VALUE", help="Returned with the entity; repeatable.")
    ] = None,
    reading: Annotated[str | None, typer.Option(metavar="TEXT", help="How NAME is pronounced.")] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    *,
    table: TableOptions,
) -> None:
    """Add names to the source manual, creating the knowledge base if necessary. A refresh does not remove them.

    Example: kbgate kb add 雾港来信 --type song --id 1024 --related 林小满 --kb kb.sqlite
    """
    facts = _collect_facts(kb, check_name_arguments(names, file), type_, file, table)
    for flag, value in (("--alias", aliases), ("--id", id_), ("--reading", reading)):
        if value and len(facts) > 1:
            raise KbgateError(f"{flag} requires one NAME. Add the names individually, or put that column in a file.")
    options: dict[str, Any] = {"id": id_, "popularity": popularity, "reading": reading}
    overrides = {field: value for field, value in options.items() if value is not None}
    parsed_attributes = dict(map(_parse_attribute, attributes or ()))
    summary = format_list(dict.fromkeys(fact.name for fact in facts), MAX_LISTED_NAMES)
    with open_change(kb, f"add {summary}", dry_run, create=True) as change:
        count = change.add(
            fact._replace(
                aliases=(*fact.aliases, *(aliases or ())),
                related=(*fact.related, *(related or ())),
                attributes={**fact.attributes, **parsed_attributes},
                **overrides,
            )
            for fact in facts
        )
    echo_change(f"Added {summary}. New names: {count:,}.", change, as_json, added=count)


def _collect_facts(
    kb: Path, names: list[str], raw_type: str | None, file: Path | None, table: TableOptions
) -> list[Fact]:
    if names and raw_type is None:
        raise KbgateError("NAME requires a raw type. Pass --type, such as --type song.")
    facts = [Fact(name, str(raw_type)) for name in names]
    if file:
        from kbgate.files.name_lists import BLANK_NAME, read_names
        from kbgate.kb.schema import MANUAL_SOURCE
        from kbgate.pipelines.importing import resolve_table_options

        with kbgate.KnowledgeBase.open(kb, create=True).open_view() as view:
            table = resolve_table_options(table, view.get_source(MANUAL_SOURCE))
        facts += (name_list := read_names(file, type=raw_type, options=table))
        if reasons := [reason for reason in name_list.skipped if reason != BLANK_NAME]:
            raise KbgateError(f"Nothing was added: a row of {file} has a {reasons[0]}. Correct or delete that row.")
    return facts


def _parse_attribute(argument: str) -> tuple[str, str]:
    name, _, value = argument.partition("=")
    if not (name.strip() and value.strip()):
        raise KbgateError(f"--attribute must have the form KEY=VALUE, such as region=cn, got {argument!r:.80}.")
    return name, value
