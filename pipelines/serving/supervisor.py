"""``serve --workers N``: worker processes that accept connections from one socket.

uvicorn's supervisor is not used: it restarts workers on SIGHUP, and reports neither readiness nor start-up errors.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from kbgate.errors import KbgateError
from kbgate.pipelines.serving.options import METRICS_DIRECTORY_VARIABLE, UTTERANCE_LOGGER
from kbgate.pipelines.serving.worker import (
    RELOAD_SIGNALS,
    SHUTDOWN_TIMEOUT_SECONDS,
    WorkerConfig,
    handle_signals,
    run_worker,
)

logger = logging.getLogger(__name__)

RESTART_DELAY_SECONDS = 5.0  # after a replacement worker fails to start
_POLL_INTERVAL_SECONDS = 0.1
_KILL_TIMEOUT_SECONDS = SHUTDOWN_TIMEOUT_SECONDS + 5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_READY = "ready"


@dataclass
class _Worker:
    number: int
    process: BaseProcess
    is_ready: bool = False
    error: str | None = None


class Supervisor:
    """Runs ``config.options.workers`` processes on ``listener``, relays their logs, and replaces any that exits."""

    def __init__(self, listener: socket.socket, config: WorkerConfig) -> None:
        self._listener, self._config = listener, config
        self._workers: dict[Connection, _Worker] = {}
        self._start_times = dict.fromkeys(range(1, config.options.workers + 1), 0.0)  # by worker number
        self._stop_signal: int | None = None

    def run(self, report_ready: Callable[[], None]) -> None:
        """Serve until SIGINT or SIGTERM, which is then re-raised. Call ``report_ready`` once all workers listen."""
        with (
            tempfile.TemporaryDirectory(prefix="kbgate-metrics-") as self._metrics_directory,
            handle_signals(_STOP_SIGNALS, self._request_stop),
            handle_signals(RELOAD_SIGNALS, self._forward_signal),
        ):
            try:
                self._supervise_workers(report_ready)
            finally:
                self._stop_workers()
        if self._stop_signal:
            signal.raise_signal(self._stop_signal)

    def _supervise_workers(self, report_ready: Callable[[], None]) -> None:
        is_serving = False
        while not self._stop_signal:
            for number in [number for number, start in self._start_times.items() if start <= time.monotonic()]:
                del self._start_times[number]
                self._start_worker(number)
            for worker in self._receive_messages():
                cause = worker.error or f"A worker exited with status {worker.process.exitcode}."
                if self._stop_signal:
                    return
                if not is_serving:
                    raise KbgateError(cause)
                logger.warning("Restarting worker %d. %s", worker.number, cause)
                self._start_times[worker.number] = time.monotonic() + (0 if worker.is_ready else RESTART_DELAY_SECONDS)
            if not is_serving and all(worker.is_ready for worker in self._workers.values()):
                is_serving = True
                report_ready()

    def _start_worker(self, number: int) -> None:
        # A forked child would inherit the threads and the SQLite connections of a program that calls serve.
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        arguments = self._listener, self._config, sender, logger.getEffectiveLevel()
        process = context.Process(target=_run_child, args=arguments, name=f"kbgate-worker-{number}")
        environment = {METRICS_DIRECTORY_VARIABLE: self._metrics_directory}
        environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(self._config.inference.threads))
        # The child inherits the ignored signals, so a terminal's SIGINT or SIGHUP does not interrupt its imports.
        with _set_environment(environment), handle_signals((signal.SIGINT, *RELOAD_SIGNALS), signal.SIG_IGN), sender:
            process.start()
        self._workers[receiver] = _Worker(number, process)

    def _receive_messages(self) -> list[_Worker]:
        """Handle the messages that arrive within one poll interval, and return the workers that exited."""
        from prometheus_client.multiprocess import mark_process_dead

        exited, readable = [], wait(list(self._workers), _POLL_INTERVAL_SECONDS)
        for receiver in [receiver for receiver in self._workers if receiver in readable]:
            worker = self._workers[receiver]
            try:
                message = receiver.recv()
            except EOFError, OSError:
                receiver.close()
                worker.process.join()
                mark_process_dead(worker.process.pid, self._metrics_directory)
                exited.append(self._workers.pop(receiver))
                continue
            if message == _READY:
                worker.is_ready = True
            elif isinstance(message, KbgateError):
                worker.error = str(message)
            else:
                name, level, text = message
                prefix = "" if name == UTTERANCE_LOGGER else f"Worker {worker.number}: "
                logging.getLogger(name).log(level, "%s%s", prefix, text)
        return exited

    def _stop_workers(self) -> None:
        self._listener.close()
        for worker in self._workers.values():
            worker.process.terminate()
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while self._workers and time.monotonic() < deadline:
            self._receive_messages()
        for worker in self._workers.values():
            worker.process.kill()
            worker.process.join()

    def _request_stop(self, number: int, _frame: object) -> None:
        self._stop_signal = number

    def _forward_signal(self, number: int, _frame: object) -> None:
        for worker in list(self._workers.values()):
            if worker.process.exitcode is None and worker.process.pid:
                os.kill(worker.process.pid, number)


class _PipeHandler(logging.Handler):
    """Sends log records, and a worker's other messages, to the supervisor."""

    def __init__(self, sender: Connection) -> None:
        super().__init__()
        self._sender, self._send_lock = sender, threading.RLock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send_message((record.name, record.levelno, self.format(record)))

    def send_message(self, message: object) -> None:
        with self._send_lock, suppress(OSError):  # the supervisor may have been killed
            self._sender.send(message)


def _run_child(listener: socket.socket, config: WorkerConfig, sender: Connection, log_level: int) -> None:
    handler, package_logger = _PipeHandler(sender), logging.getLogger("kbgate")
    package_logger.handlers, package_logger.propagate = [handler], False
    package_logger.setLevel(log_level)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        run_worker(listener, config, lambda: handler.send_message(_READY))
    except (KbgateError, OSError) as error:
        handler.send_message(KbgateError(str(error)))


def _stop_with_parent() -> None:
    """Shut this worker down when the supervisor is killed, so that it does not keep the port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(os.environ[METRICS_DIRECTORY_VARIABLE], ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)
