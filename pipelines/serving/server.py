"""The Python API of ``kbgate serve``."""

import logging
import os
import socket
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from kbgate.atomic_io import PathLike
from kbgate.errors import KbgateError
from kbgate.model.backends import get_cpu_count
from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.serving.options import API_KEY_VARIABLE, DEFAULTS, ServerOptions, is_loopback
from kbgate.pipelines.serving.supervisor import Supervisor
from kbgate.pipelines.serving.worker import WorkerConfig, run_worker

logger = logging.getLogger(__name__)


def serve(
    model: PathLike,
    kb: PathLike | None = None,
    options: ServerOptions = DEFAULTS,
    *,
    cnprobase: str | None = None,
    device: str | None = None,
    threads: int | None = None,
) -> None:
    """Serve ``model`` until SIGINT or SIGTERM, then finish the requests in progress. SIGHUP reloads it."""
    with _bind_socket(options.host, options.port) as listener:
        address, port = listener.getsockname()[:2]
        host_aliases = () if options.host == address or not is_loopback(address) else (options.host,)
        options = replace(options, host=address, allowed_hosts=(*options.allowed_hosts, *host_aliases))
        if options.workers > 1:
            threads = threads or max(1, get_cpu_count(physical=True) // options.workers)
        config = WorkerConfig(Path(model), InferenceConfig(kb, cnprobase, device, threads=threads), options)
        report_ready = partial(_log_address, address, port)
        if options.workers > 1:
            Supervisor(listener, config).run(report_ready)
        else:
            run_worker(listener, config, report_ready)


def _log_address(address: str, port: int) -> None:
    if not is_loopback(address) and API_KEY_VARIABLE not in os.environ:
        logger.warning("This server accepts connections from other machines without a key. Set %s.", API_KEY_VARIABLE)
    logger.info("Serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)


def _bind_socket(host: str, port: int) -> socket.socket:
    """Bind ``port`` without listening, so that a port conflict is reported before the model loads."""
    listener = None
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, socket_type, protocol)
        if sys.platform != "win32":  # on Windows the option would let a second server bind the same port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        cause = getattr(error, "strerror", error)
        raise KbgateError(f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host.") from error
    return listener
