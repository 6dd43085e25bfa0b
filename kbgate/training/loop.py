"""The training loop of every network: epochs, early stopping, checkpoints and the refit."""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kbgate.atomic_io import write_atomically
from kbgate.errors import KbgateError
from kbgate.model.backends import pad_inputs
from kbgate.model.neural import TextTokenizer, batch_by_length
from kbgate.model.type_features import TypeSetEncoder
from kbgate.networks.torch_backend import choose_device, convert_to_tensors, create_autocast
from kbgate.progress import track_task
from kbgate.training.dataset import NO_LABEL, CellKey, IntArray, LinkedDataset, concatenate_datasets
from kbgate.training.hyperparameters import NETWORK
from kbgate.training.settings import JointSettings, Settings

logger = logging.getLogger(__name__)

type CellDatasets = Mapping[CellKey, LinkedDataset]
type TrainingData = Mapping[CellKey, list[LinkedDataset]]  # each cell's real rows, then its synthetic rows

# A transformer's checkpoint has hundreds of megabytes, so shorter epochs share one.
MIN_CHECKPOINT_STEPS = 50


class EncodedDataset:
    """The token ids and type vectors of ``datasets``."""

    def __init__(self, datasets: Sequence[LinkedDataset], tokenizer: TextTokenizer, encoder: TypeSetEncoder) -> None:
        self.rows = concatenate_datasets(datasets)
        self.token_ids, _ = tokenizer.encode_batch(self.rows.texts, self.rows.languages)
        self.type_vectors = np.concatenate([encoder.compute_type_vectors(part.mentions) for part in datasets])

    def collate_rows(self, indices: IntArray, device: torch.device) -> tuple[Tensor, ...]:
        """Return the padded network inputs of the rows at ``indices``."""
        token_ids, languages = [self.token_ids[index] for index in indices], self.rows.languages[indices]
        return convert_to_tensors(pad_inputs(token_ids, self.type_vectors[indices], languages), device)

    def sample_batches(self, size: int, rng: np.random.Generator) -> list[IntArray]:
        """Shuffle the rows into batches of similar lengths, which halves the cost of padding."""
        lengths = np.array([len(ids) for ids in self.token_ids])
        order = np.argsort(lengths * rng.uniform(1, NETWORK.length_jitter, len(lengths)))
        batches = np.array_split(order, math.ceil(len(order) / size))
        return [batches[index] for index in rng.permutation(len(batches))]

    def iter_inference_batches(self) -> Iterator[IntArray]:
        """Yield the row indices of batches in order of length."""
        return map(np.array, batch_by_length(self.token_ids))


class CellBatch(NamedTuple):
    """The indices of rows of one cell."""

    cell: CellKey
    indices: IntArray


