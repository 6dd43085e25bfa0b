"""Live reload of a linker or a classifier when its KB changes."""

import logging
import queue
import threading
import time
from typing import Protocol, Self

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.25
BACKOFF_FACTOR = 10  # seconds of delay for each CPU second of a failed reload


class Refreshable(Protocol):
    """An immutable object that is bound to one KB version."""

    def refreshed(self) -> Self:
        """Return the equivalent object for the latest KB version, or ``self`` if the KB is unchanged."""
        ...


class Live[T: Refreshable]:
    """Holds the latest version that loads. Inside a ``with`` block, a thread polls every ``interval`` seconds.

    Read ``current`` once for each request, so that the whole request uses one version.
    """

    def __init__(self, initial: T, *, interval: float = POLL_INTERVAL_SECONDS) -> None:
        self.current = initial
        self.error: str | None = None  # the last reload's error message, or None if it succeeded
        self._interval = interval
        self._reload_lock = threading.Lock()
        # False stops the polling thread. Unlike an Event, this queue is safe to use in a signal handler.
        self._wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def reload(self) -> bool:
        """Reload the KB. Return True if ``current`` changed; on failure, set ``error`` and keep ``current``."""
        with self._reload_lock:
            previous = self.current
            try:
                self.current = previous.refreshed()
            except Exception as error:  # the version in memory remains usable after any error in the file
                message = format_reload_error(error)
                if message != self.error:
                    logger.warning("The KB cannot be loaded, so the previous version remains in use: %s", message)
                self.error = message
            else:
                self.error = None
            return self.current is not previous

    def wake_poller(self) -> None:
        """Make the polling thread reload now. A signal handler may call this."""
        self._wake_ups.put(True)

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._poll_kb, name="kbgate-reload", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._wake_ups.put(False)
        self._thread.join()

    def _poll_kb(self) -> None:
        delay = self._interval
        while self._wait_for_poll(delay):
            start_time = time.thread_time()
            self.reload()
            # Back off after an expensive failure, so that retries do not occupy a core.
            failure_seconds = time.thread_time() - start_time if self.error else 0
            delay = max(self._interval, failure_seconds * BACKOFF_FACTOR)

    def _wait_for_poll(self, delay: float) -> bool:
        try:
            return self._wake_ups.get(timeout=delay)
        except queue.Empty:
            return True


def format_reload_error(error: Exception) -> str:
    """Return the message of ``error``, or its type if it has none."""
    return str(error) or type(error).__name__
