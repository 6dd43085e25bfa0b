import pytest
import torch
from torch import nn

from kbgate.networks.fusions import GATES, Fusion, FusionConfig

TYPE_WIDTH, FEATURE_WIDTH = 6, 4
TYPE_VECTORS = torch.tensor([[1.0, 0, 1], [0, 1, 0], [1, 1, 1]])


def run_fusion(gate, depth=3, type_vectors=TYPE_VECTORS):
    """Return the knowledge K, the mean type embedding A, the features F, and the gate's linear layers."""
    torch.manual_seed(0)
    fusion = Fusion(gate, FusionConfig(TYPE_WIDTH, FEATURE_WIDTH, depth, dropout=0.5), n_types=3).eval()
    fusion.type_table.normal_()
    features = torch.randn(len(type_vectors), FEATURE_WIDTH)
    fused = fusion(features, type_vectors)
    assert fused.shape == (len(type_vectors), fusion.width)
    assert torch.equal(fused[:, :FEATURE_WIDTH], features)
    pooled = torch.stack([fusion.type_table[row.bool()].mean(0) for row in type_vectors])
    layers = [module for module in fusion.modules() if isinstance(module, nn.Linear)]
    return fused[:, FEATURE_WIDTH:], pooled, features, layers


def test_concat_returns_mean_type_embedding():
    knowledge, pooled, _, layers = run_fusion("concat")
    torch.testing.assert_close(knowledge, pooled)
    assert layers == []


@pytest.mark.parametrize("depth", range(1, 6))
@pytest.mark.parametrize("gate", ["gtmu", "gtmu-context"])
def test_gtmu_multiplies_type_embedding_by_tanh_of_mlp(gate, depth):
    knowledge, pooled, features, layers = run_fusion(gate, depth)
    assert len(layers) == depth
    hidden = pooled if gate == "gtmu" else torch.cat([pooled, features], 1)
    for layer in layers[:-1]:
        hidden = layer(hidden).clamp(min=0)
    torch.testing.assert_close(knowledge, pooled * torch.tanh(layers[-1](hidden)))


@pytest.mark.parametrize(
    ("gate", "formula"),
    [
        ("glu", lambda value, gate: value / (1 + torch.exp(-gate))),
        ("gtu", lambda value, gate: torch.tanh(value) / (1 + torch.exp(-gate))),
        ("gtru", lambda value, gate: torch.tanh(value) * gate.clamp(min=0)),
    ],
)
def test_gated_unit_multiplies_two_projections(gate, formula):
    knowledge, pooled, _, (value_projection, gate_projection) = run_fusion(gate)
    torch.testing.assert_close(knowledge, formula(value_projection(pooled), gate_projection(pooled)))


@pytest.mark.parametrize("gate", GATES)
def test_fusion_returns_zero_knowledge_for_row_without_types(gate):
    knowledge, *_ = run_fusion(gate, type_vectors=torch.tensor([[0.0, 0, 0], [1, 0, 0]]))
    assert knowledge[0].tolist() == [0] * TYPE_WIDTH
    assert knowledge[1].any()
