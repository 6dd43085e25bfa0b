"""Saving a trained model, including the export of its torch networks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kbgate.atomic_io import write_atomically
from kbgate.model.backends import Backend, NetworkInputs, pad_inputs
from kbgate.model.components import Model
from kbgate.model.neural import TextTokenizer, batch_by_length
from kbgate.model.serialization import write_model
from kbgate.model.slot_serialization import CNN_DIRECTORY, STATE_NETWORK_DIRECTORY
from kbgate.model.slots import SlotTagger

MAX_QUANTIZATION_SAMPLES = 100


def save_model(model: Model, directory: Path, texts: Sequence[str]) -> None:
    """Write ``model`` to ``directory`` atomically. A sample of its training ``texts`` validates the quantization."""
    sample = texts[:: len(texts) // MAX_QUANTIZATION_SAMPLES + 1] if model.settings["quantize"] else []
    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        config, n_types = None, len(model.domains)
        if model.neural:
            samples = _build_samples(model.neural.tokenizer, sample, n_types)
            config = _export_network(model.neural.backend, temporary_path, n_types, samples)
        slot_configs = {
            name: _export_slot_networks(task.slots, temporary_path, index, sample)
            for index, (name, task) in enumerate(model.tasks.items())
            if task.slots and task.slots.network
        }
        write_model(model, temporary_path, network_config=config, slot_configs=slot_configs, final_directory=directory)


def _export_slot_networks(tagger: SlotTagger, directory: Path, task_index: int, texts: Sequence[str]) -> dict[str, Any]:
    network = tagger.network
    assert network
    samples = _build_samples(TextTokenizer(network.tokenizer), texts, 0)
    states_directory, cnn_directory = (
        directory / name.format(task_index) for name in (STATE_NETWORK_DIRECTORY, CNN_DIRECTORY)
    )
    return {
        "states": _export_network(network.state_backend, states_directory, 0, samples),
        "cnn": _export_network(network.cnn_backend, cnn_directory, tagger.match_encoder.width + network.width, []),
    }


def _build_samples(tokenizer: TextTokenizer, texts: Sequence[str], n_types: int) -> list[NetworkInputs]:
    type_vectors, language_ids = np.zeros((len(texts), n_types), np.float32), np.zeros(len(texts), np.int64)
    sequences, _ = tokenizer.encode_batch(texts, language_ids)
    batches = batch_by_length(sequences, allow_padding=False)
    return [pad_inputs([sequences[row] for row in rows], type_vectors[rows], language_ids[rows]) for rows in batches]


def _export_network(backend: Backend, directory: Path, n_types: int, samples: list[NetworkInputs]) -> dict[str, Any]:
    from kbgate.networks.export import save_network  # these import torch, which the fast preset does not need
    from kbgate.networks.layers import Network
    from kbgate.networks.torch_backend import TorchBackend

    assert isinstance(backend, TorchBackend) and isinstance(backend.network, Network)
    directory.mkdir(exist_ok=True)
    return save_network(backend.network, directory, n_types=n_types, samples=samples)
