"""Saving a network: its weights as safetensors, and an ONNX graph that references them as external data."""

import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save

from kbgate.model.backends import GRAPH_FILE, ONNX_INPUT_NAMES, WEIGHTS_FILE, NetworkInputs, OnnxBackend, pad_inputs
from kbgate.networks.backbones import TransformerBackbone
from kbgate.networks.layers import Network
from kbgate.networks.quantization import EPSILON, quantize_network
from kbgate.networks.torch_backend import TorchBackend, convert_to_tensors

logger = logging.getLogger(__name__)

MAX_QUANTIZATION_ERROR = 0.1  # the RMS error of the logits, relative to their standard deviation across texts
MAX_EXPORT_ERROR = 1e-3  # the absolute error of a float32 graph's logits
MAX_INLINE_TENSOR_SIZE = 1024  # in elements; the graph references larger tensors in the weights file


def save_network(
    network: Network, directory: Path, *, n_types: int, samples: Sequence[NetworkInputs] = ()
) -> dict[str, Any]:
    """Write ``network`` to ``directory``, and return the config that ``load_network`` takes.

    It is quantized if ``samples`` (unpadded batches) are given and the error on them is within the limit.
    """
    for module in network.cpu().eval().modules():
        if isinstance(module, TransformerBackbone):
            module.hidden_state_cache = None
    # torch's exporter unrolls an LSTM to the length of the example input.
    is_exportable = not any(isinstance(module, torch.nn.LSTM) for module in network.modules())
    is_quantized = is_exportable and bool(samples) and _try_save_quantized(network, directory, n_types, samples)
    if not is_quantized:
        _save_weights(network, directory)
        if is_exportable:
            _try_save_float_graph(network, directory, n_types)
    return {"kind": network.kind, "quantized": is_quantized, **network.get_config()}


def _save_weights(network: Network, directory: Path) -> None:
    keys = network.get_weight_keys()
    weights = {keys[name]: weight.contiguous() for name, weight in network.state_dict().items()}
    (directory / WEIGHTS_FILE).write_bytes(save(weights))  # save_file would make it readable only by its owner


def _try_save_float_graph(network: Network, directory: Path, n_types: int) -> None:
    try:
        _export_graph(network, directory, n_types)
        onnx_backend, torch_backend = OnnxBackend(directory, threads=1), TorchBackend(network, torch.device("cpu"))
        for inputs in (_build_dummy_inputs(network, lengths, n_types) for lengths in ([2], [4, 6])):
            np.testing.assert_allclose(onnx_backend(inputs), torch_backend(inputs), atol=MAX_EXPORT_ERROR)
    except Exception as error:  # the exporter can raise any exception on an arbitrary backbone
        (directory / GRAPH_FILE).unlink(missing_ok=True)
        logger.warning("ONNX export failed (%s), so inference will use torch.", type(error).__name__)


def _try_save_quantized(network: Network, directory: Path, n_types: int, samples: Sequence[NetworkInputs]) -> bool:
    """Write quantized weights and their graph. Return False if export fails or the error on ``samples`` is too high."""
    quantized_network = quantize_network(network)
    _save_weights(quantized_network, directory)
    try:
        _export_graph(quantized_network, directory, n_types)
        backends = OnnxBackend(directory, threads=1), TorchBackend(network, torch.device("cpu"))
        actual, expected = (np.concatenate([backend(batch) for batch in samples]) for backend in backends)
    except Exception as error:  # as above; some backbones also access a linear layer's weight directly
        logger.info("Quantization failed (%s), so the network is saved in float32.", type(error).__name__)
        return False
    relative_error = np.sqrt(np.square(actual - expected).mean() / (expected.var(0).mean() + EPSILON))
    if relative_error <= MAX_QUANTIZATION_ERROR:
        return True
    logger.info("Quantization changes the logits by %.0f%%, so the network is saved in float32.", 100 * relative_error)
    return False


def _export_graph(network: Network, directory: Path, n_types: int) -> None:
    """Write the ONNX graph of ``network``, whose weights file must already be in ``directory``."""
    import onnx_ir
    from onnxscript import optimizer

    inputs = convert_to_tensors(_build_dummy_inputs(network, [7, 3, 5], n_types), torch.device("cpu"))
    dynamic, exporter_logger = torch.export.Dim.DYNAMIC, logging.getLogger("torch.onnx")
    by_token = {0: dynamic, 1: dynamic}
    shapes = (by_token, by_token, by_token if network.has_token_vectors else {0: dynamic}, {0: dynamic})
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.callback(exporter_logger.setLevel, exporter_logger.level)
        exporter_logger.setLevel(logging.ERROR)
        program = torch.onnx.export(
            network, inputs, input_names=ONNX_INPUT_NAMES, dynamic_shapes=shapes, optimize=False, verbose=False
        )
        assert program is not None
        # Constant folding of a transpose would duplicate the weight; ONNX Runtime folds it at load time.
        optimizer.optimize_ir(program.model, should_fold=lambda node: False if node.op_type == "Transpose" else None)
    byte_ranges = _read_byte_ranges(directory / WEIGHTS_FILE)
    for name, key in network.get_weight_keys().items():
        value = program.model.graph.initializers.get(name)
        if value is not None and (tensor := value.const_value) is not None and tensor.size > MAX_INLINE_TENSOR_SIZE:
            shape = onnx_ir.Shape(tensor.shape.numpy())
            value.const_value = onnx_ir.ExternalTensor(
                WEIGHTS_FILE, *byte_ranges[key], tensor.dtype, shape=shape, name=name, base_dir=directory
            )
    for node in onnx_ir.traversal.RecursiveGraphIterator(program.model.graph):
        node.metadata_props.clear()  # stack traces, which contain local paths
    onnx_ir.save(program.model, directory / GRAPH_FILE)


def _build_dummy_inputs(network: Network, lengths: Sequence[int], n_types: int) -> NetworkInputs:
    """Return a batch with rows of the given ``lengths``, whose token ids are valid in any vocabulary."""
    token_ids = [list(range(2, 2 + length)) for length in lengths]
    vectors: NDArray[np.float32] = np.eye(len(lengths), n_types, dtype=np.float32)
    vectors = vectors[:, None].repeat(max(lengths), 1) if network.has_token_vectors else vectors
    return pad_inputs(token_ids, vectors, np.zeros(len(lengths), np.int64))


def _read_byte_ranges(path: Path) -> dict[str, tuple[int, int]]:
    """Return each tensor's offset and length in bytes, from the header of the safetensors file at ``path``."""
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data_offset = stream.tell()
    offsets = {key: entry["data_offsets"] for key, entry in header.items() if key != "__metadata__"}
    return {key: (data_offset + start, end - start) for key, (start, end) in offsets.items()}
