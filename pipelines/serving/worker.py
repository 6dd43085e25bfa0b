"""One server process: the application on uvicorn."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.serving.options import ServerOptions

RELOAD_SIGNALS = (signal.SIGHUP,) if sys.platform != "win32" else ()
SHUTDOWN_TIMEOUT_SECONDS = 30
# Longer than the 60-second idle timeout of load balancers, so that no connection is closed while being reused.
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
# A small request reacquires the GIL dozens of times, and beside a large one waits this long each time (default: 5 ms).
_SWITCH_INTERVAL_SECONDS = 0.0005


class WorkerConfig(NamedTuple):
    """What a worker process needs to build its application."""

    model: Path
    inference: InferenceConfig
    options: ServerOptions


def run_worker(listener: socket.socket, config: WorkerConfig, report_ready: Callable[[], None]) -> None:
    """Load the model, call ``report_ready``, and serve on ``listener`` until SIGINT or SIGTERM."""
    with handle_signals(RELOAD_SIGNALS, signal.SIG_IGN), ExitStack() as stack:
        import uvicorn  # a supervisor imports this module, and needs neither

        from kbgate.pipelines.serving.app import create_app

        # A large request triggers full collections, each of which would hold the GIL for 70 ms to scan the imported
        # modules. The model is loaded afterwards, so that it can be collected once it is replaced.
        gc.freeze()
        stack.callback(gc.unfreeze)
        app = create_app(config.model, config.options, config=config.inference)
        server_config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # the query string of a mistaken GET could contain an utterance
            proxy_headers=False,
            server_header=False,
            ws="none",
            workers=config.options.workers,  # on Windows, a worker then shares the socket
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        stack.enter_context(handle_signals(RELOAD_SIGNALS, lambda *_: app.state.live.request_reload()))
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        listener.listen(server_config.backlog)
        report_ready()
        uvicorn.Server(server_config).run([listener])


@contextmanager
def handle_signals(numbers: tuple[signal.Signals, ...], handler: Any) -> Iterator[None]:
    """Install ``handler`` for the signal ``numbers`` inside the block, if this is the main thread."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
