import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import orjson
import pytest

from kbgate.model.classifier import Classifier
from kbgate.pipelines.serving import responses, transport
from kbgate.pipelines.serving.app import create_app
from kbgate.pipelines.serving.options import ServerOptions
from tests.serving.server_process import run_app, wait_until


class BlockingProvider:
    name = "blocking"

    def __init__(self, min_length=0):
        self.entered, self.released = threading.Event(), threading.Event()
        self.min_length, self.blocked_texts = min_length, []

    def link_many(self, texts):
        if blocked_texts := [text for text in texts if len(text) >= self.min_length]:
            self.blocked_texts += blocked_texts
            self.entered.set()
            self.released.wait(60)
        return [[] for _ in texts]


def test_full_queue_returns_503_and_completes_accepted_requests(model):
    provider = BlockingProvider()
    app = create_app(Classifier.load(model, providers=[provider]), ServerOptions(max_queue=1))
    with run_app(app) as server, ThreadPoolExecutor(2) as clients:
        try:
            first = clients.submit(server.predict_label, "播放纸月亮")
            assert provider.entered.wait(60)
            second = clients.submit(server.predict_label, "红烧肉的做法")
            wait_until(lambda: "kbgate_queued_texts 1.0" in server.get("/metrics").text)
            rejected = server.post("/predict", {"texts": ["明天天气怎么样"]})
            assert (rejected.status_code, rejected.headers["Retry-After"]) == (503, "1")
            assert rejected.json() == {"detail": "The server is overloaded. Retry later."}
            assert server.get_health()["status"] == "ok"
        finally:
            provider.released.set()
        assert [first.result(), second.result(), server.predict_label("明天天气怎么样")] == [
            "music",
            "cookbook",
            "weather",
        ]


def send_raw_request(server, body, content_length=None):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60)
    headers = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(headers % (content_length or len(body)) + body)
    return connection


def test_small_request_passes_large_ones_which_are_dropped_on_disconnect(model):
    provider = BlockingProvider(min_length=1_000)
    bodies = [
        orjson.dumps({"texts": [f"{client}{row}" * 500 for row in range(5)], "explain": True}) for client in "abc"
    ]
    with run_app(create_app(Classifier.load(model, providers=[provider]))) as server:
        try:
            with ExitStack() as connections:
                for body in bodies:
                    connections.enter_context(send_raw_request(server, body))
                    assert provider.entered.wait(60)
                wait_until(lambda: "kbgate_queued_texts 10.0" in server.get("/metrics").text)
                assert server.predict_label("播放纸月亮") == "music"
            wait_until(lambda: '{endpoint="/predict",status="499"} 3.0' in server.get("/metrics").text)
            assert "kbgate_queued_texts 0.0" in server.get("/metrics").text
        finally:
            provider.released.set()
        assert server.post("/link", {"texts": ["z" * 2_000]}).ok
    assert {text[:2] for text in provider.blocked_texts} == {"a0", "zz"}


def test_stalled_body_returns_408_and_closes_connection(model, monkeypatch):
    monkeypatch.setattr(transport, "READ_IDLE_TIMEOUT_SECONDS", 0.05)
    with run_app(create_app(model)) as server, send_raw_request(server, b'{"te', 100) as connection:
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("texts", [["播放雾港来信"] * 100, ["播放雾港来信，" * 100]], ids=["many", "long"])
def test_response_size_is_bounded(model, monkeypatch, texts):
    names = [
        {"name": "雾港来信" + "续" * 200 + str(index), "type": "song", "aliases": ["雾港来信"]} for index in range(99)
    ]
    with run_app(create_app(model)) as server:
        response = server.post("/link", {"texts": texts, "names": names})
        mention = response.json()["results"][0]["mentions"][0]
        assert (len(mention["entities"]), mention["entity_count"]) == (20, 99)
        monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", len(response.content))
        assert server.post("/link", {"texts": texts, "names": names}).content == response.content
        monkeypatch.setattr(responses, "MAX_RESPONSE_BYTES", len(response.content) // 2)
        rejected = server.post("/link", {"texts": texts, "names": names})
    assert (rejected.status_code, "would exceed" in rejected.json()["detail"]) == (422, True)
