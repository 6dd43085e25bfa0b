"""Per-host state shared by all sources of a run: the rate limiter, a request lock and robots.txt rules."""

import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from protego import Protego

from kbgate.errors import KbgateError

INTERRUPTED_MESSAGE = "The run was interrupted."
_DEFAULT_PORTS = {"http": 80, "https": 443}


def get_host(url: str) -> str:
    """Return the host of ``url``, with its port unless that is the default, or "" if it is not a valid HTTP URL."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or "@" in parts.netloc or "\\" in parts.netloc:
            return ""
        hostname = parts.hostname.encode("idna").decode()
        return hostname if parts.port in (None, _DEFAULT_PORTS[parts.scheme]) else f"{hostname}:{parts.port}"
    except ValueError:
        return ""


class RateLimiter:
    """Enforces a minimum interval between the starts of requests, across threads.

    With ``timestamp_path``, it applies across processes too: that file's mtime records the last request. The caller
    must then hold an interprocess lock.
    """

    def __init__(self, cancelled: threading.Event, timestamp_path: Path | None = None) -> None:
        self._cancelled = cancelled
        self._timestamp_path = timestamp_path
        self._lock = threading.Lock()
        self._last_request_time = self._paused_until = float("-inf")

    def wait_for_rate_limit(self, interval: float) -> None:
        """Block until ``interval`` seconds have passed since the last request started and any pause has ended."""
        with self._lock:
            if self._timestamp_path and self._timestamp_path.exists():
                elapsed = max(0.0, time.time() - self._timestamp_path.stat().st_mtime)
                self._last_request_time = max(self._last_request_time, time.monotonic() - elapsed)
            while not self._cancelled.is_set():
                delay = max(self._last_request_time + interval, self._paused_until) - time.monotonic()
                if delay <= 0:
                    self._last_request_time = time.monotonic()
                    if self._timestamp_path:
                        self._timestamp_path.touch()
                    return
                self._cancelled.wait(delay)
        raise KbgateError(INTERRUPTED_MESSAGE)

    def pause_requests(self, seconds: float) -> None:
        """Delay every request for at least ``seconds`` from now."""
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)


@dataclass
class HostState:
    """The state of one host. ``request_lock`` serializes page and API requests, but not file downloads."""

    rate_limiter: RateLimiter
    request_lock: threading.RLock = field(default_factory=threading.RLock)
    robots_rules: Protego | None = None


class HostPool:
    """The ``HostState`` of each host in a run, indexed by URL. Setting ``cancelled`` aborts every wait."""

    def __init__(self, timestamp_path: Path | None = None) -> None:
        self.cancelled = threading.Event()
        self._timestamp_path = timestamp_path
        self._states: dict[str, HostState] = {}

    def __getitem__(self, url: str) -> HostState:
        return self._states.setdefault(get_host(url), HostState(RateLimiter(self.cancelled, self._timestamp_path)))
