"""Hashed character and word n-grams of normalized text, weighted by IDF. Only hashes are stored, never text."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kbgate.linking.mentions import MentionBatch
from kbgate.model.calibration import FloatArray
from kbgate.text.normalization import IndexArray, NormalizationOptions, NormalizedTexts, normalize_batch

ABSENT, UNSEEN, N_RESERVED = 0, 1, 2  # reserved columns: no n-gram at this position, and an out-of-vocabulary n-gram
UNIGRAM, BIGRAM = 0, 1  # indices on the order axis
MAX_COLUMNS = 200_000
SLOTS_PER_COLUMN = 32  # about one unseen n-gram in this many collides with a known one

_KEPT_MARKS = "?!.,。"  # clause punctuation distinguishes questions from statements
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)
_WORD_MULTIPLIER = np.uint32(0x85EBCA6B)
_FIRST_CJK_CODE_POINT = 0x2E80  # CJK scripts have no spaces between words, so they get no word n-grams
_IS_WORD_CHARACTER = np.array([chr(code_point).isalnum() for code_point in range(_FIRST_CJK_CODE_POINT)] + [False])


@dataclass(frozen=True)
class NgramConfig:
    """The n-grams at each position: 1 to ``max_order`` characters and, with ``use_words``, one and two words."""

    max_order: int
    use_words: bool
    normalization: NormalizationOptions  # the model's own options, which a linker's need not equal

    def prepare_texts(self, normalized: NormalizedTexts) -> NormalizedTexts:
        """Return the form of ``normalized`` that is hashed. From version 2, that is the spelling of match keys."""
        options, expected = normalized.options, self.normalization
        if options != expected and replace(options, min_length=expected.min_length) != expected:
            normalized = normalize_batch(normalized.texts, expected)
        return normalized.to_key_text(_KEPT_MARKS)

    def compute_hashes(self, code_points: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Hash every n-gram of ``code_points``, as ``[position, order]``. One that crosses into the next text is 0."""
        size = len(code_points) - 1
        hashes = np.zeros((size, self.max_order + 2 * self.use_words), np.uint32)
        rolling = (code_points[:size] + np.uint32(1)) * _HASH_MULTIPLIER
        hashes[:, UNIGRAM] = rolling
        for offset in range(1, min(self.max_order, size + 1)):
            rolling = rolling[: size + 1 - offset]
            extended = (rolling ^ (rolling >> 15) ^ code_points[offset:]) * _HASH_MULTIPLIER
            rolling = extended if offset == 1 else extended * ((code_points[offset - 1 : -1] != 0) & (rolling != 0))
            hashes[: len(rolling), offset] = rolling
        if self.use_words:
            _hash_words(code_points, hashes[:, -2], hashes[:, -1])
        return hashes


class NgramFeatures:
    """The ``columns`` and ``idf_weights``, as ``[position, order]``, of the spans of ``texts`` between ``bounds``."""

    def __init__(
        self, texts: NormalizedTexts, columns: NDArray[np.int32], idf_weights: FloatArray, bounds: IndexArray
    ) -> None:
        self.texts, self.columns, self.idf_weights, self.bounds = texts, columns, idf_weights, bounds
        self._offsets = (bounds * columns.shape[1]).astype(np.int32)
        self.norms = np.sqrt(np.add.reduceat(np.square(idf_weights).ravel(), self._offsets[:-1]))

    def to_sparse_matrix(self, n_columns: int) -> csr_array:
        """Return the ``[span, n_columns]`` matrix of IDF weights, not yet divided by ``norms``."""
        arrays = self.idf_weights.ravel(), self.columns.ravel(), self._offsets
        return csr_array(arrays, shape=(len(self.norms), n_columns))

    def locate_mentions(self, batch: MentionBatch) -> tuple[IndexArray, IndexArray]:
        """Return the positions of the mentions of ``batch`` in these features. No span is empty."""
        if batch.normalized is self.texts:
            return batch.normalized_starts, batch.normalized_ends
        starts, ends = self.texts.to_normalized_spans(batch.rows, batch.starts, batch.ends)
        return np.minimum(starts, ends - 1), ends  # a name that is only punctuation gets the preceding position

    def select_spans(self, starts: IndexArray, ends: IndexArray) -> NgramFeatures:
        """Return the n-grams that start inside each span ``[starts[i], ends[i])``."""
        lengths = ends - starts
        bounds = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=bounds[1:])
        positions = np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(lengths)
        return NgramFeatures(self.texts, self.columns.take(positions, 0), self.idf_weights.take(positions, 0), bounds)

    def compute_ood_scores(self) -> FloatArray:
        """Return each text's out-of-distribution score: the RMS of its IDF weights, or the maximum, 1, if empty."""
        sizes = (self._offsets[1:] - self._offsets[:-1]).astype(np.float32)
        return np.where(sizes > self.columns.shape[1], self.norms / np.sqrt(sizes), np.float32(1))


