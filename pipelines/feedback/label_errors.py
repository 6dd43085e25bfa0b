"""Finding the labels that an out-of-fold model disputes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kbgate.files.corpus import Example
from kbgate.linking.linker import Linker
from kbgate.pipelines.train_predictions import cross_validate_trainer
from kbgate.training.settings import Settings
from kbgate.training.trainer import Trainer, create_single_cell

# A label is disputed if its probability is below this ratio of chance, and another label has this many times as much.
MAX_CHANCE_RATIO = 1 / 3
MIN_ODDS = 10
_FOLD_COUNT, _LARGE_FOLD_COUNT, _LARGE_ROW_COUNT = 10, 3, 10_000


class LabelError(NamedTuple):
    """A row, the label that is likelier than its own, and the out-of-fold scores of both."""

    example: Example
    likely_label: str
    likely_score: float
    label_score: float


def find_label_errors(examples: Sequence[Example], linker: Linker) -> list[LabelError]:
    """Return the ``examples`` whose label the fast preset disputes, in descending order of the odds against it."""
    trainer = Trainer([create_single_cell(examples)], linker, Settings(preset="fast"))
    fold_count = _FOLD_COUNT if len(examples) <= _LARGE_ROW_COUNT else _LARGE_FOLD_COUNT
    predictions = cross_validate_trainer(trainer, examples, folds=fold_count, seeds=1).predictions
    rows, labels, probabilities = predictions.examples, predictions.labels, predictions.probabilities
    label_indices = {label: index for index, label in enumerate(labels)}
    label_scores = probabilities[np.arange(len(rows)), [label_indices[str(row.label)] for row in rows]]
    best_scores, best_indices = probabilities.max(1), probabilities.argmax(1)
    is_disputed = (label_scores < MAX_CHANCE_RATIO / len(labels)) & (best_scores > MIN_ODDS * label_scores)
    errors = [
        LabelError(rows[row], labels[best_indices[row]], float(best_scores[row]), float(label_scores[row]))
        for row in is_disputed.nonzero()[0]
    ]
    return sorted(errors, key=lambda error: error.label_score / error.likely_score)
