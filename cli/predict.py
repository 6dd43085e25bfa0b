"""``kbgate predict``."""

from typing import TYPE_CHECKING, Annotated

import typer

from kbgate.cli.entity_options import AttributeValues, WithEntities, parse_attributes
from kbgate.cli.options import AsJson, CnProbaseUrl, Device, Language, ModelKbPath, ModelPath, Task, Texts, Threads
from kbgate.cli.output import echo_json, echo_table, escape_control_characters, highlight_spans

if TYPE_CHECKING:
    from kbgate.model.results import Entity, EntityCandidate, Explanation, Result

app = typer.Typer()


@app.command()
def predict(
    model: ModelPath,
    texts: Texts,
    *,
    kb: ModelKbPath = None,
    explain: Annotated[
        bool,
        typer.Option(
            "--explain", help="Show the labels with and without knowledge, mention effects and other records."
        ),
    ] = False,
    entities: WithEntities = True,
    attribute: AttributeValues = None,
    nbest: Annotated[
        bool, typer.Option("--nbest", help="The texts are a recognizer's hypotheses, best first. Give one answer.")
    ] = False,
    as_json: AsJson = False,
    language: Language = None,
    task: Task = None,
    cnprobase: CnProbaseUrl = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Predict the label and the entities of each text. For a file, use annotate.

    Example: kbgate predict model 放林小满的纸月亮 --explain
    """
    from kbgate.model.annotator import Annotator
    from kbgate.pipelines.opening import InferenceConfig, load_classifier
    from kbgate.pipelines.predict import annotate_arguments

    attributes = parse_attributes(attribute)
    classifier = load_classifier(model, InferenceConfig(kb, cnprobase, device, threads=threads))
    annotator = Annotator(classifier, language=language, task=task, entities=entities, attributes=attributes)
    for result in annotate_arguments(annotator, texts, explain=explain, nbest=nbest):
        if as_json:
            echo_json(result.to_json())
        else:
            _echo_result(result)


def _echo_result(result: Result) -> None:
    text = highlight_spans(result.text, [(mention.start, mention.end) for mention in result.mentions])
    for task, prediction in result.predictions.items():
        label = escape_control_characters(f"{task}: {prediction.label}" if result.format.by_task else prediction.label)
        abstain = "  abstain" if prediction.abstain else ""
        truncated = "  (only the start was read)" if prediction.truncated else ""
        hypothesis = "" if result.hypothesis is None else f"  (hypothesis {result.hypothesis})"
        typer.echo(f"{text}  →  {label}  {_format_score(prediction.score)}{abstain}{truncated}{hypothesis}")
        explanation = result.explanations.get(task)
        entities = prediction.entities or ()
        echo_table([row for entity in entities for row in _format_entity(entity, explanation is not None)], indent="  ")
        if explanation:
            echo_table(_format_explanation(explanation), indent="  ")


def _format_entity(entity: Entity, with_candidates: bool) -> list[tuple[str, ...]]:
    record = "no record" if entity.name is None else f"= {_format_record(entity)}"
    match = "" if entity.match in (None, "exact") else f", {entity.match}"
    rows: list[tuple[str, ...]] = [(entity.slot, entity.text, record + match, _format_score(entity.score))]
    for candidate in entity.candidates if with_candidates else ():
        rows.append(("", "", f"or {_format_record(candidate)}", _format_score(candidate.score)))
    return rows


def _format_record(record: Entity | EntityCandidate) -> str:
    return f"{record.name} ({record.type}{'' if record.id is None else f' {record.id}'})"


def _format_explanation(explanation: Explanation) -> list[tuple[str, str]]:
    rankings = {"with knowledge": explanation.with_knowledge, "without knowledge": explanation.without_knowledge}
    rows = [
        (heading, ", ".join(f"{label} {_format_score(score)}" for label, score in ranking))
        for heading, ranking in rankings.items()
    ]
    for ablation in explanation.mentions:
        name = f"{ablation.mention.text} ({', '.join(ablation.mention.domains)})"
        rows.append((name, f"{_format_score(ablation.effect, '+')}; without it: {ablation.label_without}"))
    return rows


def _format_score(score: float, sign: str = "") -> str:
    """Format the value that ``--json`` prints with two decimals."""
    from kbgate.model.results import SCORE_DECIMALS

    return f"{round(score, SCORE_DECIMALS):{sign}.2f}"