@dataclass(frozen=True)
class NgramTable:
    """The n-gram vocabulary: each n-gram's slot (the top ``bits`` of its hash), and its IDF scaled to at most 1."""

    config: NgramConfig
    bits: int
    slots: NDArray[np.uint32]
    idf_weights: FloatArray  # one per column, including the reserved columns

    @classmethod
    def fit(cls, config: NgramConfig, normalized: NormalizedTexts) -> Self:
        """Keep the ``MAX_COLUMNS`` n-grams of ``normalized`` that have the highest document frequency."""
        normalized = config.prepare_texts(normalized)
        hashes = config.compute_hashes(normalized.code_points)
        bits = int(np.ceil(np.log2(SLOTS_PER_COLUMN * min(len(np.unique(hashes)), MAX_COLUMNS))))
        rows = np.arange(len(normalized.texts)).repeat(np.diff(normalized.bounds))
        row_slots = np.unique(rows[:, None] << bits | hashes >> (32 - bits))
        slots, counts = np.unique(row_slots & ((1 << bits) - 1), return_counts=True)
        selected = np.argsort(-counts, kind="stable")[:MAX_COLUMNS]
        selected = selected[slots[selected] != 0]
        idf = np.log((len(normalized.texts) + 1) / (np.r_[0, counts[selected]] + 1)) + 1
        return cls(config, bits, slots[selected].astype(np.uint32), np.r_[0, idf / idf[0]].astype(np.float32))

    def transform(self, normalized: NormalizedTexts) -> NgramFeatures:
        """Look up the n-grams of each text in ``normalized``."""
        normalized = self.config.prepare_texts(normalized)
        columns = self._column_by_slot.take(self.config.compute_hashes(normalized.code_points) >> (32 - self.bits))
        return NgramFeatures(normalized, columns, self.idf_weights.take(columns), normalized.bounds)

    @cached_property
    def _column_by_slot(self) -> NDArray[np.int32]:
        columns = np.full(1 << self.bits, UNSEEN, np.int32)
        columns[0] = ABSENT
        columns[self.slots] = np.arange(N_RESERVED, len(self.idf_weights))
        return columns


def _hash_words(code_points: NDArray[np.uint32], unigrams: NDArray[np.uint32], bigrams: NDArray[np.uint32]) -> None:
    """Write the hashes of word ``unigrams`` and ``bigrams`` at the position of their first character."""
    in_word = _IS_WORD_CHARACTER.take(code_points, mode="clip")
    boundaries = (in_word[1:] != in_word[:-1]).nonzero()[0] + 1
    if not len(boundaries):
        return
    starts, lengths = boundaries[::2], boundaries[1::2] - boundaries[::2]
    word_offsets = lengths.cumsum() - lengths
    positions_in_word = (np.arange(lengths.sum()) - word_offsets.repeat(lengths)).astype(np.uint32)
    mixed = (code_points[in_word] + (positions_in_word << 16)) * _WORD_MULTIPLIER
    hashes = np.add.reduceat((mixed ^ (mixed >> 13)) * _HASH_MULTIPLIER, word_offsets, dtype=np.uint32)
    unigrams[starts] = hashes
    rows = (code_points == 0).cumsum()[starts]
    bigrams[starts[:-1]] = ((hashes[:-1] * _WORD_MULTIPLIER) ^ hashes[1:]) * _HASH_MULTIPLIER * (rows[:-1] == rows[1:])


@dataclass(frozen=True)
class NgramModel:
    """A linear classifier over L2-normalized n-gram features."""

    table: NgramTable
    weights: FloatArray  # [column, label]
    bias: FloatArray

    def sum_weights(self, ngrams: NgramFeatures) -> FloatArray:
        """Return the ``[span, label]`` product of ``ngrams`` and ``weights``, without normalization or bias."""
        return ngrams.to_sparse_matrix(len(self.weights)) @ self.weights

    def compute_logits(self, ngrams: NgramFeatures) -> FloatArray:
        """Return the ``[text, label]`` logits of ``ngrams``."""
        logits = self.sum_weights(ngrams)
        logits /= ngrams.norms[:, None]
        logits += self.bias
        return logits
