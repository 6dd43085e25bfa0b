"""``kbgate train-joint``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kbgate.cli import options
from kbgate.cli.output import echo_json, echo_table
from kbgate.cli.train import Resume, format_scores, serialize_scores
from kbgate.files.columns import TableOptions
from kbgate.files.streams import format_path

app = typer.Typer()


@app.command()
@options.add_table_options("text", "label")
@options.add_setting_options("preset", "backbone", "alpha", "beta")
def train_joint(
    grid: Annotated[Path, typer.Argument(metavar="GRID", help="A TOML file, or a directory of LANGUAGE/TASK/train.*.")],
    *,
    output: options.ModelOutput,
    kb: options.TrainingKb = None,
    cnprobase: options.CnProbaseUrl = None,
    resume: Resume = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    setting_options: dict[str, Any],
    table: TableOptions,
) -> None:
    """Train one adversarial model for several tasks and languages.

    Example: kbgate train-joint corpora -o model --kb kb.sqlite
    """
    from kbgate.pipelines import train_joint as pipeline
    from kbgate.training.settings import JointSettings

    settings = JointSettings.from_toml(**setting_options)
    report = pipeline.train_joint(
        grid, output, kb=kb, settings=settings, cnprobase=cnprobase, options=table, overwrite=overwrite, resume=resume
    )
    if as_json:
        held_out = {cell: serialize_scores(scores) for cell, scores in report.held_out.items()}
        adversaries = [
            {"tells": target, "within": group, "accuracy": accuracy, "majority_rate": majority_rate}
            for target, group, accuracy, majority_rate in report.adversaries
        ]
        echo_json({"model": format_path(report.model), "held_out": held_out, "adversaries": adversaries})
        return
    typer.echo(f"Saved {output}.")
    echo_table([(cell, format_scores(scores)) for cell, scores in report.held_out.items()])
    rows = [
        (f"The {target} adversary of {group}", f"accuracy {accuracy:.1%}", f"majority rate {majority_rate:.1%}")
        for target, group, accuracy, majority_rate in report.adversaries
    ]
    echo_table(rows)
