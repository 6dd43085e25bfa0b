"""8-bit quantization of a transformer's linear layers, which makes them about twice as fast on a CPU.

Activations have one scale per token. With the usual scale per batch, a row's output would depend on the other rows.
"""

import copy
from typing import ClassVar

import torch
from torch import Tensor, nn

from kbgate.networks.backbones import TransformerBackbone

# Without VNNI, x86 adds two products in 16 bits, which larger weights would overflow.
MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_ACTIVATION = 63, 255
EPSILON = 1e-12


class QuantizedLinear(nn.Module):
    """A linear layer that runs only in ONNX Runtime. torch loads its weights through ``dequantize_weights``."""

    stored_names: ClassVar = {"quantized_weight": "levels", "scales": "steps", "column_sums": "sums"}

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach().T
        scales = weight.abs().amax(0).clamp(min=EPSILON) / MAX_QUANTIZED_WEIGHT
        rounded_weight = (weight / scales).round()
        self.quantized_weight = nn.Buffer(rounded_weight.to(torch.int8).contiguous())  # [in, out]
        self.scales = nn.Buffer(scales)  # [out]
        self.column_sums = nn.Buffer(rounded_weight.sum(0) * scales)  # [out], of the dequantized weight
        self.bias = layer.bias

    def forward(self, states: Tensor) -> Tensor:
        minimums, unit_scale = states.amin(-1, keepdim=True), torch.tensor(1.0)
        token_scales = (states.amax(-1, keepdim=True) - minimums) / MAX_QUANTIZED_ACTIVATION + EPSILON
        quantized_states = torch.onnx.ops.symbolic(
            "QuantizeLinear", ((states - minimums) / token_scales, unit_scale), dtype=torch.uint8, shape=states.shape
        )
        products = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (quantized_states, self.quantized_weight, unit_scale, self.scales),
            dtype=torch.float32,
            shape=(*states.shape[:-1], len(self.scales)),
            version=1,
        )
        outputs = products * token_scales + minimums * self.column_sums
        return outputs if self.bias is None else outputs + self.bias


def quantize_network[T: nn.Module](network: T) -> T:
    """Return a copy of ``network`` for export, with the linear layers of its transformers quantized."""
    backbones = [module for module in network.modules() if isinstance(module, TransformerBackbone)]
    layers = [layer for backbone in backbones for layer in backbone.modules() if isinstance(layer, nn.Linear)]
    return copy.deepcopy(network, memo={id(layer): QuantizedLinear(layer) for layer in layers})


def dequantize_weights(stored_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return ``stored_weights`` with the tensors of each ``QuantizedLinear`` converted to an ``nn.Linear`` weight."""
    weights = dict(stored_weights)
    for layer in (key.removesuffix(".levels") for key in stored_weights if key.endswith(".levels")):
        weights[f"{layer}.weight"] = (weights.pop(f"{layer}.levels") * weights.pop(f"{layer}.steps")).T
        del weights[f"{layer}.sums"]
    return weights
