"""``kbgate serve`` in a subprocess, or its application in a thread, on a free loopback port."""

import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import requests
import uvicorn

TIMEOUT_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_SECONDS} seconds"
        time.sleep(0.02)
    return value


def create_local_session():
    session = requests.Session()
    session.trust_env = False  # ignore proxy variables
    return session


@dataclass
class ServerProcess:
    url: str
    log_path: Path
    process: subprocess.Popen

    def get(self, path, **options):
        with create_local_session() as session:
            return session.get(self.url + path, timeout=TIMEOUT_SECONDS, **options)

    def post(self, path, body=None, **options):
        with create_local_session() as session:
            return session.post(self.url + path, json=body, timeout=TIMEOUT_SECONDS, **options)

    def get_health(self):
        return self.get("/health").json()

    def predict_label(self, text, **fields):
        return self.post("/predict", {"texts": [text], **fields}).json()["results"][0]["prediction"]["label"]

    def get_metrics(self):
        """Return each sample's value by its name and labels."""
        lines = [line.rpartition(" ") for line in self.get("/metrics").text.splitlines() if line[0] != "#"]
        return {name: float(value) for name, _, value in lines}


@contextmanager
def run_app(app):
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None, ws="none"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield ServerProcess(f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}", None, None)
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def run_server(log_path, *arguments):
    command = [sys.executable, "-m", "kbgate", "serve", *map(str, arguments), "--port", "0"]
    with log_path.open("wb") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as process:

        def find_url_in_log():
            assert process.poll() is None, log_path.read_text("utf-8")
            return re.search(r"Serving on (\S+)\n", log_path.read_text("utf-8"))

        try:
            yield ServerProcess(wait_until(find_url_in_log)[1], log_path, process)
        finally:
            process.terminate()
    assert "Traceback" not in log_path.read_text("utf-8")
