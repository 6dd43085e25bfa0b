"""The training sequence of every model: split, fit, calibrate and refit, over a language x task grid."""

import logging
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kbgate.files.corpus import Example
from kbgate.files.joint_corpus import Cell
from kbgate.linking.linker import Linker
from kbgate.model.calibration import KNOWLEDGE_LOGITS, NETWORK_LOGITS, Calibration
from kbgate.model.components import ANY_LANGUAGE, DEFAULT_TASK, KnowledgeMetadata, Model, Task, get_task_columns
from kbgate.model.linear import LinearBranch
from kbgate.model.neural import NeuralBranch
from kbgate.model.slots import SlotTagger
from kbgate.model.type_features import TypeSetEncoder
from kbgate.training import validation
from kbgate.training.augmentation import Augmenter, EntitySampler
from kbgate.training.calibration import HeldOutScores, fit_calibration, pool_real_rows
from kbgate.training.cell_data import CellDataBuilder
from kbgate.training.dataset import CellKey, Grid, Mask
from kbgate.training.linear import LinearTrainer, choose_ngram_config
from kbgate.training.presets import detect_corpus_language
from kbgate.training.settings import JointSettings, Settings
from kbgate.training.slots import collect_slot_names, fit_slot_tagger

if TYPE_CHECKING:
    from kbgate.training.loop import TrainingStrategy
    from kbgate.training.single_task import BackboneCache

logger = logging.getLogger(__name__)

type LinearFit = tuple[LinearBranch | None, Augmenter | None]


class AdversaryScore(NamedTuple):
    """The validation accuracy of the discriminator of ``target``, "task" or "language", within ``group``."""

    target: str
    group: str  # a language for a task discriminator, or a task for a language discriminator
    accuracy: float
    majority_rate: float


@dataclass(frozen=True)
class TrainingResult:
    """A trained model, and its validation metrics before the refit."""

    model: Model
    held_out: dict[str, HeldOutScores | None]  # by LANGUAGE/TASK
    adversaries: list[AdversaryScore]


