"""Phonetic and typo mentions as further inputs of the mention gate, beside the exact mentions that they overlap."""

import copy
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbgate.linking.linker import Linker
from kbgate.linking.mentions import MATCH_KINDS, MentionBatch, filter_mentions
from kbgate.text.code_points import expand_ranges

_FIRST_FUZZY_MATCH_ID = MATCH_KINDS.index("phonetic")


def get_fuzzy_mask(batch: MentionBatch) -> NDArray[np.bool_]:
    """Mark the phonetic and typo mentions of ``batch``."""
    return batch.match_ids >= _FIRST_FUZZY_MATCH_ID


def add_fuzzy_mentions(batch: MentionBatch, linker: Linker) -> MentionBatch:
    """Return ``batch``, which ``linker`` linked, with the fuzzy mentions of its texts.

    The linker would drop the exact mentions that a fuzzy one overlaps. Here they stay, for the gate to judge both.
    """
    if linker.providers:  # their mentions are already in the batch
        linker.load_fuzzy_index()  # before the copy, so that the original keeps it
        linker = copy.copy(linker)
        linker.providers = ()
    fuzzy = linker.link_batch(batch.normalized.texts, fuzzy=True)
    fuzzy = filter_mentions(fuzzy, get_fuzzy_mask(fuzzy))
    batch = filter_mentions(batch, ~get_fuzzy_mask(batch))
    order = np.concatenate([batch.normalized_starts, fuzzy.normalized_starts]).argsort(kind="stable")
    names = [field.name for field in fields(batch) if isinstance(getattr(batch, field.name), np.ndarray)]
    columns: dict[str, Any] = {name: np.append(getattr(batch, name), getattr(fuzzy, name))[order] for name in names}
    return replace(batch, **columns)


def compute_rival_scores(batch: MentionBatch) -> NDArray[np.float32]:
    """Return the best score of the fuzzy mentions that overlap each exact one, and the reverse. 0 means none."""
    is_fuzzy = get_fuzzy_mask(batch).astype(np.int64)
    if not is_fuzzy.any():
        return np.zeros(len(is_fuzzy), np.float32)
    lengths = batch.normalized_ends - batch.normalized_starts
    positions, kinds = expand_ranges(batch.normalized_starts, lengths), is_fuzzy.repeat(lengths)
    scores = np.zeros((2, len(batch.normalized.code_points)), np.float32)
    np.maximum.at(scores, (kinds, positions), batch.scores.repeat(lengths))
    return np.maximum.reduceat(scores[1 - kinds, positions], lengths.cumsum() - lengths)
