"""``kbgate train`` and ``kbgate cross-validate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kbgate.cli import options
from kbgate.cli.output import echo_json, escape_control_characters
from kbgate.files.columns import TableOptions
from kbgate.files.streams import format_path

if TYPE_CHECKING:
    from kbgate.training.calibration import HeldOutScores

app = typer.Typer()

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="Labeled utterances: files or directories.")]
Dev = Annotated[Path | None, typer.Option(metavar="FILE", help="Calibration rows; by default, a validation split.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue an interrupted run from its last checkpoint.")]
Predictions = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="FILE", help="Write the out-of-fold predictions: .csv, .tsv, .xlsx or .jsonl."
    ),
]
_SETTING_NAMES = ("preset", "backbone", "encoder", "fusion", "gate_depth")


@app.command()
@options.add_table_options("text", "label")
@options.add_setting_options(*_SETTING_NAMES)
def train(
    files: Files,
    *,
    output: options.ModelOutput,
    dev: Dev = None,
    kb: options.TrainingKb = None,
    cnprobase: options.CnProbaseUrl = None,
    resume: Resume = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    setting_options: dict[str, Any],
    table: TableOptions,
) -> None:
    """Train a classifier that uses a knowledge base's types.

    Example: kbgate train train.csv -o model --kb kb.sqlite
    """
    from kbgate.pipelines import train as pipeline
    from kbgate.training.settings import Settings

    settings, flags = Settings.from_toml(**setting_options), {"overwrite": overwrite, "resume": resume}
    report = pipeline.train(
        files, output, dev=dev, kb=kb, settings=settings, cnprobase=cnprobase, options=table, **flags
    )
    if as_json:
        summary = {"model": format_path(report.model), "rows": report.row_count, "labels": report.label_count}
        echo_json(summary | {"held_out": serialize_scores(report.held_out)})
    else:
        typer.echo(f"Saved {output}, trained on {report.row_count:,} rows with {report.label_count:,} labels.")
        typer.echo(format_scores(report.held_out))


@app.command()
@options.add_table_options("text", "label")
@options.add_setting_options(*_SETTING_NAMES)
def cross_validate(
    files: Files,
    *,
    folds: Annotated[int, typer.Option(metavar="K", help="The number of folds.")] = 10,
    seeds: Annotated[int, typer.Option(metavar="N", help="Repeat with N consecutive seeds, starting at --seed.")] = 1,
    output: Predictions = None,
    overwrite: options.Overwrite = False,
    kb: options.TrainingKb = None,
    cnprobase: options.CnProbaseUrl = None,
    as_json: options.AsJson = False,
    setting_options: dict[str, Any],
    table: TableOptions,
) -> None:
    """Estimate the accuracy of the given settings by K-fold cross-validation. No model is saved.

    Example: kbgate cross-validate train.csv --kb kb.sqlite --preset paper --fusion glu --folds 10 --seeds 3
    """
    from kbgate.pipelines import train as pipeline
    from kbgate.training.settings import Settings

    settings = Settings.from_toml(**setting_options)
    report = pipeline.cross_validate(
        files,
        folds=folds,
        seeds=seeds,
        kb=kb,
        settings=settings,
        cnprobase=cnprobase,
        options=table,
        output=output,
        overwrite=overwrite,
    )
    if as_json:
        summary = {"accuracy": report.accuracy, "folds": report.fold_count, "accuracies": report.accuracies}
        echo_json(summary | {"macro_f1s": report.macro_f1s, "unscored_labels": report.unscored_labels})
        return
    for seed, (accuracy, macro_f1) in enumerate(zip(report.accuracies, report.macro_f1s, strict=True), settings.seed):
        typer.echo(f"Seed {seed}: accuracy {accuracy:.2%}, macro-F1 {macro_f1:.2%}")
    accuracy_range = f"{min(report.accuracies):.2%} to {max(report.accuracies):.2%}"
    typer.echo(f"Mean accuracy over {report.fold_count} folds: {report.accuracy:.2%} (range {accuracy_range})")
    if unscored := escape_control_characters(", ".join(report.unscored_labels)):
        typer.echo(f"Labels with one text, trained on but not scored: {unscored}")


def serialize_scores(scores: HeldOutScores | None) -> dict[str, float] | None:
    """Return the JSON object for ``scores``."""
    if scores is None:
        return None
    summary = {"rows": scores.row_count, "accuracy": scores.accuracy, "threshold": scores.threshold}
    summary |= {"coverage": scores.coverage, "precision": scores.precision}
    return summary | {"network_share": scores.deferred_ratio}


def format_scores(scores: HeldOutScores | None) -> str:
    """Return a one-line summary of ``scores``."""
    if scores is None:
        return "There are too few rows for a validation split, so scores are not calibrated."
    return (
        f"On {scores.row_count:,} held-out rows: accuracy {scores.accuracy:.1%}. Abstaining below "
        f"{scores.threshold:.2f} gives {scores.coverage:.1%} coverage at {scores.precision:.1%} precision."
    )
