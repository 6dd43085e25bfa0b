"""Cross-validation: its out-of-fold predictions, their metrics and their file."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kbgate.errors import KbgateError
from kbgate.evaluation.metrics import ExampleResult, compute_metrics
from kbgate.files.corpus import Example
from kbgate.files.writers import write_table
from kbgate.model.classifier import Classifier
from kbgate.model.results import SCORE_DECIMALS
from kbgate.progress import track_task
from kbgate.training.dataset import NO_FOLD, assign_folds
from kbgate.training.trainer import Trainer

_HEADER = "text", "label", "predicted", "score", "label_score", "fold", "path", "line"


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """For each row that was held out, in corpus order, the scores of the models that were trained without it."""

    examples: list[Example]
    labels: tuple[str, ...]
    probabilities: NDArray[np.float32]  # [example, label], the mean over seeds; the rest of 1 is "out of scope"
    folds: NDArray[np.int64]

    def write(self, path: Path) -> None:
        """Write one row for each example to ``path``, in the format of its suffix."""
        indices, rows = {label: index for index, label in enumerate(self.labels)}, []
        for example, scores, fold in zip(self.examples, self.probabilities, self.folds.tolist(), strict=True):
            index = indices.get(str(example.label))
            label_score = max(1 - scores.sum(), 0) if index is None else scores[index]
            rounded = (round(float(score), SCORE_DECIMALS) for score in (scores.max(), label_score))
            predicted = self.labels[scores.argmax()]
            rows.append((example.text, example.label, predicted, *rounded, fold, example.path, example.line))
        write_table(path, _HEADER, rows)


@dataclass(frozen=True)
class CrossValidationReport:
    """The out-of-fold metrics for each seed, and the labels with too few texts to hold out."""

    fold_count: int
    accuracies: list[float]
    macro_f1s: list[float]
    unscored_labels: list[str]
    predictions: OutOfFoldPredictions = field(repr=False, compare=False)

    @property
    def accuracy(self) -> float:
        """The mean over the seeds."""
        return statistics.mean(self.accuracies)


def cross_validate_trainer(
    trainer: Trainer, examples: Sequence[Example], *, folds: int, seeds: int
) -> CrossValidationReport:
    """Fit ``trainer``, whose rows are ``examples``, without each of ``folds`` in turn, for each of ``seeds`` seeds."""
    settings = trainer.settings
    row_folds = assign_folds(trainer.dataset, folds, settings.seed)
    scored = {example.label for example in compress(examples, row_folds != NO_FOLD)}
    unscored = sorted({str(example.label) for example in examples if example.label not in scored})
    if not scored.difference(settings.out_of_scope):
        raise KbgateError("Every label has a single text, so none can be held out. Add rows, or use kbgate train.")
    is_scored, nonempty_folds = row_folds != NO_FOLD, sorted(set(row_folds.tolist()) - {NO_FOLD})
    [labels] = trainer.grid.labels.values()
    metrics, probabilities = [], np.zeros((len(examples), len(labels)), np.float32)
    with track_task("Cross-validating", seeds * len(nonempty_folds)) as advance:
        for seed in range(settings.seed, settings.seed + seeds):
            results: list[ExampleResult] = []
            for fold in nonempty_folds:
                model = trainer.fit(subset=row_folds != fold, seed=seed, with_slots=False).model
                fold_examples = list(compress(examples, row_folds == fold))
                fold_results, fold_probabilities = _predict_fold(Classifier(model, trainer.linker), fold_examples)
                results += fold_results
                probabilities[row_folds == fold] += fold_probabilities / seeds
                advance(1)
            metrics.append(compute_metrics(results, settings.out_of_scope))
    predictions = OutOfFoldPredictions(
        list(compress(examples, is_scored)), labels, probabilities[is_scored], row_folds[is_scored]
    )
    accuracies, macro_f1s = [run.accuracy for run in metrics], [run.macro_f1 for run in metrics]
    return CrossValidationReport(len(nonempty_folds), accuracies, macro_f1s, unscored, predictions)


def _predict_fold(classifier: Classifier, examples: list[Example]) -> tuple[list[ExampleResult], NDArray[np.float32]]:
    predictions, has_mention, probabilities = [], [], []
    for batch in classifier.link_batches(example.text for example in examples):
        [output] = classifier.predict_batch(batch).values()
        predictions += output.to_predictions()
        has_mention += (np.bincount(batch.rows, minlength=len(batch.normalized.texts)) > 0).tolist()
        probabilities.append(output.probabilities)
    return list(map(ExampleResult, examples, predictions, has_mention, strict=True)), np.concatenate(probabilities)
