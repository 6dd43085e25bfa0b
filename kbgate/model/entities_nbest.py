"""Choosing one of a speech recognizer's n-best hypotheses, from their ranks, labels and resolved entities."""

import math
from collections import defaultdict
from collections.abc import Sequence, Sized
from typing import SupportsFloat

from kbgate.errors import KbgateError
from kbgate.model.results import AnyPrediction

MAX_HYPOTHESES = 50
_RANK_DECAY = 0.7  # the prior of a hypothesis relative to the previous one, without confidences
# A misrecognition rarely spells a KB name by accident, and the less so the longer the name is.
_LOG_ODDS_PER_BYTE = 0.25  # of a name's UTF-8 length
_MAX_NAME_BYTES = 12
_MATCH_WEIGHTS = {"exact": 1.0, "variant": 1.0, "phonetic": 0.6, "typo": 0.6}


def validate_hypotheses(hypotheses: Sequence[str], confidences: Sequence[float] | None) -> None:
    """Reject an invalid n-best list."""
    if isinstance(hypotheses, str):
        raise KbgateError("hypotheses must be a list of strings, got one string. For one text, call parse.")
    for name, values in (("hypotheses", hypotheses), ("confidences", () if confidences is None else confidences)):
        if not isinstance(values, Sized):
            raise KbgateError(f"{name} must be a list, got {type(values).__name__}.")
    if not 1 <= len(hypotheses) <= MAX_HYPOTHESES:
        raise KbgateError(f"An n-best list must have 1 to {MAX_HYPOTHESES} hypotheses, got {len(hypotheses):,}.")
    if confidences is None:
        return
    if len(confidences) != len(hypotheses):
        raise KbgateError(f"confidences must have {len(hypotheses)} items, like hypotheses, got {len(confidences)}.")
    for confidence in confidences:
        if not (isinstance(confidence, SupportsFloat) and math.isfinite(confidence)):
            raise KbgateError(f"confidences must be finite numbers, got {confidence!r}. Pass all or none.")
        if confidence < 0:
            raise KbgateError(f"confidences must be non-negative, got {confidence}. Convert log scores with exp.")


def choose_hypothesis(columns: Sequence[Sequence[AnyPrediction]], confidences: Sequence[float] | None) -> int:
    """Return the index of the best hypothesis. ``columns`` has each task's parsed predictions for all hypotheses."""
    count = len(columns[0])
    priors = [_RANK_DECAY**rank for rank in range(count)]
    if confidences is not None and any(confidences):
        priors = [confidence / max(confidences) for confidence in confidences]
    totals = [0.0] * count
    for predictions in columns:
        weights = [
            prior * _compute_entity_odds(prediction) for prior, prediction in zip(priors, predictions, strict=True)
        ]
        # Hypotheses that agree on a label support each other, so that one outlier does not change the route.
        label_weights = defaultdict[str, float](float)
        for prediction, weight in zip(predictions, weights, strict=True):
            label_weights[prediction.label] += weight * prediction.score
        for index, prediction in enumerate(predictions):
            totals[index] += weights[index] * label_weights[prediction.label]
    return totals.index(max(totals))


def _compute_entity_odds(prediction: AnyPrediction) -> float:
    """Return the factor by which the resolved entities of ``prediction`` raise the odds of its hypothesis."""
    byte_count = 0.0
    for entity in prediction.entities or ():
        # Whether the name is right matters here, and not which of its records is.
        score = entity.score + sum(candidate.score for candidate in entity.candidates)
        length = min(len(entity.text.encode(errors="replace")), _MAX_NAME_BYTES)
        byte_count += _MATCH_WEIGHTS.get(entity.match or "", 0) * score * length
    return math.exp(_LOG_ODDS_PER_BYTE * min(byte_count, 4 * _MAX_NAME_BYTES))
