"""The single-task network: backbone, encoder, fusion and head (eq. 1 of the knowledge-gate paper)."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from kbgate.networks.backbones import TransformerBackbone
from kbgate.networks.encoders import ENCODERS
from kbgate.networks.fusions import GATES, Fusion, FusionConfig
from kbgate.networks.layers import Network

_STORED_KEYS = ("encoder", "fusion", "gate_depth", "head_width", "dropout", "n_types", "n_labels")


@dataclass(frozen=True)
class SingleTaskConfig:
    """The architecture above the backbone. The fields are in the order of ``_STORED_KEYS``."""

    encoder: str
    fusion: str
    gate_depth: int
    head_width: int  # of the head's hidden layer; 0 for a linear head
    dropout: float
    n_types: int
    n_labels: int


class SingleTaskNetwork(Network):
    """``logits = W (Encoder(BERT(text)) ⊕ K) + b``, with an optional hidden layer in the head."""

    kind = "classifier"

    def __init__(self, backbone: TransformerBackbone, config: SingleTaskConfig) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        self.encoder = ENCODERS[config.encoder](backbone.width)
        self.dropout = nn.Dropout(config.dropout)
        fusion_config = FusionConfig(backbone.width, self.encoder.width, config.gate_depth, config.dropout)
        self.fusion = Fusion(config.fusion, fusion_config, n_types=config.n_types) if config.fusion in GATES else None
        width = (self.fusion or self.encoder).width
        self.head = nn.Sequential()
        if config.head_width:
            self.head.extend([nn.LayerNorm(width), nn.Linear(width, config.head_width), nn.GELU(), self.dropout])
        self.head.append(nn.Linear(config.head_width or width, config.n_labels))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        backbone = TransformerBackbone.from_config(config["backbone"])
        return cls(backbone, SingleTaskConfig(*(config["shape"][key] for key in _STORED_KEYS)))

    def get_config(self) -> dict[str, Any]:
        fields = dict(zip(_STORED_KEYS, astuple(self.config), strict=True))
        return {"backbone": self.backbone.get_config(), "shape": fields}

    def forward(self, token_ids: Tensor, mask: Tensor, type_vectors: Tensor, language_ids: Tensor) -> Tensor:
        features = self.dropout(self.encoder(self.backbone(token_ids, mask), mask))
        return self.head(self.fusion(features, type_vectors) if self.fusion else features)


class Ensemble(Network):
    """Averages the logits of ``members``, which must share a tokenizer."""

    kind = "panel"

    def __init__(self, members: Sequence[SingleTaskNetwork]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls([SingleTaskNetwork.from_config(member) for member in config["members"]])

    def get_config(self) -> dict[str, Any]:
        return {"members": [cast(SingleTaskNetwork, member).get_config() for member in self.members]}

    def forward(self, token_ids: Tensor, mask: Tensor, type_vectors: Tensor, language_ids: Tensor) -> Tensor:
        return torch.stack([member(token_ids, mask, type_vectors, language_ids) for member in self.members]).mean(0)
