"""Import, linking and incremental updates, against a plain pyahocorasick script."""

import gzip
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.harness import WORK_DIR, ResourceUsage, ResultStore, read_gzip_lines, run_kbgate, run_timed

SENTENCE = "我想听张学友的一路上有你"
BATCH_SIZE = 2_000
RECORD_COUNT = 2_000_000


def sum_usages(*usages: ResourceUsage) -> dict[str, float]:
    """Return the combined ``usages`` of processes that ran sequentially."""
    return {
        "seconds": round(sum(usage.seconds for usage in usages), 3),
        "cpu_seconds": round(sum(usage.cpu_seconds for usage in usages), 3),
        "peak_mb": max(usage.peak_mb for usage in usages),
    }


def measure_build(directory: Path, results: ResultStore) -> None:
    """Import and compile data/kb, link from the command line, and make small changes."""
    names, kb = directory / "names.tsv", directory / "kb.sqlite"
    with gzip.open(harness.KB_NAMES) as source, names.open("wb") as target:
        shutil.copyfileobj(source, target)
    script = harness.SHARED_DIR / "peers" / "plain_annotator.py"
    baseline = run_timed(sys.executable, script, "build", names, harness.KB_REDIRECTS, directory / "baseline")
    import_usage = run_kbgate("kb", "import", names, "--kb", kb)
    usage = sum_usages(import_usage, run_kbgate("kb", "redirect", harness.KB_REDIRECTS, "--kb", kb))
    ratio = round(usage["seconds"] / baseline.seconds, 2)
    results.save("build", {"baseline": baseline.to_json(), "kbgate": usage, "time_over_baseline": ratio})
    results.save("link_command", run_kbgate("link", SENTENCE, "--kb", kb).to_json())
    shutil.copy(kb, directory / "unedited.sqlite")
    shutil.copy(directory / "kb.sqlite.index", directory / "unedited.sqlite.index")

    titles = directory / "titles.txt"
    for job, start in (("add_1000_and_link", 0), ("replace_1000_and_link", 1000)):
        titles.write_text("".join(f"雾港来信{index}\n" for index in range(start, start + 1000)), "utf-8")
        import_usage = run_kbgate("kb", "import", titles, "--type", "song", "--max-turnover", 1, "--kb", kb)
        results.save(job, sum_usages(import_usage, run_kbgate("link", f"放雾港来信{start}", "--kb", kb)))
    results.save("rollback", run_kbgate("kb", "rollback", "--kb", kb).to_json())


def write_catalog(path: Path, record_count: int) -> None:
    """Write the names of data/kb, repeated as necessary, with synthetic IDs, related names and popularities."""
    rows = [line.split("\t") for line in read_gzip_lines(harness.KB_NAMES)[1:]]
    rng = random.Random(0)
    rng.shuffle(rows)
    artists = [name for name, _ in rows[:100_000]]
    with path.open("w", encoding="utf-8") as file:
        file.write("name\ttype\tid\tartists\tpopularity\n")
        for index, (name, raw_type) in enumerate(islice(cycle(rows), record_count)):
            related = "|".join(rng.sample(artists, 2 if index % 5 == 0 else 1))
            popularity = int(rng.paretovariate(0.5))
            file.write(f"{name}\t{raw_type}\t{index * 7919 % 100_000_007}\t{related}\t{popularity}\n")


def measure_records(directory: Path, results: ResultStore) -> None:
    """Import a catalogue with IDs and relations, verify it, and add one record."""
    catalog, kb = directory / "catalog.tsv", directory / "catalog.sqlite"
    # In another process, because a child process inherits its parent's peak memory.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_catalog, catalog, RECORD_COUNT).result()
    usage = run_kbgate("kb", "import", catalog, "--kb", kb)
    results.save("import_records", usage.to_json() | {"records": RECORD_COUNT, "file_mb": kb.stat().st_size // 10**6})
    results.save("verify_records", run_kbgate("kb", "verify", "--kb", kb).to_json())
    arguments = "雾港来信", "--type", "song", "--id", "1", "--related", "林小满"
    results.save("add_record", run_kbgate("kb", "add", *arguments, "--kb", kb).to_json())


def measure_linker(directory: Path, results: ResultStore) -> None:
    """Time the Python API on distinct utterances, each once, in microseconds per utterance."""
    from kbgate.kb.store import KnowledgeBase
    from kbgate.linking.linker import Linker

    texts = read_gzip_lines(harness.UNLABELED_TEXTS)
    batches = list(map(list, batched(texts, BATCH_SIZE, strict=False)))

    def time_calls(function: Callable[[Any], object], arguments: Iterable[Any]) -> float:
        start_time = time.process_time()
        for argument in arguments:
            function(argument)
        return round((time.process_time() - start_time) / len(texts) * 1e6, 2)

    for name in ("unedited", "kb"):
        linker = Linker(KnowledgeBase.open(directory / f"{name}.sqlite"))
        timings = {
            "link_batch": time_calls(linker.link_batch, batches),
            "link_many": time_calls(linker.link_many, batches),
            "link": time_calls(linker.link, texts),
        }
        results.save("microseconds" if name == "unedited" else "microseconds_after_edits", timings)


def main() -> None:
    """Run every measurement."""
    results = ResultStore("knowledge_base")
    WORK_DIR.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK_DIR) as directory:
        measure_build(Path(directory), results)
        measure_records(Path(directory), results)
        # This runs last, because a child process inherits its parent's peak memory.
        measure_linker(Path(directory), results)


if __name__ == "__main__":
    main()
