"""The odds that a hit is a misrecognized name and not a coincidence: its likelihood ratio times a prior.

The prior of a key is 1 / (the number of names of its type), so a large KB needs closer matches than a small one.
"""

import math
from typing import Any

import numpy as np

from kbgate.linking.fuzzy.spans import CHINESE, FloatArray, Hits

_MIN_LOG_NAME_COUNT = math.log(1_000)  # a short list does not make a coincidence a match
_SCAN_LOG_PRIOR = -2.2  # that a name starts at a given position
_MIN_SLOT_LOG_ODDS = -3.0  # the resolver has other evidence, such as a related name
# Long Chinese titles share phrases, such as 钢琴版, so evidence beyond that of a few characters is discounted.
_SCAN_DISCOUNT_START, _SLOT_DISCOUNT_START, _DISCOUNT_RATE = 26.0, 14.0, 0.6
# In a large KB, most everyday phrases are one character from some title, so an error costs more as the KB grows.
_COST_WEIGHT_PER_LOG_COUNT = 0.12
_HOMOPHONE_COST = 2.0  # exempt from that weight


class OddsModel:
    """The odds for one ``language`` with ``key_count`` keys, in a slot or anywhere in a text."""

    def __init__(self, language: int, key_count: int, *, is_slot: bool, is_minor: bool) -> None:
        self.is_minor = is_minor  # if so, text that may be in this language or another is in the other
        self._is_slot, self._is_chinese = is_slot, language == CHINESE
        self._log_key_count = max(math.log(key_count), _MIN_LOG_NAME_COUNT)
        self._cost_weight = 0 if is_slot else _COST_WEIGHT_PER_LOG_COUNT * (self._log_key_count - _MIN_LOG_NAME_COUNT)
        self.min_log_odds = _MIN_SLOT_LOG_ODDS if is_slot else 0

    def compute_log_odds(self, hits: Hits, log_type_sizes: FloatArray) -> FloatArray:
        """Return the log odds of ``hits``, given the size of each key's smallest type."""
        log_sizes = log_type_sizes.astype(np.float64).clip(_MIN_LOG_NAME_COUNT, self._log_key_count)
        log_odds = hits.log_ratios + self._compute_log_prior(log_sizes)
        log_odds -= self._cost_weight * (hits.costs - _HOMOPHONE_COST).clip(0)
        if self._is_chinese:
            discount_start = _SLOT_DISCOUNT_START if self._is_slot else _SCAN_DISCOUNT_START
            log_odds -= _DISCOUNT_RATE * (hits.log_ratios + hits.costs - discount_start).clip(0)
        return log_odds

    def compute_min_information(self, cost: float) -> float:
        """Return the least information that a span needs for a hit with ``cost`` to pass ``min_log_odds``."""
        return self.min_log_odds - self._compute_log_prior(_MIN_LOG_NAME_COUNT) + cost

    def _compute_log_prior(self, log_sizes: Any) -> Any:
        # Outside a slot the type is unknown, so the names of other types compete too.
        return -log_sizes if self._is_slot else _SCAN_LOG_PRIOR - (log_sizes + self._log_key_count) / 2
