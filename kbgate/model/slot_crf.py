"""A linear-chain CRF over BIO tags. Tag 0 is O; slot ``s`` has the tags ``2s + 1`` (B) and ``2s + 2`` (I)."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kbgate.model.calibration import FloatArray, get_row_maxima
from kbgate.model.slot_features import MATCH_WEIGHT, HashedFeatures
from kbgate.model.slot_tokens import HashArray
from kbgate.text.normalization import IndexArray

MIN_SPAN_PROBABILITY = 0.01
_MIN_LOG_POTENTIAL = -30  # keeps a valid path from underflowing, and products out of the slow subnormal range


@dataclass(frozen=True)
class FeatureTable:
    """The hash slots of the features that have weights. No text is stored."""

    bits: int
    slots: HashArray
    match_width: int  # the dense match features come first, then one column for all unknown features

    @property
    def column_count(self) -> int:
        """The width of ``build_matrices``."""
        return self.match_width + 1 + len(self.slots)

    def build_matrices(self, features: HashedFeatures, match_features: csr_array) -> list[csr_array]:
        """Return ``[token, column]`` matrices whose sum is the feature matrix. Adding them would cost a sort."""
        token_count, template_count = features.token_hashes.shape
        shape = token_count, self.column_count
        columns = self._columns.take(features.token_hashes >> (32 - self.bits)).ravel()
        row_starts = np.arange(token_count + 1, dtype=np.int32) * template_count
        match_columns = self._columns.take(features.match_hashes >> (32 - self.bits))
        return [
            csr_array((np.tile(features.template_weights, token_count), columns, row_starts), shape),
            csr_array((features.match_weights, (features.match_tokens, match_columns)), shape),
            csr_array((match_features.data * MATCH_WEIGHT, match_features.indices, match_features.indptr), shape),
        ]

    @cached_property
    def _columns(self) -> NDArray[np.int32]:
        columns = np.full(1 << self.bits, self.match_width, np.int32)
        columns[self.slots] = np.arange(self.match_width + 1, self.column_count)
        return columns


@dataclass(frozen=True)
class Crf:
    """Feature weights and tag transitions."""

    table: FeatureTable
    weights: csr_array  # [column, tag + 3]; the last three are shared by the O, all B and all I tags
    transitions: FloatArray  # [previous tag, tag]

    def compute_emissions(self, features: HashedFeatures, match_features: csr_array) -> FloatArray:
        """Return the ``[token, tag]`` scores."""
        first, *others = self.table.build_matrices(features, match_features)
        emissions = first @ self._dense_weights
        for matrix in others:
            emissions += matrix @ self._dense_weights
        return emissions

    @cached_property
    def _dense_weights(self) -> FloatArray:
        return add_shared_scores(self.weights.toarray())


class Lattice(NamedTuple):
    """The scaled forward and backward variables. ``forward * backward`` is each token's tag distribution."""

    forward: FloatArray  # [token, tag]
    backward: FloatArray
    potentials: FloatArray  # exp(emissions), divided by the token's scale
    transitions: FloatArray  # exp(transitions), with 0 for an I tag that does not continue its slot


class TokenSpans(NamedTuple):
    """Inclusive token ranges with their slots and marginal probabilities."""

    first_tokens: IndexArray
    last_tokens: IndexArray
    slot_ids: IndexArray
    probabilities: FloatArray


def add_shared_scores(scores: FloatArray) -> FloatArray:
    """Convert ``[n, tag + 3]`` to ``[n, tag]`` by adding the O, B and I columns to the tags of their kind."""
    tag_scores = scores[:, :-3].copy()
    tag_scores[:, 0] += scores[:, -3]
    tag_scores[:, 1::2] += scores[:, -2:-1]
    tag_scores[:, 2::2] += scores[:, -1:]
    return tag_scores


def run_forward_backward(emissions: FloatArray, transitions: FloatArray, bounds: IndexArray) -> Lattice:
    """Run all texts in step. Text ``i`` has the tokens ``bounds[i] : bounds[i + 1]``, and starts as if after an O."""
    tags = np.arange(len(transitions))
    is_allowed = (tags % 2 == 1) | (tags == 0) | ((tags[:, None] + 1) // 2 == tags // 2)
    transitions = np.exp(transitions) * is_allowed
    potentials = emissions - get_row_maxima(emissions)[:, None]
    np.exp(np.maximum(potentials, _MIN_LOG_POTENTIAL, out=potentials), out=potentials)
    lengths = np.diff(bounds)
    first_tokens = bounds[:-1][np.argsort(-lengths, kind="stable")]
    active_counts = (len(lengths) - np.bincount(lengths).cumsum())[:-1].tolist()  # texts longer than each step
    forward, backward, state = np.empty_like(potentials), np.ones_like(potentials), transitions[:1]
    for step, count in enumerate(active_counts):
        tokens = first_tokens[:count] + step
        step_potentials = potentials[tokens]
        state = (state[:count] @ transitions if step else state) * step_potentials
        scales = 1 / np.einsum("ij->i", state)[:, None]
        state *= scales
        forward[tokens], potentials[tokens] = state, step_potentials * scales
    for step, count in reversed(list(enumerate(active_counts))[1:]):
        tokens = first_tokens[:count] + step
        backward[tokens - 1] = (potentials[tokens] * backward[tokens]) @ transitions.T
    return Lattice(forward, backward, potentials, transitions)


def find_likely_spans(lattice: Lattice, rows: IndexArray) -> TokenSpans:
    """Return the spans of at least ``MIN_SPAN_PROBABILITY``, given the text index of each token in ``rows``."""
    forward, backward, potentials, transitions = lattice
    has_next = np.append(rows[1:] == rows[:-1], False)
    first_tokens, slots = (forward[:, 1::2] * backward[:, 1::2] >= MIN_SPAN_PROBABILITY).nonzero()
    tokens, tags = first_tokens, 2 * slots + 1
    masses = forward[tokens, tags] * backward[tokens, tags]  # of the paths whose span reaches ``tokens``
    spans = [(first_tokens[:0], tokens[:0], slots[:0], masses[:0])]
    while len(tokens):
        inside_tags, next_tokens = 2 * slots + 2, tokens + has_next[tokens]
        next_scores = potentials[next_tokens, inside_tags] * backward[next_tokens, inside_tags] * has_next[tokens]
        longer_masses = masses * transitions[tags, inside_tags] * next_scores / backward[tokens, tags]
        spans.append((first_tokens, tokens, slots, masses - longer_masses))
        kept = longer_masses >= MIN_SPAN_PROBABILITY
        first_tokens, tokens, slots = first_tokens[kept], next_tokens[kept], slots[kept]
        tags, masses = inside_tags[kept], longer_masses[kept]
    first_tokens, tokens, slots, masses = map(np.concatenate, zip(*spans, strict=True))
    kept = masses >= MIN_SPAN_PROBABILITY
    return TokenSpans(first_tokens[kept], tokens[kept], slots[kept], np.minimum(masses[kept], 1))
