"""Fitting the slot CNN above a frozen transformer, with the intent as a second task."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import vstack
from torch import Tensor, nn

from kbgate.model.slot_features import MatchEncoder
from kbgate.model.slot_network import (
    UNKNOWN_TOKEN_ID,
    SlotNetwork,
    compute_token_states,
    find_token_ids,
    pad_token_indices,
)
from kbgate.model.slot_tokens import HashArray
from kbgate.networks.pretrained import PretrainedBackbone, load_backbone
from kbgate.networks.slot_tagger import SlotCnn, SubwordStateNetwork
from kbgate.networks.torch_backend import TorchBackend, choose_device
from kbgate.progress import track_task
from kbgate.training.dataset import IntArray
from kbgate.training.hyperparameters import NETWORK
from kbgate.training.settings import BaseSettings
from kbgate.training.slot_data import UNKNOWN_TAG, TaggedBatch
from kbgate.training.slot_hyperparameters import SLOT_NETWORK

_EXPORT_TOKEN_COUNT = 10  # the exporter's example inputs use the first token IDs, which a tiny corpus may lack


class SlotCorpus(NamedTuple):
    """Real rows, followed in training by synthetic ones."""

    real: list[TaggedBatch]
    synthetic: list[TaggedBatch]
    match_encoder: MatchEncoder
    label_count: int
    tag_count: int


def fit_slot_network(corpus: SlotCorpus, backbone_directory: Path, settings: BaseSettings) -> SlotNetwork:
    """Fit the CNN, and the projection of the states of the first layers of the backbone."""
    texts = [text for batch in corpus.real for text in batch.tokens.normalized.texts]
    pretrained = load_backbone(backbone_directory, texts, layers=SLOT_NETWORK.layers, max_tokens=settings.max_tokens)
    device = choose_device(settings.device)
    torch.manual_seed(settings.seed)
    state_network = SubwordStateNetwork(pretrained.backbone.requires_grad_(False), SLOT_NETWORK.width).to(device)
    vocabulary, embeddings = _build_embeddings([*corpus.real, *corpus.synthetic], pretrained)
    cnn = SlotCnn(
        vocabulary_size=len(vocabulary) + _EXPORT_TOKEN_COUNT,
        match_width=corpus.match_encoder.width,
        width=SLOT_NETWORK.width,
        label_count=corpus.label_count,
        tag_count=corpus.tag_count,
        dropout=SLOT_NETWORK.dropout,
    ).to(device)
    cnn.token_embeddings.weight.data[: len(embeddings), : embeddings.shape[1]] = embeddings
    data = _TrainingData(corpus, vocabulary, pretrained, device)
    parameters = [*cnn.parameters(), *state_network.projection.parameters()]
    optimizer = torch.optim.AdamW(parameters, weight_decay=SLOT_NETWORK.weight_decay, fused=True)
    step_count = int(np.clip(SLOT_NETWORK.steps_per_row * len(texts), *SLOT_NETWORK.step_bounds))
    rng = np.random.default_rng(settings.seed)
    with track_task("Training the slot network", step_count) as advance:
        for step, rows in zip(range(step_count), data.iter_batches(rng), strict=False):
            progress = (step + 0.5) / step_count
            rate_factor = min(progress / SLOT_NETWORK.warmup_ratio, 1 - progress)
            optimizer.param_groups[0]["lr"] = SLOT_NETWORK.learning_rate * rate_factor
            optimizer.zero_grad()
            data.compute_loss(cnn, state_network.projection, rows, rng).backward()
            optimizer.step()
            advance(1)
    backends = TorchBackend(state_network, device), TorchBackend(cnn, device)
    return SlotNetwork(pretrained.tokenizer, vocabulary, *backends, SLOT_NETWORK.width)


class _TrainingData:
    """All rows as columns. Transformer states are costly, so only real rows and the first synthetic ones have them."""

    def __init__(
        self, corpus: SlotCorpus, vocabulary: HashArray, pretrained: PretrainedBackbone, device: torch.device
    ) -> None:
        batches, self.device = [*corpus.real, *corpus.synthetic], device
        self.lengths = np.concatenate([np.diff(batch.tokens.bounds) for batch in batches])
        self.starts = self.lengths.cumsum() - self.lengths
        self.label_ids = np.concatenate([batch.label_ids for batch in batches])
        self.tags = np.concatenate([batch.tags for batch in batches])
        self.token_ids = find_token_ids(vocabulary, np.concatenate([batch.tokens.hashes for batch in batches]))
        self.matches = vstack([corpus.match_encoder.encode_tokens(len(b.tokens), b.matches) for b in batches], "csr")
        self.real_count = sum(len(batch.label_ids) for batch in corpus.real)
        encoded = [*corpus.real, *corpus.synthetic[: SLOT_NETWORK.synthetic_state_batches]]
        self.states = _compute_states(encoded[: SLOT_NETWORK.max_state_batches], pretrained, device)

    def iter_batches(self, rng: np.random.Generator) -> Iterator[IntArray]:
        """Yield row indices without end. The rows of a batch have similar lengths, which saves padding."""
        is_real = np.arange(len(self.lengths)) < self.real_count
        # The more real rows there are, the less the synthetic ones add.
        synthetic_mass = min(self.real_count, SLOT_NETWORK.max_synthetic_mass)
        weights = np.where(is_real, 1, synthetic_mass / (~is_real).sum()) * (self.lengths > 0)
        while True:
            rows = rng.choice(len(weights), SLOT_NETWORK.batch_size**2, p=weights / weights.sum())
            rows = rows[np.argsort(self.lengths[rows] * rng.uniform(1, NETWORK.length_jitter, len(rows)))]
            yield from rng.permutation(rows.reshape(-1, SLOT_NETWORK.batch_size))

    def compute_loss(self, cnn: SlotCnn, projection: nn.Linear, rows: IntArray, rng: np.random.Generator) -> Tensor:
        """Return the tag loss per row plus the weighted intent loss, with each input dropped at random."""
        lengths = np.minimum(self.lengths[rows], SLOT_NETWORK.max_training_tokens)
        indices, mask = pad_token_indices(self.starts[rows], self.starts[rows] + lengths)
        inputs = cnn.embed_tokens(self._to_tensor(self.token_ids[indices]))
        keeps_states = rng.random((len(rows), 1)) >= SLOT_NETWORK.row_state_dropout
        has_state = mask & (indices < len(self.states)) & keeps_states
        states = self.states[torch.from_numpy(indices[has_state])].to(self.device).float()
        noise = _draw_dropout_mask(rng, (len(states), projection.in_features), SLOT_NETWORK.state_dropout)
        inputs = inputs.index_put((self._to_tensor(has_state),), projection(states * self._to_tensor(noise)), True)
        inputs = inputs * self._to_tensor(rng.random((*mask.shape, 1)) >= SLOT_NETWORK.token_dropout)
        matches = self.matches[indices.ravel()]
        weights = matches.data * _draw_dropout_mask(rng, (matches.nnz,), SLOT_NETWORK.match_dropout)
        columns, offsets = (self._to_tensor(array.astype(np.int64)) for array in (matches.indices, matches.indptr[:-1]))
        table = cnn.match_projection.weight.T.contiguous()
        bags = nn.functional.embedding_bag(
            columns, table, offsets, mode="sum", per_sample_weights=self._to_tensor(weights)
        )
        label_ids = self.label_ids[rows]
        # At inference the label is a prediction, so it is sometimes hidden or wrong here.
        draws, label_count = rng.random(len(rows)), cnn.intent_head.out_features
        given_ids = np.where(draws < SLOT_NETWORK.label_dropout, label_count, label_ids)
        given_ids = np.where(draws < SLOT_NETWORK.label_noise, rng.integers(label_count, size=len(rows)), given_ids)
        tag_logits, intent_logits = cnn.compute_logits(
            inputs + bags.view_as(inputs), self._to_tensor(mask), self._to_tensor(given_ids)
        )
        tags = self._to_tensor(np.where(mask, self.tags[indices], UNKNOWN_TAG))
        tag_loss = nn.functional.cross_entropy(
            tag_logits.flatten(0, 1), tags.flatten(), ignore_index=UNKNOWN_TAG, reduction="sum"
        )
        intent_loss = nn.functional.cross_entropy(intent_logits, self._to_tensor(label_ids))
        return tag_loss / len(rows) + SLOT_NETWORK.intent_weight * intent_loss

    def _to_tensor(self, array: np.typing.NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _draw_dropout_mask(
    rng: np.random.Generator, shape: tuple[int, ...], probability: float
) -> np.typing.NDArray[np.float32]:
    """Return inverted dropout factors. NumPy draws them several times faster than torch does on a CPU."""
    return (rng.integers(256, size=shape, dtype=np.uint8) >= 256 * probability) * np.float32(1 / (1 - probability))


def _compute_states(batches: Sequence[TaggedBatch], pretrained: PretrainedBackbone, device: torch.device) -> Tensor:
    """Return the frozen ``[token, hidden]`` states of ``batches`` in float16."""
    identity = SubwordStateNetwork(pretrained.backbone, 1)
    identity.projection = nn.Identity()  # type: ignore[assignment]
    backend, parts = TorchBackend(identity, device), []
    with track_task("Encoding for the slot network", sum(len(batch.label_ids) for batch in batches)) as advance:
        for batch in batches:
            rows = np.arange(len(batch.label_ids))
            states = compute_token_states(pretrained.tokenizer, backend, batch.tokens, rows, pretrained.backbone.width)
            parts.append(torch.from_numpy(states).half())
            advance(len(rows))
    return torch.cat(parts)


def _build_embeddings(batches: Sequence[TaggedBatch], pretrained: PretrainedBackbone) -> tuple[HashArray, Tensor]:
    """Return the sorted hashes of the repeated tokens, and the principal components of their pretrained embeddings."""
    hashes = np.concatenate([batch.tokens.hashes for batch in batches])
    distinct, first_indices, counts = np.unique(hashes, return_index=True, return_counts=True)
    kept = np.sort(np.argsort(-counts, kind="stable")[: min((counts > 1).sum(), SLOT_NETWORK.max_vocabulary_size)])
    strings: list[str] = []
    for tokens in (batch.tokens for batch in batches):
        joined = tokens.normalized.decode_joined()
        strings += [joined[start:end] for start, end in zip(tokens.starts.tolist(), tokens.ends.tolist(), strict=True)]
    words = [strings[index] for index in first_indices[kept]]
    table = pretrained.backbone.transformer.get_input_embeddings().weight.detach().cpu()
    encodings = pretrained.tokenizer.encode_batch(["", *words], add_special_tokens=False)
    vectors = torch.stack([table[encoding.ids or [UNKNOWN_TOKEN_ID]].mean(0) for encoding in encodings])
    vectors -= vectors.mean(0)
    components = vectors @ torch.linalg.svd(vectors, full_matrices=False).Vh[: SLOT_NETWORK.width].T
    components *= SLOT_NETWORK.embedding_std / components.std(correction=0).clamp(min=1e-6)
    return np.append(np.uint32(0), distinct[kept]), components
