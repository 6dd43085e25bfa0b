"""The checkpoint directory of a training run, from which ``--resume`` continues."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kbgate.atomic_io import write_atomically
from kbgate.errors import KbgateError

logger = logging.getLogger(__name__)

_FINGERPRINT_FILE = "kbgate-inputs.sha256"


def get_checkpoint_directory(model_directory: Path) -> Path:
    """Return ``MODEL.checkpoints``, a sibling of ``model_directory``."""
    return Path(f"{model_directory.resolve()}.checkpoints")


def has_checkpoints(directory: Path) -> bool:
    """Return True if an interrupted run saved an epoch in ``directory``."""
    return any(directory.glob("*.pt"))


@contextmanager
def open_checkpoints(directory: Path, fingerprint: str, *, overwrite: bool, resume: bool) -> Iterator[None]:
    """Create ``directory``, or reuse it if ``fingerprint`` matches. Only a failure with a saved epoch keeps it."""
    fingerprint_path = directory / _FINGERPRINT_FILE
    if directory.exists() and not (fingerprint_path.is_file() or (directory.is_dir() and not any(directory.iterdir()))):
        raise KbgateError(f"{directory} exists and is not a checkpoint directory. Move it, or choose another output.")
    if resume and has_checkpoints(directory):
        if fingerprint_path.read_text("ascii") != fingerprint:
            raise KbgateError(
                f"Cannot resume from {directory}: the rows, the knowledge base or the settings have changed. "
                "Restore them, or pass --overwrite without --resume to restart."
            )
    elif has_checkpoints(directory) and not overwrite:
        raise KbgateError(f"{directory} has an interrupted run. Pass --resume to continue, or --overwrite to restart.")
    else:
        if resume:
            logger.info("%s has no checkpoint, so training starts from the beginning.", directory)
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            (temporary_path / _FINGERPRINT_FILE).write_text(fingerprint, "ascii")
    try:
        yield
    except BaseException:
        if has_checkpoints(directory):
            logger.warning("Checkpoints are in %s. Add --resume to continue from them.", directory)
        else:
            _remove_directory(directory)
        raise
    _remove_directory(directory)


def _remove_directory(directory: Path) -> None:
    """Delete the fingerprint last, so that the next run still recognizes ``directory`` after a kill."""
    for path in directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _FINGERPRINT_FILE:
            path.unlink()
    shutil.rmtree(directory)
