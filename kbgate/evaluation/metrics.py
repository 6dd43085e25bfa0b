"""Classification metrics on labeled examples."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.errors import KbgateError
from kbgate.evaluation.batches import iter_example_batches
from kbgate.evaluation.entity_metrics import EntityMetrics, ParsedExample, compute_entity_metrics, has_entity_labels
from kbgate.files.corpus import Example
from kbgate.formatting import format_count
from kbgate.model.classifier import Classifier
from kbgate.model.results import AnyPrediction, ParsedPrediction

logger = logging.getLogger(__name__)

BOOTSTRAP_RESAMPLE_COUNT = 1_000
INTERVAL_QUANTILES = (0.025, 0.975)
CALIBRATION_BIN_COUNT = 10


class ExampleResult(NamedTuple):
    """A labeled example and its prediction."""

    example: Example
    prediction: AnyPrediction
    has_mention: bool

    @property
    def is_correct(self) -> bool:
        """True if the predicted label equals the gold label, even if the model abstained."""
        return self.prediction.label == self.example.label


class LabelMetrics(NamedTuple):
    """One label's support (``rows``), precision, recall and F1."""

    label: str
    rows: int
    precision: float
    recall: float
    f1: float


class SubsetMetrics(NamedTuple):
    """The size and accuracy of a subset of the rows. ``accuracy`` is None if ``rows`` is 0."""

    rows: int
    accuracy: float | None


