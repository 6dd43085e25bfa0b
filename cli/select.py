"""``kbgate select``."""

from pathlib import Path
from typing import Annotated

import typer

from kbgate.cli import options
from kbgate.cli.log_options import Log, LogModel, LogTask
from kbgate.cli.output import echo_json, echo_table
from kbgate.files.columns import TableOptions
from kbgate.formatting import format_count

app = typer.Typer()


@app.command()
@options.add_table_options("text")
def select(
    log: Log,
    *,
    model: LogModel,
    count: Annotated[int, typer.Option("--count", "-n", min=1, metavar="N", help="The rows to select.")] = 100,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv, .xlsx or .jsonl sheet; .json for Label Studio."
        ),
    ] = None,
    exclude: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Skip these texts, such as a test set. Repeatable.")
    ] = None,
    overwrite: options.Overwrite = False,
    kb: options.ModelKbPath = None,
    language: options.Language = None,
    task: LogTask = None,
    as_json: options.AsJson = False,
    cnprobase: options.CnProbaseUrl = None,
    device: options.Device = None,
    table: TableOptions,
) -> None:
    """Select the rows of a log that are most worth labeling, with the model's guesses.

    Example: kbgate select log.csv --model model -n 100 -o to-label.xlsx
    """
    from kbgate.pipelines.feedback.selection import select_rows
    from kbgate.pipelines.opening import InferenceConfig

    config = InferenceConfig(kb, cnprobase, device, language, task)
    selection = select_rows(
        log, model, count, output=output, exclude=exclude or (), config=config, options=table, overwrite=overwrite
    )
    summary = f"Selected {len(selection.rows):,} of {format_count(selection.row_count, 'row')}."
    if as_json:
        echo_json({"rows": selection.row_count, "selected": [row.to_json() for row in selection.rows]})
    elif output:
        typer.echo(f"{summary} Correct the guesses in {output}, then add the result to the files of kbgate train.")
    else:
        rows = [
            (row.line, row.row_count, row.label, f"{row.score:.2f}", row.alternative, row.text)
            for row in selection.rows
        ]
        echo_table([("line", "count", "label", "score", "alternative", "text"), *rows])
        typer.echo(f"{summary} To write a sheet, pass -o FILE.")
