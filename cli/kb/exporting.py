"""``kb export`` and ``kb snapshot``."""

from pathlib import Path
from typing import Annotated

import typer

import kbgate
from kbgate.cli.options import AsJson, KbPath, Overwrite
from kbgate.cli.output import echo_json
from kbgate.errors import KbgateError

app = typer.Typer()

Target = Annotated[Path | None, typer.Argument(metavar="OUT", help="The output file.", show_default=False)]
Output = Annotated[Path | None, typer.Option("-o", "--output", metavar="OUT", help="Alternative to OUT.")]


@app.command("export")
def export_kb(
    kb: KbPath,
    target: Target = None,
    output: Output = None,
    format_: Annotated[
        str | None, typer.Option("--format", metavar="NAME", help="csv, tsv, jsonl, rasa or spacy; default: by suffix.")
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Only this source's names.")] = None,
    type_: Annotated[str | None, typer.Option("--type", metavar="TYPE", help="Only names of this raw type.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Export the names as a name list, Rasa lookup tables and synonyms, or spaCy EntityRuler patterns.

    Example: kbgate kb export patterns.jsonl --format spacy --kb kb.sqlite
    """
    from kbgate.pipelines.exporting import export_names

    path = _get_output_path(target, output)
    knowledge_base = kbgate.KnowledgeBase.open(kb)
    count = export_names(knowledge_base, path, format=format_, source=source, type=type_, overwrite=overwrite)
    if as_json:
        echo_json({"facts": count})
    else:
        typer.echo(f"Facts written to {path}: {count:,}.")


@app.command("snapshot")
def write_snapshot(
    kb: KbPath,
    target: Target = None,
    output: Output = None,
    overwrite: Overwrite = False,
    overwrite_unrelated: Annotated[
        bool, typer.Option("--overwrite-unrelated", help="Replace OUT even if it is not a copy of this knowledge base.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a verified copy, with OUT.index and OUT.fuzzy, for backup or deployment. It works on read-only storage.

    Example: kbgate kb snapshot release/kb.sqlite --kb kb.sqlite
    """
    from kbgate.pipelines.exporting import snapshot

    path = _get_output_path(target, output)
    copy = snapshot(kbgate.KnowledgeBase.open(kb), path, overwrite=overwrite, overwrite_unrelated=overwrite_unrelated)
    if as_json:
        echo_json({"version": copy.version})
    else:
        typer.echo(f"Wrote version {copy.version} to {path}, with its indexes.")


def _get_output_path(target: Path | None, output: Path | None) -> Path:
    path = target or output
    if path is None or (target and output):
        raise KbgateError("Specify exactly one output file, either as OUT or with -o.")
    return path
