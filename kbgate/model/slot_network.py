"""Inference with the slot tagger's networks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from kbgate.model.backends import Backend, NetworkInputs, pad_inputs
from kbgate.model.calibration import FloatArray
from kbgate.model.neural import batch_by_length
from kbgate.model.slot_tokens import HashArray, TokenBatch
from kbgate.text.normalization import IndexArray

if TYPE_CHECKING:
    from tokenizers import Tokenizer

UNKNOWN_TOKEN_ID = 0


@dataclass(frozen=True)
class SlotNetwork:
    """The backends of ``SubwordStateNetwork`` and ``SlotCnn``, and their vocabularies."""

    tokenizer: Tokenizer
    vocabulary: HashArray  # the sorted hashes of the CNN's tokens; entry 0 is the unknown token
    state_backend: Backend
    cnn_backend: Backend
    width: int  # of the projected states

    def compute_log_probabilities(
        self, tokens: TokenBatch, match_features: csr_array, label_ids: IndexArray, rows: IndexArray
    ) -> tuple[IndexArray, FloatArray]:
        """Return the indices of the tokens of ``rows``, which must each have a token, and their ``[token, tag]``."""
        states = compute_token_states(self.tokenizer, self.state_backend, tokens, rows, self.width)
        token_ids, token_indices, outputs = find_token_ids(self.vocabulary, tokens.hashes), [], []
        for batch in batch_by_length([range(tokens.bounds[row], tokens.bounds[row + 1]) for row in rows]):
            indices, mask = pad_token_indices(tokens.bounds[rows[batch]], tokens.bounds[rows[batch] + 1])
            vectors = np.hstack([match_features[indices.ravel()].toarray(), states[indices.ravel()]])
            inputs = NetworkInputs(token_ids[indices], mask, vectors.reshape(*mask.shape, -1), label_ids[rows[batch]])
            token_indices.append(indices[mask])
            outputs.append(self.cnn_backend(inputs)[mask])
        return np.concatenate(token_indices), np.concatenate(outputs)


def find_token_ids(vocabulary: HashArray, hashes: HashArray) -> IndexArray:
    """Return the index of each of ``hashes`` in ``vocabulary``, or ``UNKNOWN_TOKEN_ID``."""
    token_ids = vocabulary.searchsorted(hashes) % len(vocabulary)
    return np.where(vocabulary[token_ids] == hashes, token_ids, UNKNOWN_TOKEN_ID)


def pad_token_indices(starts: IndexArray, ends: IndexArray) -> tuple[IndexArray, np.typing.NDArray[np.bool_]]:
    """Return the ``[row, T]`` token indices of the non-empty ranges, and the mask that is False for padding."""
    indices = starts[:, None] + np.arange((ends - starts).max())
    return np.minimum(indices, ends[:, None] - 1), indices < ends[:, None]


def compute_token_states(
    tokenizer: Tokenizer, backend: Backend, tokens: TokenBatch, rows: IndexArray, width: int
) -> FloatArray:
    """Return ``[token, width]``: the state of each token's first subword. It is zero past the subword limit."""
    joined, bounds = tokens.normalized.decode_joined(), tokens.normalized.bounds
    encodings = tokenizer.encode_batch([joined[bounds[row] + 1 : bounds[row + 1]] for row in rows])
    sequences, states = [encoding.ids or [0] for encoding in encodings], np.zeros((len(tokens), width), np.float32)
    # Padding perturbs low-order bits, which quantization would amplify into a batch-dependent result.
    for batch in batch_by_length(sequences, allow_padding=False):
        inputs = pad_inputs(
            [sequences[i] for i in batch], np.zeros((len(batch), 0), "f"), np.zeros(len(batch), np.int64)
        )
        for index, subword_states in zip(batch, backend(inputs).reshape(len(batch), -1, width), strict=True):
            first, last = tokens.bounds[rows[index] : rows[index] + 2]
            offsets = (tokens.starts[first:last] - bounds[rows[index]] - 1).tolist()
            for token, offset in enumerate(offsets, first):
                if (subword := encodings[index].char_to_token(offset)) is not None:
                    states[token] = subword_states[subword]
    return states
