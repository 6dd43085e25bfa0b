"""The linear branch: an n-gram model with an optional mention gate. The fast preset uses only this branch."""

from dataclasses import dataclass

import numpy as np

from kbgate.linking.mentions import MentionBatch
from kbgate.model.calibration import KNOWLEDGE_LOGITS, LINEAR_LOGITS, OOD_SCORE, FloatArray
from kbgate.model.gate_features import MentionFeaturizer
from kbgate.model.mention_gate import GateWeights, apply_gate
from kbgate.model.ngrams import NgramModel
from kbgate.text.normalization import NormalizedTexts

_REPETITION_EXPONENT = 4  # how quickly the logits of a repetitive text approach their mean
_MAX_ORDINARY_REPETITION = 0.5  # as in 谢谢 or 打给妈妈


@dataclass(frozen=True)
class MentionGate:
    """A fitted gate and the featurizer that produces its inputs."""

    featurizer: MentionFeaturizer
    weights: GateWeights
    judges_fuzzy: bool = False  # it was also trained on phonetic and typo mentions


@dataclass(frozen=True)
class LinearBranch:
    """A linear model over sparse features, in which each mention's features are scaled by its gate."""

    ngram_model: NgramModel
    gate: MentionGate | None

    @property
    def judges_fuzzy(self) -> bool:
        """Whether the rows that reach the network are also searched for fuzzy mentions."""
        return self.gate is not None and self.gate.judges_fuzzy

    def compute_logits(self, batch: MentionBatch) -> dict[str, FloatArray]:
        """Return the linear logits and OOD scores of ``batch`` and, with a gate, its knowledge logits."""
        ngrams = self.ngram_model.table.transform(batch.normalized)
        if self.gate is None:
            logits = {LINEAR_LOGITS: self.ngram_model.compute_logits(ngrams)}
        else:
            inputs = self.gate.featurizer.extract_features(batch, self.ngram_model, ngrams)
            outputs = apply_gate(self.gate.weights, inputs)
            logits = {LINEAR_LOGITS: outputs.logits, KNOWLEDGE_LOGITS: outputs.knowledge_logits}
        ood_scores = ngrams.compute_ood_scores()
        if ngrams.texts.options.version > 1 and (repetition := compute_repetition_scores(batch.normalized)).any():
            ood_scores += repetition
            for values in logits.values():
                values -= (1 - (1 - repetition[:, None]) ** _REPETITION_EXPONENT) * (
                    values - values.mean(1, keepdims=True)
                )
        return logits | {OOD_SCORE: ood_scores}


def compute_repetition_scores(texts: NormalizedTexts) -> FloatArray:
    """Return a score in [0, 1) for each text, which is positive if most letters repeat one of the two before them.

    Repeating a known n-gram inflates its logits without raising the IDF, so such noise would otherwise look typical.
    """
    code_points = texts.code_points
    is_repeat = np.zeros(len(code_points), np.bool_)
    is_repeat[1:] = code_points[1:] == code_points[:-1]
    is_repeat[2:] |= (code_points[2:] == code_points[:-2]) & (code_points[1:-1] != 0)
    is_repeat &= code_points > ord("@")  # not digits, as in a phone number, nor spaces or most punctuation
    ratios = np.add.reduceat(is_repeat[:-1], texts.bounds[:-1], dtype=np.float32) / np.diff(texts.bounds)
    return (np.maximum(ratios - _MAX_ORDINARY_REPETITION, 0) / (1 - _MAX_ORDINARY_REPETITION)).astype(np.float32)
