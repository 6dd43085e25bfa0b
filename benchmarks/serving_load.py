"""The load checks of ``python -m benchmarks.serving load``. Each is bounded in time, and connects only to loopback."""

import asyncio
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks.harness import KBGATE
from benchmarks.serving_client import discard_body, post_request, send_request, start_server
from kbgate import Classifier, KnowledgeBase
from kbgate.atomic_io import write_atomically
from kbgate.pipelines.serving import schemas, transport

N_CHANGES = 10
N_LARGE_CLIENTS = 2
CLIENT_PAUSE_SECONDS = 0.02
CONSISTENCY_CLIENT_PAUSE_SECONDS = 0.1
CHANGE_TIMEOUT_SECONDS = 120
MODEL_PROBE = "帮我查一下那个怎么样"  # its score identifies the model


def build_largest_requests(texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return a request at each of the server's limits, made of ``texts``."""
    long_text = ("，".join(texts) * 10)[: schemas.MAX_TEXT_LENGTH]
    length = transport.MAX_BODY_BYTES // schemas.MAX_TEXTS // 3 - 1  # a Chinese character is 3 bytes
    names = [{"name": f"联系人{index}号", "type": "song", "id": str(index)} for index in range(schemas.MAX_NAMES)]
    return {
        "texts": {"texts": [long_text[index : index + length] for index in range(schemas.MAX_TEXTS)]},
        "explain": {"texts": [long_text] * schemas.MAX_EXPLAINED_TEXTS, "explain": True},
        "names": {"texts": [long_text], "names": names},
    }


def measure_latency_beside_large_requests(
    model: Path, kb: Path, texts: Sequence[str], seconds: float
) -> dict[str, Any]:
    """Return the latency of one-text requests to one worker, beside a stream of each kind of largest request."""
    with start_server(*KBGATE, "serve", model, "--kb", kb, "--device", "cpu", "--port") as (port, _):
        return {
            kind: asyncio.run(_measure_latency(port, orjson.dumps(body), texts, seconds))
            for kind, body in build_largest_requests(texts).items()
        }


async def _measure_latency(port: int, large_body: bytes, texts: Sequence[str], seconds: float) -> dict[str, Any]:
    statuses, latencies = Counter[int](), []

    async def run_large_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            while True:  # until it is cancelled
                status, length = await send_request(reader, writer, large_body)
                await discard_body(reader, length)
                statuses[status] += 1
        finally:
            writer.close()

    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    await post_request(reader, writer, {"texts": texts[:1]})
    async with asyncio.TaskGroup() as group:
        large_clients = [group.create_task(run_large_client()) for _ in range(N_LARGE_CLIENTS)]
        remaining_texts, end_time = cycle(texts), time.perf_counter() + seconds
        while (send_time := time.perf_counter()) < end_time:
            await post_request(reader, writer, {"texts": [next(remaining_texts)]})
            latencies.append(time.perf_counter() - send_time)
            await asyncio.sleep(CLIENT_PAUSE_SECONDS)
        for client in large_clients:
            client.cancel()
    writer.close()
    p50, p99, maximum = (1000 * np.quantile(latencies, (0.5, 0.99, 1))).round(1).tolist()
    return {"requests": len(latencies), "p50_ms": p50, "p99_ms": p99, "max_ms": maximum, "large": dict(statuses)}


def check_consistency(models: Sequence[Path], kb: Path, n_clients: int) -> dict[str, int]:
    """Swap two ``models`` and import into ``kb`` under ``n_clients``, and count the failed and the mixed responses."""
    check = _ConsistencyCheck(models, kb)
    with start_server(*KBGATE, "serve", check.link, "--kb", kb, "--device", "cpu", "--workers", 2, "--port") as server:
        asyncio.run(check.run(server[0], n_clients))
    counts = {name: check.counts[name] for name in ("requests", "failed", "mixed")}
    return counts | {"model_swaps": N_CHANGES, "imports": N_CHANGES, "versions_seen": len(check.seen_versions)}


class _ConsistencyCheck:
    """Each KB version has its own title and each model its own score, so a text's result shows which were used."""

    def __init__(self, models: Sequence[Path], kb: Path) -> None:
        self.link, self.counts, self.seen_versions = kb.with_name("current"), Counter[str](), set[tuple[str, int]]()
        self._models, self._kb, self._first_version = models, kb, KnowledgeBase.open(kb).version
        self._titles = [f"雾港来信第{index}封" for index in range(1, N_CHANGES + 1)]
        classifiers = (Classifier.load(model, kb=kb, device="cpu") for model in models)
        self._scores = {classifier.id: classifier.predict(MODEL_PROBE).score for classifier in classifiers}
        if np.ptp(list(self._scores.values())) < 0.002:
            raise ValueError("The models must give different scores for MODEL_PROBE.")
        self._install_model(0)

    async def run(self, port: int, n_clients: int) -> None:
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(self._run_client(port, is_large=index == 0)) for index in range(n_clients)]
            for index in range(1, N_CHANGES + 1):
                await asyncio.to_thread(self._import_title, index)
                await asyncio.to_thread(self._install_model, index)
                async with asyncio.timeout(CHANGE_TIMEOUT_SECONDS):
                    while (list(self._scores)[index % 2], self._first_version + index) not in self.seen_versions:
                        await asyncio.sleep(0.05)
            for client in clients:
                client.cancel()

    def _install_model(self, index: int) -> None:
        """Alternate between retargeting the symlink and replacing its target, as retraining does."""
        directory = self._kb.with_name(f"model-{index // 2}")
        with write_atomically(directory) as temporary_path:
            shutil.copytree(self._models[index % 2], temporary_path)
        if index % 2 == 0:
            self.link.with_name("next").symlink_to(directory)
            self.link.with_name("next").replace(self.link)

    def _import_title(self, index: int) -> None:
        path = self._kb.with_name("titles.csv")
        path.write_text("name,type\n" + "".join(f"{title},song\n" for title in self._titles[:index]), "utf-8")
        subprocess.run([*KBGATE, "kb", "import", path, "--kb", self._kb], check=True, capture_output=True)

    async def _run_client(self, port: int, *, is_large: bool) -> None:
        # With the padding, the server computes the two ends of a request in separate slices.
        probes = [MODEL_PROBE, "，".join(self._titles)]
        body = {
            "texts": [*probes, *["x" * schemas.MAX_TEXT_LENGTH] * (2 * is_large), *probes],
            "entities": not is_large,
        }
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            while True:  # until it is cancelled
                try:
                    self._check_response(orjson.loads(await post_request(reader, writer, body)))
                except RuntimeError:
                    self.counts["failed"] += 1
                self.counts["requests"] += 1
                await asyncio.sleep(CONSISTENCY_CLIENT_PAUSE_SECONDS)
        finally:
            writer.close()

    def _check_response(self, response: dict[str, Any]) -> None:
        results, model_id, version = response["results"], response["model_id"], response["kb_version"]
        scores = [results[index]["prediction"]["score"] for index in (0, -2)]
        titles = [
            [item["text"] for item in results[index]["mentions"] if item["text"] in self._titles] for index in (1, -1)
        ]
        is_same_model = np.allclose(scores, self._scores[model_id], rtol=0, atol=0.001)
        self.counts["mixed"] += not is_same_model or titles != [self._titles[: version - self._first_version]] * 2
        self.seen_versions.add((model_id, version))
