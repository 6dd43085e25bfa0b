"""Device selection, and loading and running a network in torch."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

from kbgate.errors import KbgateError
from kbgate.model.backends import WEIGHTS_FILE, NetworkInputs
from kbgate.networks.joint import JointNetwork
from kbgate.networks.layers import Network
from kbgate.networks.quantization import dequantize_weights
from kbgate.networks.single_task import Ensemble, SingleTaskNetwork
from kbgate.networks.slot_tagger import SlotCnn, SubwordStateNetwork

NETWORKS: dict[str, type[Network]] = {
    network.kind: network for network in (SingleTaskNetwork, Ensemble, JointNetwork, SubwordStateNetwork, SlotCnn)
}


class TorchBackend:
    """The inference backend for GPUs, and for networks that have no ONNX graph."""

    def __init__(self, network: torch.nn.Module, device: torch.device) -> None:
        self.network, self.device = network.to(device).eval(), device

    def __call__(self, inputs: NetworkInputs) -> NDArray[np.float32]:
        with torch.no_grad():
            return self.network(*convert_to_tensors(inputs, self.device)).float().cpu().numpy()


def load_network(directory: Path, config: dict[str, Any]) -> Network:
    """Load the network in ``directory``, given the ``config`` that ``save_network`` returned."""
    network = NETWORKS[config["kind"]].from_config(config)
    names_by_key = {key: name for name, key in network.get_weight_keys().items()}
    weights = dequantize_weights(load_file(directory / WEIGHTS_FILE))
    network.load_state_dict({names_by_key.get(key, key): weight for key, weight in weights.items()})
    return network.eval()


def choose_device(name: str | None) -> torch.device:
    """Return the device called ``name``. For None, return a CUDA device if one is available, else the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *(["cuda", *gpus] if gpus else []), *(["mps"] if torch.backends.mps.is_available() else [])]
    if name is not None and name not in available:
        raise KbgateError(f"This machine has no device {name!r}. Set --device to one of: {', '.join(available)}.")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def create_autocast(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast, which trains about three times as fast. It is off unless ``device`` supports it."""
    if device.type == "cuda":
        is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_supported = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=is_supported)


def convert_to_tensors(inputs: NetworkInputs, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return ``inputs`` as tensors on ``device``, in the argument order of ``Network.forward``."""
    return tuple(torch.from_numpy(array).to(device) for array in inputs)
