"""``kbgate compare``."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbgate.cli import options
from kbgate.cli.output import echo_json, echo_table, escape_control_characters, highlight_spans
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.pipelines.guard import DEFAULT_MAX_DROP

if TYPE_CHECKING:
    from kbgate.evaluation.comparison import Comparison
    from kbgate.evaluation.route_changes import RouteChange
    from kbgate.model.results import AnyPrediction

app = typer.Typer()


@app.command()
@options.add_table_options("text", "label")
def compare(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Utterances, with or without labels.")],
    *,
    model: Annotated[Path, typer.Option("--model", metavar="MODEL", help="The old side's model.")],
    kb: options.ModelKbPath = None,
    new_model: Annotated[Path | None, typer.Option(metavar="MODEL", help="The new side's model.")] = None,
    new_kb: Annotated[Path | None, typer.Option(metavar="KB", help="The new side's knowledge base.")] = None,
    old_version: Annotated[int | None, typer.Option(metavar="N", help="The old side's KB version.")] = None,
    new_version: Annotated[int | None, typer.Option(metavar="N", help="The new side's KB version.")] = None,
    max_drop: options.MaxDrop = DEFAULT_MAX_DROP,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="Maximum lines per section; JSON has all.")] = 20,
    report: options.ReportPath = None,
    overwrite: options.Overwrite = False,
    language: options.Language = None,
    task: options.ScoredTask = None,
    as_json: options.AsJson = False,
    cnprobase: options.CnProbaseUrl = None,
    device: options.Device = None,
    table: TableOptions,
) -> None:
    """List what a new KB or model changes, and fail on a regression. Default: the KB's last change.

    Example: kbgate compare test.csv --model model --kb kb.sqlite --new-kb tomorrow.sqlite
    """
    from kbgate.pipelines import compare as pipeline
    from kbgate.pipelines.reports.pages import ReportFile

    comparison = pipeline.compare(
        file,
        pipeline.Side(model, kb, old_version),
        pipeline.Side(new_model, new_kb, new_version),
        max_drop=max_drop,
        language=language,
        task=task,
        cnprobase=cnprobase,
        device=device,
        options=table,
        report=ReportFile(report, overwrite) if report else None,
    )
    if as_json:
        echo_json(comparison.to_json())
    else:
        _echo_comparison(comparison, top)
    if not comparison.passed:
        raise KbgateError(" ".join(["The new side is a regression.", *comparison.failures]))


def _echo_comparison(comparison: Comparison, limit: int) -> None:
    from kbgate.evaluation.entity_metrics import format_entities

    echo_table([("Old", comparison.old), ("New", comparison.new)])
    _echo_changes("{}", comparison.changes, limit, _format_route)
    if comparison.entities:
        _echo_changes("{} entities", comparison.entities.changes, limit, lambda side: format_entities(side.entities))
    if comparison.names:
        typer.echo(_format_heading("Names responsible", len(comparison.names), limit))
        rows = [
            (name, kind, broken, fixed, changed, ", ".join(types), ", ".join(sources))
            for name, kind, types, sources, broken, fixed, changed in comparison.names[:limit]
        ]
        echo_table([("name", "change", "broken", "fixed", "changed", "types", "sources"), *rows], indent="  ")
    typer.echo(f"\n{comparison.summary}{' Passed.' if comparison.has_labels and comparison.passed else ''}")


def _format_heading(title: str, count: int, limit: int) -> str:
    return f"\n{title}: {count:,}" + (f", showing the first {limit:,}" if count > limit else "")


def _echo_changes(
    title: str, changes: list[RouteChange], limit: int, format_side: Callable[[AnyPrediction], str]
) -> None:
    for effect, group in groupby(changes, lambda change: change.effect):
        rows = list(group)
        typer.echo(_format_heading(title.format(effect.capitalize()), len(rows), limit))
        for example, _, old, new, causes in rows[:limit]:
            text = highlight_spans(example.text, [(mention.start, mention.end) for _, mention in causes])
            sides = escape_control_characters(f"{format_side(old)} → {format_side(new)}")
            typer.echo(f"  line {example.line}: {text}  {sides}")


def _format_route(prediction: AnyPrediction) -> str:
    return prediction.label + (" (abstain)" if prediction.abstain else "")
