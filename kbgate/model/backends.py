"""Inference backends, which map a padded batch to logits: ONNX Runtime on a CPU, and torch otherwise."""

import os
import shutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kbgate.errors import KbgateError, make_missing_packages_error

GRAPH_FILE = "network.onnx"
WEIGHTS_FILE = "network.safetensors"
DEVICE_PATTERN = r"^(cpu|mps|cuda(:\d+)?)$"
ONNX_INPUT_NAMES = ("token_ids", "mask", "types", "languages")  # as stored in the graph, in NetworkInputs order


class NetworkInputs(NamedTuple):
    """The inputs of every network, for ``B`` texts padded to ``T`` tokens."""

    token_ids: NDArray[np.int64]  # [B, T]
    mask: NDArray[np.bool_]  # [B, T] False for padding
    type_vectors: NDArray[np.float32]  # [B, n_types]
    language_ids: NDArray[np.int64]  # [B]


type Backend = Callable[[NetworkInputs], NDArray[np.float32]]


def pad_inputs(
    sequences: Sequence[Sequence[int]], type_vectors: NDArray[np.float32], language_ids: NDArray[np.int64]
) -> NetworkInputs:
    """Right-pad ``sequences`` of token IDs to the length of the longest."""
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    mask = np.arange(lengths.max()) < lengths[:, None]
    token_ids = np.zeros(mask.shape, np.int64)
    token_ids[mask] = list(chain.from_iterable(sequences))
    return NetworkInputs(token_ids, mask, type_vectors, language_ids)


def get_cpu_count(*, physical: bool = False) -> int:
    """Return the number of CPUs, or ``physical`` cores, that the affinity mask and the cgroup quota allow."""
    import joblib

    return min(joblib.cpu_count(only_physical_cores=physical), os.process_cpu_count() or 1)


class OnnxBackend:
    """Runs the ONNX graph in ``directory`` on the CPU."""

    def __init__(self, directory: Path, *, threads: int | None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # With 0, ONNX Runtime pins a thread to each core of the machine, whatever the affinity mask and the quota.
        options.intra_op_num_threads = threads or get_cpu_count(physical=True)
        options.log_severity_level = 4  # fatal errors only
        # Busy-waiting idle threads would take a core from linking and from a server's other work.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(directory / GRAPH_FILE, options, ["CPUExecutionProvider"])
        self._input_indices = {node.name: ONNX_INPUT_NAMES.index(node.name) for node in self._session.get_inputs()}

    def __call__(self, inputs: NetworkInputs) -> NDArray[np.float32]:
        return self._session.run(None, {name: inputs[index] for name, index in self._input_indices.items()})[0]


def load_backend(directory: Path, config: dict[str, Any], *, device: str | None, threads: int | None) -> Backend:
    """Load the network in ``directory`` on ``device``, which defaults to a GPU if one is available."""
    if threads is not None and threads < 1:
        raise KbgateError(f"threads must be at least 1, got {threads}.")
    has_graph, has_torch = (directory / GRAPH_FILE).exists(), find_spec("torch") is not None
    # Importing torch takes seconds, so it is queried for a GPU only if a driver is installed.
    if has_graph and (device == "cpu" or (device is None and not (has_torch and shutil.which("nvidia-smi")))):
        return OnnxBackend(directory, threads=threads)
    if not has_torch:
        raise make_missing_packages_error(f"--device {device}" if has_graph else "A model without an ONNX graph")

    import torch

    from kbgate.networks.torch_backend import TorchBackend, choose_device, load_network

    torch_device = choose_device(device)
    if has_graph and torch_device.type == "cpu":
        return OnnxBackend(directory, threads=threads)
    torch.set_num_threads(threads or min(torch.get_num_threads(), get_cpu_count()))
    return TorchBackend(load_network(directory, config), torch_device)
