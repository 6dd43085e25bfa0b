import time

import pytest


def wait_for_process(process, condition, timeout_seconds=120):
    """Poll until ``condition()`` is true. Kill ``process`` and fail if it exits or times out first."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(f"the process exited, or the condition was still false after {timeout_seconds} seconds")
        time.sleep(0.005)
