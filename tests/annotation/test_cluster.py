import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from kbgate.errors import KbgateError
from kbgate.pipelines.annotation import executors
from kbgate.pipelines.annotation.job import annotate
from tests.annotation.polling import wait_for_process

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="needs the ray extra")

HEAD_NODE_SCRIPT = """
import sys, ray
cluster = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200_000_000)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""
CRASHING_WORKER_SCRIPT = """
import os
from kbgate.cli.app import main
from kbgate.pipelines.annotation import executors

attempts_path = os.path.abspath("attempts")

class CrashingActor:
    def __init__(self, config): pass
    def __call__(self, batch):
        with open(attempts_path, "a") as stream:
            stream.write("x")
        os._exit(1)

executors._WorkerActor, executors._MAX_RAY_RETRIES = CrashingActor, 1
main()
"""


@pytest.fixture(scope="module")
def cluster():
    """A Ray cluster that listens on loopback only, and makes no external requests."""
    # A short path, because Ray creates Unix sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file Ray queries the cloud metadata service, even with usage stats disabled.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # at the default of 15, parallel tests would starve the workers
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # restricts Ray to loopback on every platform
        }
        command = [sys.executable, "-c", HEAD_NODE_SCRIPT]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=os.environ | env, stdin=pipe, stdout=pipe, text=True, cwd=home) as head_node:
            address = head_node.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, env, psutil.Process(head_node.pid)


def test_ray_output_is_identical_when_worker_is_killed(cluster, model, write_log, tmp_path):
    address, env, head_node = cluster
    annotate(log_path := write_log(120_000), tmp_path / "local.jsonl", model=model)
    arguments = [
        "annotate",
        log_path.name,
        "-o",
        "ray.jsonl",
        "--model",
        model.name,
        "--ray",
        address,
        "--workers",
        "2",
    ]
    with subprocess.Popen([sys.executable, "-m", "kbgate", *arguments], cwd=tmp_path, env=os.environ | env) as job:
        partial_path = tmp_path / "ray.jsonl.partial" / "rows.part"
        wait_for_process(job, lambda: partial_path.exists() and partial_path.stat().st_size)
        next(
            child for child in head_node.children(recursive=True) if "_WorkerActor" in " ".join(child.cmdline())
        ).kill()
        assert not (tmp_path / "ray.jsonl").exists()
    assert job.returncode == 0
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()
    listening_addresses = {
        connection.laddr.ip
        for child in head_node.children(recursive=True)
        if child.is_running()
        for connection in child.net_connections()
        if connection.status == "LISTEN"
    }
    assert listening_addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_ray_job_fails_after_retries_of_crashing_block(cluster, kb, write_log, tmp_path):
    address, env, _ = cluster
    arguments = "annotate", write_log(10), "-o", "out.jsonl", "--kb", kb, "--ray", address, "--workers", "3"
    command = [sys.executable, "-c", CRASHING_WORKER_SCRIPT, *arguments]
    job = subprocess.run(
        command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=300, check=False
    )
    assert job.returncode == 1
    assert "--workers is 3, but the Ray cluster has 2 CPUs." in job.stderr
    assert job.stderr.splitlines()[-1].startswith("Error: The job failed on the Ray cluster:")
    assert (tmp_path / "attempts").read_text() == "xx"
    assert not list(tmp_path.glob("out*"))


def test_ray_version_mismatch_is_one_message():
    def connect(*_arguments, **_options):
        raise RuntimeError("Version mismatch: The cluster was started with:\n    Ray: 2.0.0\n")

    with pytest.raises(KbgateError, match=r"Version mismatch: The cluster was started with: Ray: 2\.0\.0 Use"):
        executors._connect_to_cluster(SimpleNamespace(init=connect), "127.0.0.1:6379")


def test_annotate_on_ray_reports_malformed_row_line_number(cluster, kb, kbgate, tmp_path):
    address, env, _ = cluster
    (tmp_path / "in.csv").write_text("id,text\n1,a\n2,b,c\n")
    process = kbgate("annotate", "in.csv", "-o", "out.jsonl", "--kb", kb, "--ray", address, env=env, fails=True)
    assert process.stderr.splitlines()[-1].startswith("Error: in.csv, line 3:")
    assert not list(tmp_path.glob("out*"))
