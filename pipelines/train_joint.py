"""Training a joint model on a language x task grid."""

from dataclasses import dataclass
from pathlib import Path

from kbgate.atomic_io import PathLike, flatten_paths
from kbgate.files.columns import TableOptions
from kbgate.files.joint_corpus import read_grid
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS
from kbgate.pipelines.checking import check_examples, log_findings
from kbgate.pipelines.opening import open_linker
from kbgate.pipelines.train import check_training_output, fit_and_save_model
from kbgate.training.calibration import HeldOutScores
from kbgate.training.settings import JointSettings
from kbgate.training.trainer import AdversaryScore, Trainer


@dataclass(frozen=True)
class JointReport:
    """The saved model's path, and the validation metrics of each cell and each adversary."""

    model: Path
    held_out: dict[str, HeldOutScores | None]
    adversaries: list[AdversaryScore]


def train_joint(
    grid: PathLike,
    output: PathLike,
    *,
    kb: PathLike | None = None,
    settings: JointSettings | None = None,
    cnprobase: str | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
    overwrite: bool = False,
    resume: bool = False,
) -> JointReport:
    """Train on ``grid``, a TOML file or a directory of LANGUAGE/TASK/{train,dev}.*, and save to ``output``."""
    check_training_output(Path(output), flatten_paths(grid, kb), overwrite=overwrite, resume=resume)
    cells, linker = read_grid(Path(grid), options), open_linker(kb, cnprobase)
    for cell in cells:
        log_findings(check_examples(cell.train, cell.dev))
    trainer = Trainer(cells, linker, settings or JointSettings())
    result = fit_and_save_model(trainer, cells, Path(output), cnprobase, overwrite=overwrite, resume=resume)
    return JointReport(Path(output), result.held_out, result.adversaries)
