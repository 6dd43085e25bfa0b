"""``kbgate demo``."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kbgate.cli.options import Device
from kbgate.cli.output import echo_table, escape_control_characters

if TYPE_CHECKING:
    from kbgate.model.results import AnyPrediction
    from kbgate.pipelines.demo import DemoResult, RecordResult

app = typer.Typer()

_NEXT_STEPS = """
Run this model on any utterance:
  kbgate predict {model} 播放林小满的海盐汽水 --explain

Repeat these steps with your own files, formatted like those in {directory}:
  kbgate kb redirect redirects.tsv --kb kb.sqlite
  kbgate kb import names.tsv --kb kb.sqlite
  kbgate train utterances.tsv -o model --kb kb.sqlite{preset}
  kbgate kb add 雾港来信 --type song --id 4096 --kb kb.sqlite
  kbgate predict model 播放雾港来信"""


@app.command()
def demo(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The output directory. A later run uses a new subdirectory.")
    ] = Path("kbgate-demo"),
    *,
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="accurate (the default), paper, or fast, which runs offline.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The same seed gives the same model.")] = None,
    device: Device = None,
) -> None:
    """Train on a small Chinese corpus, then route and resolve new titles without retraining.

    Example: kbgate demo --preset fast
    """
    from kbgate.pipelines.demo import NEW_RECORDS, run_demo
    from kbgate.training.settings import Settings

    report = run_demo(directory, Settings.from_toml(None, preset=preset, seed=seed, device=device))
    typer.echo(
        f"Trained on {report.training.row_count} model-written utterances with {report.training.label_count} labels, "
        f"and a knowledge base of {report.name_count} names.\nThe following steps change only the knowledge base."
    )
    _echo_results("1. Add titles unseen in training. Each should route to its own domain.", report.new_titles)
    _echo_results("2. Add common phrases as songs. Only a song request should route to music.", report.common_phrases)
    typer.echo("\n3. Add two songs with one new title. Each request should resolve to the right ID.\n")
    for fact in NEW_RECORDS:
        typer.echo(f"  ID {fact.id}: {fact.name} by {', '.join(fact.related)}, popularity {fact.popularity}")
    for result in report.records:
        _echo_record_result(result)
    paths = {"model": report.training.model, "directory": report.directory}
    quoted_paths = {name: escape_control_characters(shlex.quote(str(path))) for name, path in paths.items()}
    typer.echo(_NEXT_STEPS.format(**quoted_paths, preset=f" --preset {preset}" if preset else ""))


def _echo_results(heading: str, results: list[DemoResult]) -> None:
    typer.echo(f"\n{heading}\n")
    for result in results:
        case, before, after = result.case, _format_prediction(result.before), _format_prediction(result.after)
        note = "" if result.is_correct else f"incorrect: expected {case.expected_label}"
        typer.echo(f"  {case.text}  ({case.gloss})")
        after_row = f"after adding the {case.fact.type} {case.fact.name}", after, note
        echo_table([("before", before, ""), after_row], indent="    ")


def _echo_record_result(result: RecordResult) -> None:
    note = "" if result.is_correct else f"  incorrect: expected ID {result.case.expected_id}"
    typer.echo(f"\n  {result.case.text}  ({result.case.gloss})\n    {_format_prediction(result.prediction)}{note}")
    rows = [(entity.slot, entity.text, f"ID {entity.id}" if entity.id else "") for entity in result.prediction.entities]
    echo_table(rows, indent="    ")


def _format_prediction(prediction: AnyPrediction) -> str:
    return f"{prediction.label} {prediction.score:.2f}" + (" (abstains)" if prediction.abstain else "")
