"""Fitting the slot CRF with minibatch AdaGrad on sparse features, which needs no torch."""

import math

import numpy as np
from scipy.sparse import csr_array, vstack

from kbgate.model.calibration import FloatArray
from kbgate.model.slot_crf import Crf, FeatureTable, add_shared_scores, run_forward_backward
from kbgate.model.slot_features import HashedFeatures, MatchEncoder
from kbgate.model.slot_tokens import enumerate_ranges
from kbgate.progress import track_task
from kbgate.training.dataset import IntArray
from kbgate.training.slot_data import TaggedBatch
from kbgate.training.slot_hyperparameters import SLOT_CRF

_COUNTING_BITS = 24


def fit_crf(batches: list[TaggedBatch], encoder: MatchEncoder, tag_count: int, label_count: int, seed: int) -> Crf:
    """Fit a CRF to the rows of ``batches``, which must all have span labels."""
    rng = np.random.default_rng(seed)
    hashed = []
    for batch in batches:
        # At inference the label is a prediction, so the CRF must not rely on it entirely.
        is_corrupted = rng.random(len(batch.label_ids)) < SLOT_CRF.label_noise
        label_ids = np.where(is_corrupted, rng.integers(label_count, size=len(is_corrupted)), batch.label_ids)
        hashed.append(encoder.hash_features(batch.tokens, batch.matches, label_ids))
    table = _build_table(hashed, encoder.width, SLOT_CRF.max_weight_count // tag_count)
    matrices = []
    for batch, features in zip(batches, hashed, strict=True):
        first, *others = table.build_matrices(features, encoder.encode_tokens(len(batch.tokens), batch.matches))
        matrices.append(matrix := sum(others, first))
        matrix.data[matrix.indices == table.match_width] = 0  # the column of unknown features stays zero
        matrix.eliminate_zeros()
    lengths = np.concatenate([np.diff(batch.tokens.bounds) for batch in batches])
    tags = np.concatenate([batch.tags for batch in batches])
    row_weights = np.concatenate([np.full(len(batch.label_ids), batch.weight, np.float32) for batch in batches])
    matrix, row_starts, rows = vstack(matrices, "csr"), lengths.cumsum() - lengths, lengths.nonzero()[0]

    optimizer = _CrfOptimizer(table.column_count, tag_count)
    epochs = int(np.clip(SLOT_CRF.target_row_count / len(rows), *SLOT_CRF.epoch_bounds))
    batch_count = max(math.ceil(len(rows) / SLOT_CRF.batch_size), min(len(rows), SLOT_CRF.min_batch_count))
    minibatches = [part for _ in range(epochs) for part in np.array_split(rng.permutation(rows), batch_count)]
    with track_task("Training the slot CRF", len(minibatches)) as advance:
        for step, indices in enumerate(minibatches):
            tokens, token_rows, _ = enumerate_ranges(row_starts[indices], row_starts[indices] + lengths[indices])
            features = matrix[tokens]
            features.data *= (rng.random(features.nnz, np.float32) >= SLOT_CRF.dropout) / np.float32(
                1 - SLOT_CRF.dropout
            )
            rate = SLOT_CRF.learning_rate * min(1, 2 * (1 - step / len(minibatches)))
            bounds = np.append(0, lengths[indices].cumsum())
            optimizer.run_step(features, tags[tokens], bounds, row_weights[indices][token_rows], rate)
            advance(1)
    optimizer.weights[np.abs(optimizer.weights) < SLOT_CRF.min_weight] = 0
    return Crf(table, csr_array(optimizer.weights), optimizer.transitions)


def compute_gradients(
    emissions: FloatArray, transitions: FloatArray, tags: IntArray, bounds: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the gradients of the negative log-likelihood of ``tags``. No text may be empty."""
    lattice = run_forward_backward(emissions, transitions, bounds)
    emission_gradient = lattice.forward * lattice.backward
    emission_gradient[np.arange(len(tags)), tags] -= 1
    previous, previous_tags = np.roll(lattice.forward, 1, 0), np.roll(tags, 1)
    previous[bounds[:-1]], previous_tags[bounds[:-1]] = np.eye(1, len(transitions)), 0
    transition_gradient = (previous.T @ (lattice.potentials * lattice.backward)) * lattice.transitions
    np.subtract.at(transition_gradient, (previous_tags, tags), 1)
    return emission_gradient, transition_gradient


class _CrfOptimizer:
    """AdaGrad with one accumulator for each feature, so that a step touches only the features of its minibatch."""

    def __init__(self, column_count: int, tag_count: int) -> None:
        self.weights = np.zeros((column_count, tag_count + 3), np.float32)
        self.transitions = np.zeros((tag_count, tag_count), np.float32)
        self._weight_squares = np.full(column_count, SLOT_CRF.initial_accumulator, np.float32)
        self._transition_squares = np.full_like(self.transitions, 10 * SLOT_CRF.initial_accumulator)
        self._local_columns = np.zeros(column_count, np.int32)

    def run_step(
        self, features: csr_array, tags: IntArray, bounds: IntArray, token_weights: FloatArray, rate: float
    ) -> None:
        features.eliminate_zeros()
        columns = np.unique(features.indices, sorted=False)
        self._local_columns[columns] = np.arange(len(columns))
        local_indices = self._local_columns[features.indices]
        features = csr_array((features.data, local_indices, features.indptr), (len(tags), len(columns)))
        weights = self.weights[columns]
        emissions = add_shared_scores(features @ weights)
        gradient, transition_gradient = compute_gradients(emissions, self.transitions, tags, bounds)
        gradient *= token_weights[:, None]
        begin, inside = gradient[:, 1::2], gradient[:, 2::2]
        extended = np.column_stack([gradient, gradient[:, 0], begin.sum(1), inside.sum(1)])
        # Evidence for one of a slot's two tags is partly evidence for the other.
        extended[:, 1:-3] += SLOT_CRF.slot_sharing * (begin + inside).repeat(2, 1)
        weight_gradient = features.T @ extended
        self._weight_squares[columns] += np.einsum("ij,ij->i", weight_gradient, weight_gradient)
        weight_gradient *= (rate * self._weight_squares[columns] ** -SLOT_CRF.accumulator_exponent)[:, None]
        self.weights[columns] = weights - weight_gradient
        self._transition_squares += np.square(transition_gradient)
        self.transitions -= rate * transition_gradient / np.sqrt(self._transition_squares)


def _build_table(hashed: list[HashedFeatures], match_width: int, max_count: int) -> FeatureTable:
    """Keep the ``max_count`` most frequent features that occur often enough."""
    counts = np.zeros(1 << _COUNTING_BITS, np.int32)
    for hashes in (values for features in hashed for values in (features.token_hashes, features.match_hashes)):
        np.add.at(counts, hashes.ravel("K") >> (32 - _COUNTING_BITS), np.int32(1))
    frequent = (counts >= SLOT_CRF.min_feature_count).nonzero()[0]
    frequent = frequent[np.argsort(-counts[frequent], kind="stable")[:max_count]]
    bits = min(_COUNTING_BITS, (SLOT_CRF.slots_per_feature * (len(frequent) + 1)).bit_length())
    slots = np.unique(frequent >> (_COUNTING_BITS - bits))
    return FeatureTable(bits, slots[slots > 0].astype(np.uint32), match_width)
