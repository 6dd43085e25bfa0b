"""The training strategy of a joint network: ``L_o + alpha L_x + beta L_y`` with gradient reversal (eq. 12 to 19)."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import override

import numpy as np
import torch
from tokenizers import Tokenizer, models
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from kbgate.model.neural import TextTokenizer
from kbgate.networks.joint import Discriminators, JointConfig, JointNetwork
from kbgate.networks.pretrained import load_backbone
from kbgate.text.segmentation import split_words
from kbgate.training.dataset import CellKey, Dataset, Grid
from kbgate.training.hyperparameters import NETWORK
from kbgate.training.loop import CellBatch, EncodedDataset, TrainingStrategy
from kbgate.training.settings import JointSettings
from kbgate.training.validation import DiscriminatorClasses

type DiscriminatorKey = tuple[str, int]  # ("task", language index) or ("language", task index)
type DiscriminatorOutputs = dict[DiscriminatorKey, tuple[Tensor, Tensor]]  # logits, targets


class AdversarialModel(nn.Module):
    """A joint network with the discriminators that only training uses."""

    def __init__(self, network: JointNetwork, classes: DiscriminatorClasses) -> None:
        super().__init__()
        self.network = network
        self.task_discriminators = Discriminators(network.width, classes["task"])
        self.language_discriminators = Discriminators(network.width, classes["language"])

    def forward(self, inputs: tuple[Tensor, ...], cell: CellKey) -> tuple[Tensor, DiscriminatorOutputs]:
        """Return the task logits, and the outputs of each discriminator that ``cell`` has."""
        (token_ids, mask, type_vectors, _), (language, task), outputs = inputs, cell, {}
        language_states, task_states = self.network.encode_cell(token_ids, mask, language, task)
        if language in self.task_discriminators.classes:
            outputs["task", language] = self.task_discriminators(language_states, mask, language, task)
        if task in self.language_discriminators.classes:
            outputs["language", task] = self.language_discriminators(task_states, mask, task, language)
        return self.network.heads[task](task_states, mask, type_vectors), outputs


class AdversarialStrategy(TrainingStrategy[JointSettings]):
    """Adam above the transformer in ``directory`` or, without one, the paper's word embeddings and SGD."""

    def __init__(
        self,
        settings: JointSettings,
        directory: Path | None,
        domains: Mapping[str, str],
        grid: Grid,
        train: Dataset,
        classes: DiscriminatorClasses,
    ) -> None:
        self.classes, self.backbone = classes, None
        sizes = len(grid.languages), [len(labels) for labels in grid.labels.values()]
        if directory:
            texts = grid.dataset.select(~grid.is_dev).texts
            pretrained = load_backbone(directory, texts, layers=settings.layers, max_tokens=settings.max_tokens)
            pretrained.backbone.freeze_embeddings()
            self.backbone, tokenizer = pretrained.backbone, TextTokenizer(pretrained.tokenizer)
            self.config = JointConfig(*sizes, 0, settings.dropout)  # only the linear branch uses the KB
        else:
            tokenizer = build_word_tokenizer(train, grid.languages, settings.max_tokens)
            widths = tokenizer.backend_tokenizer.get_vocab_size(), settings.word_width, settings.lstm_width
            self.config = JointConfig(*sizes, len(domains), settings.dropout, *widths)
            self.max_gradient_norm = NETWORK.sgd_max_gradient_norm
        super().__init__(settings, self.backbone, tokenizer, list(domains))

    @override
    def build_module(self) -> None:
        self.network = network = JointNetwork(self.backbone, self.config)
        self.module = AdversarialModel(network, self.classes).to(self.device)

    @override
    def create_optimizer(self) -> torch.optim.Optimizer:
        if self.backbone:
            return super().create_optimizer()
        return torch.optim.SGD(self.module.parameters(), self.settings.learning_rate)

    @override
    def get_rate_factor(self, cell: CellKey, epoch: int, progress: float) -> float:
        """With SGD, decay a cell's rate after each increase of its validation loss. The refit replays this schedule."""
        if self.backbone:
            return super().get_rate_factor(cell, epoch, progress)
        losses = self.validation_losses[cell][:epoch]
        return NETWORK.sgd_rate_decay ** sum(later > earlier for earlier, later in pairwise(losses))

    @override
    def sample_batches(self, rng: np.random.Generator) -> list[CellBatch]:
        max_rows = max(len(dataset.rows) for dataset in self.train.values())
        batches = [
            CellBatch(cell, indices)
            for cell, dataset in self.train.items()
            for _ in range(round((max_rows / len(dataset.rows)) ** self.settings.balance))
            for indices in dataset.sample_batches(self.settings.batch_size, rng)
        ]
        # SGD converges slowly at first, so short epochs would trigger rate decay and early stopping prematurely.
        passes = 1 if self.backbone else math.ceil(NETWORK.sgd_min_epoch_steps / len(batches))
        return [batches[index] for _ in range(passes) for index in rng.permutation(len(batches))]

    @override
    def compute_logits(self, dataset: EncodedDataset, batch: CellBatch) -> tuple[Tensor, Tensor | float]:
        logits, outputs = self.module(dataset.collate_rows(batch.indices, self.device), batch.cell)
        weights = {"task": self.settings.alpha, "language": self.settings.beta}
        return logits, sum(weights[target] * cross_entropy(*pair) for (target, _), pair in outputs.items())

    @override
    @torch.no_grad()
    def evaluate_discriminators(self) -> dict[DiscriminatorKey, tuple[float, float]]:
        correct_counts = Counter[DiscriminatorKey]()
        class_counts = defaultdict[DiscriminatorKey, Counter[CellKey]](Counter)
        for cell, dataset in self.validation.items():
            for indices in dataset.iter_inference_batches():
                for key, (logits, targets) in self.module(dataset.collate_rows(indices, self.device), cell)[1].items():
                    correct_counts[key] += int((logits.argmax(1) == targets).sum())
                    class_counts[key][cell] += len(targets)
        return {
            key: (correct_counts[key] / counts.total(), max(counts.values()) / counts.total())
            for key, counts in sorted(class_counts.items())
        }


def build_word_tokenizer(dataset: Dataset, languages: tuple[str, ...], max_tokens: int) -> TextTokenizer:
    """Index the words of each language in ``dataset``. A word that occurs once maps to the unknown token."""
    rows = zip(dataset.texts, dataset.languages, strict=True)
    counts = Counter(word for text, language in rows for word in split_words(text, languages[language]))
    words = [f"unknown {language}" for language in languages] + sorted(word for word in counts if counts[word] > 1)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.enable_truncation(max_tokens)
    return TextTokenizer(tokenizer, languages)
