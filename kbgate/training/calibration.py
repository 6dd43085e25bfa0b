"""Calibration on validation rows: the logit combiners, the cascade threshold and the abstention threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax

from kbgate.model.calibration import (
    KNOWLEDGE_LOGITS,
    LINEAR_LOGITS,
    NETWORK_LOGITS,
    OOD_SCORE,
    BranchLogits,
    Calibration,
    FloatArray,
    LogitCombiner,
    get_row_maxima,
)
from kbgate.training.dataset import NO_LABEL, IntArray, Mask
from kbgate.training.hyperparameters import AUGMENTATION, CALIBRATION
from kbgate.training.settings import BaseSettings

UNREACHABLE_SCORE = 2.0  # as the cascade threshold, it defers every row to the network


@dataclass(frozen=True)
class CalibrationSet:
    """The branch logits of ``real_count`` validation rows, followed by those of synthetic rows."""

    logits: BranchLogits
    labels: IntArray
    weights: FloatArray
    real_count: int
    fuzzy_logits: BranchLogits = field(default_factory=dict)  # replace some of logits in the ensemble stage

    def with_fuzzy_logits(self) -> CalibrationSet:
        """Return the set that the ensemble stage sees."""
        return replace(self, logits={**self.logits, **self.fuzzy_logits})


@dataclass(frozen=True)
class HeldOutScores:
    """The metrics of the calibrated model on the in-scope validation rows."""

    row_count: int
    accuracy: float
    threshold: float
    coverage: float
    precision: float
    deferred_ratio: float  # of rows that reach the network


def pool_real_rows(sets: Sequence[CalibrationSet], names: Sequence[str]) -> CalibrationSet:
    """Concatenate the real rows of ``sets``, with only the logits whose key is in ``names``."""
    is_real = np.concatenate([np.arange(len(part.labels)) < part.real_count for part in sets])
    names = [name for name in names if name in sets[0].logits]
    logits = {name: np.concatenate([part.logits[name] for part in sets])[is_real] for name in names}
    labels, weights = np.concatenate([part.labels for part in sets]), np.concatenate([part.weights for part in sets])
    return CalibrationSet(logits, labels[is_real], weights[is_real], int(is_real.sum()))


def fit_calibration(data: CalibrationSet, settings: BaseSettings) -> tuple[Calibration, HeldOutScores | None]:
    """Fit the combiners on all of ``data``, then both thresholds on its real rows."""
    linear_stage, ensemble_stage = _fit_stages(data)
    real = pool_real_rows([data], list(data.logits))
    inputs = (linear_stage, real), (ensemble_stage, pool_real_rows([data.with_fuzzy_logits()], list(data.logits)))
    stages = [stage.compute_probabilities(rows.logits) for stage, rows in inputs if stage]
    cascade_threshold = UNREACHABLE_SCORE
    if linear_stage and ensemble_stage and settings.skip_easy_rows:
        cascade_threshold = _choose_cascade_threshold(*stages, has_knowledge=KNOWLEDGE_LOGITS in real.logits)
    deferred = Calibration(linear_stage, ensemble_stage, cascade_threshold, 0).get_deferred_mask(stages[0])
    probabilities = np.where(deferred[:, None], stages[-1], stages[0])
    scores, correct = get_row_maxima(probabilities), probabilities.argmax(1) == real.labels
    # A score that is closer to uniform than to 1 abstains at any precision.
    minimum = (1 + 1 / probabilities.shape[1]) / 2
    threshold = choose_abstain_threshold(scores, correct, real.weights, settings.target_precision, minimum)
    calibration = Calibration(linear_stage, ensemble_stage, cascade_threshold, threshold)
    in_scope, accepted = real.labels != NO_LABEL, scores >= threshold
    if not in_scope.any():
        return calibration, None
    return calibration, HeldOutScores(
        row_count=int(in_scope.sum()),
        accuracy=float(correct[in_scope].mean()),
        threshold=threshold,
        coverage=float(accepted[in_scope].mean()),
        precision=float(np.average(correct[accepted], weights=real.weights[accepted])) if accepted.any() else 0.0,
        deferred_ratio=float(deferred[in_scope].mean()),
    )


def choose_abstain_threshold(
    scores: FloatArray, correct: Mask, weights: FloatArray, target: float, minimum: float
) -> float:
    """Return the lowest threshold, from ``minimum`` up, at which the accepted rows reach the ``target`` precision."""
    minimum = min(minimum, target)
    order = np.argsort(-scores, kind="stable")[: (scores >= minimum).sum()]
    ranked = scores[order]
    reaches_target = ((correct[order] - target) * weights[order]).cumsum() >= -1e-9
    if not len(order) or reaches_target[-1]:
        return minimum
    cutoffs = (reaches_target[:-1] & (ranked[:-1] > ranked[1:])).nonzero()[0]  # a threshold cannot separate ties
    if not len(cutoffs):
        return target  # too few rows to estimate precision, so assume that the scores are calibrated
    return (float(ranked[cutoffs[-1]]) + float(ranked[cutoffs[-1] + 1])) / 2


def _fit_stages(data: CalibrationSet) -> tuple[LogitCombiner | None, LogitCombiner | None]:
    # SVM margins are too small to be logits. The gate has already rescaled its output.
    scale = 1.0 if KNOWLEDGE_LOGITS in data.logits else CALIBRATION.svm_logit_scale
    linear_stage = _fit_combiner(data, {LINEAR_LOGITS: scale}) if LINEAR_LOGITS in data.logits else None
    if NETWORK_LOGITS not in data.logits:
        return linear_stage, None
    means: Sequence[float] = CALIBRATION.text_prior_means[0], CALIBRATION.text_prior_means[1] * scale
    if KNOWLEDGE_LOGITS in data.logits:  # the network cannot recognize new entities, so mentions get their own weight
        means = CALIBRATION.knowledge_prior_means
    priors = zip((NETWORK_LOGITS, LINEAR_LOGITS, KNOWLEDGE_LOGITS), means, strict=False)
    is_substituted = (np.arange(len(data.labels)) >= data.real_count) & (data.labels != NO_LABEL)
    weights = np.where(is_substituted, CALIBRATION.substitution_weight * data.weights, data.weights)
    data = replace(data.with_fuzzy_logits(), weights=weights)
    return linear_stage, _fit_combiner(data, {name: mean for name, mean in priors if name in data.logits})


def _fit_combiner(data: CalibrationSet, prior_means: dict[str, float]) -> LogitCombiner:
    """Fit a weight for each key of ``prior_means``, under a log-normal prior that dominates when rows are few."""
    in_scope = data.labels != NO_LABEL
    logits = np.stack([data.logits[name][in_scope] for name in prior_means], axis=-1).astype(float)
    targets, means = (np.arange(len(logits)), data.labels[in_scope]), np.array(list(prior_means.values()))
    ratio_strength = CALIBRATION.weight_ratio_regularization if KNOWLEDGE_LOGITS in prior_means else 0

    def compute_loss(log_ratios: NDArray[np.float64]) -> float:
        log_likelihood = log_softmax(logits @ (means * np.exp(log_ratios)), axis=1)[targets] @ data.weights[in_scope]
        penalty = CALIBRATION.weight_regularization * log_ratios @ log_ratios
        return float(penalty + ratio_strength * np.square(log_ratios - log_ratios.mean()).sum() - log_likelihood)

    log_ratios = minimize(compute_loss, np.zeros(len(means)), method="L-BFGS-B").x if len(logits) else 0
    combiner = LogitCombiner(dict(zip(prior_means, (means * np.exp(log_ratios)).tolist(), strict=True)))
    return LogitCombiner(combiner.weights, _fit_ood_model(data, combiner)) if OOD_SCORE in data.logits else combiner


def _fit_ood_model(data: CalibrationSet, combiner: LogitCombiner) -> tuple[float, float, float]:
    """Fit a logistic regression of "out of scope" on the out-of-distribution score and the top logit."""
    signs, top_logits = np.where(data.labels == NO_LABEL, 1, -1), get_row_maxima(combiner.combine_logits(data.logits))
    features = np.column_stack([data.logits[OOD_SCORE], top_logits]).astype(float)
    means, prior_means = features.mean(0), (0, 0, math.log(AUGMENTATION.calibration_noise_ratio))

    def compute_loss(point: NDArray[np.float64]) -> float:
        log_likelihood = log_expit(signs * ((features - means) @ point[:2] + point[2])) @ data.weights
        return float(np.square((point - prior_means) / CALIBRATION.ood_prior_stds).sum() / 2 - log_likelihood)

    # The out-of-scope probability must not decrease with the first feature, nor increase with the second.
    point = minimize(compute_loss, np.zeros(3), method="L-BFGS-B", bounds=[(0, None), (None, 0), (None, None)]).x
    return float(point[0]), float(point[1]), float(point[2] - means @ point[:2])


def _choose_cascade_threshold(linear: FloatArray, ensemble: FloatArray, *, has_knowledge: bool) -> float:
    """Return the ``linear`` score above which the ``ensemble`` probabilities change almost no label."""
    changed_scores = np.sort(get_row_maxima(linear)[linear.argmax(1) != ensemble.argmax(1)])[::-1]
    allowed = round(CALIBRATION.max_cascade_disagreement * len(linear))
    observed = float(changed_scores[allowed]) + CALIBRATION.cascade_margin if allowed < len(changed_scores) else 0
    floors = [CALIBRATION.small_split_threshold] + [CALIBRATION.text_only_threshold] * (not has_knowledge)
    minimum, maximum = CALIBRATION.cascade_threshold_bounds
    return min(maximum, max(observed, minimum, *(floor for row_count, floor in floors if len(linear) < row_count)))
