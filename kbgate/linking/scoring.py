"""Mention scores: a prior, from the name alone, that a match refers to the entity.

score = length term x rarity term x ambiguity term, each in (0, 1]. The first two are the name's *weight*, which the
index stores. The ambiguity term depends on the redirects, so it is applied at link time.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SCORE_SCALE = 1000  # scores have three decimals
_LENGTH_MIDPOINT_BYTES = 4  # where the length term is 0.5
_RARITY_MIDPOINT_ZIPF = 42  # where the rarity term is 0.5, in tenths; a count of about 1,000 in jieba's dictionary
_AMBIGUITY_EXPONENT = -0.25
_MIN_WEIGHT = 0.01
_SCALE_ARRAY = np.array(SCORE_SCALE, np.float32)  # NumPy would convert a Python number in every call


def compute_weights(keys: Sequence[str], zipf_frequencies: Sequence[int]) -> NDArray[np.float32]:
    """Return the weight of each of ``keys``, given ``zipf_frequencies`` in tenths."""
    # UTF-8 length approximates information content: three bytes for a Chinese character, one for a Latin letter.
    byte_lengths = np.fromiter(map(len, map(str.encode, keys)), np.float64, len(keys))
    length_term = 1 - 0.5 ** (byte_lengths / _LENGTH_MIDPOINT_BYTES)
    rarity_term = 1 / (1 + 10 ** ((np.array(zipf_frequencies) - _RARITY_MIDPOINT_ZIPF) / 10))
    return np.maximum(length_term * rarity_term, _MIN_WEIGHT).astype(np.float32)


def compute_ambiguity_term(n_domains: int) -> float:
    """Return the discount factor for a name that maps to ``n_domains`` domains."""
    return float(max(n_domains, 1) ** _AMBIGUITY_EXPONENT)


def compute_scores(weights: NDArray[np.float32], ambiguity_terms: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the product of ``weights`` and ``ambiguity_terms``, rounded up to three decimals."""
    return np.ceil(weights * ambiguity_terms * _SCALE_ARRAY) / _SCALE_ARRAY
