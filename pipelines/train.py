"""Training a single-task model from files or rows in memory, and cross-validation of its settings."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from kbgate.atomic_io import PathLike, flatten_paths
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import CorpusSource, list_corpus_files, list_source_paths, read_corpus
from kbgate.files.joint_corpus import Cell
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.files.writers import check_table_output
from kbgate.linking.linker import Linker
from kbgate.model.entity_rules import EntityRules
from kbgate.model.serialization import check_model_output
from kbgate.pipelines.checking import check_examples, log_findings
from kbgate.pipelines.opening import open_linker
from kbgate.pipelines.rasa_project import read_entity_rules
from kbgate.pipelines.train_predictions import CrossValidationReport, cross_validate_trainer
from kbgate.training.calibration import HeldOutScores
from kbgate.training.checkpoints import get_checkpoint_directory, has_checkpoints, open_checkpoints
from kbgate.training.saving import save_model
from kbgate.training.settings import Settings
from kbgate.training.trainer import Trainer, TrainingResult, create_single_cell
from kbgate.training.validation import collect_labels


@dataclass(frozen=True)
class TrainingReport:
    """The saved model's path and size, and its validation metrics before the refit."""

    model: Path
    row_count: int
    label_count: int
    held_out: HeldOutScores | None


def train(
    files: CorpusSource,
    output: PathLike,
    *,
    dev: CorpusSource | None = None,
    kb: PathLike | None = None,
    settings: Settings | None = None,
    cnprobase: str | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    overwrite: bool = False,
    resume: bool = False,
) -> TrainingReport:
    """Train on ``files`` and save the model in the directory ``output``. ``resume`` continues an interrupted run.

    ``files`` and ``dev`` are paths, a DataFrame, or an iterable of ``(text, label)`` pairs or dicts.
    """
    paths = list_source_paths(files)
    check_training_output(
        Path(output), flatten_paths(paths, list_source_paths(dev), kb), overwrite=overwrite, resume=resume
    )
    cell = create_single_cell(
        read_corpus(files, options), [] if dev is None else read_corpus(dev, options, name="dev rows")
    )
    rules = read_entity_rules(paths, cell.train, options.encoding)
    trainer = _create_trainer(cell, open_linker(kb, cnprobase), settings or Settings())
    result = fit_and_save_model(
        trainer, [cell], Path(output), cnprobase, overwrite=overwrite, resume=resume, entity_rules=rules
    )
    label_count = len(trainer.grid.labels[cell.task])
    return TrainingReport(Path(output), len(cell.train), label_count, result.held_out[str(cell)])


def cross_validate(
    files: CorpusSource,
    *,
    folds: int = 10,
    seeds: int = 1,
    kb: PathLike | None = None,
    settings: Settings | None = None,
    cnprobase: str | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    output: PathLike | None = None,
    overwrite: bool = False,
) -> CrossValidationReport:
    """Predict each row with a model trained on the other ``folds``, for each of ``seeds`` seeds.

    No model is saved. ``output`` is a file for the out-of-fold predictions.
    """
    if folds < 2 or seeds < 1:
        raise KbgateError(f"folds must be at least 2 and seeds at least 1, got folds={folds} and seeds={seeds}.")
    if output is not None:
        inputs = flatten_paths(list_corpus_files(files, options), kb)
        check_table_output(Path(output), overwrite=overwrite, inputs=inputs)
    settings, examples = settings or Settings(), read_corpus(files, options)
    trainer = _create_trainer(create_single_cell(examples), open_linker(kb, cnprobase), settings)
    report = cross_validate_trainer(trainer, examples, folds=folds, seeds=seeds)
    if output is not None:
        report.predictions.write(Path(output))
    return report


def check_training_output(output: Path, inputs: Iterable[PathLike], *, overwrite: bool, resume: bool) -> None:
    """Reject an unusable ``output``. A resumed run may replace a model, since the interrupted run was allowed to."""
    is_resuming = resume and has_checkpoints(get_checkpoint_directory(output))
    check_model_output(output, overwrite=overwrite or is_resuming, inputs=inputs)


def fit_and_save_model(
    trainer: Trainer,
    cells: Sequence[Cell],
    output: Path,
    cnprobase: str | None,
    *,
    overwrite: bool,
    resume: bool,
    entity_rules: EntityRules | None = None,
) -> TrainingResult:
    """Fit ``trainer`` with checkpoints, which are valid for the same ``cells``, KB, ``cnprobase`` and settings."""
    parts = [(str(cell), part) for cell in cells for part in (cell.train, cell.dev, cell.test)]
    rows = [(name, [(row.text, row.label) for row in part]) for name, part in parts]
    inputs = orjson.dumps([rows, trainer.linker.commit_id, cnprobase, trainer.settings.to_json() | {"device": None}])
    directory = get_checkpoint_directory(output)
    with open_checkpoints(directory, hashlib.sha256(inputs).hexdigest(), overwrite=overwrite, resume=resume):
        result = trainer.fit(directory)
        save_model(replace(result.model, entity_rules=entity_rules), output, trainer.texts)
    return result


def _create_trainer(cell: Cell, linker: Linker, settings: Settings) -> Trainer:
    collect_labels([cell], settings.out_of_scope)  # report a wrong label column instead of the findings that it causes
    log_findings(check_examples(cell.train, cell.dev, linker if linker.kb and settings.fusion != "none" else None))
    return Trainer([cell], linker, settings)
