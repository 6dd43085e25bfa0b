"""``kbgate annotate``."""

from pathlib import Path
from typing import Annotated

import typer

from kbgate.cli.entity_options import AttributeValues, Fuzzy, WithEntities, parse_attributes
from kbgate.cli.options import (
    AsJson,
    CnProbaseUrl,
    Device,
    Language,
    ModelKbPath,
    Overwrite,
    Task,
    Threads,
    add_table_options,
)
from kbgate.cli.output import echo_json
from kbgate.files.columns import TableOptions
from kbgate.formatting import format_count

app = typer.Typer()


@app.command()
@add_table_options("text")
def annotate(
    input: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A table, a text file or a corpus directory; - is stdin.")
    ],
    *,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="A .jsonl(.gz), .csv, .tsv or .xlsx; - is stdout.")
    ],
    kb: ModelKbPath = None,
    model: Annotated[Path | None, typer.Option("--model", metavar="MODEL", help="Add its predictions.")] = None,
    workers: Annotated[int, typer.Option(metavar="N", help="Worker processes. The output is the same for any N.")] = 1,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the workers on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted job.")] = False,
    overwrite: Overwrite = False,
    rejects: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write malformed rows here instead of failing at the first.")
    ] = None,
    spans: Annotated[bool, typer.Option("--spans", help="Add spaCy-style spans: start, end and label.")] = False,
    fuzzy: Fuzzy = False,
    entities: WithEntities = True,
    attribute: AttributeValues = None,
    as_json: AsJson = False,
    cnprobase: CnProbaseUrl = None,
    language: Language = None,
    task: Task = None,
    device: Device = None,
    threads: Threads = None,
    table: TableOptions,
) -> None:
    """Add mentions, domains, predictions and entities to each row of a file.

    Example: kbgate annotate log.csv -o log.jsonl --kb kb.sqlite --model model --workers 2
    """
    from kbgate.pipelines.annotation import job

    report = job.annotate(
        input,
        output,
        kb=kb,
        model=model,
        workers=workers,
        ray=ray,
        resume=resume,
        overwrite=overwrite,
        rejects=rejects,
        spans=spans,
        fuzzy=fuzzy,
        entities=entities,
        attributes=parse_attributes(attribute),
        cnprobase=cnprobase,
        language=language,
        task=task,
        device=device,
        threads=threads,
        options=table,
    )
    if as_json and str(output) != "-":  # with -, stdout has the JSON rows
        echo_json({"rows": report.rows, "rejected": report.rejected})
    rejects_note = f" {rejects} has {format_count(report.rejected, 'malformed row')}." if report.rejected else ""
    typer.echo(f"Annotated {format_count(report.rows, 'row')}.{rejects_note}", err=True)