class Trainer:
    """Validates and links ``cells`` once, and then fits models. The type of ``settings`` selects the strategy."""

    def __init__(self, cells: Sequence[Cell], linker: Linker, settings: Settings | JointSettings) -> None:
        validation.check_out_of_scope(cells, settings.out_of_scope)
        cells = validation.remove_leaks(sorted(cells, key=lambda cell: (cell.language, cell.task)))
        self.grid = grid = Grid.from_cells(cells, settings.out_of_scope)
        self._examples = [example for cell in cells for example in cell.train]  # the first rows of the grid
        collect_slot_names(self._examples)  # rejects too many slots before any training
        self.texts = grid.dataset.select(~grid.is_dev).texts
        if isinstance(settings, JointSettings):
            self.settings: Settings | JointSettings = settings.resolve_preset()
            self.discriminator_classes = validation.select_adversaries(cells, settings)
        else:
            self.settings = settings.resolve_preset(detect_corpus_language(self.texts), len(self.texts))
        uses_knowledge = self.settings.fusion != "none" and (linker.kb or linker.providers)
        self.linker = linker if uses_knowledge else Linker(None)
        # Synthetic texts must not reach an external provider.
        self._local_linker = Linker(linker.kb) if self.linker.providers else self.linker
        self.dataset, self.domains = grid.dataset.link(self.linker), dict[str, str]()
        if uses_knowledge:
            labels = [label for task_labels in grid.labels.values() for label in task_labels]
            self.domains = validation.select_domains(linker, self.dataset.select(~grid.is_dev).mentions, labels)
        else:
            cause = "The fusion is none" if self.settings.fusion == "none" else "No knowledge base was given"
            logger.info("%s, so this model is text-only and new entities will not affect it.", cause)
        self.backbone_cache: BackboneCache = {}

    def fit(
        self,
        checkpoint_directory: Path | None = None,
        *,
        subset: Mask | None = None,
        seed: int | None = None,
        with_slots: bool = True,
    ) -> TrainingResult:
        """Train on all rows or a ``subset`` of them, resuming from and saving to ``checkpoint_directory``."""
        settings = self.settings if seed is None else self.settings.with_overrides(seed=seed)
        grid, seed, splits = self.grid, settings.seed, self.grid.split_cells(settings.seed, subset)
        train = np.any([split.train for split in splits.values()], axis=0)
        refit = np.any([split.refit for split in splits.values()], axis=0)
        strategies = self.create_strategies(settings, train)
        sampler = EntitySampler(self.linker.kb, seed) if self.linker.kb and self._has_linear_branch else None

        linears = [self._fit_linear(task, train, sampler, seed) for task in range(len(grid.labels))]
        cells = {
            cell: CellDataBuilder(self.dataset, split, *linears[cell[1]], self._local_linker, seed)
            for cell, split in splits.items()
        }
        for member, strategy in enumerate(strategies):
            # Substituted entities make a fine-tuned backbone less accurate, so only the last member trains on them.
            substitute = strategy is strategies[-1]
            strategy.fit(
                {cell: builder.build_training_data(substitute=substitute) for cell, builder in cells.items()},
                {cell: builder.select_validation_rows() for cell, builder in cells.items()},
                checkpoint_directory and checkpoint_directory / f"fit-{member}.pt",
            )
        adversaries = [
            AdversaryScore(target, (grid.languages if target == "task" else list(grid.labels))[group], *scores)
            for (target, group), scores in (strategies[0].evaluate_discriminators() if strategies else {}).items()
        ]
        calibrations, held_out = self._calibrate_cells(cells, _build_neural_branch(strategies))
        if refit.any():
            linears = [self._fit_linear(task, train | refit, sampler, seed) for task in range(len(grid.labels))]
            for member, strategy in enumerate(strategies):
                additional = {cell: self.dataset.select(split.refit) for cell, split in splits.items()}
                strategy.refit(additional, checkpoint_directory and checkpoint_directory / f"refit-{member}.pt")
        taggers = [
            self._fit_slots(task, train | refit, settings) if with_slots else None for task in range(len(linears))
        ]
        tasks = {
            name: Task(labels, linears[task][0], calibrations[task], taggers[task])
            for task, (name, labels) in enumerate(grid.labels.items())
        }
        knowledge, neural = self._get_knowledge_metadata(), _build_neural_branch(strategies)
        model = Model(uuid.uuid4().hex, self._serialize_settings(settings), grid.languages, tasks, knowledge, neural)
        return TrainingResult(model, held_out, adversaries)

    def create_strategies(self, settings: Settings | JointSettings, train: Mask) -> list[TrainingStrategy[Any]]:
        """Return a strategy for each network of the model. ``train`` marks the rows of the first fit."""
        if settings.preset == "fast":
            return []
        directory = self._backbone_directory  # before torch is imported, so that an unreachable hub fails early
        if isinstance(settings, JointSettings):
            from kbgate.training.adversarial import AdversarialStrategy

            rows = self.grid.dataset.select(train)
            return [AdversarialStrategy(settings, directory, self.domains, self.grid, rows, self.discriminator_classes)]
        from kbgate.training.single_task import SingleTaskStrategy, prepare_backbone

        assert directory
        [labels] = self.grid.labels.values()
        members = settings.get_ensemble_members()
        backbones = [prepare_backbone(directory, self.texts, member, self.backbone_cache) for member in members]
        return [SingleTaskStrategy(*pair, self.domains, len(labels)) for pair in zip(members, backbones, strict=True)]

    @cached_property
    def _backbone_directory(self) -> Path | None:
        if self.settings.backbone is None:
            return None
        from kbgate.training.hub import locate_backbone

        directory = locate_backbone(self.settings.backbone)
        logger.info("Backbone: %s, %s.", self.settings.backbone, "fine-tuned" if self.settings.fine_tune else "frozen")
        return directory

    @property
    def _has_linear_branch(self) -> bool:
        return self.settings.preset != "paper" or (self.settings.fusion == "mention" and bool(self.domains))

    def _fit_linear(self, task: int, rows: Mask, sampler: EntitySampler | None, seed: int) -> LinearFit:
        """Fit one branch to ``task``'s ``rows`` in all languages, which share names, digits and many characters."""
        if not self._has_linear_branch:
            return None, None
        labels, in_task = list(self.grid.labels.values())[task], self.grid.task_indices == task
        config = choose_ngram_config(
            self.grid.dataset.select(in_task & ~self.grid.is_dev).texts, self.linker.normalization
        )
        judges_fuzzy = self.settings.preset == "accurate"
        trainer = LinearTrainer(labels, config, self.domains, sampler, self._local_linker, seed, judges_fuzzy)
        return trainer.fit(self.dataset.select(rows & in_task))

    def _fit_slots(self, task: int, rows: Mask, settings: Settings | JointSettings) -> SlotTagger | None:
        examples = list(compress(self._examples, rows & (self.grid.task_indices == task)))
        backbone_directory = self._backbone_directory if settings.preset == "accurate" else None
        labels = list(self.grid.labels.values())[task]
        return fit_slot_tagger(examples, labels, self._local_linker, settings, backbone_directory)

    def _calibrate_cells(
        self, cells: dict[CellKey, CellDataBuilder], neural: NeuralBranch | None
    ) -> tuple[list[dict[str, Calibration]], dict[str, HeldOutScores | None]]:
        """Return each task's calibrations by language, and each cell's metrics."""
        encoder, sizes = TypeSetEncoder(list(self.domains)), [len(labels) for labels in self.grid.labels.values()]
        sets = {
            cell: builder.build_calibration_set(neural, encoder, get_task_columns(sizes, cell[1]))
            for cell, builder in cells.items()
        }
        calibrations, held_out = [dict[str, Calibration]() for _ in sizes], {}
        for language, language_name in enumerate(self.grid.languages):
            for task, task_name in enumerate(self.grid.labels):
                if data := sets.get((language, task)):
                    calibration, held_out[f"{language_name}/{task_name}"] = fit_calibration(data, self.settings)
                else:  # the task has no n-grams of this language, so calibrate without them on its other languages
                    task_sets = [data for (_, other_task), data in sets.items() if other_task == task]
                    pooled = pool_real_rows(task_sets, (NETWORK_LOGITS, KNOWLEDGE_LOGITS))
                    calibration, _ = fit_calibration(pooled, self.settings)
                calibrations[task][language_name] = calibration
        return calibrations, held_out

    def _serialize_settings(self, settings: Settings | JointSettings) -> dict[str, Any]:
        if self._backbone_directory is None:
            return settings.to_json()
        from kbgate.training.hub import get_backbone_commit

        return settings.to_json() | {"backbone_commit": get_backbone_commit(self._backbone_directory)}

    def _get_knowledge_metadata(self) -> KnowledgeMetadata | None:
        if not self.domains:
            return None
        kb = self.linker.kb
        return KnowledgeMetadata(
            # Symlinks are not resolved, so the model follows one that is later retargeted.
            kb_path=os.path.abspath(kb.path) if kb else None,  # noqa: PTH100
            kb_id=kb.id if kb else None,
            kb_version=self.linker.version if kb else None,
            providers=[provider.name for provider in self.linker.providers],
            normalization=self.linker.normalization,
            domains=list(self.domains),
        )


def _build_neural_branch(strategies: Sequence[TrainingStrategy[Any]]) -> NeuralBranch | None:
    if not strategies:
        return None
    from kbgate.networks.single_task import Ensemble
    from kbgate.networks.torch_backend import TorchBackend

    networks: list[Any] = [strategy.network for strategy in strategies]
    network = Ensemble(networks) if len(networks) > 1 else networks[0]
    return NeuralBranch(strategies[0].tokenizer, TorchBackend(network, strategies[0].device))


def create_single_cell(train: Sequence[Example], dev: Sequence[Example] = ()) -> Cell:
    """Return the only cell of a single-task model's grid."""
    return Cell(ANY_LANGUAGE, DEFAULT_TASK, train, dev)


def fit_model(
    train: list[Example], dev: list[Example], linker: Linker, settings: Settings, cache: BackboneCache | None = None
) -> TrainingResult:
    """Train a single-task model. Calls that share ``cache`` compute a frozen backbone's hidden states once."""
    trainer = Trainer([create_single_cell(train, dev)], linker, settings)
    trainer.backbone_cache = {} if cache is None else cache
    return trainer.fit()
