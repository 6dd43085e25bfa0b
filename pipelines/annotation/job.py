"""The Python API of ``kbgate annotate``."""

import logging
import os
import shutil
import sys
import zlib
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kbgate.atomic_io import PathLike, flatten_paths, write_atomically
from kbgate.errors import KbgateError
from kbgate.files import row_batch, streams
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import list_corpus_files, open_text_table
from kbgate.files.tables import DEFAULT_TABLE_OPTIONS, Table
from kbgate.pipelines.annotation.checkpoint import STDOUT, JobCheckpoint, JobCounts, JobFiles, PartialOutput
from kbgate.pipelines.annotation.exports import convert_jsonl
from kbgate.pipelines.annotation.worker import AnnotatedBlock, Worker, WorkerConfig, get_versions
from kbgate.progress import track_task

logger = logging.getLogger(__name__)

_BYTES_PER_KILOBYTE = 1000


class AnnotationReport(NamedTuple):
    """The numbers of rows in the output and in the rejects file."""

    rows: int
    rejected: int


def annotate(
    input: PathLike,
    output: PathLike,
    *,
    kb: PathLike | None = None,
    model: PathLike | None = None,
    workers: int = 1,
    ray: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    rejects: PathLike | None = None,
    spans: bool = False,
    fuzzy: bool = False,
    entities: bool = True,
    attributes: Mapping[str, str] | None = None,
    cnprobase: str | None = None,
    language: str | None = None,
    task: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    options: TableOptions = DEFAULT_TABLE_OPTIONS,
) -> AnnotationReport:
    """Write each row of ``input`` to ``output``, in order, with its mentions, its domains and ``model``'s prediction.

    ``ray`` is the address of a Ray cluster to run the ``workers`` on. A malformed row fails the job unless
    ``rejects`` names a file for such rows. ``resume`` continues an interrupted job from its checkpoint.
    ``entities`` adds entities to each prediction, with records that do not contradict ``attributes``.
    ``fuzzy`` adds mentions that match by sound or despite a typo.
    """
    if kb is None and model is None and cnprobase is None:
        raise KbgateError("annotate needs a knowledge base or a model. Pass --kb, --model or both.")
    if model is None and (language or task):
        raise KbgateError("--language and --task apply to a joint model. Pass --model too.")
    if attributes and model is None:
        raise KbgateError("--attribute restricts the entities that a model returns. Pass --model too.")
    if workers < 1:
        raise KbgateError(f"--workers must be at least 1, got {workers}.")
    if cnprobase and (workers > 1 or ray):
        logger.info("Using one local worker, to respect CN-Probase's rate limit.")
        workers, ray = 1, None
    files = JobFiles(input, Path(output), None if rejects is None else Path(rejects), overwrite, resume)
    kb_path, model_path = (None if path is None else Path(path) for path in (kb, model))
    config = WorkerConfig(kb_path, cnprobase, device, language, task, threads, model=model_path, spans=spans)
    config = replace(config, fuzzy=fuzzy, entities=entities, attributes=dict(attributes) if attributes else None)
    inputs = [*list_corpus_files(input, options), *flatten_paths(kb)]
    if model:
        from kbgate.model.serialization import list_model_files  # linking alone must not import SciPy

        inputs += list_model_files(model)
    files.check_outputs(inputs)
    with open_text_table(input, options) as table:
        # An empty input has no columns, and produces an empty output instead of an error.
        if table.columns:
            config = replace(config, text_column=table.require_column("text"))
        # With Ray, this process runs no inference, and its machine may have no GPU.
        local_worker = Worker(config if ray is None else replace(config, device="cpu"))
        job = _Job(files, table, config, local_worker, workers, ray)
        if loaded_kb := job.worker.annotator.linker.kb:
            files.check_outputs([loaded_kb.path])
        counts = job.write_stdout() if os.fspath(output) == STDOUT else job.write_file()
    return AnnotationReport(counts.rows, counts.rejected)


