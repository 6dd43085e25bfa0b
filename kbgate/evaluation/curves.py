"""The confusion matrix and the accuracy-coverage curve."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kbgate.evaluation.metrics import ExampleResult

MAX_MATRIX_LABELS = 40


class ConfusionMatrix(NamedTuple):
    """Counts by (gold, predicted) label. ``labels`` holds up to ``MAX_MATRIX_LABELS``: those with the most errors."""

    labels: list[str]
    total_label_count: int
    counts: Counter[tuple[str, str]]
    gold_counts: Counter[str]


class CoveragePoint(NamedTuple):
    """The fraction of rows whose score is at least ``threshold``, and the accuracy on those rows."""

    threshold: float
    coverage: float
    accuracy: float


def compute_confusion_matrix(results: Sequence[ExampleResult]) -> ConfusionMatrix:
    """Count ``results`` by gold and predicted label."""
    counts = Counter((str(result.example.label), result.prediction.label) for result in results)
    error_counts: Counter[str] = Counter()
    for (gold, predicted), count in sorted(counts.items()):
        error_counts.update(dict.fromkeys((gold, predicted), count * (gold != predicted)))
    labels = sorted(label for label, _ in error_counts.most_common(MAX_MATRIX_LABELS))
    return ConfusionMatrix(labels, len(error_counts), counts, Counter(str(result.example.label) for result in results))


def compute_coverage_curve(results: Sequence[ExampleResult]) -> list[CoveragePoint]:
    """Return a point for each threshold from 0 to 0.99, in steps of 0.01, at which coverage is nonzero."""
    scores, is_correct = np.array([(result.prediction.score, result.is_correct) for result in results]).T
    return [
        CoveragePoint(percent / 100, float(is_covered.mean()), float(is_correct[is_covered].mean()))
        for percent in range(100)
        if (is_covered := scores >= percent / 100).any()
    ]
