"""Encoders pool token states ``[B, T, d]`` with a mask ``[B, T]`` into one vector ``[B, width]`` (eq. 3).

The knowledge-gate paper specifies sizes only for TextCNN; kbgate chose the others.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from kbgate.networks.layers import AttentionPooling, BiLstm, apply_attention, compute_masked_mean

HIDDEN_WIDTH, N_HEADS = 256, 8


class Encoder(nn.Module):
    """The base class of encoders. ``width`` is the size of the output."""

    stored_names: ClassVar = {"projection": "narrow"}  # for the attention encoders

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width


class ClsPooling(Encoder):
    """BERT's [CLS] state (eq. 4)."""

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return states[:, 0]


class MeanPooling(Encoder):
    """The mean of the token states."""

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return compute_masked_mean(states, mask)


class TextCnn(Encoder):
    """100 filters each of kernel sizes 3, 4 and 5, then ReLU and max pooling over time (Kim 2014)."""

    KERNEL_SIZES, N_FILTERS = (3, 4, 5), 100

    def __init__(self, input_width: int) -> None:
        super().__init__(self.N_FILTERS * len(self.KERNEL_SIZES))
        self.filters = nn.ModuleList(nn.Conv1d(input_width, self.N_FILTERS, size) for size in self.KERNEL_SIZES)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        channels = (states * mask.unsqueeze(-1)).transpose(1, 2)
        lengths = mask.sum(1, keepdim=True)
        window_starts = torch.arange(mask.shape[1], device=mask.device)
        pooled = []
        for size, convolution in zip(self.KERNEL_SIZES, self.filters, strict=True):
            activations = convolution(nn.functional.pad(channels, (0, size - 1))).relu()
            # A text shorter than the kernel keeps its first window, padded with zeros.
            is_valid = window_starts <= (lengths - size).clamp(min=0)
            pooled.append((activations * is_valid.unsqueeze(1)).amax(2))
        return torch.cat(pooled, 1)


class BiLstmEncoder(Encoder):
    """The final state of each direction of a BiLSTM."""

    def __init__(self, input_width: int) -> None:
        super().__init__(HIDDEN_WIDTH)
        self.lstm = BiLstm(input_width, self.width)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.lstm.get_final_states(self.lstm(states, mask), mask)


class BiRnnAttention(Encoder):
    """A BiLSTM's final states, concatenated with their attention over all states (Liu and Lane 2016)."""

    def __init__(self, input_width: int) -> None:
        super().__init__(2 * HIDDEN_WIDTH)
        self.lstm = BiLstm(input_width, HIDDEN_WIDTH)
        self.query = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        outputs = self.lstm(states, mask)
        final_states = self.lstm.get_final_states(outputs, mask)
        scores = (outputs * self.query(final_states).unsqueeze(1)).sum(-1) / math.sqrt(HIDDEN_WIDTH)
        return torch.cat([final_states, apply_attention(outputs, scores, mask)], 1)


class WordHan(Encoder):
    """The word level of a hierarchical attention network: a recurrent layer and a learned query (Yang et al. 2016)."""

    def __init__(self, input_width: int) -> None:
        super().__init__(HIDDEN_WIDTH)
        self.lstm = BiLstm(input_width, self.width)
        self.pooling = AttentionPooling(self.width)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.pooling(self.lstm(states, mask), mask)


class MultiHeadAttention(Encoder):
    """One layer of self-attention, then mean pooling (Vaswani et al. 2017)."""

    def __init__(self, input_width: int) -> None:
        super().__init__(HIDDEN_WIDTH)
        self.projection = nn.Linear(input_width, self.width)
        self.attention = nn.MultiheadAttention(self.width, N_HEADS, batch_first=True)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        projected = self.projection(states)
        attended, _ = self.attention(projected, projected, projected, key_padding_mask=~mask, need_weights=False)
        return compute_masked_mean(attended, mask)


class TransformerBlock(Encoder):
    """One Transformer encoder layer, then mean pooling (Vaswani et al. 2017)."""

    def __init__(self, input_width: int) -> None:
        super().__init__(HIDDEN_WIDTH)
        self.projection = nn.Linear(input_width, self.width)
        self.block = nn.TransformerEncoderLayer(self.width, N_HEADS, 2 * self.width, batch_first=True)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return compute_masked_mean(self.block(self.projection(states), src_key_padding_mask=~mask), mask)


ENCODERS: dict[str, type[Encoder]] = {
    "cls": ClsPooling,
    "mean": MeanPooling,
    "textcnn": TextCnn,
    "bilstm": BiLstmEncoder,
    "birnn-attention": BiRnnAttention,
    "han": WordHan,
    "multihead": MultiHeadAttention,
    "transformer": TransformerBlock,
}
