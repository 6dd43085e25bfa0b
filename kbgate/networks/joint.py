"""The joint network of Masumura et al., and the discriminators of its adversarial training.

    h = LanguageEncoder_i(Backbone(text))    u = TaskEncoder_j(h)    logits_j = Head_j(AttentionPooling_j(u) ⊕ K_j)

The paper's backbone is a word embedding and its encoders are BiLSTMs. With a transformer, the encoders are adapters.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from kbgate.networks.backbones import TransformerBackbone
from kbgate.networks.fusions import Fusion, FusionConfig
from kbgate.networks.layers import AttentionPooling, BiLstm, Network

TYPE_WIDTH, GATE_DEPTH, ADAPTER_WIDTH = 64, 3, 64
_STORED_KEYS = ("n_languages", "n_labels", "n_types", "dropout", "n_words", "word_width", "lstm_width")


@dataclass(frozen=True)
class JointConfig:
    """The architecture above the backbone. The fields are in the order of ``_STORED_KEYS``."""

    n_languages: int
    n_labels: list[int]  # per task
    n_types: int  # 0 for no fusion
    dropout: float
    n_words: int = 0  # this and the next two fields apply only to a word-embedding backbone
    word_width: int = 0
    lstm_width: int = 0


class Adapter(nn.Module):
    """``x + Up(GELU(Down(x)))``, initialized to the identity so that it preserves the pretrained states."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, ADAPTER_WIDTH), nn.Linear(ADAPTER_WIDTH, width)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return states + self.up(nn.functional.gelu(self.down(states)))


class PooledHead(nn.Module):
    """Attention pooling and a linear layer (eq. 4 and 5), with a GTMU fusion between them if ``n_types`` > 0."""

    def __init__(self, width: int, n_classes: int, *, n_types: int = 0, dropout: float = 0.0) -> None:
        super().__init__()
        self.pooling = AttentionPooling(width)
        fusion_config = FusionConfig(TYPE_WIDTH, width, GATE_DEPTH, dropout)
        self.fusion = Fusion("gtmu", fusion_config, n_types=n_types) if n_types else None
        if self.fusion:
            nn.init.normal_(self.fusion.type_table)  # there is no language model to embed the type names
        self.output = nn.Linear(self.fusion.width if self.fusion else width, n_classes)

    def forward(self, states: Tensor, mask: Tensor, type_vectors: Tensor | None = None) -> Tensor:
        """Map ``states [B, T, width]``, ``mask [B, T]`` and ``type_vectors [B, n_types]`` to ``[B, n_classes]``."""
        pooled = self.pooling(states, mask)
        return self.output(self.fusion(pooled, type_vectors) if self.fusion else pooled)


class JointNetwork(Network):
    """One encoder per language, then one encoder and one head per task. ``backbone=None`` uses word embeddings."""

    kind = "joint"

    def __init__(self, backbone: TransformerBackbone | None, config: JointConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone or nn.Embedding(config.n_words, config.word_width)
        self.width = width = backbone.width if backbone else config.lstm_width
        self.dropout = nn.Dropout(config.dropout)
        self.language_encoders, self.task_encoders = (
            nn.ModuleList(Adapter(width) if backbone else BiLstm(input_width, width) for _ in range(count))
            for input_width, count in ((config.word_width, config.n_languages), (width, len(config.n_labels)))
        )
        self.heads = nn.ModuleList(
            PooledHead(width, n_labels, n_types=config.n_types, dropout=config.dropout) for n_labels in config.n_labels
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        backbone = config["backbone"] and TransformerBackbone.from_config(config["backbone"])
        return cls(backbone, JointConfig(*(config["shape"][key] for key in _STORED_KEYS)))

    def get_config(self) -> dict[str, Any]:
        backbone = self.backbone.get_config() if isinstance(self.backbone, TransformerBackbone) else None
        return {"backbone": backbone, "shape": dict(zip(_STORED_KEYS, astuple(self.config), strict=True))}

    def forward(self, token_ids: Tensor, mask: Tensor, type_vectors: Tensor, language_ids: Tensor) -> Tensor:
        embeddings = self._embed_tokens(token_ids, mask, language_ids)
        # Run every language encoder and select by index: data-dependent branches cannot be exported to ONNX.
        states = torch.stack([encoder(embeddings, mask) for encoder in self.language_encoders], 1)
        states = states[torch.arange(states.shape[0], device=states.device), language_ids]
        tasks = zip(self.task_encoders, self.heads, strict=True)
        return torch.cat([head(encoder(states, mask), mask, type_vectors) for encoder, head in tasks], 1)

    def encode_cell(self, token_ids: Tensor, mask: Tensor, language_id: int, task_id: int) -> tuple[Tensor, Tensor]:
        """Return ``h`` and ``u``, each ``[B, T, width]``, for a batch of one language and one task (eq. 1 to 3)."""
        embeddings = self._embed_tokens(token_ids, mask, token_ids.new_full(token_ids.shape[:1], language_id))
        language_states = self.dropout(self.language_encoders[language_id](self.dropout(embeddings), mask))
        return language_states, self.dropout(self.task_encoders[task_id](language_states, mask))

    def _embed_tokens(self, token_ids: Tensor, mask: Tensor, language_ids: Tensor) -> Tensor:
        if isinstance(self.backbone, TransformerBackbone):
            return self.backbone(token_ids, mask)
        # The first n_languages embeddings are the per-language unknown words.
        return self.backbone(torch.where(token_ids == 0, language_ids[:, None], token_ids))


def reverse_gradient(states: Tensor) -> Tensor:
    """Return ``states`` unchanged, and negate their gradient in the backward pass."""
    return 2 * states.detach() - states


class Discriminators(nn.Module):
    """Task classifiers on ``h``, one per language, or language classifiers on ``u``, one per task (eq. 6 to 11)."""

    def __init__(self, width: int, classes: Mapping[int, list[int]]) -> None:
        """``classes`` maps each group id (a language or a task) to the class ids of its discriminator."""
        super().__init__()
        self.classes = dict(classes)
        self.heads = nn.ModuleList(PooledHead(width, len(class_ids)) for class_ids in self.classes.values())

    def forward(self, states: Tensor, mask: Tensor, group_id: int, class_id: int) -> tuple[Tensor, Tensor]:
        """Return the logits ``[B, n]`` of the discriminator of ``group_id``, and targets ``[B]`` for ``class_id``."""
        logits = self.heads[list(self.classes).index(group_id)](reverse_gradient(states), mask)
        return logits, torch.full((len(logits),), self.classes[group_id].index(class_id), device=logits.device)