@dataclass(frozen=True)
class _Job:
    files: JobFiles
    table: Table
    config: WorkerConfig
    worker: Worker
    worker_count: int
    ray_address: str | None

    def write_stdout(self) -> JobCounts:
        counts, rejects = JobCounts(), bytearray()
        with closing(self._annotate_blocks(counts)) as blocks:
            for block in blocks:
                sys.stdout.buffer.write(block.lines)
                counts = counts.add_block(block)
                rejects += block.encode_rejects()
        sys.stdout.buffer.flush()
        if self.files.rejects:
            with write_atomically(self.files.rejects) as path:
                path.write_bytes(rejects)
        return counts

    def write_file(self) -> JobCounts:
        files, partial = self.files, PartialOutput(self.files.output)
        with partial.acquire_lock():
            checkpoint = self._load_or_create_checkpoint(partial)
            try:
                with closing(self._annotate_blocks(checkpoint.counts)) as blocks:
                    partial.append_blocks(checkpoint, blocks)
                suffix, row_count = files.output.suffix.lower(), checkpoint.counts.rows
                converted_path = convert_jsonl(partial.rows_path, suffix, row_count, self.worker.added_fields)
                if files.rejects:
                    with write_atomically(files.rejects) as path:
                        shutil.copyfile(partial.rejects_path, path)
                converted_path.replace(files.output.resolve())
                partial.delete_checkpoint()
            except BaseException as error:
                if not files.is_input_seekable:
                    partial.delete_checkpoint()
                elif partial.has_checkpoint:
                    logger.warning("The completed rows are in %s. Add --resume to continue the job.", partial.directory)
                if isinstance(error, OSError):
                    message = f"Cannot write {files.output}: {error.strerror}. Check the free space and permissions."
                    raise KbgateError(message) from error
                raise
        return checkpoint.counts

    def _load_or_create_checkpoint(self, partial: PartialOutput) -> JobCheckpoint:
        config = self.config
        # A checkpoint counts blocks, so it is valid only for the same block sizes.
        block_sizes = streams.BLOCK_LENGTH, row_batch.ROW_BATCH_SIZE
        row_options = config.spans, config.fuzzy, config.entities, sorted((config.attributes or {}).items())
        options = self.table.options, config.cnprobase, config.language, config.task, row_options, block_sizes
        fingerprints = {"input": self.files.compute_input_fingerprint(), **get_versions(self.worker.annotator)}
        fingerprints["options"] = str(zlib.crc32(ascii(options).encode()))
        if not (self.files.resume and partial.has_checkpoint):
            partial.delete_checkpoint()
            return JobCheckpoint(fingerprints)
        checkpoint = partial.load_checkpoint(fingerprints)
        if checkpoint.counts.rejected and not self.files.rejects:
            raise KbgateError("Cannot resume: the job has already rejected malformed rows. Pass --rejects again.")
        logger.info("Resuming after row %d.", checkpoint.counts.rows)
        return checkpoint

    def _annotate_blocks(self, counts: JobCounts) -> Generator[AnnotatedBlock]:
        """Yield the blocks after ``counts.blocks``, with progress. Without ``rejects``, a malformed row raises."""
        description, total = "Annotating", self.table.row_count
        # If the format does not store its row count, progress is measured in bytes read.
        if is_byte_progress := total is None and self.files.is_input_seekable and self.ray_address is None:
            description, total = "Annotating (kB)", Path(self.files.input).stat().st_size // _BYTES_PER_KILOBYTE
        with closing(self._dispatch_blocks(counts.blocks)) as blocks, track_task(description, total) as advance:
            reported_progress = 0
            for block in blocks:
                if block.malformed_rows and not self.files.rejects:
                    error = block.malformed_rows[0].to_error(self.table.file)
                    raise KbgateError(f"{error} To skip malformed rows and save them, pass --rejects FILE.")
                yield block
                counts = counts.add_block(block)
                progress = self.table.source.position // _BYTES_PER_KILOBYTE if is_byte_progress else counts.rows
                advance(progress - reported_progress)
                reported_progress = progress

    def _dispatch_blocks(self, first_block: int) -> Generator[AnnotatedBlock]:
        blocks = islice(self.table.blocks, first_block, None)
        if self.ray_address is None and self.worker_count == 1:
            yield from map(self.worker.annotate_block, blocks)
            return
        from kbgate.pipelines.annotation.executors import annotate_in_processes, annotate_on_ray

        config = replace(self.config, expected_versions=get_versions(self.worker.annotator))
        if self.ray_address is None:
            yield from annotate_in_processes(config, blocks, self.worker_count)
        elif self.files.is_input_seekable:
            path, options = Path(self.files.input), self.table.options
            yield from annotate_on_ray(config, path, options, first_block, self.ray_address, self.worker_count)
        else:
            raise KbgateError("--ray cannot read standard input or a directory. Pass a file that every node can read.")
