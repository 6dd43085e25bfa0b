"""The slot tagger's networks: a frozen transformer's projected states, and a dilated CNN that tags tokens."""

from typing import Any, Self

from torch import Tensor, nn

from kbgate.networks.backbones import TransformerBackbone
from kbgate.networks.layers import Network

_DILATIONS = (1, 2, 1, 2)
_POOLED_LAYERS = (1, 2)  # these add a max-pooled sentence vector; the first also feeds the intent head
_POOLED_SCALE = 0.3
_MASK_PENALTY = 1e4


class SubwordStateNetwork(Network):
    """Projects each subword's hidden state to ``width``. The output is ``[B * T, width]``."""

    kind = "subword-states"

    def __init__(self, backbone: TransformerBackbone, width: int) -> None:
        super().__init__()
        self.backbone, self.projection = backbone, nn.Linear(backbone.width, width, bias=False)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(TransformerBackbone.from_config(config["backbone"]), config["width"])

    def get_config(self) -> dict[str, Any]:
        return {"backbone": self.backbone.get_config(), "width": self.projection.out_features}

    def forward(self, token_ids: Tensor, mask: Tensor, type_vectors: Tensor, language_ids: Tensor) -> Tensor:
        return self.projection(self.backbone(token_ids, mask)).flatten(0, 1)


class SlotCnn(Network):
    """Residual convolutions over token embeddings, KB match features and transformer states.

    Its vector input is per token: the match features followed by the projected state. Its ID input is the label.
    """

    kind = "slot-cnn"
    has_token_vectors = True

    def __init__(
        self,
        *,
        vocabulary_size: int,
        match_width: int,
        width: int,
        label_count: int,
        tag_count: int,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.token_embeddings = nn.Embedding(vocabulary_size, width)
        self.token_projection = nn.Linear(width, width)
        self.match_projection = nn.Linear(match_width, width, bias=False)
        self.label_embeddings = nn.Embedding(label_count + 1, width)  # the last stands for an unknown label
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(len(_DILATIONS) + 1))
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, 3, padding=size, dilation=size) for size in _DILATIONS
        )
        self.pooled_projections = nn.ModuleList(nn.Linear(width, width) for _ in _POOLED_LAYERS)
        self.intent_head, self.tag_head = nn.Linear(width, label_count), nn.Linear(width, tag_count)
        self.dropout = nn.Dropout(dropout)
        nn.init.normal_(self.match_projection.weight, std=0.05)
        nn.init.normal_(self.label_embeddings.weight, std=0.2)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(
            **{key: config[key] for key in ("vocabulary_size", "match_width", "width", "label_count", "tag_count")}
        )

    def get_config(self) -> dict[str, Any]:
        return {
            "vocabulary_size": self.token_embeddings.num_embeddings,
            "match_width": self.match_projection.in_features,
            "width": self.tag_head.in_features,
            "label_count": self.intent_head.out_features,
            "tag_count": self.tag_head.out_features,
        }

    def forward(self, token_ids: Tensor, mask: Tensor, token_vectors: Tensor, label_ids: Tensor) -> Tensor:
        """Map ``[B, T]``, ``[B, T]``, ``[B, T, match_width + width]`` and ``[B]`` to tag log probabilities."""
        matches, states = token_vectors.split([self.match_projection.in_features, self.tag_head.in_features], -1)
        inputs = self.embed_tokens(token_ids) + states + self.match_projection(matches)
        return self.compute_logits(inputs, mask, label_ids)[0].log_softmax(-1)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        """Map ``[B, T]`` to ``[B, T, width]``."""
        return self.token_projection(self.dropout(self.token_embeddings(token_ids)))

    def compute_logits(self, inputs: Tensor, mask: Tensor, label_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``inputs [B, T, width]`` to tag logits ``[B, T, tag]`` and intent logits ``[B, label]``."""
        weights, sentence_vectors = mask.unsqueeze(-1).to(inputs.dtype), []
        for layer, convolution in enumerate(self.convolutions):
            normalized = self.norms[layer](inputs) * weights
            update = convolution(self.dropout(normalized).transpose(1, 2)).transpose(1, 2)
            inputs = inputs + self.dropout(nn.functional.gelu(update))
            if layer in _POOLED_LAYERS:
                sentence_vectors.append((normalized - _MASK_PENALTY * (1 - weights)).amax(1))
                context = _POOLED_SCALE * self.pooled_projections[len(sentence_vectors) - 1](sentence_vectors[-1])
                # The label enters above the intent head, which would otherwise only copy it.
                inputs = inputs + (context + self.label_embeddings(label_ids) * (len(sentence_vectors) == 1))[:, None]
        return self.tag_head(self.dropout(self.norms[-1](inputs))), self.intent_head(self.dropout(sentence_vectors[0]))
