import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from kbgate.errors import KbgateError
from kbgate.pipelines.annotation import checkpoint
from kbgate.pipelines.annotation.job import annotate
from kbgate.pipelines.importing import import_names
from tests.annotation.polling import wait_for_process
from tests.files.serializers import write_file

# The CLI with a checkpoint after every block, so that a short job saves one.
CLI_SCRIPT = """
from kbgate.cli.app import main
from kbgate.pipelines.annotation import checkpoint
checkpoint.CHECKPOINT_INTERVAL_SECONDS = 0
main()
"""


@pytest.fixture
def start_job(kb, write_log, tmp_path):
    def start_job(*arguments, **options):
        command = [
            sys.executable,
            "-c",
            CLI_SCRIPT,
            "annotate",
            write_log(100_000),
            "-o",
            "out.jsonl",
            "--kb",
            kb,
            *arguments,
        ]
        return subprocess.Popen(
            command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
        )

    return start_job


def assert_resume_completes_output(kb, tmp_path):
    assert not (tmp_path / "out.jsonl").exists()
    assert annotate(tmp_path / "log.jsonl", tmp_path / "out.jsonl", kb=kb, resume=True).rows == 100_000
    annotate(tmp_path / "log.jsonl", tmp_path / "expected.jsonl", kb=kb)
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "expected.jsonl").read_bytes()
    assert not (tmp_path / "out.jsonl.partial").exists()


@pytest.mark.parametrize("interruption", ["kill", "ctrl-c", "kill a worker"])
def test_interrupted_job_resumes_without_lost_or_duplicate_rows(start_job, kb, tmp_path, interruption):
    with start_job("--workers", "2") as job:
        wait_for_process(job, (tmp_path / "out.jsonl.partial" / "checkpoint").exists)
        children = psutil.Process(job.pid).children()
        if interruption == "kill":
            job.kill()
        elif interruption == "ctrl-c":
            os.killpg(job.pid, signal.SIGINT)
        else:
            next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
        # The workers share this pipe, so EOF means that all of them have exited.
        stderr = job.communicate(timeout=60)[1]
    assert job.returncode != 0
    assert "Traceback" not in stderr
    assert_resume_completes_output(kb, tmp_path)


def test_sigint_during_worker_startup_prints_no_traceback(start_job, tmp_path):
    with start_job("--workers", "2") as job:
        parent = psutil.Process(job.pid)
        # One child is the resource tracker. A worker with over 20 MB of RSS has started its imports.
        wait_for_process(job, lambda: sum(child.memory_info().rss > 20e6 for child in parent.children()) >= 2)
        os.killpg(job.pid, signal.SIGINT)
        assert "Traceback" not in job.communicate(timeout=60)[1]
    assert not (tmp_path / "out.jsonl").exists()


def test_job_resumes_after_disk_full_error(start_job, kb, tmp_path):
    with start_job(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))) as job:
        stderr = job.communicate()[1]
    assert "Error: Cannot write out.jsonl" in stderr
    assert "--resume" in stderr
    assert_resume_completes_output(kb, tmp_path)


@pytest.fixture
def rerun_job(kb, write_log, tmp_path, monkeypatch):
    """A function that reruns a job which failed at its malformed last row."""
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    path = write_log(5000)
    path.write_bytes(path.read_bytes() + b"{malformed\n")
    with pytest.raises(KbgateError, match="line 5001"):
        annotate(path, tmp_path / "out.jsonl", kb=kb)
    return lambda **options: annotate(
        path, tmp_path / "out.jsonl", kb=kb, rejects=tmp_path / "rejects.jsonl", **options
    )


def test_unfinished_job_requires_resume_or_overwrite(rerun_job):
    with pytest.raises(KbgateError, match=r"--resume .* --overwrite"):
        rerun_job()
    assert rerun_job(resume=True) == (5000, 1)


def test_resume_does_not_need_lock_file(rerun_job, tmp_path):
    (tmp_path / "out.jsonl.partial" / "lock").unlink(missing_ok=True)  # as filelock does on Windows
    assert rerun_job(resume=True) == (5000, 1)


def test_resume_rejects_changed_input_with_same_size_and_mtime(rerun_job, tmp_path):
    original_stat = (path := tmp_path / "log.jsonl").stat()
    path.write_bytes(path.read_bytes().replace(b" 4000", b" 4001"))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    with pytest.raises(KbgateError, match="the input changed"):
        rerun_job(resume=True)
    assert rerun_job(overwrite=True) == (5000, 1)


def test_resume_rejects_changed_knowledge_base_or_options(rerun_job, kb, tmp_path):
    with pytest.raises(KbgateError, match="the options changed"):
        rerun_job(resume=True, spans=True)
    with pytest.raises(KbgateError, match="the options changed"):
        rerun_job(resume=True, entities=False)
    import_names(write_file(tmp_path / "more.txt", "今天天气\n"), kb, type="song")
    with pytest.raises(KbgateError, match="the knowledge base changed"):
        rerun_job(resume=True)


def test_resume_rejects_changed_model(rerun_job, model):
    with pytest.raises(KbgateError, match="the model changed"):
        rerun_job(resume=True, model=model)


@pytest.mark.parametrize("file_name", ["rows.part", "checkpoint"])
def test_resume_rejects_truncated_partial_output(rerun_job, tmp_path, file_name):
    os.truncate(tmp_path / "out.jsonl.partial" / file_name, 10)
    with pytest.raises(KbgateError, match="Cannot resume"):
        rerun_job(resume=True)


def test_lock_prevents_concurrent_jobs_on_same_output(rerun_job, tmp_path):
    with (
        checkpoint.PartialOutput(tmp_path / "out.jsonl").acquire_lock(),
        pytest.raises(KbgateError, match="Another job"),
    ):
        rerun_job(resume=True)