class OutOfScopeMetrics(NamedTuple):
    """The count of out-of-scope rows, their abstention rate, and the AUROC of the score as their detector."""

    rows: int
    abstained: float
    auroc: float


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on a corpus. Out-of-scope rows count only in ``answered_precision`` and ``out_of_scope``."""

    rows: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    macro_f1: float
    macro_f1_interval: tuple[float, float]
    calibration_error: float
    coverage: float
    answered_precision: float | None
    with_mentions: SubsetMetrics
    without_mentions: SubsetMetrics
    out_of_scope: OutOfScopeMetrics | None
    labels: list[LabelMetrics]
    entities: EntityMetrics | None = None  # None if no row has span labels or gold IDs

    def to_json(self) -> dict[str, Any]:
        """Return the output of ``evaluate --json``."""
        subset = self.out_of_scope
        return {
            "rows": self.rows,
            "accuracy": self.accuracy,
            "accuracy_interval": self.accuracy_interval,
            "macro_f1": self.macro_f1,
            "macro_f1_interval": self.macro_f1_interval,
            "calibration_error": self.calibration_error,
            "coverage": self.coverage,
            "answered_precision": self.answered_precision,
            "with_mentions": {"rows": self.with_mentions.rows, "accuracy": self.with_mentions.accuracy},
            "without_mentions": {"rows": self.without_mentions.rows, "accuracy": self.without_mentions.accuracy},
            "out_of_scope": subset and {"rows": subset.rows, "abstained": subset.abstained, "auroc": subset.auroc},
            "labels": [
                {"label": label, "rows": row_count, "precision": precision, "recall": recall, "f1": f1}
                for label, row_count, precision, recall, f1 in self.labels
            ],
            "entities": self.entities and self.entities.to_json(),
        }


def infer_task(classifier: Classifier, examples: Sequence[Example], task: str | None) -> str:
    """Return ``task``, or if None, the only task that has all the labels of ``examples``. Warn of unknown labels."""
    tasks = classifier.model.tasks
    gold_labels = {example.label for example in examples}.difference(classifier.model.out_of_scope, [None])
    if task is None and len(candidates := [name for name in tasks if gold_labels.issubset(tasks[name].labels)]) == 1:
        task = candidates[0]
    task = classifier.resolve_task(task)
    unknown_labels = gold_labels.difference(tasks[task].labels)
    if affected := [example for example in examples if example.label in unknown_labels]:
        logger.warning(
            "Counting %s as incorrect: the label is unknown to the model. The first: %s, line %d, %r.",
            *(format_count(len(affected), "row"), affected[0].path, affected[0].line, affected[0].label),
        )
    return task


def predict_examples(
    classifier: Classifier, examples: Sequence[Example], *, language: str | None = None, task: str | None = None
) -> list[ExampleResult]:
    """Return one result for each of ``examples``, in order, with entities if any example has labels for them."""
    task, needs_entities = classifier.resolve_task(task), any(map(has_entity_labels, examples))
    results: list[ExampleResult] = []
    predictions: Sequence[AnyPrediction]
    for rows, texts in iter_example_batches(examples, "Predicting"):
        if needs_entities:
            parsed = classifier.parse_batch(texts, language=language, task=task)
            mentions, predictions = parsed.mentions, parsed.predictions[task]
        else:
            mentions = classifier.linker.link_batch(texts)
            predictions = classifier.predict_batch(mentions, language=language, task=task)[task].to_predictions()
        has_mention = (np.bincount(mentions.rows, minlength=len(texts)) > 0).tolist()
        results += map(ExampleResult, rows, predictions, has_mention, strict=True)
    return results


def compute_metrics(results: Sequence[ExampleResult], out_of_scope: Collection[str] = ()) -> Evaluation:
    """Compute the metrics of ``results``. The model is expected to abstain on the labels in ``out_of_scope``."""
    in_scope = [result for result in results if result.example.label not in out_of_scope]
    if not in_scope:
        raise KbgateError("No row has an in-scope label, so accuracy is undefined. Pass a file with in-scope labels.")
    is_correct = np.array([result.is_correct for result in in_scope])
    parsed = select_parsed_results(in_scope)
    labels, macro_f1, macro_f1_interval = _compute_label_metrics(in_scope)
    return Evaluation(
        rows=len(in_scope),
        accuracy=float(is_correct.mean()),
        accuracy_interval=_compute_wilson_interval(int(is_correct.sum()), len(in_scope)),
        macro_f1=macro_f1,
        macro_f1_interval=macro_f1_interval,
        calibration_error=_compute_calibration_error(in_scope),
        coverage=sum(not result.prediction.abstain for result in in_scope) / len(in_scope),
        answered_precision=_score_subset([result for result in results if not result.prediction.abstain]).accuracy,
        with_mentions=_score_subset([result for result in in_scope if result.has_mention]),
        without_mentions=_score_subset([result for result in in_scope if not result.has_mention]),
        out_of_scope=_score_out_of_scope(results, out_of_scope) if len(in_scope) < len(results) else None,
        labels=labels,
        entities=compute_entity_metrics(parsed) if parsed else None,
    )


def select_parsed_results(results: Sequence[ExampleResult]) -> list[ParsedExample]:
    """Return the ``results`` that have both predicted entities and labels for them."""
    return [
        (example, prediction)
        for example, prediction, _ in results
        if isinstance(prediction, ParsedPrediction) and has_entity_labels(example)
    ]


def _compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    # scipy.stats has this, but importing it takes longer than evaluating thousands of rows.
    z = NormalDist().inv_cdf(INTERVAL_QUANTILES[1])
    center, failure_count = success_count + z**2 / 2, trial_count - success_count
    radius = z * math.sqrt(success_count * failure_count / trial_count + z**2 / 4)
    lower, upper = ((center + sign * radius) / (trial_count + z**2) for sign in (-1, 1))
    return lower if success_count else 0.0, upper if failure_count else 1.0


def _score_subset(results: Sequence[ExampleResult]) -> SubsetMetrics:
    correct_count = sum(result.is_correct for result in results)
    return SubsetMetrics(len(results), correct_count / len(results) if results else None)


def _compute_label_metrics(results: Sequence[ExampleResult]) -> tuple[list[LabelMetrics], float, tuple[float, float]]:
    """Return the metrics of each gold or predicted label, the macro-F1, and its 95% bootstrap interval."""
    pairs = [(str(result.example.label), result.prediction.label) for result in results]
    labels = sorted({label for pair in pairs for label in pair})
    label_indices = {label: index for index, label in enumerate(labels)}
    index_pairs = [(label_indices[gold], label_indices[predicted]) for gold, predicted in pairs]
    # The bootstrap resamples the nonzero entries of the confusion matrix, which is cheaper than resampling rows.
    entries, entry_counts = np.unique(index_pairs, axis=0, return_counts=True)

    def score_counts(counts: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
        support, predicted = (np.bincount(column, counts, len(labels)) for column in entries.T)
        correct = np.bincount(entries[:, 0], counts * (entries[:, 0] == entries[:, 1]), len(labels))
        f1 = 2 * correct / np.maximum(support + predicted, 1)
        precision, recall = correct / np.maximum(predicted, 1), correct / np.maximum(support, 1)
        return support.astype(int), precision, recall, f1, f1[support + predicted > 0].mean()

    *columns, macro_f1 = score_counts(entry_counts)
    resamples = np.random.default_rng(0).multinomial(len(pairs), entry_counts / len(pairs), BOOTSTRAP_RESAMPLE_COUNT)
    lower, upper = np.quantile([score_counts(counts)[-1] for counts in resamples], INTERVAL_QUANTILES).tolist()
    label_metrics = list(map(LabelMetrics, labels, *(column.tolist() for column in columns), strict=True))
    return label_metrics, float(macro_f1), (lower, upper)


def _compute_calibration_error(results: Sequence[ExampleResult]) -> float:
    scores, is_correct = np.array([(result.prediction.score, result.is_correct) for result in results]).T
    bin_indices = np.minimum(scores * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bin_indices, scores - is_correct)).sum() / len(scores))


def _score_out_of_scope(results: Sequence[ExampleResult], out_of_scope: Collection[str]) -> OutOfScopeMetrics:
    in_scope_scores = np.sort([row.prediction.score for row in results if row.example.label not in out_of_scope])
    predictions = [row.prediction for row in results if row.example.label in out_of_scope]
    scores = [prediction.score for prediction in predictions]
    # The AUROC is the probability that an in-scope row has the higher score, with a tie counted as half.
    ranks = (in_scope_scores.searchsorted(scores, "left") + in_scope_scores.searchsorted(scores, "right")) / 2
    abstention_rate = sum(prediction.abstain for prediction in predictions) / len(predictions)
    return OutOfScopeMetrics(len(predictions), abstention_rate, float(1 - ranks.mean() / len(in_scope_scores)))
