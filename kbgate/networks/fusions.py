"""Fusion of knowledge ``K`` with an utterance's features ``F`` (eq. 1 and 5 to 8 of the knowledge-gate paper).

Each gate maps the pooled type embedding ``A [B, d]``, and ``F [B, f]``, to ``K [B, d]``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

type Activation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FusionConfig:
    """The sizes of a gate. ``depth`` is the number of linear layers in a GTMU."""

    type_width: int
    feature_width: int
    depth: int
    dropout: float


class IdentityGate(nn.Module):
    """K-Concat: ``K = A``."""

    def forward(self, pooled: Tensor, features: Tensor) -> Tensor:
        return pooled


class TanhMlpGate(nn.Module):
    """GTMU: ``K = A * tanh(MLP(A))``, or with ``use_features``, ``K = A * tanh(MLP([A; F]))``."""

    def __init__(self, config: FusionConfig, *, use_features: bool = False) -> None:
        super().__init__()
        self.use_features = use_features
        width = config.type_width
        self.mlp = nn.Sequential(nn.Linear(width + use_features * config.feature_width, width))
        for _ in range(config.depth - 1):
            self.mlp.extend([nn.ReLU(), nn.Dropout(config.dropout), nn.Linear(width, width)])

    def forward(self, pooled: Tensor, features: Tensor) -> Tensor:
        return pooled * self.mlp(torch.cat([pooled, features], 1) if self.use_features else pooled).tanh()


class GatedUnit(nn.Module):
    """GLU, GTU and GTRU: ``K = value(A W + b) * gate(A V + c)``."""

    stored_names: ClassVar = {"value_projection": "to_value", "gate_projection": "to_gate"}

    def __init__(self, config: FusionConfig, *, value: Activation, gate: Activation) -> None:
        super().__init__()
        self.value_activation, self.gate_activation = value, gate
        self.value_projection = nn.Linear(config.type_width, config.type_width)
        self.gate_projection = nn.Linear(config.type_width, config.type_width)

    def forward(self, pooled: Tensor, features: Tensor) -> Tensor:
        return self.value_activation(self.value_projection(pooled)) * self.gate_activation(self.gate_projection(pooled))


GATES: dict[str, Callable[[FusionConfig], nn.Module]] = {
    "concat": lambda _: IdentityGate(),
    "gtmu": TanhMlpGate,
    "gtmu-context": partial(TanhMlpGate, use_features=True),
    "glu": partial(GatedUnit, value=torch.clone, gate=torch.sigmoid),
    "gtu": partial(GatedUnit, value=torch.tanh, gate=torch.sigmoid),
    "gtru": partial(GatedUnit, value=torch.tanh, gate=torch.relu),
}


class Fusion(nn.Module):
    """``F ⊕ K``, where ``K`` is the gated mean embedding of a row's types, or zero for a row with no type."""

    def __init__(self, gate: str, config: FusionConfig, *, n_types: int) -> None:
        super().__init__()
        self.type_table = nn.Buffer(torch.zeros(n_types, config.type_width))
        self.gate = GATES[gate](config)
        self.width = config.feature_width + config.type_width

    def forward(self, features: Tensor, type_vectors: Tensor) -> Tensor:
        """Map ``features [B, f]`` and ``type_vectors [B, n_types]``, with values from 0 to 1, to ``[B, width]``."""
        type_counts = type_vectors.sum(1, keepdim=True)
        pooled = type_vectors @ self.type_table / type_counts.clamp(min=1)
        return torch.cat([features, self.gate(pooled, features) * (type_counts > 0)], 1)
