"""``kbgate evaluate``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbgate.cli import options
from kbgate.cli.output import echo_json, echo_table
from kbgate.files.columns import TableOptions
from kbgate.formatting import format_count

if TYPE_CHECKING:
    from kbgate.evaluation.entity_metrics import SlotMetrics
    from kbgate.evaluation.metrics import Evaluation, LabelMetrics

app = typer.Typer()


@app.command()
@options.add_table_options("text", "label")
def evaluate(
    model: options.ModelPath,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Labeled utterances.")],
    *,
    kb: options.ModelKbPath = None,
    language: options.Language = None,
    task: options.ScoredTask = None,
    report: options.ReportPath = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    cnprobase: options.CnProbaseUrl = None,
    device: options.Device = None,
    table: TableOptions,
) -> None:
    """Evaluate a model: accuracy, macro-F1, calibration and coverage, and slots and IDs where they are labeled.

    Example: kbgate evaluate model test.csv --report report.html
    """
    from kbgate.pipelines import evaluate as pipeline
    from kbgate.pipelines.reports.pages import ReportFile

    evaluation = pipeline.evaluate(
        model,
        file,
        kb=kb,
        language=language,
        task=task,
        cnprobase=cnprobase,
        device=device,
        options=table,
        report=ReportFile(report, overwrite) if report else None,
    )
    if as_json:
        echo_json(evaluation.to_json())
    else:
        _echo_evaluation(evaluation)


def _echo_evaluation(evaluation: Evaluation) -> None:
    _echo_f1_table("label", "rows", evaluation.labels)
    if (entities := evaluation.entities) and entities.slots:
        _echo_f1_table("slot", "spans", entities.slots)
    format_interval, precision = "95% interval {:.1%} to {:.1%}".format, evaluation.answered_precision
    accuracy_note = f"{format_interval(*evaluation.accuracy_interval)}; {format_count(evaluation.rows, 'row')}"
    subsets = ("  with mentions", evaluation.with_mentions), ("  without", evaluation.without_mentions)
    metrics = [
        ("Accuracy", evaluation.accuracy, accuracy_note),
        *((name, subset.accuracy, format_count(subset.rows, "row")) for name, subset in subsets if subset.rows),
        ("Macro-F1", evaluation.macro_f1, format_interval(*evaluation.macro_f1_interval)),
        ("Calibration error", evaluation.calibration_error, ""),
        ("Coverage", evaluation.coverage, "" if precision is None else f"at {precision:.1%} precision"),
    ]
    if evaluation.out_of_scope:
        row_count, abstention_rate, auroc = evaluation.out_of_scope
        metrics.append(("Out of scope", abstention_rate, f"of {row_count:,} abstain; AUROC {auroc:.3f}"))
    if entities:
        for name, ratio in entities.ratios.items():
            row_count = entities.id_rows if name == "ID accuracy" else entities.span_rows
            metrics.append((name, ratio, format_count(row_count, "row")))
    echo_table([(name, f"{value:.2%}", note) for name, value, note in metrics])


def _echo_f1_table(name_heading: str, count_heading: str, entries: Sequence[LabelMetrics | SlotMetrics]) -> None:
    rows = [[name, f"{count:,}", *map("{:.1%}".format, ratios)] for name, count, *ratios in entries]
    echo_table([(name_heading, count_heading, "precision", "recall", "F1"), *rows])
    typer.echo()
