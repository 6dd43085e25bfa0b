"""Signals to a server with one worker."""

import signal

from tests.serving.server_process import run_server, wait_until
from tests.serving.test_overload import send_raw_request


def test_sighup_reloads_and_stalled_body_times_out_during_shutdown(model, tmp_path):
    with run_server(tmp_path / "server.log", model) as server:  # on exit, it asserts that the log has no traceback
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "Now serving the model" in server.log_path.read_text("utf-8"))
        with send_raw_request(server, b'{"te', 100) as connection:
            assert server.predict_label("播放纸月亮") == "music"  # the earlier request has been received by now
            server.process.terminate()
            assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert server.process.wait(60) == -signal.SIGTERM  # uvicorn raises the signal again after a graceful shutdown
