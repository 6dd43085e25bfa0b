"""``kb guard``, and the options that set or skip a guard in other commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import kbgate
from kbgate.cli.kb.changes import DryRun, echo_outcome
from kbgate.cli.option_groups import group_options
from kbgate.cli.options import AsJson, CnProbaseUrl, KbPath, Language, MaxDrop, ScoredTask, add_table_options
from kbgate.cli.output import echo_json, echo_table
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.pipelines.guard import DEFAULT_MAX_DROP, Guard, GuardChoice, GuardError

app = typer.Typer()

GuardModel = Annotated[Path | None, typer.Option("--model", metavar="MODEL", help="The model to evaluate.")]


def _select_guard(file: Path | None, model: Path | None, max_drop: float | None, skip: bool | None) -> GuardChoice:
    if file is None and model is None and max_drop is None:
        return "skip" if skip else "stored"
    if skip or file is None or model is None:
        raise KbgateError("A new guard needs both --guard FILE and --model MODEL, and excludes --skip-guard.")
    return Guard(file, model, DEFAULT_MAX_DROP if max_drop is None else max_drop)


add_guard_options = group_options(
    "guard",
    {
        "file": Annotated[
            Path | None,
            typer.Option("--guard", metavar="FILE", help="Labelled regression set for this and later changes."),
        ],
        "model": GuardModel,
        "max_drop": MaxDrop,
        "skip": Annotated[bool, typer.Option("--skip-guard", help="Skip the guard for this change only.")],
    },
    _select_guard,
)


@contextmanager
def echo_guard_failure(as_json: bool) -> Iterator[None]:
    """If the block raises ``GuardError`` and ``as_json`` is set, print the guard's comparison before re-raising."""
    try:
        yield
    except GuardError as error:
        if as_json and error.comparison:
            echo_json({"version": None, "guard": error.comparison.to_json()})
        raise


@app.command("guard")
@add_table_options("text", "label")
def manage_guard(
    kb: KbPath,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The labelled regression set.")] = None,
    *,
    model: GuardModel = None,
    max_drop: MaxDrop = DEFAULT_MAX_DROP,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the guard.")] = False,
    language: Language = None,
    task: ScoredTask = None,
    cnprobase: CnProbaseUrl = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    table: TableOptions,
) -> None:
    """Show, set or clear the regression check that every import, redirect, build and refresh must pass.

    Example: kbgate kb guard test.csv --model model --kb kb.sqlite
    """
    from kbgate.pipelines.changes import set_guard

    new_guard = Guard(file, model, max_drop, language, task, cnprobase, table) if file and model else None
    has_options = any((file, model, language, task, cnprobase, max_drop != DEFAULT_MAX_DROP, table != TableOptions()))
    if (new_guard and clear) or (has_options and not new_guard):
        raise KbgateError("To set a guard, pass FILE and --model. To remove it, pass only --clear.")
    knowledge_base = kbgate.KnowledgeBase.open(kb)
    change = set_guard(knowledge_base, new_guard, dry_run=dry_run) if new_guard or clear else None
    guard = new_guard if change else Guard.from_kb(knowledge_base)
    if as_json:
        echo_json(guard and guard.to_json())
    elif change:
        summary = f"Guard: {file} with {model}." if new_guard else "No guard."
        echo_outcome(summary, changed=change.changed, version=change.version)
    elif guard:
        echo_table([(name, str(value)) for name, value in guard.to_json().items() if value not in (None, {})])
    else:
        typer.echo("No guard.")
