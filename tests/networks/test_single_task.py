import json
from typing import get_args

import pytest
import torch

from kbgate.networks.encoders import ENCODERS
from kbgate.networks.fusions import GATES
from kbgate.networks.pretrained import load_backbone
from kbgate.networks.single_task import SingleTaskConfig, SingleTaskNetwork
from kbgate.training.settings import EncoderName, FusionName

TOKEN_IDS = torch.tensor([[2, 9, 8, 7, 6, 3], [2, 5, 3, 0, 0, 0]])
TYPE_VECTORS = torch.tensor([[1.0, 0, 1], [0, 0, 0]])
LANGUAGE_IDS = torch.zeros(2, dtype=torch.long)


@pytest.fixture(scope="module")
def backbone(trained):
    return load_backbone(trained.bert, [], layers=1, max_tokens=16).backbone


def build_network(backbone, encoder, fusion):
    torch.manual_seed(0)
    config = SingleTaskConfig(encoder, fusion, gate_depth=2, head_width=0, dropout=0.1, n_types=3, n_labels=4)
    network = SingleTaskNetwork(backbone, config).eval()
    if network.fusion:
        network.fusion.type_table.normal_()
    return network


def test_settings_accept_every_encoder_and_gate():
    assert set(get_args(EncoderName)) == set(ENCODERS)
    assert set(get_args(FusionName)) == {*GATES, "none", "mention"}


@pytest.mark.parametrize("fusion", ["none", *GATES])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_forward_and_backward_work_for_every_encoder_and_fusion(backbone, encoder, fusion):
    network = build_network(backbone, encoder, fusion)
    logits = network(TOKEN_IDS, TOKEN_IDS > 0, TYPE_VECTORS, LANGUAGE_IDS)
    assert logits.shape == (2, 4)
    logits_without_types = network(TOKEN_IDS, TOKEN_IDS > 0, TYPE_VECTORS * 0, LANGUAGE_IDS)
    assert torch.equal(logits[0], logits_without_types[0]) == (fusion == "none")
    assert torch.equal(logits[1], logits_without_types[1])
    gradients = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_from_config_and_state_dict_reproduce_logits(backbone):
    network = build_network(backbone, "han", "gtru")
    rebuilt = SingleTaskNetwork.from_config(json.loads(json.dumps(network.get_config()))).eval()
    rebuilt.load_state_dict(network.state_dict())
    inputs = TOKEN_IDS, TOKEN_IDS > 0, TYPE_VECTORS, LANGUAGE_IDS
    torch.testing.assert_close(rebuilt(*inputs), network(*inputs))
