"""The training strategy of a single-task network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import override

import numpy as np
import torch
from torch import Tensor

from kbgate.model.backends import pad_inputs
from kbgate.model.neural import TextTokenizer
from kbgate.networks.fusions import GATES
from kbgate.networks.layers import compute_masked_mean
from kbgate.networks.pretrained import PretrainedBackbone, load_backbone
from kbgate.networks.single_task import SingleTaskConfig, SingleTaskNetwork
from kbgate.networks.torch_backend import convert_to_tensors, create_autocast
from kbgate.progress import track_task
from kbgate.training.hyperparameters import NETWORK
from kbgate.training.loop import CellBatch, CellDatasets, EncodedDataset, TrainingData, TrainingStrategy
from kbgate.training.settings import Settings

# Frozen backbones with their hidden-state caches, shared between fits on one corpus.
type BackboneCache = dict[tuple[object, ...], PretrainedBackbone]


class SingleTaskStrategy(TrainingStrategy[Settings]):
    """Adam on cross-entropy, for the only cell of a 1 x 1 grid."""

    def __init__(
        self, settings: Settings, pretrained: PretrainedBackbone, domains: Mapping[str, str], label_count: int
    ) -> None:
        super().__init__(settings, pretrained.backbone, TextTokenizer(pretrained.tokenizer), list(domains))
        self.backbone, self.display_names = pretrained.backbone, list(domains.values())
        self.config = SingleTaskConfig(
            encoder=settings.encoder,
            fusion=settings.fusion if domains else "none",
            gate_depth=settings.gate_depth,
            head_width=settings.head_width,
            dropout=settings.dropout,
            n_types=len(domains),
            n_labels=label_count,
        )

    @override
    def build_module(self) -> None:
        self.module = self.network = network = SingleTaskNetwork(self.backbone, self.config).to(self.device).eval()
        if network.fusion:
            # Eq. 5 and 6: the type embeddings are the pretrained backbone's encodings of the domains' display names.
            languages = np.zeros(len(self.display_names), np.int64)
            names, _ = self.tokenizer.encode_batch(self.display_names, languages)
            token_ids, mask, *_ = convert_to_tensors(pad_inputs(names, np.zeros(0, "f"), languages), self.device)
            with torch.no_grad():
                network.fusion.type_table.copy_(compute_masked_mean(self.backbone(token_ids, mask), mask))

    @override
    def prepare_fit(self, train: TrainingData, validation: CellDatasets) -> None:
        super().prepare_fit(train, validation if self.settings.patience else {})
        for dataset in () if self.settings.fine_tune else (*self.validation.values(), *self.train.values()):
            with track_task("Caching hidden states", len(dataset.rows)) as advance, create_autocast(self.device):
                for indices in dataset.iter_inference_batches():
                    self.backbone(*dataset.collate_rows(indices, self.device)[:2])
                    advance(len(indices))

    @override
    def sample_batches(self, rng: np.random.Generator) -> list[CellBatch]:
        [(cell, dataset)] = self.train.items()
        return [CellBatch(cell, indices) for indices in dataset.sample_batches(self.settings.batch_size, rng)]

    @override
    def compute_logits(self, dataset: EncodedDataset, batch: CellBatch) -> tuple[Tensor, float]:
        token_ids, mask, type_vectors, languages = dataset.collate_rows(batch.indices, self.device)
        if self.module.training:
            type_vectors = type_vectors * (torch.rand_like(type_vectors) >= self.settings.type_dropout)
        return self.network(token_ids, mask, type_vectors, languages), 0.0

    @override
    def should_average_weights(self) -> bool:
        """Short fine-tuning runs from one initialization, with a linear head, are close enough to average."""
        config = self.config
        has_linear_head = config.encoder in ("mean", "cls") and config.fusion not in GATES and not config.head_width
        return self.settings.fine_tune and has_linear_head and self.row_count <= NETWORK.small_corpus_rows


def prepare_backbone(
    directory: Path, texts: Sequence[str], settings: Settings, cache: BackboneCache
) -> PretrainedBackbone:
    """Load the backbone in ``directory``. A frozen one is stored in, or taken from, ``cache``."""
    layers, max_tokens, means_only = settings.layers, settings.max_tokens, settings.encoder == "mean"
    # The members of an ensemble must not share a backbone, since a safetensors file cannot hold shared tensors.
    key = directory, layers, max_tokens, settings.use_inner_layer, means_only, settings.frozen_twin
    if not settings.fine_tune and key in cache:
        return cache[key]
    pretrained = load_backbone(
        directory, texts, layers=layers, max_tokens=max_tokens, use_inner_layer=settings.use_inner_layer
    )
    if settings.fine_tune:
        pretrained.backbone.freeze_embeddings()
    else:
        pretrained.backbone.freeze(means_only=means_only)
        cache[key] = pretrained
    return pretrained
