"""Evaluating a model on a labeled corpus."""

from kbgate.atomic_io import PathLike
from kbgate.evaluation.metrics import Evaluation, compute_metrics, infer_task, predict_examples
from kbgate.evaluation.route_changes import Router
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import CorpusSource, list_corpus_files, read_corpus
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.pipelines.model_source import ModelSource, list_model_inputs, open_classifier
from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.reports.pages import ReportFile, format_title, write_evaluation_report


def evaluate(
    model: ModelSource,
    file: CorpusSource,
    *,
    kb: PathLike | None = None,
    language: str | None = None,
    task: str | None = None,
    cnprobase: str | None = None,
    device: str | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    report: ReportFile | None = None,
) -> Evaluation:
    """Evaluate ``model``, a directory or a ``Classifier``, on ``file``: paths, a DataFrame or a list of rows.

    For a joint model, ``task`` defaults to the one that has the rows' labels.
    """
    classifier = open_classifier(model, InferenceConfig(kb, cnprobase, device, language, task))
    if report:
        report.check_path([*list_corpus_files(file, options), *list_model_inputs(model, classifier)])
    examples = read_corpus(file, options)
    task = infer_task(classifier, examples, task)
    results = predict_examples(classifier, examples, language=language, task=task)
    evaluation = compute_metrics(results, classifier.model.out_of_scope)
    if report:
        write_evaluation_report(report, evaluation, results, Router(classifier, task, language), format_title(file))
    return evaluation
