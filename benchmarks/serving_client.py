"""Starting a server on a free loopback port, and a minimal HTTP client for it."""

import asyncio
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson
import psutil

HEADERS = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
_READ_SIZE = 1 << 20


@contextmanager
def start_server(*command: object, **popen_options: Any) -> Iterator[tuple[int, psutil.Process]]:
    """Run ``command`` with a free port as its last argument, and yield the port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    with subprocess.Popen([*map(str, command), str(port)], **popen_options) as process:
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, process.args)
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as probe_socket:
        return probe_socket.connect_ex(("127.0.0.1", port)) == 0


async def send_request(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, content: bytes) -> tuple[int, int]:
    """POST ``content`` to /predict, and return the status and the length of the response, whose body is not read.

    An HTTP client library would use more CPU than the server.
    """
    writer.write(HEADERS % len(content) + content)
    headers = await reader.readuntil(b"\r\n\r\n")
    return int(headers.split()[1]), int(headers.lower().partition(b"content-length:")[2].split()[0])


async def post_request(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, body: dict[str, Any]) -> bytes:
    """POST ``body`` to /predict, and return the body of the response, which must have status 200."""
    status, length = await send_request(reader, writer, orjson.dumps(body))
    content = await reader.readexactly(length)
    if status != 200:
        raise RuntimeError(f"Status {status}: {content.decode()}")
    return content


async def discard_body(reader: asyncio.StreamReader, length: int) -> None:
    """Skip ``length`` bytes in small reads, which do not delay the event loop's other clients."""
    while length:
        length -= len(await reader.readexactly(min(length, _READ_SIZE)))
