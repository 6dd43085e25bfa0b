"""The base class of all networks, and shared layers. No layer's output depends on padding."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn


class Network(nn.Module):
    """The interface that ``TorchBackend`` and serialization require."""

    kind: ClassVar[str]  # the class tag in saved models
    has_token_vectors: ClassVar[bool] = False  # the vector input is [B, T, n_types] instead of [B, n_types]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Build a network with random weights from the output of ``get_config``."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """Return the architecture as JSON."""
        raise NotImplementedError

    def forward(self, token_ids: Tensor, mask: Tensor, type_vectors: Tensor, language_ids: Tensor) -> Tensor:
        """Map ``[B, T]``, ``[B, T]``, ``[B, n_types]`` and ``[B]`` to the concatenated logits of all tasks."""
        raise NotImplementedError

    def get_weight_keys(self) -> dict[str, str]:
        """Map each ``state_dict`` name to its key in the weights file.

        A module whose attribute names differ from the stored ones declares ``stored_names``: attribute to key.
        """
        modules = self.named_modules(remove_duplicate=False)
        stored_names = {path: getattr(module, "stored_names", {}) for path, module in modules}
        keys = {}
        for name in self.state_dict():
            path = name.split(".")
            parts = (stored_names.get(".".join(path[:depth]), {}).get(part, part) for depth, part in enumerate(path))
            keys[name] = ".".join(parts)
        return keys


def compute_masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Average ``states [B, T, d]`` over the tokens in ``mask [B, T]``, giving ``[B, d]``."""
    weights = mask.unsqueeze(-1).to(states.dtype)
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


def apply_attention(states: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    """Average ``states [B, T, d]``, weighted by the masked softmax of ``scores [B, T]``, giving ``[B, d]``."""
    weights = scores.masked_fill(~mask, -torch.inf).softmax(1)
    return (states * weights.unsqueeze(-1)).sum(1)


class AttentionPooling(nn.Module):
    """Additive attention with a learned query: ``softmax(q · tanh(W h + b))`` (Yang et al. 2016)."""

    stored_names: ClassVar = {"key_projection": "keys"}

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key_projection = nn.Linear(width, width)
        self.query = nn.Linear(width, 1, bias=False)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """Map ``states [B, T, d]`` and ``mask [B, T]`` to ``[B, d]``."""
        return apply_attention(states, self.query(self.key_projection(states).tanh()).squeeze(-1), mask)


class BiLstm(nn.Module):
    """A bidirectional LSTM, whose ``width`` is the sum of both directions.

    It uses two unidirectional LSTMs, because packed sequences disable the CPU's fused kernel.
    """

    stored_names: ClassVar = {"forward_lstm": "forwards", "backward_lstm": "backwards"}

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.forward_lstm = nn.LSTM(input_width, width // 2, batch_first=True)
        self.backward_lstm = nn.LSTM(input_width, width - width // 2, batch_first=True)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """Map ``states [B, T, d]`` and ``mask [B, T]`` to ``[B, T, width]``."""
        forward_states, _ = self.forward_lstm(states)
        backward_states, _ = self.backward_lstm(_reverse_tokens(states, mask))
        return torch.cat([forward_states, _reverse_tokens(backward_states, mask)], -1)

    def get_final_states(self, outputs: Tensor, mask: Tensor) -> Tensor:
        """Concatenate each direction's last state in ``outputs [B, T, width]``, giving ``[B, width]``."""
        forward_width = self.forward_lstm.hidden_size
        return torch.cat([_reverse_tokens(outputs, mask)[:, 0, :forward_width], outputs[:, 0, forward_width:]], -1)


def _reverse_tokens(states: Tensor, mask: Tensor) -> Tensor:
    """Reverse the tokens in each row of ``states``. Padding stays at the end."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    indices = torch.where(mask, mask.sum(1, keepdim=True) - 1 - positions, positions)
    return states.gather(1, indices.unsqueeze(-1).expand_as(states))
