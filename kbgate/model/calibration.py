"""Calibration: branch logits to probabilities, and the thresholds for skipping the network and for abstaining."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]
type BranchLogits = Mapping[str, FloatArray]

# The keys of BranchLogits. A saved model stores the first three, so their values are part of its format.
LINEAR_LOGITS = "linear"  # [row, label]
KNOWLEDGE_LOGITS = "knowledge"  # [row, label] the mentions' contribution to the linear logits
NETWORK_LOGITS = "network"  # [row, label]
OOD_SCORE = "noise"  # [row] out-of-distribution (OOD) score
_MAX_OOD_LOG_ODDS = 30  # prevents float32 overflow


@dataclass(frozen=True)
class LogitCombiner:
    """A softmax over a weighted sum of branch logits, multiplied by the probability that the text is not OOD."""

    weights: dict[str, float]
    ood_coefficients: tuple[float, float, float] | None = None  # of the OOD log odds: OOD score, top logit, intercept

    def combine_logits(self, branch_logits: BranchLogits) -> FloatArray:
        """Return the weighted sum of ``branch_logits``."""
        (first_key, weight), *other_weights = self.weights.items()
        logits = branch_logits[first_key] * np.float32(weight)
        for key, weight in other_weights:
            logits += branch_logits[key] * np.float32(weight)
        return logits

    def compute_probabilities(self, branch_logits: BranchLogits) -> FloatArray:
        """Return ``[row, label]`` probabilities. A row sums to 1 minus its OOD probability."""
        logits = self.combine_logits(branch_logits)
        top_logits = get_row_maxima(logits)
        logits -= top_logits[:, None]
        np.exp(logits, out=logits)
        denominators = np.einsum("ij->i", logits)
        if self.ood_coefficients:
            score_weight, logit_weight, intercept = self.ood_coefficients
            ood_log_odds = score_weight * branch_logits[OOD_SCORE] + logit_weight * top_logits + intercept
            denominators *= 1 + np.exp(np.minimum(ood_log_odds, _MAX_OOD_LOG_ODDS))
        logits /= denominators[:, None]
        return logits


@dataclass(frozen=True)
class Calibration:
    """The cascade stages and thresholds of one task in one language, fitted on held-out rows."""

    linear_stage: LogitCombiner | None  # the linear branch alone
    ensemble_stage: LogitCombiner | None  # all branches, including the network
    cascade_threshold: float  # rows with a lower linear-stage score are deferred to the network
    abstain_threshold: float  # rows with a lower final score abstain

    def get_deferred_mask(self, linear_probabilities: FloatArray) -> NDArray[np.bool_]:
        """Mark the rows of ``linear_probabilities`` that are deferred to the network."""
        if self.ensemble_stage is None:
            return np.zeros(len(linear_probabilities), bool)
        return get_row_maxima(linear_probabilities) < self.cascade_threshold


def get_row_maxima(values: FloatArray) -> FloatArray:
    """Return ``values.max(1)``. For short rows, ``argmax`` and indexing are much faster."""
    return values[np.arange(len(values)), values.argmax(1)]
