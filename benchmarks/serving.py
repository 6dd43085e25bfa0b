"""``kbgate serve`` under 16 clients. Each part can run alone: ``python -m benchmarks.serving load``.

throughput: against a plain FastAPI handler around a fine-tuned BERT.
load: consistency through model swaps and imports, and latency beside the largest requests.
"""

import argparse
import asyncio
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil

from benchmarks.harness import DATA_DIR, KBGATE, WORK_DIR, ResultStore, ensure_benchmark_kb
from benchmarks.serving_client import post_request, start_server

PRESETS = ("fast", "accurate", "paper")
N_CLIENTS = 16
DURATION_SECONDS = 10
N_MEMORY_REQUESTS = 100_000
N_RELOADS = 5


def run_baseline_server(directory: str, port: int) -> None:
    """Serve the model in ``directory`` with a minimal handler: one text per request, and no concurrency."""
    import torch
    import uvicorn
    from fastapi import FastAPI
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForSequenceClassification.from_pretrained(directory, dtype=torch.float32).eval()
    app = FastAPI()

    @app.post("/predict")
    async def predict(body: dict[str, list[str]]) -> dict[str, Any]:
        with torch.inference_mode():
            score, label_id = model(**tokenizer(body["texts"], return_tensors="pt")).logits.softmax(-1)[0].max(0)
        return {"label": model.config.id2label[int(label_id)], "score": float(score)}

    uvicorn.run(app, port=port, log_level="warning")


async def generate_load(
    port: int, bodies: Iterator[dict[str, Any]], seconds: float, n_clients: int = N_CLIENTS
) -> dict[str, float]:
    """Run ``n_clients`` closed-loop clients for ``seconds``, or until ``bodies`` is exhausted."""
    latencies, start_time = [], time.perf_counter()

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (send_time := time.perf_counter()) < start_time + seconds and (body := next(bodies, None)):
            await post_request(reader, writer, body)
            latencies.append(time.perf_counter() - send_time)
        writer.close()

    await asyncio.gather(*(run_client() for _ in range(n_clients)))
    p50, p99 = (1000 * np.quantile(latencies, (0.5, 0.99))).round(2).tolist()
    return {"per_second": round(len(latencies) / (time.perf_counter() - start_time), 1), "p50_ms": p50, "p99_ms": p99}


def cycle_requests() -> Iterator[dict[str, Any]]:
    """Cycle through SMP's test set, shuffled because the file is sorted by label. No server caches responses."""
    texts = [orjson.loads(line)["text"] for line in (DATA_DIR / "smp2017" / "test.jsonl").read_bytes().splitlines()]
    np.random.default_rng(0).shuffle(texts)
    return cycle([{"texts": [text]} for text in texts])


def measure_throughput(port: int) -> dict[str, Any]:
    asyncio.run(generate_load(port, cycle_requests(), 1))
    single_client = asyncio.run(generate_load(port, cycle_requests(), DURATION_SECONDS / 4, n_clients=1))
    return asyncio.run(generate_load(port, cycle_requests(), DURATION_SECONDS)) | {"one_client": single_client}


def measure_memory(port: int, process: psutil.Process) -> dict[str, int]:
    initial_rss = process.memory_info().rss
    asyncio.run(generate_load(port, islice(cycle_requests(), N_MEMORY_REQUESTS), float("inf")))
    return {"requests": N_MEMORY_REQUESTS, "before_mb": initial_rss >> 20, "after_mb": process.memory_info().rss >> 20}


