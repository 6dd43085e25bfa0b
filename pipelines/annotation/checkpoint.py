"""The files of an ``annotate`` job: path validation, the partial output and the checkpoint for ``--resume``."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import orjson
from filelock import FileLock, Timeout

from kbgate.atomic_io import PathLike, check_output_file, compute_file_checksum
from kbgate.errors import KbgateError
from kbgate.files.streams import STDIN
from kbgate.pipelines.annotation.exports import check_output_format
from kbgate.pipelines.annotation.worker import AnnotatedBlock

STDOUT = "-"
CHECKPOINT_INTERVAL_SECONDS = 0.5
_RESTART_HINT = "Pass --overwrite instead, to restart the job."


class JobCounts(NamedTuple):
    """The numbers of completed blocks, written rows and rejected rows."""

    blocks: int = 0
    rows: int = 0
    rejected: int = 0

    def add_block(self, block: AnnotatedBlock) -> JobCounts:
        """Return new counts that include ``block``."""
        return JobCounts(self.blocks + 1, self.rows + block.row_count, self.rejected + len(block.malformed_rows))


@dataclass
class JobCheckpoint:
    """The fingerprints of a job's inputs, its counts, and the valid size in bytes of each partial file."""

    fingerprints: dict[str, str | None]
    counts: JobCounts = field(default_factory=JobCounts)
    rows_size: int = 0
    rejects_size: int = 0


class PartialOutput:
    """The directory ``OUTPUT.partial``. Its files are append-only, and are flushed before each checkpoint."""

    def __init__(self, output: Path) -> None:
        target = output.resolve()
        self.output = output
        self.directory = target.with_name(f"{target.name}.partial")
        self.rows_path = self.directory / "rows.part"
        self.rejects_path = self.directory / "rejects.part"
        self._checkpoint_path = self.directory / "checkpoint"
        self._lock_path = self.directory / "lock"
        self._marker_path = self.directory / "kbgate-job"  # on Windows, releasing the lock deletes its file

    @property
    def has_checkpoint(self) -> bool:
        """Whether there is a job to resume."""
        return self._checkpoint_path.exists()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory against other jobs. On exit, delete it unless it has a checkpoint."""
        directory = self.directory
        is_owned = self._marker_path.exists() or self._lock_path.exists()
        if directory.exists() and not is_owned and (directory.is_file() or any(directory.iterdir())):
            raise KbgateError(f"{directory} exists and was not created by kbgate. Move it, or choose another output.")
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._lock_path, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise KbgateError(f"Another job is writing {self.output}. Wait for it, or choose another output.") from None
        try:
            self._marker_path.touch()
            yield
        finally:
            if not self.has_checkpoint:
                shutil.rmtree(directory, ignore_errors=True)
            lock.release()

    def delete_checkpoint(self) -> None:
        """Delete the checkpoint of a job that has finished, is restarting or cannot be resumed."""
        self._checkpoint_path.unlink(missing_ok=True)

    def load_checkpoint(self, fingerprints: dict[str, str | None]) -> JobCheckpoint:
        """Return the last checkpoint, after verifying its ``fingerprints`` and the sizes of the partial files."""
        try:
            stored = orjson.loads(self._checkpoint_path.read_bytes())
            counts = JobCounts(*stored["tally"])
            checkpoint = JobCheckpoint(stored["identity"], counts, stored["rows_bytes"], stored["rejects_bytes"])
            rows_size, rejects_size = self.rows_path.stat().st_size, self.rejects_path.stat().st_size
        except (ValueError, TypeError, KeyError, FileNotFoundError) as error:
            raise KbgateError(f"Cannot resume: {self.directory} is corrupt. {_RESTART_HINT}") from error
        if changed_keys := [key for key, value in fingerprints.items() if checkpoint.fingerprints.get(key) != value]:
            cause = f"the {' and the '.join(changed_keys)} changed since the job started"
            raise KbgateError(f"Cannot resume: {cause}. {_RESTART_HINT}")
        if rows_size < checkpoint.rows_size or rejects_size < checkpoint.rejects_size:
            raise KbgateError(f"Cannot resume: a file in {self.directory} is truncated. {_RESTART_HINT}")
        return checkpoint

    def append_blocks(self, checkpoint: JobCheckpoint, blocks: Iterator[AnnotatedBlock]) -> None:
        """Truncate the files to ``checkpoint``, then append ``blocks``, updating and periodically saving it."""
        with self.rows_path.open("ab") as rows_file, self.rejects_path.open("ab") as rejects_file:
            rows_file.truncate(checkpoint.rows_size)
            rejects_file.truncate(checkpoint.rejects_size)
            next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
            for block in blocks:
                checkpoint.rows_size += rows_file.write(block.lines)
                checkpoint.rejects_size += rejects_file.write(block.encode_rejects())
                checkpoint.counts = checkpoint.counts.add_block(block)
                if time.monotonic() > next_save_time:
                    rows_file.flush()
                    rejects_file.flush()
                    self._save_checkpoint(checkpoint)
                    next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    def _save_checkpoint(self, checkpoint: JobCheckpoint) -> None:
        stored = {
            "identity": checkpoint.fingerprints,
            "tally": list(checkpoint.counts),
            "rows_bytes": checkpoint.rows_size,
            "rejects_bytes": checkpoint.rejects_size,
        }
        temporary_path = self._checkpoint_path.with_suffix(".new")
        temporary_path.write_bytes(orjson.dumps(stored))
        temporary_path.replace(self._checkpoint_path)


@dataclass(frozen=True)
class JobFiles:
    """The paths of a job, with its ``--overwrite`` and ``--resume`` flags."""

    input: PathLike
    output: Path
    rejects: Path | None
    overwrite: bool
    resume: bool

    @property
    def is_input_seekable(self) -> bool:
        """Whether the input is a regular file, which can be read again."""
        return os.fspath(self.input) != STDIN and Path(self.input).is_file()

    def check_outputs(self, inputs: Sequence[PathLike]) -> None:
        """Reject an invalid ``resume``, and outputs that would replace ``inputs`` or that need ``overwrite``."""
        output, is_stdout = self.output, os.fspath(self.output) == STDOUT
        if self.resume and (is_stdout or not self.is_input_seekable):
            raise KbgateError("--resume needs an input file and an output file, not a pipe or a directory.")
        if self.rejects and self.rejects.resolve() == output.resolve():
            raise KbgateError(f"--rejects and --output are both {output}. Choose another path for one of them.")
        check_output_format(output)
        has_checkpoint = not is_stdout and PartialOutput(output).has_checkpoint
        if has_checkpoint and not (self.resume or self.overwrite):
            raise KbgateError(f"{output} has an unfinished job. Pass --resume to continue, or --overwrite to restart.")
        if self.resume and not (has_checkpoint or self.overwrite) and output.is_file():
            raise KbgateError(f"{output} is complete, so there is nothing to resume. To replace it, pass --overwrite.")
        # A resumed job was allowed to replace its output when it started.
        if not is_stdout:
            check_output_file(output, overwrite=self.overwrite or has_checkpoint, inputs=inputs)
        if self.rejects:
            check_output_file(self.rejects, overwrite=self.overwrite, inputs=inputs)

    def compute_input_fingerprint(self) -> str | None:
        """Return the size and content checksum of the input, or None if it is not a regular file."""
        path = Path(self.input)
        return f"{path.stat().st_size}:{compute_file_checksum(path)}" if self.is_input_seekable else None
