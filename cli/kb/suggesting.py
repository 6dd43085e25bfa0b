"""``kb suggest``."""

from pathlib import Path
from typing import Annotated

import typer

from kbgate.cli import options
from kbgate.cli.log_options import Log, LogModel, LogTask
from kbgate.cli.output import echo_json, echo_table
from kbgate.files.columns import TableOptions
from kbgate.formatting import format_count

app = typer.Typer()


@app.command("suggest")
@options.add_table_options("text")
def suggest_names(
    log: Log,
    *,
    model: LogModel,
    kb: options.ModelKbPath = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, metavar="N", help="The most suggestions.")] = 100,
    min_count: Annotated[int, typer.Option(min=1, metavar="N", help="The fewest rows that must ask for a name.")] = 2,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .csv, .tsv, .xlsx or .jsonl name list.")
    ] = None,
    overwrite: options.Overwrite = False,
    language: options.Language = None,
    task: LogTask = None,
    as_json: options.AsJson = False,
    cnprobase: options.CnProbaseUrl = None,
    device: options.Device = None,
    table: TableOptions,
) -> None:
    """List the names and aliases that a log asks for and the knowledge base lacks. Nothing is added.

    Example: kbgate kb suggest log.csv --model model -o suggestions.csv
    """
    from kbgate.pipelines.feedback import suggestions as pipeline
    from kbgate.pipelines.opening import InferenceConfig

    config = InferenceConfig(kb, cnprobase, device, language, task)
    report = pipeline.suggest_names(
        log, model, count, min_count=min_count, output=output, config=config, options=table, overwrite=overwrite
    )
    suggestions = report.suggestions
    summary = f"{format_count(len(suggestions), 'suggestion')} from {format_count(report.row_count, 'row')}."
    if as_json:
        echo_json({"rows": report.row_count, "suggestions": [suggestion.to_json() for suggestion in suggestions]})
    elif not suggestions:
        typer.echo(f"{summary} No unknown name occurs in at least {format_count(min_count, 'row')} (--min-count).")
    elif output:
        typer.echo(f"{summary} Delete the incorrect rows of {output}, then pass it to kbgate kb add --from.")
    else:
        rows = [(item.row_count, item.name, item.type, item.alias or "", item.example) for item in suggestions]
        echo_table([("count", "name", "type", "new alias", "example"), *rows])
        typer.echo(f"{summary} To write a name list, pass -o FILE.")