async def measure_reload_delay(port: int, kb: Path) -> float:
    """Return the longest time from the end of ``kb add`` to a response that links the new name."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    delays = []
    for name in (f"雾港来信第{index}封" for index in range(N_RELOADS)):
        subprocess.run([*KBGATE, "kb", "add", name, "--type", "song", "--kb", kb], check=True, capture_output=True)
        commit_time = time.perf_counter()
        while not any(
            mention["text"] == name
            for mention in orjson.loads(await post_request(reader, writer, {"texts": [name]}))["results"][0]["mentions"]
        ):
            await asyncio.sleep(0.01)
        delays.append(time.perf_counter() - commit_time)
    writer.close()
    return round(max(delays), 2)


def run_throughput_part(results: ResultStore) -> None:
    from benchmarks.baselines import ensure_fine_tuned_bert
    from benchmarks.models import ensure_smp_model

    models = {preset: ensure_smp_model(preset) for preset in PRESETS}
    bert, original_kb = ensure_fine_tuned_bert(), ensure_benchmark_kb()
    with start_server(sys.executable, "-m", "benchmarks.serving", "--baseline", bert) as (port, process):
        baseline = measure_throughput(port)
        results.save("baseline", baseline | {"memory_mb": process.memory_info().rss >> 20})
    directory = WORK_DIR / "serving"
    kb = directory / "kb.sqlite"
    subprocess.run([*KBGATE, "kb", "snapshot", kb, "--kb", original_kb, "--overwrite"], check=True)
    for preset, model in models.items():
        with start_server(*KBGATE, "serve", model, "--kb", kb, "--device", "cpu", "--port") as (port, process):
            throughput = measure_throughput(port)
            throughput["speedup"] = round(throughput["per_second"] / baseline["per_second"], 2)
            results.save(preset, throughput | {"memory_mb": process.memory_info().rss >> 20})
            # The slower presets would take many minutes for N_MEMORY_REQUESTS.
            if preset == "fast":
                results.save("fast_memory", measure_memory(port, process))
                bodies = (body | {"entities": False} for body in cycle_requests())
                results.save("fast_without_entities", asyncio.run(generate_load(port, bodies, DURATION_SECONDS / 4)))
                contacts = [{"name": f"联系人{index}号", "type": "song"} for index in range(200)]
                bodies = (body | {"names": contacts} for body in cycle_requests())
                results.save("fast_with_200_names", asyncio.run(generate_load(port, bodies, DURATION_SECONDS / 4)))
            if preset == list(models)[-1]:
                results.save("reload_seconds", asyncio.run(measure_reload_delay(port, kb)))
    shutil.rmtree(directory)


def run_load_part(results: ResultStore, models: list[Path] | None, kb: Path | None, seconds: float) -> None:
    from benchmarks.models import ensure_smp_model
    from benchmarks.serving_load import check_consistency, measure_latency_beside_large_requests

    models = models or [ensure_smp_model(preset) for preset in ("fast", "accurate")]
    texts = [body["texts"][0] for body in islice(cycle_requests(), 600)]
    directory = WORK_DIR / "serving-load"
    shutil.rmtree(directory, ignore_errors=True)
    copied_kb = directory / "kb.sqlite"
    subprocess.run([*KBGATE, "kb", "snapshot", copied_kb, "--kb", kb or ensure_benchmark_kb()], check=True)
    for model in models:
        results.save(
            f"beside_large_{model.name}", measure_latency_beside_large_requests(model, copied_kb, texts, seconds)
        )
    results.save("consistency", check_consistency(models, copied_kb, N_CLIENTS))
    shutil.rmtree(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=("throughput", "load"), help="default: both")
    parser.add_argument("--models", nargs=2, type=Path, help="load: two SMP models, instead of fast and accurate")
    parser.add_argument("--kb", type=Path, help="load: a knowledge base to copy, instead of data/kb")
    parser.add_argument("--seconds", type=float, default=DURATION_SECONDS, help="load: for each kind of large request")
    parser.add_argument("--baseline", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.baseline:
        run_baseline_server(arguments.baseline[0], int(arguments.baseline[1]))
        return
    parts, results = arguments.parts or ("throughput", "load"), ResultStore("serving")
    if "throughput" in parts:
        run_throughput_part(results)
    if "load" in parts:
        run_load_part(results, arguments.models, arguments.kb, arguments.seconds)


if __name__ == "__main__":
    main()
