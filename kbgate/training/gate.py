"""Domain-label affinities and the mention gate's fit. The gate has a few thousand weights, so SciPy replaces torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csr_array, issparse, vstack
from scipy.special import log_softmax

from kbgate.linking.mentions import MentionBatch
from kbgate.model.calibration import FloatArray
from kbgate.model.mention_gate import GateInputs, GateWeights, apply_gate
from kbgate.model.type_features import TypeSetEncoder
from kbgate.progress import track_task
from kbgate.training.hyperparameters import GATE


def match_domains_to_labels(display_names: Mapping[str, str], labels: Sequence[str]) -> dict[str, int]:
    """Map each domain whose name or display name equals a label, ignoring case, to that label's index."""
    indices = {label.casefold(): index for index, label in enumerate(labels)}
    names = [(domain, name.casefold()) for domain, display in display_names.items() for name in (display, domain)]
    return {domain: indices[name] for domain, name in names if name in indices}


def compute_mention_coverage(mentions: MentionBatch) -> FloatArray:
    """Return the ratio of each mention's length to its text's length."""
    text_lengths = np.diff(mentions.normalized.bounds) - 1
    return ((mentions.normalized_ends - mentions.normalized_starts) / text_lengths[mentions.rows]).astype(np.float32)


def count_name_occurrences(mentions: MentionBatch) -> NDArray[np.int64]:
    """Return the frequency of each mention's name. A frequent name is usually a carrier phrase, not an entity."""
    text = mentions.normalized.decode_joined()
    names = [text[start:end] for start, end in zip(mentions.normalized_starts, mentions.normalized_ends, strict=True)]
    counts = Counter(names)
    return np.array([counts[name] for name in names], np.int64)


def estimate_affinities(
    mentions: MentionBatch,
    labels: NDArray[np.int64],
    encoder: TypeSetEncoder,
    matches: Mapping[str, int],
    label_count: int,
) -> tuple[FloatArray, FloatArray]:
    """Return P(label | mention of domain) and the affinities, both ``[domain, label]``.

    An affinity is 1 for a domain's main label and 0 for a label that it makes no likelier. Ambiguous domains stay low.
    """
    prior = ((np.bincount(labels, minlength=label_count) + 1) / (len(labels) + label_count)).astype(np.float32)
    vectors, vector_indices = encoder.encode_type_sets(mentions)
    domains = vectors[:, : encoder.n_domains]
    lengths = np.clip(mentions.normalized_ends - mentions.normalized_starts - 1, 1, GATE.max_length_weight)
    weights = compute_mention_coverage(mentions) * lengths * mentions.scores / np.sqrt(count_name_occurrences(mentions))
    type_set_counts = np.zeros((len(vectors), label_count))
    np.add.at(type_set_counts, (vector_indices, labels[mentions.rows]), weights)
    counts = (domains / np.maximum(domains.sum(1, keepdims=True), 1)).T @ type_set_counts
    for row, domain in zip(counts, encoder.domain_vectorizer.vocabulary, strict=True):
        if domain in matches:
            row[matches[domain]] += GATE.name_match_count + GATE.name_match_ratio * row.sum()
    probabilities = ((counts + prior) / (counts.sum(1, keepdims=True) + 1)).astype(np.float32)
    gains = probabilities * np.log(np.maximum(probabilities / prior, 1))
    # With few labels, even an unambiguous domain has a small information gain.
    min_gain = min(GATE.min_affinity_gain, -GATE.min_affinity_gain_ratio * np.log(prior.max()))
    return probabilities, (gains / np.maximum(gains.max(1, keepdims=True), min_gain)).astype(np.float32)


class GateObjective:
    """The weighted cross-entropy of the gated logits."""

    def __init__(self, inputs: GateInputs, labels: NDArray[np.int64], row_weights: FloatArray) -> None:
        self.inputs, self.row_weights = inputs, row_weights
        self._targets = np.arange(len(labels)), labels
        mention_count = len(inputs.rows)
        entries = np.ones(mention_count, np.float32), (inputs.type_set_indices, np.arange(mention_count))
        self._type_set_sums = csr_array(entries, shape=(inputs.type_set_vectors.shape[0], mention_count))

    def __call__(self, weights: GateWeights) -> tuple[float, GateWeights]:
        """Return the loss and its gradient at ``weights``."""
        inputs, outputs = self.inputs, apply_gate(weights, self.inputs)
        log_probabilities = log_softmax(outputs.logits, axis=1)
        d_logits = np.exp(log_probabilities)
        d_logits[self._targets] -= 1
        d_logits *= self.row_weights[:, None]
        d_deltas = d_logits.take(inputs.rows, 0)
        d_gates, scaled_gates = np.einsum("ij,ij->i", d_deltas, outputs.logit_deltas), outputs.scales * outputs.gates
        # Where the bound is active, increasing one gate decreases the others of its text.
        d_sums = np.bincount(inputs.rows, d_gates * scaled_gates)[inputs.rows] / inputs.max_gate_sum
        d_gates -= (outputs.scales < 1) * d_sums
        d_gates *= 2 * scaled_gates * (1 - outputs.gates)
        d_deltas *= scaled_gates[:, None]
        d_values = self._type_set_sums @ d_deltas
        d_hidden = d_gates[:, None] * weights.hidden_to_gate * (1 - outputs.hidden**2)
        return -float(log_probabilities[self._targets].astype(float) @ self.row_weights), GateWeights(
            feature_to_hidden=inputs.features.T @ d_hidden,
            type_to_hidden=inputs.type_set_vectors.T @ (self._type_set_sums @ d_hidden),
            hidden_bias=d_hidden.sum(0),
            hidden_to_gate=outputs.hidden.T @ d_gates,
            gate_bias=d_gates.sum(keepdims=True),
            type_values=inputs.type_set_vectors.T @ d_values,
            affinity_weight=np.atleast_1d(np.vdot(d_values, inputs.affinities)),
            mention_weight=np.atleast_1d(-np.vdot(d_deltas, inputs.mention_logits)),
            text_weight=np.atleast_1d(np.vdot(d_logits, inputs.text_logits)),
            bias=d_logits.sum(0),
        )


