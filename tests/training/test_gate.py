import numpy as np
import pytest

from kbgate.model.mention_gate import MAX_GATE_SUM, GateInputs, GateWeights, apply_gate
from kbgate.training.gate import GateObjective, concatenate_inputs

LABEL_COUNT, TYPE_WIDTH, HIDDEN_WIDTH, N_GATE_FEATURES = 3, 4, 2, 6


def sample_inputs(rng, rows=(0, 0, 2, *[3] * 7)):
    """Return float64 inputs for five texts, with a mention in each of ``rows``."""
    return GateInputs(
        text_logits=rng.normal(size=(5, LABEL_COUNT)),
        rows=np.array(rows, np.int64),
        mention_logits=rng.normal(size=(len(rows), LABEL_COUNT)),
        features=rng.normal(size=(len(rows), N_GATE_FEATURES)),
        type_set_indices=rng.integers(3, size=len(rows)),
        type_set_vectors=rng.random((3, TYPE_WIDTH)),
        affinities=rng.random((3, LABEL_COUNT)),
        gate_offsets=np.zeros(len(rows)),
    )


def sample_weights(rng):
    shapes = dict.fromkeys(GateWeights._fields, 1) | {
        "feature_to_hidden": (N_GATE_FEATURES, HIDDEN_WIDTH),
        "type_to_hidden": (TYPE_WIDTH, HIDDEN_WIDTH),
        "hidden_bias": HIDDEN_WIDTH,
        "hidden_to_gate": HIDDEN_WIDTH,
        "type_values": (TYPE_WIDTH, LABEL_COUNT),
        "bias": LABEL_COUNT,
    }
    return GateWeights(**{name: rng.normal(0, 0.4, shape) for name, shape in shapes.items()})


@pytest.mark.parametrize("max_gate_sum", [np.inf, MAX_GATE_SUM])
@pytest.mark.parametrize("rows", [(0, 0, 2, *[3] * 7), ()])
def test_apply_gate_matches_formula(rows, max_gate_sum):
    rng = np.random.default_rng(0)
    inputs, weights = sample_inputs(rng, rows)._replace(max_gate_sum=max_gate_sum), sample_weights(rng)
    expected = weights.text_weight * inputs.text_logits + weights.bias
    gate_sums, evidence = np.zeros(5), np.zeros_like(expected)
    for row, mention_logits, features, type_set_index in zip(
        rows, inputs.mention_logits, inputs.features, inputs.type_set_indices, strict=True
    ):
        type_vector = inputs.type_set_vectors[type_set_index]
        hidden = np.tanh(
            features @ weights.feature_to_hidden + type_vector @ weights.type_to_hidden + weights.hidden_bias
        )
        [gate] = 1 / (1 + np.exp(-2 * (hidden @ weights.hidden_to_gate + weights.gate_bias)))
        value = type_vector @ weights.type_values + weights.affinity_weight * inputs.affinities[type_set_index]
        gate_sums[row] += gate
        evidence[row] += gate * (value - weights.mention_weight * mention_logits)
    assert not rows or gate_sums.max() > MAX_GATE_SUM
    expected += evidence / np.maximum(gate_sums / max_gate_sum, 1)[:, None]
    np.testing.assert_allclose(apply_gate(weights, inputs).logits, expected)


@pytest.mark.parametrize("name", GateWeights._fields)
def test_gradient_matches_finite_differences(name):
    rng = np.random.default_rng(1)
    objective = GateObjective(sample_inputs(rng), rng.integers(LABEL_COUNT, size=5), rng.random(5))
    weights = sample_weights(rng)
    point = getattr(weights, name)

    def compute_loss(step):
        return objective(weights._replace(**{name: point + step.reshape(point.shape)}))[0]

    expected = [(compute_loss(step) - compute_loss(-step)) / 2e-6 for step in np.eye(point.size) * 1e-6]
    np.testing.assert_allclose(getattr(objective(weights)[1], name).ravel(), expected, atol=1e-7)


def test_concatenated_inputs_give_concatenated_logits():
    rng = np.random.default_rng(2)
    batches, weights = [sample_inputs(rng), sample_inputs(rng, ()), sample_inputs(rng, (4,))], sample_weights(rng)
    expected = np.concatenate([apply_gate(weights, batch).logits for batch in batches])
    np.testing.assert_allclose(apply_gate(weights, concatenate_inputs(batches)).logits, expected)
