"""Order-preserving parallel annotation, in a local process pool or on a Ray cluster."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np

from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.row_batch import RowBlock
from kbgate.files.tables import open_table
from kbgate.formatting import format_count
from kbgate.model.backends import get_cpu_count
from kbgate.pipelines.annotation.worker import AnnotatedBlock, Worker, WorkerConfig

logger = logging.getLogger(__name__)

_PENDING_BLOCKS_PER_WORKER = 4  # keeps the workers busy and bounds memory
_BLOCKS_PER_RAY_TASK = 8  # a Ray task has several milliseconds of overhead, about the time of one block
_MAX_RAY_RETRIES = 3  # Ray Data's default is unlimited, so a block that crashes its worker would never fail the job

type RayBatch = dict[str, Any]

_worker: Worker


def annotate_in_processes(
    config: WorkerConfig, blocks: Iterator[RowBlock], worker_count: int
) -> Generator[AnnotatedBlock]:
    """Yield the annotated ``blocks`` in order. Each process loads the knowledge base and the model once."""
    if config.model and not config.threads:
        config = replace(config, threads=max(1, get_cpu_count(physical=True) // worker_count))
    # A forked child would inherit SQLite connections and the locks of ONNX Runtime's threads.
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_process, (config,))
    pending: deque[Future[AnnotatedBlock]] = deque()
    try:
        for block in blocks:
            with _mask_sigint():
                pending.append(pool.submit(_annotate_block, block))
            if len(pending) >= _PENDING_BLOCKS_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise KbgateError(
            "A worker process terminated unexpectedly. If it ran out of memory, use fewer --workers. "
            'A Python script must call annotate under `if __name__ == "__main__":`.'
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _mask_sigint() -> Iterator[None]:
    """Block SIGINT. A worker spawned in this context inherits the mask, so its imports are not interrupted."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_process(config: WorkerConfig) -> None:
    global _worker
    _worker = Worker(config)
    # Ctrl-C signals the whole process group, and only the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # The workers of a killed job would otherwise block on the task queue indefinitely.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _annotate_block(block: RowBlock) -> AnnotatedBlock:
    return _worker.annotate_block(block)


def annotate_on_ray(
    config: WorkerConfig, input_path: Path, options: TableOptions, first_block: int, address: str, worker_count: int
) -> Generator[AnnotatedBlock]:
    """Yield the annotated blocks from index ``first_block`` in order. Every node needs the files at the same paths.

    One Ray Data task streams the input to a pool of actors. Ray retries the blocks of a lost actor on a new one,
    up to ``_MAX_RAY_RETRIES`` times.
    """
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise KbgateError("--ray needs Ray Data. In kbgate's checkout, run: pip install '.[ray]'") from error
    kb, model = (path and path.resolve() for path in (config.kb, config.model))
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect_to_cluster(ray, address)
            stack.callback(ray.shutdown)
        # An actor uses a GPU only if it reserves one, and then sees it as its only device.
        cpu_count, gpu_count = config.threads or 1, int((config.device or "").startswith("cuda"))
        config = replace(config, kb=kb, model=model, threads=cpu_count, device="cuda" if gpu_count else "cpu")
        min_size = _get_min_pool_size(ray.cluster_resources(), worker_count, {"CPU": cpu_count, "GPU": gpu_count})
        dataset = ray.data.from_items([0])  # unlike ray.data.range, this needs no task and therefore no CPU
        context = dataset.context
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        context.target_max_block_size = 1  # emit each batch immediately
        # num_cpus=0 leaves every CPU to the actors, and prevents Ray from fusing the reader with one of them.
        reader_arguments = input_path.resolve(), options, first_block
        dataset = dataset.map_batches(
            _read_blocks, fn_args=reader_arguments, batch_size=None, num_cpus=0, max_retries=_MAX_RAY_RETRIES
        )
        dataset = dataset.map_batches(
            _WorkerActor,
            fn_constructor_args=(config,),
            compute=ray.data.ActorPoolStrategy(min_size=min_size, max_size=worker_count),
            batch_size=None,
            num_cpus=cpu_count,
            num_gpus=gpu_count,
            max_task_retries=_MAX_RAY_RETRIES,
        )
        try:
            for batch in dataset.iter_batches(batch_size=None):
                yield from _unpack_blocks(batch)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise KbgateError(f"The job failed on the Ray cluster: {cause} Check its logs, then retry.") from error


def _get_min_pool_size(resources: Mapping[str, float], worker_count: int, demands: Mapping[str, int]) -> int:
    """Return how many of ``worker_count`` actors fit ``resources`` now, but at least 1. An autoscaler may add nodes."""
    capacity, name = min((int(resources.get(name, 0)) // demand, name) for name, demand in demands.items() if demand)
    if capacity < worker_count:
        logger.warning(
            "--workers is %d, but the Ray cluster has %s. The other workers start only if it scales up.",
            *(worker_count, format_count(int(resources.get(name, 0)), name)),
        )
    return max(1, min(capacity, worker_count))


def _connect_to_cluster(ray: Any, address: str) -> None:
    # A cluster started by kbgate would listen on every interface without authentication. Ray Data does not
    # support Ray Client, whose addresses start with ray://.
    if address in ("", "local") or "://" in address:
        raise KbgateError("--ray needs a running cluster, as HOST:PORT or auto. On one machine, use --workers alone.")
    try:
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise KbgateError(f"Cannot reach a Ray cluster at {address}. Start one with `ray start --head`.") from error
    except RuntimeError as error:  # such as a different version of Ray or Python
        cause = " ".join(str(error).split())
        raise KbgateError(
            f"Cannot join the Ray cluster at {address}. {cause} Use the cluster's environment."
        ) from error
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _read_blocks(_placeholder: RayBatch, path: Path, options: TableOptions, first_block: int) -> Iterator[RayBatch]:
    try:
        with open_table(path, options, ["text"]) as table:
            yield from map(_pack_blocks, batched(islice(table.blocks, first_block, None), _BLOCKS_PER_RAY_TASK))
    except KbgateError as error:
        yield _pack_blocks(error)


class _WorkerActor:
    def __init__(self, config: WorkerConfig) -> None:
        self._worker = Worker(config)

    def __call__(self, batch: RayBatch) -> RayBatch:
        try:
            return _pack_blocks(tuple(map(self._worker.annotate_block, _unpack_blocks(batch))))
        except KbgateError as error:
            return _pack_blocks(error)


def _pack_blocks(blocks: tuple[Any, ...] | KbgateError) -> RayBatch:
    """Pickle ``blocks`` into one cell, so that Arrow converts no field. An error is packed too, to keep its order."""
    return {"blocks": np.array([pickle.dumps(blocks)], object)}


def _unpack_blocks(batch: RayBatch) -> Iterator[Any]:
    for blocks in map(pickle.loads, batch.get("blocks", ())):
        if isinstance(blocks, KbgateError):
            raise blocks
        yield from blocks
