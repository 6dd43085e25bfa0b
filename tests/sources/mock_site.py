"""An HTTP server on loopback that records requests and can stall or truncate its responses."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class MockResponse:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    stall: bool = False
    truncate: bool = False


@dataclass
class RecordedRequest:
    path: str
    query: dict
    headers: object
    body: bytes
    target: str  # the path and query as sent


def make_redirect(url):
    return MockResponse(status=302, headers={"Location": url})


def respond_in_order(*responses):
    """Return a handler that sends each of ``responses`` once, then repeats the last."""
    remaining = list(responses)
    return lambda _request: remaining.pop(0) if len(remaining) > 1 else remaining[0]


class MockSite(ThreadingHTTPServer):
    """``pages`` maps a path to a body, a MockResponse or a handler. Other paths are served from ``directory``."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.pages = {}
        self.directory = None
        self.requests = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def paths(self):
        return [request.path for request in self.requests]

    def get_response(self, request):
        page = self.pages.get(request.path, MockResponse(status=404))
        if request.path not in self.pages and self.directory and (file := self.directory / request.path[1:]).is_file():
            page = file.read_bytes()
        page = page(request) if callable(page) else page
        return page if isinstance(page, MockResponse) else MockResponse(page)


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = RecordedRequest(unquote(url.path), dict(parse_qsl(url.query)), self.headers, request_body, self.path)
        self.server.requests.append(request)
        response = self.server.get_response(request)
        if response.stall:
            self.server.closing.wait()
            return
        body = response.body
        body = body if isinstance(body, str | bytes) else json.dumps(body, ensure_ascii=False)
        body = body.encode() if isinstance(body, str) else body
        with suppress(ConnectionError):
            self.send_response(response.status)
            for name, value in {"Content-Length": len(body), **response.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if response.truncate else body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