def compress_inputs(inputs: GateInputs) -> GateInputs:
    """Return ``inputs`` with sparse type vectors, if they are wide. The gate only multiplies them with matrices."""
    vectors: Any = inputs.type_set_vectors
    return inputs._replace(type_set_vectors=csr_array(vectors) if vectors.shape[1] > GATE.max_dense_width else vectors)


def concatenate_inputs(batches: Sequence[GateInputs]) -> GateInputs:
    """Concatenate ``batches``, offsetting their row and type set indices."""
    row_offsets = np.cumsum([0, *(len(batch.text_logits) for batch in batches)])
    type_set_offsets = np.cumsum([0, *(batch.type_set_vectors.shape[0] for batch in batches)])
    shifted = [
        batch._replace(rows=batch.rows + row_offset, type_set_indices=batch.type_set_indices + type_set_offset)
        for batch, row_offset, type_set_offset in zip(batches, row_offsets, type_set_offsets, strict=False)
    ]
    *columns, _ = zip(*shifted, strict=True)
    return GateInputs._make(
        [
            *((vstack(parts, "csr") if issparse(parts[0]) else np.concatenate(parts)) for parts in columns),
            batches[0].max_gate_sum,
        ]
    )


def fit_gate(
    inputs: GateInputs, labels: NDArray[np.int64], row_weights: FloatArray, *, domain_count: int, seed: int
) -> GateWeights:
    """Return the maximum a posteriori weights. The n-gram logits in ``inputs`` must be out-of-fold."""
    features = inputs.features if len(inputs.rows) else np.zeros((1, inputs.features.shape[1]), np.float32)
    means, stds = features.mean(0), features.std(0) + np.float32(GATE.feature_std_offset)
    objective = GateObjective(inputs._replace(features=(inputs.features - means) / stds), labels, row_weights)
    initial, *priors = _build_priors(inputs, domain_count, np.random.default_rng(seed))
    prior_mean, prior_std = map(_flatten_weights, priors)

    def unflatten_weights(point: NDArray[np.float64]) -> GateWeights:
        flat = (prior_mean + prior_std * point).astype(np.float32)
        parts = np.split(flat, np.cumsum([weight.size for weight in initial])[:-1])
        return GateWeights(*(part.reshape(weight.shape) for part, weight in zip(parts, initial, strict=True)))

    # Scaling each weight by its prior std also preconditions the solver.
    def compute_loss(point: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        loss, gradient = objective(unflatten_weights(point))
        return loss + float(point @ point) / 2, _flatten_weights(gradient) * prior_std + point

    start = (_flatten_weights(initial) - prior_mean) / prior_std
    with track_task("Fitting the mention gate", GATE.max_iterations) as advance:
        options = {"maxiter": GATE.max_iterations}
        solution = minimize(
            compute_loss, start, jac=True, method="L-BFGS-B", options=options, callback=lambda _point: advance(1)
        )
    weights = unflatten_weights(solution.x)
    to_hidden = weights.feature_to_hidden / stds[:, None]
    return weights._replace(feature_to_hidden=to_hidden, hidden_bias=weights.hidden_bias - means @ to_hidden)


def _build_priors(inputs: GateInputs, domain_count: int, rng: np.random.Generator) -> tuple[GateWeights, ...]:
    """Return the initial weights, the prior means and the prior stds."""
    type_width, label_count, width = inputs.type_set_vectors.shape[1], inputs.text_logits.shape[1], GATE.hidden_width
    value_stds = np.where(np.arange(type_width) < domain_count, GATE.domain_value_std, GATE.type_value_std)[:, None]
    priors: dict[str, tuple[Any, ...]] = {  # shape, mean, std
        "feature_to_hidden": ((inputs.features.shape[1], width), 0, GATE.layer_std),
        "type_to_hidden": ((type_width, width), 0, GATE.type_layer_std),
        "hidden_bias": (width, 0, GATE.layer_bias_std),
        "hidden_to_gate": (width, 0, GATE.layer_std),
        "gate_bias": (1, 0, GATE.layer_bias_std),
        "type_values": ((type_width, label_count), 0, value_stds),
        "affinity_weight": (1, *GATE.affinity_weight_prior),
        "mention_weight": (1, *GATE.mention_weight_prior),
        "text_weight": (1, *GATE.text_weight_prior),
        "bias": (label_count, 0, GATE.label_bias_std),
    }
    means = GateWeights(**{name: np.full(shape, mean, np.float32) for name, (shape, mean, _) in priors.items()})
    stds = GateWeights(**{name: np.full(shape, std, np.float32) for name, (shape, _, std) in priors.items()})
    initial = means._replace(
        feature_to_hidden=rng.normal(0, GATE.initial_std, means.feature_to_hidden.shape).astype(np.float32),
        hidden_to_gate=rng.normal(0, GATE.initial_std, width).astype(np.float32),
    )
    return initial, means, stds


def _flatten_weights(weights: GateWeights) -> NDArray[np.float64]:
    return np.concatenate([weight.ravel() for weight in weights], dtype=np.float64)
