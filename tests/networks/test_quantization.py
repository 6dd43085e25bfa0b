import json
import logging

import numpy as np
import pytest
import torch

from kbgate.model.backends import WEIGHTS_FILE, OnnxBackend, pad_inputs
from kbgate.model.neural import batch_by_length
from kbgate.networks.export import save_network
from kbgate.networks.pretrained import load_backbone
from kbgate.networks.single_task import Ensemble, SingleTaskConfig, SingleTaskNetwork
from kbgate.networks.torch_backend import TorchBackend, load_network

CPU = torch.device("cpu")
TOKEN_IDS = np.random.default_rng(0).integers(5, 60, (40, 7)).tolist()


def build_inputs(token_ids):
    return pad_inputs(token_ids, np.zeros((len(token_ids), 0), np.float32), np.zeros(len(token_ids), np.int64))


def build_network(bert, encoder="mean"):
    """Return a network with reinitialized layers: BERT's initial weights are too small to show a rounding error."""
    torch.manual_seed(0)
    backbone = load_backbone(bert, [], layers=1, max_tokens=16).backbone
    for module in backbone.modules():
        if isinstance(module, torch.nn.Linear):
            module.reset_parameters()
    network_config = SingleTaskConfig(encoder, "none", gate_depth=1, head_width=0, dropout=0.1, n_types=0, n_labels=4)
    return SingleTaskNetwork(backbone, network_config).eval()


@pytest.fixture(scope="module")
def saved_ensemble(trained, tmp_path_factory):
    ensemble = Ensemble([build_network(trained.bert), build_network(trained.bert, "textcnn")])
    directory = tmp_path_factory.mktemp("quantized")
    config = save_network(ensemble, directory, n_types=0, samples=[build_inputs(TOKEN_IDS[:10])])
    return ensemble, directory, json.loads(json.dumps(config))


def test_quantized_ensemble_matches_mean_of_members_on_both_backends(saved_ensemble):
    ensemble, directory, config = saved_ensemble
    assert config["quantized"]
    assert b'"I8"' in (directory / WEIGHTS_FILE).read_bytes()
    expected = np.mean([TorchBackend(member, CPU)(build_inputs(TOKEN_IDS)) for member in ensemble.members], axis=0)
    for backend in (OnnxBackend(directory, threads=1), TorchBackend(load_network(directory, config), CPU)):
        np.testing.assert_allclose(backend(build_inputs(TOKEN_IDS)), expected, atol=0.01)


def test_quantized_logits_do_not_depend_on_batch(saved_ensemble):
    backend = OnnxBackend(saved_ensemble[1], threads=2)
    np.testing.assert_allclose(
        backend(build_inputs(TOKEN_IDS)), np.concatenate([backend(build_inputs([row])) for row in TOKEN_IDS]), atol=1e-6
    )


def test_save_network_keeps_float32_when_quantization_error_is_high(trained, tmp_path, caplog):
    network = build_network(trained.bert)
    # An outlier activation, which the next layer ignores, takes up the whole quantization range.
    layer = network.backbone.transformer.encoder.layer[0]
    layer.intermediate.dense.bias.data[0] = 1e3
    layer.output.dense.weight.data[:, 0] = 0
    with caplog.at_level(logging.INFO, "kbgate"):
        assert not save_network(network, tmp_path, n_types=0, samples=[build_inputs(TOKEN_IDS)])["quantized"]
    assert "Quantization changes the logits" in caplog.text
    expected = TorchBackend(network, CPU)(build_inputs(TOKEN_IDS))
    np.testing.assert_allclose(OnnxBackend(tmp_path, threads=1)(build_inputs(TOKEN_IDS)), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_batch_by_length_without_padding_groups_each_row_once_by_length(seed):
    token_ids = [[1] * length for length in np.random.default_rng(seed).integers(1, 20, 600)]
    batches = batch_by_length(token_ids, allow_padding=False)
    assert sorted(row for rows in batches for row in rows) == list(range(600))
    assert all(len({len(token_ids[row]) for row in rows}) == 1 for rows in batches)
    assert len(batches) < 40
