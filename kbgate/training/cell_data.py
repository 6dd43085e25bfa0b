"""The real and synthetic rows on which one cell's network is trained and its scores are calibrated."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from kbgate.linking.linker import Linker
from kbgate.model.calibration import NETWORK_LOGITS, BranchLogits, FloatArray
from kbgate.model.linear import LinearBranch
from kbgate.model.neural import NeuralBranch
from kbgate.model.type_features import TypeSetEncoder
from kbgate.training.augmentation import Augmenter, generate_noise
from kbgate.training.calibration import CalibrationSet
from kbgate.training.dataset import NO_LABEL, LinkedDataset, Split, concatenate_datasets, concatenate_weights
from kbgate.training.hyperparameters import AUGMENTATION


@dataclass(frozen=True)
class CellDataBuilder:
    """Selects the rows of ``split`` from ``dataset``, and augments them if the model has a ``linear`` branch."""

    dataset: LinkedDataset
    split: Split
    linear: LinearBranch | None
    augmenter: Augmenter | None
    local_linker: Linker
    seed: int

    def select_validation_rows(self) -> LinkedDataset:
        """Return the in-scope validation rows."""
        return self.dataset.select(self.split.validation & (self.dataset.labels != NO_LABEL))

    def build_training_data(self, *, substitute: bool) -> list[LinkedDataset]:
        """Return the training rows, out-of-scope noise to reduce overconfidence, and optionally new entities."""
        train, rng = self.dataset.select(self.split.train), np.random.default_rng(self.seed)
        if self.linear is None:
            return [train]
        noise = generate_noise(train, round(AUGMENTATION.network_noise_ratio * len(train)), rng).link(self.local_linker)
        limit = round(AUGMENTATION.network_substitution_ratio * len(train))
        return [train, noise, *(self._substitute_entities(train, limit) if substitute else ())]

    def build_calibration_set(
        self, neural: NeuralBranch | None, encoder: TypeSetEncoder, columns: slice
    ) -> CalibrationSet:
        """Compute logits for the validation rows, new entities and noise. ``columns`` are the task's in ``neural``."""
        parts, logits = [replace(self.dataset.select(self.split.validation), weight=self.split.validation_weights)], {}
        fuzzy_logits = {}
        if self.linear:
            real, rng = self.select_validation_rows(), np.random.default_rng([self.seed, 1])
            for part in self._substitute_entities(real, None):
                weight = AUGMENTATION.calibration_substitution_ratio * len(real) / max(len(part), 1)
                parts.append(replace(part, weight=min(1, weight)))
            noise = generate_noise(self.dataset.select(self.split.train), AUGMENTATION.calibration_noise_rows, rng)
            parts.append(noise.link(self.local_linker, AUGMENTATION.calibration_noise_ratio * len(real) / len(noise)))
            logits = _concatenate_logits(self.linear.compute_logits(part.mentions) for part in parts if len(part))
            if self.linear.judges_fuzzy:
                batches = (part.add_fuzzy_mentions().mentions for part in parts if len(part))
                fuzzy_logits = _concatenate_logits(map(self.linear.compute_logits, batches))
        rows = concatenate_datasets(parts)
        if neural and len(rows):
            type_vectors = np.concatenate([encoder.compute_type_vectors(part.mentions) for part in parts])
            logits[NETWORK_LOGITS] = neural.compute_logits(rows.texts, type_vectors, rows.languages)[0][:, columns]
        elif neural:
            logits[NETWORK_LOGITS] = np.zeros((0, columns.stop - columns.start), np.float32)
        return CalibrationSet(logits, rows.labels, concatenate_weights(parts), len(parts[0]), fuzzy_logits)

    def _substitute_entities(self, rows: LinkedDataset, limit: int | None) -> list[LinkedDataset]:
        if not (self.linear and self.augmenter and len(rows)):
            return []
        # Only the KB has names to substitute, so a provider's mentions are not slots.
        rows = rows if rows.linker is self.local_linker else rows.link(self.local_linker)
        return [self.augmenter.substitute_entities(rows, self.linear.ngram_model, limit)]


def _concatenate_logits(outputs: Iterable[BranchLogits]) -> dict[str, FloatArray]:
    parts = list(outputs)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
