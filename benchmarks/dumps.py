"""Streaming a dump into SQLite: throughput and peak memory must stay constant at ten times the size.

Run ``python -m benchmarks.dumps [LINES]``, where LINES is the size of the larger dump.
"""

import random
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.harness import WORK_DIR, ResultStore, run_kbgate, run_timed

DEFAULT_LINE_COUNT = 10_000_000
LINES_PER_ENTITY = 5
CHARACTERS = [chr(code) for code in range(0x4E00, 0x4E00 + 3500)]
TAGS = ("歌曲", "电影", "小说", "歌手", "地点", "菜品", "疾病", "人物")
MANIFEST = '[[source]]\nname = "dump"\nkind = "cndbpedia"\npath = "triples.txt"\n'


def write_dump(path: Path, n_lines: int) -> None:
    """Write ``n_lines`` of synthetic entities in CN-DBpedia's format, in random order: the worst case for a B-tree."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for index in range(n_lines // LINES_PER_ENTITY):
            name = "".join(rng.choices(CHARACTERS, k=rng.randint(3, 7)))
            first, second = rng.sample(TAGS, 2)
            name_row = f"别名\t{name[1:]}" if index % 10 == 0 else f"中文名\t{name}"
            rows = (f"BaiduCARD\t{name * 6}", f"BaiduTAG\t{first}", f"BaiduTAG\t{second}", name_row, "国家\t中国")
            file.writelines(f"{name}\t{row}\n" for row in rows)


def run_baseline_import(dump: str, database: str) -> None:
    """Insert the tag rows of ``dump`` into an indexed table, with no normalization, aliases or history."""
    with Path(dump).open(encoding="utf-8") as lines, closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("CREATE TABLE facts (name TEXT, type TEXT, PRIMARY KEY (name, type)) WITHOUT ROWID")
        rows = (line.rstrip("\n").split("\t") for line in lines)
        tags = ((entity, value) for entity, attribute, value in rows if attribute == "BaiduTAG")
        connection.executemany("INSERT OR IGNORE INTO facts VALUES (?, ?)", tags)


def measure_import(n_lines: int) -> dict[str, float]:
    """Time kbgate and the baseline on a dump of ``n_lines``, excluding compilation of the name index."""
    WORK_DIR.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK_DIR) as directory_name:
        directory = Path(directory_name)
        write_dump(directory / "triples.txt", n_lines)
        (directory / "kb.toml").write_text(MANIFEST, "utf-8")
        usage = run_kbgate("kb", "build", directory / "kb.toml", "--kb", directory / "kb.sqlite", "--no-index")
        script = "import sys; from benchmarks.dumps import run_baseline_import; run_baseline_import(*sys.argv[1:])"
        baseline = run_timed(sys.executable, "-c", script, directory / "triples.txt", directory / "plain.sqlite")
    return {
        "lines": n_lines,
        "lines_per_second": round(n_lines / usage.seconds),
        "lines_per_cpu_second": round(n_lines / usage.cpu_seconds),
        "peak_mb": usage.peak_mb,
        "cpu_time_over_baseline": round(usage.cpu_seconds / baseline.cpu_seconds, 2),
    }


def main() -> None:
    """Measure both sizes, and save their ratios."""
    n_lines = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_LINE_COUNT
    results = ResultStore("dumps")
    small, large = measure_import(n_lines // 10), measure_import(n_lines)
    results.save("small", small)
    results.save("large", large)
    metric_names = ("lines_per_second", "lines_per_cpu_second", "peak_mb")
    results.save("large_over_small", {key: round(large[key] / small[key], 2) for key in metric_names})


if __name__ == "__main__":
    main()
