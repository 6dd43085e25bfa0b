"""Each reader at 100,000 and 1,000,000 rows: time should be linear, and memory constant for line formats."""

import gzip
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import orjson

from benchmarks.harness import WORK_DIR, ResultStore, run_timed
from kbgate.atomic_io import write_atomically
from kbgate.files.corpus import read_texts
from kbgate.files.writers import write_csv, write_xlsx

SIZES = (100_000, 1_000_000)
HEADER = ("text", "label")
type LabeledRows = Iterator[tuple[str, str]]


def generate_rows(n_rows: int) -> LabeledRows:
    return ((f"我想听第{index}首歌, 谢谢", f"label{index * 30 // n_rows}") for index in range(n_rows))


def encode_json_lines(rows: LabeledRows) -> bytes:
    return b"".join(orjson.dumps({"text": text, "label": label}) + b"\n" for text, label in rows)


def write_parquet(path: Path, rows: LabeledRows) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(list(map(list, zip(*rows, strict=True))), HEADER), path)


def write_rasa(path: Path, rows: LabeledRows) -> None:
    with path.open("w", encoding="utf-8") as stream:
        stream.write("nlu:\n")
        intent = None
        for text, label in rows:
            if label != intent:
                stream.write(f"- intent: {(intent := label)}\n  examples: |\n")
            stream.write(f"    - [{text[:3]}](verb){text[3:]}\n")


WRITERS: dict[str, Callable[[Path, LabeledRows], object]] = {
    "csv": lambda path, rows: write_csv(path, HEADER, rows),
    "tsv": lambda path, rows: write_csv(path, HEADER, rows, "\t"),
    "txt": lambda path, rows: path.write_bytes("".join(f"{text.replace(',', '')}\n" for text, _ in rows).encode()),
    "fasttext": lambda path, rows: path.write_bytes("".join(f"__label__{row[1]} {row[0]}\n" for row in rows).encode()),
    "jsonl": lambda path, rows: path.write_bytes(encode_json_lines(rows)),
    "jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(encode_json_lines(rows), 1)),
    "json": lambda path, rows: path.write_bytes(b"[" + encode_json_lines(rows).rstrip().replace(b"\n", b",\n") + b"]"),
    "parquet": write_parquet,
    "yml": write_rasa,
    "xlsx": lambda path, rows: write_xlsx(path, HEADER, rows),
}


def get_sample_path(file_format: str, n_rows: int) -> Path:
    return WORK_DIR / "readers" / f"{n_rows}.{file_format}"


def main() -> None:
    results, command = ResultStore("readers"), (sys.executable, "-m", "benchmarks.readers")
    for file_format in WRITERS:
        usages = {}
        for n_rows in SIZES:
            # Writing and reading run in separate processes, so that the peak memory is only the reader's.
            if not get_sample_path(file_format, n_rows).exists():
                run_timed(*command, "write", file_format, n_rows)
            usages[n_rows] = run_timed(*command, "read", file_format, n_rows)
        small, large = usages.values()
        growth = {"time_growth": round(large.cpu_seconds / small.cpu_seconds, 1)}
        growth["memory_growth"] = round(large.peak_mb / small.peak_mb, 1)
        results.save(file_format, {str(n_rows): usage.to_json() for n_rows, usage in usages.items()} | growth)


def run_action(action: str, file_format: str, n_rows: int) -> None:
    path = get_sample_path(file_format, n_rows)
    if action == "write":
        with write_atomically(path) as temporary_path:
            WRITERS[file_format](temporary_path, generate_rows(n_rows))
    elif sum(1 for _ in read_texts(path)) != n_rows:
        sys.exit(f"{path} did not yield the expected {n_rows} rows.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_action(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main()
