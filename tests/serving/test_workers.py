import os
import signal
from contextlib import suppress

import psutil
import pytest

from kbgate.errors import KbgateError
from kbgate.model.classifier import Classifier
from kbgate.pipelines.serving.server import ServerOptions, serve
from tests.serving.fixtures import install_model
from tests.serving.server_process import run_server, wait_until

REQUEST_COUNTER = 'kbgate_requests_total{endpoint="/predict",status="200"}'


def get_worker_pids(server):
    return {int(name.split('"')[1]) for name in server.get_metrics() if name.startswith("kbgate_worker_up")}


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_workers_share_port_and_metrics_reload_and_restart(model, other_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    directory, new_id = install_model(model, tmp_path / "model"), Classifier.load(other_model).id
    with run_server(tmp_path / "log", directory, "--workers", 2) as server:
        pids = get_worker_pids(server)
        assert len(pids) == 2
        for paused_pid in pids:  # the other worker then accepts the connection
            os.kill(paused_pid, signal.SIGSTOP)
            try:
                assert server.predict_label("播放纸月亮") == "music"
            finally:
                os.kill(paused_pid, signal.SIGCONT)
        metrics = server.get_metrics()
        assert [metrics[name] for name in (REQUEST_COUNTER, "kbgate_prediction_score_count")] == [2, 2]
        assert metrics["kbgate_kb_version"] == 1
        assert all(metrics[f'process_resident_memory_bytes{{pid="{pid}"}}'] > 0 for pid in pids)

        def count_reloads():
            return server.log_path.read_text("utf-8").count(f"Now serving the model {new_id}")

        install_model(other_model, directory)
        wait_until(lambda: count_reloads() == 2)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: count_reloads() == 4)

        os.kill(killed_pid := min(pids), signal.SIGKILL)
        wait_until(lambda: not is_running(killed_pid))
        wait_until(lambda: len(get_worker_pids(server) - {killed_pid}) == 2)
        pids = get_worker_pids(server)
        assert killed_pid not in pids
        assert server.get_metrics()[REQUEST_COUNTER] == 2
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
    assert not any(map(is_running, pids))
    assert list(tmp_path.glob("kbgate-metrics-*")) == []


def test_worker_startup_error_is_raised_once(tmp_path):
    with pytest.raises(KbgateError, match="does not exist"):
        serve(tmp_path / "missing", options=ServerOptions(port=0, workers=2))
    assert "PROMETHEUS_MULTIPROC_DIR" not in os.environ
