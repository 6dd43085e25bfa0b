"""Labeled rows as columns, and their train and validation splits for each cell of a language x task grid."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kbgate.files.joint_corpus import Cell
from kbgate.formatting import format_count
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import MentionBatch, select_texts
from kbgate.model.calibration import FloatArray
from kbgate.model.fuzzy_mentions import add_fuzzy_mentions
from kbgate.text.normalization import normalize_names
from kbgate.training.hyperparameters import SPLIT
from kbgate.training.validation import collect_labels, drop_unknown_labels

logger = logging.getLogger(__name__)

type IntArray = NDArray[np.int64]
type Mask = NDArray[np.bool_]
type CellKey = tuple[int, int]  # language index, task index

NO_LABEL = -1  # an out-of-scope row, on which the model should abstain
NO_FOLD = -1


@dataclass(frozen=True)
class Dataset:
    """Texts with their label indices and language indices."""

    texts: list[str]
    labels: IntArray
    languages: IntArray

    def __len__(self) -> int:
        return len(self.texts)

    def select(self, mask: Mask) -> Dataset:
        """Return the rows where ``mask`` is true."""
        return Dataset(list(compress(self.texts, mask)), self.labels[mask], self.languages[mask])

    def link(self, linker: Linker, weight: float = 1.0) -> LinkedDataset:
        """Return these rows with the mentions that ``linker`` finds."""
        return LinkedDataset(self.texts, self.labels, self.languages, linker.link_batch(self.texts), linker, weight)


@dataclass(frozen=True)
class LinkedDataset(Dataset):
    """Rows with their mentions, and their loss weight relative to a real row."""

    mentions: MentionBatch
    linker: Linker
    weight: float | FloatArray = 1.0

    def select(self, mask: Mask) -> LinkedDataset:
        """Return the rows where ``mask`` is true, with weight 1, without linking them again."""
        subset, mentions = super().select(mask), select_texts(self.mentions, mask)
        return LinkedDataset(subset.texts, subset.labels, subset.languages, mentions, self.linker)

    def add_fuzzy_mentions(self) -> LinkedDataset:
        """Return these rows with their phonetic and typo mentions too."""
        return replace(self, mentions=add_fuzzy_mentions(self.mentions, self.linker))


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Return the rows of ``datasets`` in order."""
    labels, languages = np.concatenate([(dataset.labels, dataset.languages) for dataset in datasets], axis=1)
    return Dataset([text for dataset in datasets for text in dataset.texts], labels, languages)


def concatenate_weights(datasets: Sequence[LinkedDataset]) -> FloatArray:
    """Return the weight of each row of ``datasets``."""
    return np.concatenate([np.full(len(dataset), dataset.weight, np.float32) for dataset in datasets])


def assign_folds(dataset: Dataset, fold_count: int, seed: int) -> IntArray:
    """Return each row's stratified fold, or ``NO_FOLD`` where holding it out would remove its label from training.

    Duplicates of a text share a fold, so that no validation row is also a training row.
    """
    first_rows: dict[str, int] = {}
    originals = np.array([first_rows.setdefault(key, row) for row, key in enumerate(normalize_names(dataset.texts))])
    distinct = np.random.default_rng(seed).permutation(list(first_rows.values()))
    distinct = distinct[dataset.labels[distinct].argsort(kind="stable")]
    folds = np.empty(len(dataset), np.int64)
    folds[distinct] = np.arange(len(distinct)) % fold_count
    folds = folds[originals]
    for label in np.unique(dataset.labels):
        label_rows = np.unique(originals[dataset.labels == label])
        if len(np.unique(folds[label_rows])) == 1:
            folds[np.isin(originals, label_rows)] = NO_FOLD
    return folds


