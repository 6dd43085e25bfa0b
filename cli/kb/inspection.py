"""``kb lookup``, ``stats``, ``sources`` and ``audit``."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import kbgate
from kbgate.cli.kb.changes import format_detail
from kbgate.cli.options import AsJson, KbPath, add_table_options
from kbgate.cli.output import echo_json, echo_table
from kbgate.files.columns import TableOptions

app = typer.Typer()

_LOOKUP_COLUMNS = (
    *("name", "entity", "type", "domains", "source", "status"),
    *("id", "popularity", "related", "attributes", "reading"),
)


@app.command("lookup")
def lookup_name(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    kb: KbPath,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Maximum rows; --json prints all.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Show the entities that match a name or alias, with each one's source, link status, ID and details.

    Example: kbgate kb lookup 纸月亮 --kb kb.sqlite
    """
    entries = kbgate.KnowledgeBase.open(kb).lookup(name)
    if as_json:
        echo_json([entry.to_json() for entry in entries])
    elif entries:
        rows = [entry.to_json() for entry in entries[:top]]
        header = [column for column in _LOOKUP_COLUMNS if any(format_detail(row[column]) for row in rows)]
        echo_table([header, *([format_detail(row[column]) for column in header] for row in rows)])
        if len(entries) > top:
            typer.echo(f"Only the first {top:,} of {len(entries):,} are shown.")
    else:
        typer.echo(f"{name} is not in {kb}.")


@app.command("stats")
def show_stats(kb: KbPath, as_json: AsJson = False) -> None:
    """Count the names, in total and by type.

    Example: kbgate kb stats --kb kb.sqlite --json
    """
    with kbgate.KnowledgeBase.open(kb).open_view() as view:
        stats, redirect_table = view.compute_stats(), view.get_redirect_table()
    if as_json:
        echo_json(stats.to_json())
        return
    echo_table([(key, value) for key, value in stats.to_json().items() if isinstance(value, int)])
    typer.echo()
    domains = [", ".join(redirect_table.get_domains(raw_type)) or "(no redirect)" for raw_type in stats.types]
    echo_table([("type", "names", "domains"), *zip(stats.types, stats.types.values(), domains, strict=True)])


@app.command("sources")
def list_sources(kb: KbPath, as_json: AsJson = False) -> None:
    """List the sources of names and the sets of redirects.

    Example: kbgate kb sources --kb kb.sqlite
    """
    with kbgate.KnowledgeBase.open(kb).open_view() as view:
        sources, owners = view.get_sources(), view.count_redirects_by_owner()
    if as_json:
        echo_json({"sources": [source.to_json() for source in sources], "redirects": owners})
        return
    rows = [(source.name, source.names, source.refreshed_at, source.origin) for source in sources]
    echo_table([("source", "names", "updated", "origin"), *rows])
    if owners:
        typer.echo()
        echo_table([("redirects", "rules"), *owners.items()])


@app.command("audit")
@add_table_options("text", "label")
def audit_names(
    corpus: Annotated[Path, typer.Argument(metavar="CORPUS", help="Utterances, optionally labelled.")],
    kb: KbPath,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="The number of names to list.")] = 50,
    by: Annotated[
        Literal["harm", "fires"], typer.Option(help="Sort by misleads minus helps, or by matched rows.")
    ] = "harm",
    as_json: AsJson = False,
    *,
    table: TableOptions,
) -> None:
    """Rank names by misleading matches or by match count, as TSV that kb block --from accepts.

    Example: kbgate kb audit train.csv --kb kb.sqlite > suspects.tsv
    """
    from kbgate.files.corpus import read_texts
    from kbgate.files.writers import encode_csv
    from kbgate.pipelines.audit import audit

    audits = audit(read_texts(corpus, table), kbgate.Linker(kbgate.KnowledgeBase.open(kb)), by=by)[:top]
    if as_json:
        echo_json([entry.to_json() for entry in audits])
        return
    rows = [("name", "fires", "helps", "misleads", "score", "domains", "example")]
    for entry in audits:
        fires, helps, misleads, score = map(str, (entry.fires, entry.helps, entry.misleads, entry.score))
        rows.append((entry.name, fires, helps, misleads, score, "|".join(entry.domains), entry.example))
    typer.echo(encode_csv(rows, "\t"), nl=False)
