"""A Hugging Face transformer as a backbone."""

from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn


class TransformerBackbone(nn.Module):
    """Maps ``token_ids [B, T]`` and ``mask [B, T]`` to the last layer's hidden states ``[B, T, width]`` (eq. 2).

    ``use_inner_layer`` concatenates the states at two thirds of the depth, which retain more lexical information.
    """

    def __init__(self, transformer: Any, *, use_inner_layer: bool = False) -> None:
        super().__init__()
        if getattr(transformer, "pooler", None) is not None:
            transformer.pooler = None
        self.transformer, self.use_inner_layer = transformer, use_inner_layer
        self.width: int = transformer.config.hidden_size * (1 + use_inner_layer)
        self.hidden_state_cache: dict[bytes, Tensor] | None = None
        self._means_only = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Build a backbone with random weights from the output of ``get_config``."""
        transformer_config = transformers.AutoConfig.for_model(**config["config"])
        transformer = transformers.AutoModel.from_config(transformer_config, dtype=torch.float32)
        return cls(transformer, use_inner_layer=config["use_inner_layer"])

    def get_config(self) -> dict[str, Any]:
        """Return the architecture as JSON."""
        config = {key: value for key, value in self.transformer.config.to_dict().items() if key != "_name_or_path"}
        return {"config": config, "use_inner_layer": self.use_inner_layer}

    def freeze(self, *, means_only: bool = False) -> None:
        """Freeze all weights, and cache each text's hidden states for later epochs.

        ``means_only`` caches only their mean, which suffices for mean pooling and takes a tenth of the memory.
        """
        self.requires_grad_(False)
        self.hidden_state_cache, self._means_only = {}, means_only

    def freeze_embeddings(self) -> None:
        """Freeze the token embeddings: they are a large part of the weights, and a corpus updates few of them."""
        self.transformer.get_input_embeddings().requires_grad_(False)

    def forward(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        if (cache := self.hidden_state_cache) is None:
            return self._compute_states(token_ids, mask)
        lengths = mask.sum(1).tolist()
        keys = [row[:length].tobytes() for row, length in zip(token_ids.cpu().numpy(), lengths, strict=True)]
        if misses := [row for row, key in enumerate(keys) if key not in cache]:
            self.eval()
            for row, padded in zip(misses, self._compute_states(token_ids[misses], mask[misses]), strict=True):
                states = padded[: lengths[row]]
                cache[keys[row]] = (states.mean(0, keepdim=True) if self._means_only else states).to("cpu", torch.half)
        cached_states = nn.utils.rnn.pad_sequence([cache[key] for key in keys], batch_first=True)
        return cached_states.to(token_ids.device, torch.float32).expand(*mask.shape, -1)

    def _compute_states(self, token_ids: Tensor, mask: Tensor) -> Tensor:
        outputs = self.transformer(token_ids, attention_mask=mask.long(), output_hidden_states=self.use_inner_layer)
        if not self.use_inner_layer:
            return outputs.last_hidden_state
        layers = outputs.hidden_states[2 * len(outputs.hidden_states) // 3], outputs.last_hidden_state
        return torch.cat([nn.functional.layer_norm(states, states.shape[-1:]) for states in layers], -1)