@dataclass
class TrainingState:
    """The progress of one fit."""

    epoch: int = 0
    best_epoch: int = 0
    best_accuracy: float = -1.0
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class TrainingStrategy[S: Settings | JointSettings](ABC):
    """Fits and refits one network. A subclass defines the module, its batches and its loss."""

    network: nn.Module  # what the model saves
    module: nn.Module  # what the optimizer updates: the network and any training-only heads
    max_gradient_norm: float | None = None

    def __init__(self, settings: S, backbone: nn.Module | None, tokenizer: TextTokenizer, domains: list[str]) -> None:
        self.settings = settings
        self.tokenizer, self.encoder = tokenizer, TypeSetEncoder(domains)
        self.device = choose_device(settings.device)
        self._backbone = (backbone or nn.Identity()).to(self.device)
        self._pretrained_weights = copy_trainable_weights(self._backbone)
        self.validation_losses: dict[CellKey, list[float]] = defaultdict(list)  # after each epoch of the first fit

    @abstractmethod
    def build_module(self) -> None:
        """Set ``network`` and ``module`` to newly initialized layers above the backbone."""

    @abstractmethod
    def sample_batches(self, rng: np.random.Generator) -> list[CellBatch]:
        """Return the batches of one epoch. Their number must not depend on ``rng``."""

    @abstractmethod
    def compute_logits(self, dataset: EncodedDataset, batch: CellBatch) -> tuple[Tensor, Tensor | float]:
        """Return the task logits of ``batch``, and the weighted auxiliary loss."""

    def create_optimizer(self) -> torch.optim.Optimizer:
        """Return Adam, with a separate learning rate for the pretrained weights."""
        pretrained, settings = set(self._backbone.parameters()), self.settings
        trainable = [weight for weight in self.module.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in trainable if weight in pretrained], "lr": settings.backbone_learning_rate},
            {"params": [weight for weight in trainable if weight not in pretrained], "lr": settings.learning_rate},
        ]
        return torch.optim.Adam([group for group in groups if group["params"]], fused=True)

    def get_rate_factor(self, cell: CellKey, epoch: int, progress: float) -> float:
        """Return the learning rate multiplier: linear warmup and decay over ``progress``, or 1 with early stopping."""
        warmup = NETWORK.warmup_ratio
        return 1.0 if self.settings.patience else min(progress / warmup, (1 - progress) / (1 - warmup))

    def prepare_fit(self, train: TrainingData, validation: CellDatasets) -> None:
        """Reset the weights and the optimizer, and encode the rows."""
        self._backbone.load_state_dict(self._pretrained_weights, strict=False)
        torch.manual_seed(self.settings.seed)
        self.build_module()
        self.optimizer = self.create_optimizer()
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.train = {cell: EncodedDataset(parts, self.tokenizer, self.encoder) for cell, parts in train.items()}
        self.validation = {
            cell: EncodedDataset([part], self.tokenizer, self.encoder) for cell, part in validation.items() if len(part)
        }

    def fit(self, train: TrainingData, validation: CellDatasets, checkpoint: Path | None) -> None:
        """Fit to ``train``, with early stopping on ``validation`` if ``patience`` is set."""
        self._first_fit_data = train
        self.row_count = sum(len(parts[0]) for parts in train.values())
        epochs = NETWORK.epochs if self.row_count < NETWORK.reduced_epochs_min_rows else NETWORK.reduced_epochs
        epochs *= 1 if self.settings.fine_tune else NETWORK.frozen_epoch_factor
        min_epochs = math.ceil(NETWORK.min_steps / math.ceil(self.row_count / self.settings.batch_size))
        epochs = self.settings.epochs or min(max(epochs, min_epochs), NETWORK.max_epochs)
        self.prepare_fit(train, validation)
        self._epochs = self.run_epochs(epochs, self.settings.seed, checkpoint)

    def refit(self, additional: CellDatasets, checkpoint: Path | None) -> None:
        """Repeat the fit from the initial weights, with ``additional`` rows. Continuing it instead reduces accuracy."""
        if self.settings.fine_tune and sum(map(len, additional.values())) < NETWORK.min_refit_ratio * self.row_count:
            return
        first = copy_trainable_weights(self.module) if self.should_average_weights() else {}
        self.prepare_fit({cell: [*self._first_fit_data[cell], rows] for cell, rows in additional.items()}, {})
        self.run_epochs(self._epochs, self.settings.seed + self._epochs, checkpoint)
        second = self.module.state_dict()
        self.module.load_state_dict({name: (weight + second[name]) / 2 for name, weight in first.items()}, strict=False)

    def should_average_weights(self) -> bool:
        """Return True if the final weights are the mean of the fit's and the refit's."""
        return False

    def evaluate_discriminators(self) -> dict[tuple[str, int], tuple[float, float]]:
        """Return the validation accuracy and the majority rate of each discriminator, by its target and group."""
        return {}

    def run_step(self, batch: CellBatch, rate_factor: float) -> None:
        """Update the weights from ``batch``."""
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * rate_factor
        self.optimizer.zero_grad(set_to_none=True)
        dataset = self.train[batch.cell]
        with create_autocast(self.device):
            logits, auxiliary_loss = self.compute_logits(dataset, batch)
            loss = compute_cross_entropy(logits, dataset.rows.labels[batch.indices], self.settings.label_smoothing)
        (loss := loss + auxiliary_loss).backward()
        if self.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.module.parameters(), self.max_gradient_norm)
        self.optimizer.step()
        if not math.isfinite(loss.item()):
            raise KbgateError(f"Training diverged: the loss is {loss.item()}. Lower the learning rate.")

    @torch.no_grad()
    def run_validation(self) -> float:
        """Append to ``validation_losses``, and return the mean accuracy over the cells."""
        accuracies = []
        for cell, dataset in self.validation.items():
            batches = list(dataset.iter_inference_batches())
            logits = torch.cat([self.compute_logits(dataset, CellBatch(cell, indices))[0] for indices in batches])
            labels = dataset.rows.labels[np.concatenate(batches)]
            self.validation_losses[cell].append(compute_cross_entropy(logits, labels, 0).item())
            accuracies.append((logits.argmax(1).cpu().numpy() == labels).mean())
        return float(np.mean(accuracies))

    def run_epochs(self, epochs: int, seed: int, checkpoint: Path | None = None) -> int:
        """Train for up to ``epochs``, resuming from ``checkpoint`` if it exists. Return the final weights' epoch."""
        state = self._load_checkpoint(checkpoint) if checkpoint and checkpoint.exists() else TrainingState()
        patience = self.settings.patience if self.validation else None
        step_count = len(self.sample_batches(np.random.default_rng(seed)))

        def is_finished() -> bool:
            return state.epoch >= epochs or state.epoch - state.best_epoch == patience

        with track_task("Training", (epochs - state.epoch) * step_count) as advance:
            while not is_finished():
                # Seeding each epoch makes a resumed run equal to an uninterrupted one.
                rng = np.random.default_rng([seed, state.epoch])
                torch.manual_seed(rng.integers(2**31))
                self.module.train()
                for step, batch in enumerate(self.sample_batches(rng), state.epoch * step_count):
                    progress = (step + 0.5) / (epochs * step_count)
                    self.run_step(batch, self.get_rate_factor(batch.cell, state.epoch, progress))
                    advance(1)
                self.module.eval()
                state.epoch += 1
                if not patience:
                    state.best_epoch = state.epoch
                elif (accuracy := self.run_validation()) > state.best_accuracy:
                    state = TrainingState(state.epoch, state.epoch, accuracy, copy_trainable_weights(self.module))
                if checkpoint and (is_finished() or state.epoch % math.ceil(MIN_CHECKPOINT_STEPS / step_count) == 0):
                    self._save_checkpoint(state, checkpoint)
        self.optimizer.zero_grad(set_to_none=True)
        self.optimizer.state.clear()  # frees Adam's moments, which are twice the size of the weights
        self.module.eval().load_state_dict(state.best_weights, strict=False)
        return state.best_epoch

    def _save_checkpoint(self, state: TrainingState, path: Path) -> None:
        contents = {"weights": copy_trainable_weights(self.module), "optimizer": self.optimizer.state_dict()}
        with write_atomically(path) as temporary_path:
            torch.save(contents | {"losses": dict(self.validation_losses), "state": vars(state)}, temporary_path)

    def _load_checkpoint(self, path: Path) -> TrainingState:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        self.module.load_state_dict(contents["weights"], strict=False)
        self.optimizer.load_state_dict(contents["optimizer"])
        self.validation_losses.update(contents["losses"])
        logger.info("Resuming %s after epoch %d.", path.stem, contents["state"]["epoch"])
        return TrainingState(**contents["state"])


def copy_trainable_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a copy of each parameter of ``module`` that requires a gradient."""
    return {name: weight.detach().clone() for name, weight in module.named_parameters() if weight.requires_grad}


def compute_cross_entropy(logits: Tensor, labels: IntArray, smoothing: float) -> Tensor:
    """Return the mean cross-entropy with label ``smoothing``. The target of a ``NO_LABEL`` row is uniform."""
    targets = torch.from_numpy(labels).to(logits.device)
    log_probabilities = logits.float().log_softmax(1)
    uniform_ratio = torch.where(targets == NO_LABEL, 1.0, smoothing)
    target_terms = log_probabilities.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    return -((1 - uniform_ratio) * target_terms + uniform_ratio * log_probabilities.mean(1)).mean()
