"""The prediction cascade: the linear branch first, then the network for the rows below the cascade threshold.

Only those rows are searched for fuzzy mentions, which the linear branch then judges for the ensemble stage.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.mentions import MentionBatch
from kbgate.model.calibration import NETWORK_LOGITS, BranchLogits, FloatArray
from kbgate.model.components import Model, Task, get_task_columns
from kbgate.model.fuzzy_mentions import get_fuzzy_mask
from kbgate.model.results import PredictionBatch
from kbgate.model.type_features import TypeSetEncoder

type RowSelector = slice | NDArray[np.bool_]
type FuzzyLinker = Callable[[NDArray[np.bool_]], MentionBatch]  # the texts of a mask, with their fuzzy mentions added


def run_cascade(
    model: Model,
    encoder: TypeSetEncoder,
    batch: MentionBatch,
    language_ids: NDArray[np.int64],
    tasks: Sequence[str],
    link_fuzzy: FuzzyLinker,
) -> dict[str, PredictionBatch]:
    """Predict ``tasks`` for ``batch``. ``language_ids`` holds each text's index in ``model.languages``."""
    rows_by_language = _group_by_language(model, language_ids)
    cascades = {name: _TaskCascade(model.tasks[name], batch, rows_by_language) for name in tasks}
    is_deferred = np.logical_or.reduce([cascade.predictions.used_network for cascade in cascades.values()])
    if model.neural and len(deferred := is_deferred.nonzero()[0]):
        fuzzy_batch = link_fuzzy(is_deferred) if model.uses_fuzzy else None
        texts = [batch.normalized.texts[row] for row in deferred.tolist()]
        type_vectors = encoder.compute_type_vectors(batch)[deferred]
        logits, truncated = model.neural.compute_logits(texts, type_vectors, language_ids[deferred])
        label_counts = [len(task.labels) for task in model.tasks.values()]
        for name, cascade in cascades.items():
            columns = get_task_columns(label_counts, list(model.tasks).index(name))
            if fuzzy_batch and get_fuzzy_mask(fuzzy_batch).any():
                cascade.replace_linear_logits(deferred, fuzzy_batch)
            cascade.run_ensemble_stage(deferred, logits[:, columns], truncated)
    return {name: cascade.predictions for name, cascade in cascades.items()}


def _group_by_language(model: Model, language_ids: NDArray[np.int64]) -> dict[str, RowSelector]:
    distinct_ids = np.bincount(language_ids).nonzero()[0]
    if len(distinct_ids) == 1:
        return {model.languages[distinct_ids[0]]: slice(None)}
    return {model.languages[language_id]: language_ids == language_id for language_id in distinct_ids}


class _TaskCascade:
    """One task's predictions. The constructor runs the linear stage, and marks deferred rows in ``used_network``."""

    def __init__(self, task: Task, batch: MentionBatch, rows_by_language: dict[str, RowSelector]) -> None:
        row_count = len(batch.normalized.texts)
        self._groups = [(task.calibrations[language], rows) for language, rows in rows_by_language.items()]
        self._linear = task.linear
        self._logits = task.linear.compute_logits(batch) if task.linear and row_count else {}
        self.predictions = predictions = PredictionBatch(
            labels=task.labels,
            probabilities=np.zeros((row_count, len(task.labels)), np.float32),
            thresholds=np.zeros(row_count, np.float32),
            used_network=np.zeros(row_count, bool),
            truncated=np.zeros(row_count, bool),
        )
        for calibration, rows in self._groups:
            predictions.thresholds[rows] = calibration.abstain_threshold
            if stage := calibration.linear_stage:
                predictions.probabilities[rows] = stage.compute_probabilities(self._select_logits(rows))
            predictions.used_network[rows] = calibration.get_deferred_mask(predictions.probabilities[rows])

    def replace_linear_logits(self, deferred: NDArray[np.int64], batch: MentionBatch) -> None:
        """Give the ensemble stage the linear logits of ``batch``, which has the texts of the ``deferred`` rows."""
        for key, logits in (self._linear.compute_logits(batch) if self._linear else {}).items():
            self._logits[key][deferred] = logits

    def run_ensemble_stage(self, deferred: NDArray[np.int64], logits: FloatArray, truncated: NDArray[np.bool_]) -> None:
        """Update this task's deferred rows, given the network's ``logits`` for the ``deferred`` rows of all tasks."""
        predictions = self.predictions
        predictions.truncated[deferred] = truncated & predictions.used_network[deferred]
        self._logits[NETWORK_LOGITS] = np.zeros_like(predictions.probabilities)
        self._logits[NETWORK_LOGITS][deferred] = logits
        for calibration, rows in self._groups:
            if stage := calibration.ensemble_stage:
                mask = np.zeros_like(predictions.used_network)
                mask[rows] = predictions.used_network[rows]
                predictions.probabilities[mask] = stage.compute_probabilities(self._select_logits(mask))

    def _select_logits(self, rows: RowSelector) -> BranchLogits:
        return {key: values[rows] for key, values in self._logits.items()}
