"""Create the inference-only install in a new environment, measure its size, and run each supported command from it."""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from benchmarks.harness import ROOT, ResultStore
from benchmarks.serving_client import post_request, start_server

MAX_SIZE_MB = 700
TEXT = "播放雾港来信这首歌"


def create_environment(directory: Path) -> None:
    """Run the commands of docs/serving.md, with uv if it is on PATH. Bytecode is compiled, as pip does."""
    subprocess.run([sys.executable, "-m", "venv", directory], check=True)
    python = directory / "bin" / "python"
    install = ["uv", "pip", "install", "--compile-bytecode", "--link-mode=copy", "--python", python]
    for arguments in (["--group", "serving", "--constraint", "constraints.txt"], ["--no-deps", "."]):
        command = install if shutil.which("uv") else [python, "-m", "pip", "install"]
        subprocess.run([*command, "--quiet", *arguments], cwd=ROOT, check=True)


async def predict_over_http(port: int) -> dict[str, Any]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    response = await post_request(reader, writer, {"texts": [TEXT]})
    writer.close()
    return orjson.loads(response)["results"][0]["prediction"]


def run_commands(directory: Path, models: Sequence[Path]) -> dict[str, Any]:
    """Run the installed commands in ``directory`` beside a mock nvidia-smi, and return their results."""
    scripts = directory / "venv" / "bin"
    (scripts / "nvidia-smi").touch(0o755)
    options: dict[str, Any] = {"cwd": directory, "env": os.environ | {"PATH": f"{scripts}{os.pathsep}{os.defpath}"}}

    def run_kbgate(*arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        command = [scripts / "kbgate", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
        if (result.returncode == 0) != check or "Traceback" in result.stderr:
            raise RuntimeError(f"kbgate {arguments[0]} exited with status {result.returncode}: {result.stderr}")
        return result

    (directory / "names.csv").write_text("name,type,id\n雾港来信,song,7\n", "utf-8")
    (directory / "rules.csv").write_text("type,domain\nsong,music\n", "utf-8")
    (directory / "rows.csv").write_text(f"text,label\n{TEXT},music\n明天天气怎么样,weather\n", "utf-8")
    kb = "--kb", "kb.sqlite"
    run_kbgate("kb", "import", "names.csv", *kb)
    run_kbgate("kb", "redirect", "rules.csv", *kb)
    results = {"link": orjson.loads(run_kbgate("link", TEXT, "--json", *kb).stdout)["domains"]}
    for model in map(Path.absolute, models):
        outputs = [run_kbgate("predict", model, TEXT, "--json", *kb).stdout]
        outputs += run_kbgate("annotate", "rows.csv", "-o", "-", "--model", model, *kb).stdout.splitlines()[:1]
        with start_server(scripts / "kbgate", "serve", model, *kb, "--port", **options) as (port, _):
            served = asyncio.run(predict_over_http(port))
        if any(orjson.loads(output)["prediction"] != served for output in outputs):
            raise RuntimeError(f"predict, annotate and serve disagree on {model}.")
        results[model.name] = {"label": served["label"], "ids": [entity["id"] for entity in served["entities"]]}
    return results | {"train": run_kbgate("train", "rows.csv", "-o", "model", check=False).stderr.strip()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="SMP models. Default: fast and accurate.")
    if not (models := parser.parse_args().models):
        from benchmarks.models import ensure_smp_model

        models = [ensure_smp_model(preset) for preset in ("fast", "accurate")]
    with tempfile.TemporaryDirectory() as name:
        create_environment(environment := Path(name) / "venv")
        size_mb = round(sum(path.lstat().st_blocks * 512 for path in environment.rglob("*")) / 1e6)
        ResultStore("serving").save("install", {"size_mb": size_mb} | run_commands(Path(name), models))
    if size_mb >= MAX_SIZE_MB:
        sys.exit(f"The install takes {size_mb} MB, and the limit is {MAX_SIZE_MB} MB.")


if __name__ == "__main__":
    main()