def sample_validation_rows(dataset: Dataset, seed: int) -> Mask:
    """Return the mask of one stratified fold and of every out-of-scope row."""
    fold_count = max(SPLIT.fold_count, len(dataset) // SPLIT.max_validation_rows)
    if len(dataset) < SPLIT.small_corpus_rows:
        fold_count = SPLIT.small_corpus_fold_count
    return (assign_folds(dataset, fold_count, seed) == 0) | (dataset.labels == NO_LABEL)


class Split(NamedTuple):
    """One cell's rows, as masks over ``Grid.dataset``."""

    train: Mask
    validation: Mask
    refit: Mask  # the in-scope validation rows that came from the training files, which the refit adds
    validation_weights: FloatArray  # one for each validation row


@dataclass(frozen=True)
class Grid:
    """The rows of every cell. Languages and tasks are indexed in sorted order. A single task is a 1 x 1 grid."""

    languages: tuple[str, ...]
    labels: dict[str, tuple[str, ...]]  # by task
    dataset: Dataset  # all training rows, then all dev rows
    task_indices: IntArray  # for each row
    is_dev: Mask

    @classmethod
    def from_cells(cls, cells: Sequence[Cell], out_of_scope: Collection[str]) -> Self:
        """Index and check the labels of ``cells``. Rows with an ``out_of_scope`` label get ``NO_LABEL``."""
        languages, tasks = sorted({cell.language for cell in cells}), sorted({cell.task for cell in cells})
        labels = {task: collect_labels([cell for cell in cells if cell.task == task], out_of_scope) for task in tasks}
        texts, columns = [], []
        for is_dev, cell in ((is_dev, cell) for is_dev in (False, True) for cell in cells):
            indices = {label: index for index, label in enumerate(labels[cell.task])}
            indices |= dict.fromkeys(out_of_scope, NO_LABEL)
            examples = drop_unknown_labels(cell.dev, indices) if is_dev else cell.train
            language, task = languages.index(cell.language), tasks.index(cell.task)
            texts += [example.text for example in examples]
            columns += [(indices[str(example.label)], language, task, is_dev) for example in examples]
        label_indices, language_indices, task_indices, dev_flags = np.array(columns, np.int64).T
        dataset = Dataset(texts, label_indices, language_indices)
        return cls(tuple(languages), labels, dataset, task_indices, dev_flags > 0)

    def split_cells(self, seed: int, subset: Mask | None = None) -> dict[CellKey, Split]:
        """Split each cell's training rows, or only those in ``subset``."""
        is_train, labels, splits = ~self.is_dev if subset is None else subset, self.dataset.labels, {}
        # A language is split as a whole, so that no task trains on a text that another task holds out.
        strata = np.where(labels == NO_LABEL, NO_LABEL, labels * len(self.labels) + self.task_indices)
        stratified = replace(self.dataset, labels=strata)
        for language in range(len(self.languages)):
            in_language = self.dataset.languages == language
            sampled = is_train & in_language
            sampled[sampled.nonzero()] = sample_validation_rows(stratified.select(sampled), seed)
            for task in np.unique(self.task_indices[in_language]).tolist():
                in_cell = in_language & (self.task_indices == task)
                splits[language, task] = self._split_cell(in_cell & is_train, in_cell & self.is_dev, in_cell & sampled)
        return splits

    def _split_cell(self, train: Mask, dev: Mask, sampled: Mask) -> Split:
        """Validate on the ``dev`` rows or, if none is in scope and unseen, on the ``sampled`` rows of ``train``."""
        in_scope = self.dataset.labels != NO_LABEL
        train_keys = set(normalize_names(self.dataset.select(train & in_scope).texts))
        is_leaked = np.array([key in train_keys for key in normalize_names(self.dataset.select(dev).texts)], bool)
        if is_leaked.any():
            logger.warning("Excluding %s from calibration: also in training.", format_count(is_leaked.sum(), "dev row"))
        dev[dev.nonzero()] = ~is_leaked
        has_dev = (dev & in_scope).any()
        held_out = train & ~in_scope if has_dev else sampled
        validation = held_out | dev
        # All out-of-scope training rows are held out, so they are down-weighted to their ratio in the corpus.
        ratio = min(1, ((validation & in_scope).sum() or 1) / (train & in_scope).sum())
        weights = np.where(in_scope | (dev & has_dev), 1, ratio)[validation].astype(np.float32)
        return Split(train & ~held_out, validation, held_out & in_scope, weights)
