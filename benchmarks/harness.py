"""Shared benchmark support: data paths, process timing and the result store."""

import gzip
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SHARED_DIR = Path(os.environ.get("KBGATE_SHARED", ROOT.parent / "shared"))
DATA_DIR = SHARED_DIR / "data"
KB_NAMES, KB_REDIRECTS = DATA_DIR / "kb" / "names.tsv.gz", DATA_DIR / "kb" / "redirects.tsv"
UNLABELED_TEXTS = DATA_DIR / "unlabelled" / "zh.txt.gz"
WORK_DIR, RESULTS_DIR = ROOT / "benchmarks" / "work", ROOT / "benchmarks" / "results"
KBGATE = (sys.executable, "-m", "kbgate")


@dataclass(frozen=True)
class ResourceUsage:
    """The wall time, CPU time and peak memory of a process."""

    seconds: float
    cpu_seconds: float
    peak_mb: float

    def to_json(self) -> dict[str, float]:
        return {"seconds": self.seconds, "cpu_seconds": self.cpu_seconds, "peak_mb": self.peak_mb}


def run_timed(*command: object) -> ResourceUsage:
    """Run ``command`` and return its resource usage, including start-up."""
    start_time = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    seconds = time.perf_counter() - start_time
    return ResourceUsage(round(seconds, 3), round(usage.ru_utime + usage.ru_stime, 3), round(usage.ru_maxrss / 1024))


def run_kbgate(*arguments: object) -> ResourceUsage:
    return run_timed(*KBGATE, *arguments)


def read_gzip_lines(path: Path) -> list[str]:
    return gzip.decompress(path.read_bytes()).decode().splitlines()


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, after all ``rows`` are computed."""
    print(*(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")


def ensure_benchmark_kb() -> Path:
    """Return the path of the knowledge base of data/kb, building it if it is missing. Modify only copies of it."""
    path = WORK_DIR / "kb.sqlite"
    if not path.exists():
        WORK_DIR.mkdir(exist_ok=True)
        run_kbgate("kb", "import", KB_NAMES, "--kb", path)
        run_kbgate("kb", "redirect", KB_REDIRECTS, "--kb", path)
    return path


class ResultStore:
    """The results of one benchmark, saved after each entry so that an interrupted run can resume."""

    def __init__(self, name: str) -> None:
        RESULTS_DIR.mkdir(exist_ok=True)
        self.path = RESULTS_DIR / f"{name}.json"
        self.entries: dict[str, Any] = json.loads(self.path.read_text("utf-8")) if self.path.exists() else {}

    def save(self, key: str, value: Any) -> None:
        """Store ``value`` under ``key``, and print it."""
        self.entries[key] = value
        self.path.write_text(json.dumps(self.entries, ensure_ascii=False, indent=1) + "\n", "utf-8")
        print(key, json.dumps(value, ensure_ascii=False), flush=True)
