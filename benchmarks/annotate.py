"""``kbgate annotate`` against a plain pyahocorasick script, on a million distinct rows, including start-up."""

import filecmp
import gzip
import random
import shutil
import sys
from pathlib import Path

import orjson

from benchmarks import harness
from benchmarks.harness import WORK_DIR, ResultStore, ensure_benchmark_kb, read_gzip_lines, run_kbgate, run_timed

N_ROWS = 1_000_000
BASELINE_COMMAND = (sys.executable, harness.SHARED_DIR / "peers" / "plain_annotator.py")


def ensure_distinct_rows(n_rows: int) -> Path:
    """Return a file of ``n_rows`` distinct utterances, each concatenated from halves of two real ones."""
    path = WORK_DIR / f"utterances-{n_rows}.jsonl"
    if not path.exists():
        utterances = read_gzip_lines(harness.UNLABELED_TEXTS)
        rng, texts = random.Random(0), dict[str, None]()
        while len(texts) < n_rows:
            first, second = rng.choices(utterances, k=2)
            texts[first[: len(first) // 2] + second[len(second) // 2 :]] = None
        rows = ({"id": str(index), "text": text} for index, text in enumerate(texts))
        path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
    return path


def ensure_baseline_automaton() -> Path:
    """Return the path of the baseline's automaton, which is prebuilt like the knowledge base's index."""
    path, names = WORK_DIR / "baseline.automaton", WORK_DIR / "names.tsv"
    if not path.exists():
        with gzip.open(harness.KB_NAMES) as source, names.open("wb") as target:
            shutil.copyfileobj(source, target)
        run_timed(*BASELINE_COMMAND, "build", names, harness.KB_REDIRECTS, path)
        names.unlink()
    return path


def main() -> None:
    results, kb = ResultStore("annotate"), ensure_benchmark_kb()
    # A child process inherits its parent's peak memory, so a separate process generates the rows.
    run_timed(sys.executable, "-m", "benchmarks.annotate", "prepare")
    run_kbgate("link", "compile the index", "--kb", kb)
    rows, outputs = ensure_distinct_rows(N_ROWS), [WORK_DIR / f"annotated-{index}.jsonl" for index in range(3)]

    baseline = run_timed(*BASELINE_COMMAND, "run", ensure_baseline_automaton(), rows, outputs[0])
    results.save("baseline", baseline.to_json())
    for workers in (1, 2):
        usage = run_kbgate("annotate", rows, "-o", outputs[workers], "--kb", kb, "--workers", workers, "--overwrite")
        results.save(f"workers_{workers}", usage.to_json() | {"speedup": round(baseline.seconds / usage.seconds, 2)})
    results.save("same_bytes", filecmp.cmp(outputs[1], outputs[2], shallow=False))
    usage = run_kbgate("annotate", ensure_distinct_rows(N_ROWS // 10), "-o", outputs[1], "--kb", kb, "--overwrite")
    results.save("tenth_of_rows", usage.to_json())
    for output in outputs:
        output.unlink()


if __name__ == "__main__":
    if sys.argv[1:] == ["prepare"]:
        for size in (N_ROWS, N_ROWS // 10):
            ensure_distinct_rows(size)
    else:
        main()
