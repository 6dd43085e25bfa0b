import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Child processes inherit an ignored SIGINT, as under nohup or in a background job, but not a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The third-party reference data directory beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip(f"needs the reference data in {SHARED}")
    return SHARED


@pytest.fixture
def kbgate(tmp_path):
    """Run the CLI as a subprocess in tmp_path. It must succeed, or with fails=True, fail without a traceback."""

    def run_command(*arguments, fails=False, env=None, stdin=None):
        command = [sys.executable, "-m", "kbgate", *map(str, arguments)]
        environment = os.environ | (env or {})
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, input=stdin, capture_output=True, encoding="utf-8", check=False
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode != 0) == fails, result.stderr
        return result

    return run_command
