"""Rendering the HTML templates, and writing the reports of ``evaluate`` and ``compare``."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kbgate.atomic_io import PathLike, check_output_file, write_atomically
from kbgate.evaluation.comparison import compare_routers
from kbgate.evaluation.curves import compute_confusion_matrix, compute_coverage_curve
from kbgate.evaluation.entity_metrics import (
    check_ids,
    count_slot_errors,
    format_entities,
    format_gold_entities,
    infer_id_types,
)
from kbgate.evaluation.metrics import Evaluation, ExampleResult, select_parsed_results
from kbgate.evaluation.route_changes import Router
from kbgate.files.corpus import CorpusSource, Example, list_source_paths
from kbgate.formatting import format_count, format_list
from kbgate.highlighting import highlight
from kbgate.linking.batching import batch_texts
from kbgate.linking.mentions import Mention
from kbgate.model.results import AnyPrediction

if TYPE_CHECKING:
    from jinja2 import Environment

logger = logging.getLogger(__name__)

MAX_TABLE_ROWS = 5_000  # browsers are slow with larger tables


@dataclass(frozen=True)
class ReportFile:
    """The output ``path`` of a report, and whether to ``overwrite`` an existing file."""

    path: PathLike
    overwrite: bool = False

    def check_path(self, input_files: Sequence[PathLike]) -> None:
        """Reject a ``path`` that exists without ``overwrite``, or is one of ``input_files``."""
        check_output_file(Path(self.path), overwrite=self.overwrite, inputs=input_files)


class _ErrorRow(NamedTuple):
    """A misrouted row. ``cause`` says whether the prediction without knowledge is correct."""

    example: Example
    prediction: AnyPrediction
    mentions: list[Mention]
    without_knowledge: AnyPrediction
    cause: Literal["name", "wording"]


def format_title(source: CorpusSource) -> str:
    """Return the file names of ``source``, or a description if its rows are Python objects."""
    return format_list((Path(path).name for path in list_source_paths(source)), 3) or "the given table"


def write_evaluation_report(
    report: ReportFile, evaluation: Evaluation, results: Sequence[ExampleResult], router: Router, title: str
) -> None:
    """Write the metrics, an ablation of all mentions, and the errors in descending order of score."""
    model, ablated_router = router.classifier.model, replace(router, use_knowledge=False)
    in_scope = [result for result in results if result.example.label not in model.out_of_scope]
    errors = [result for result in results if not _is_acceptable(result.example, result.prediction, model.out_of_scope)]
    errors.sort(key=lambda result: -result.prediction.score)
    parsed = select_parsed_results(in_scope)
    id_types = infer_id_types(parsed)
    write_report(
        report,
        "evaluation.html",
        title=title,
        router=router,
        evaluation=evaluation,
        covered_correctness=[result.is_correct for result in in_scope if not result.prediction.abstain],
        matrix=compute_confusion_matrix(in_scope),
        curve=compute_coverage_curve(in_scope),
        ablation=model.knowledge and compare_routers(ablated_router, router, [result.example for result in in_scope]),
        error_count=len(errors),
        errors=_build_error_rows(errors[:MAX_TABLE_ROWS], ablated_router),
        entity_errors=[row for row in parsed if count_slot_errors(*row) or check_ids(*row, id_types) is False],
    )


def _is_acceptable(example: Example, prediction: AnyPrediction, out_of_scope: Collection[str]) -> bool:
    return prediction.abstain if example.label in out_of_scope else prediction.label == example.label


def _build_error_rows(errors: Sequence[ExampleResult], ablated_router: Router) -> list[_ErrorRow]:
    classifier, texts = ablated_router.classifier, [result.example.text for result in errors]
    ablated = [prediction for batch in batch_texts(texts) for prediction in ablated_router.predict_batch(batch)]
    return [
        _ErrorRow(
            example,
            prediction,
            mentions,
            without,
            "name" if _is_acceptable(example, without, classifier.model.out_of_scope) else "wording",
        )
        for (example, prediction, _), mentions, without in zip(
            errors, classifier.linker.link_many(texts), ablated, strict=True
        )
    ]


def write_report(report: ReportFile, template: str, **values: Any) -> None:
    """Render ``template`` with ``values``, and write it to ``report.path`` atomically."""
    with write_atomically(Path(report.path)) as temporary_path:
        temporary_path.write_text(render_template(template, max_rows=MAX_TABLE_ROWS, **values), "utf-8", "replace")
    logger.info("Wrote the report %s.", report.path)


def render_template(template: str, **values: Any) -> str:
    """Return ``template`` as a self-contained HTML page. All ``values`` are escaped."""
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> Environment:
    import jinja2  # most runs render no page

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda ratio: "–" if ratio is None else f"{ratio:.1%}"
    environment.filters["number"] = "{:,}".format
    environment.filters["counted"] = format_count
    environment.filters["highlight"] = highlight
    environment.filters["entities"] = format_entities
    environment.filters["gold_entities"] = format_gold_entities
    return environment
