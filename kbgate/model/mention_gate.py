"""The mention gate. In proportion to its gate value g, a mention's n-gram logits are replaced by its type logits:

    logits = text_weight * text_logits + sum over mentions of g * (type_logits - mention_weight * mention_logits) + bias

In 播放明天天气这首歌, g is near 1, so weather decreases and music increases. In 明天天气怎么样, g is near 0.
A text's gate values are scaled down to a bounded sum, so that evidence does not grow with the number of mentions.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kbgate.model.calibration import FloatArray

MAX_GATE_SUM = 2.0  # a request rarely names more than two entities of its label, such as a singer and a song


class GateInputs(NamedTuple):
    """The gate's inputs for ``M`` mentions in ``N`` texts, with ``U`` distinct type sets and ``L`` labels."""

    text_logits: FloatArray  # [N, L]
    rows: NDArray[np.int64]  # [M]
    mention_logits: FloatArray  # [M, L] the contribution of the mention's n-grams to text_logits
    features: FloatArray  # [M, features]
    type_set_indices: NDArray[np.int64]  # [M]
    type_set_vectors: FloatArray  # [U, domains + types]
    affinities: FloatArray  # [U, L]
    gate_offsets: FloatArray  # [M] evidence that the gate is not trained on, added to its pre-activation
    max_gate_sum: float = MAX_GATE_SUM


class GateWeights(NamedTuple):
    """The gate's learned parameters. The serializer depends on this order."""

    feature_to_hidden: FloatArray
    type_to_hidden: FloatArray
    hidden_bias: FloatArray
    hidden_to_gate: FloatArray
    gate_bias: FloatArray
    type_values: FloatArray
    affinity_weight: FloatArray  # shared by all domains, so that a domain with few examples still has an effect
    mention_weight: FloatArray
    text_weight: FloatArray
    bias: FloatArray


class GateOutputs(NamedTuple):
    """The result of a forward pass, with the activations that its gradient needs."""

    logits: FloatArray  # [N, L]
    knowledge_logits: FloatArray  # [N, L] the mentions' contribution to logits
    hidden: FloatArray
    gates: FloatArray  # [M] before scaling
    logit_deltas: FloatArray  # [M, L] each mention's contribution at g = 1
    scales: FloatArray  # [M] the factor that bounds the sum of g in the mention's text


def apply_gate(weights: GateWeights, inputs: GateInputs) -> GateOutputs:
    """Compute each mention's gate value from ``inputs``, and each text's logits."""
    hidden = inputs.features @ weights.feature_to_hidden
    hidden += (inputs.type_set_vectors @ weights.type_to_hidden + weights.hidden_bias).take(inputs.type_set_indices, 0)
    np.tanh(hidden, out=hidden)
    gates = (1 + np.tanh(hidden @ weights.hidden_to_gate + weights.gate_bias + inputs.gate_offsets)) / 2
    scales = 1 / np.maximum(np.bincount(inputs.rows, gates).astype(gates.dtype) / inputs.max_gate_sum, 1)[inputs.rows]
    type_logits = inputs.type_set_vectors @ weights.type_values + weights.affinity_weight * inputs.affinities
    logit_deltas = type_logits.take(inputs.type_set_indices, 0)
    logit_deltas -= weights.mention_weight * inputs.mention_logits
    row_offsets = inputs.rows.searchsorted(np.arange(len(inputs.text_logits) + 1))
    entries = gates * scales, np.arange(len(gates)), row_offsets
    knowledge_logits = csr_array(entries, shape=(len(inputs.text_logits), len(gates))) @ logit_deltas
    logits = weights.text_weight * inputs.text_logits
    logits += weights.bias
    logits += knowledge_logits
    return GateOutputs(logits, knowledge_logits, hidden, gates, logit_deltas, scales)
