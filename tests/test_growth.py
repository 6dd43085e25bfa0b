"""Large inputs stay under a memory cap. ``KBGATE_LONG_TEXT_COUNT=20000`` runs the long texts at ten times the size."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kbgate import Fact
from tests import tiny
from tests.serving.fixtures import kb, model, trained  # noqa: F401
from tests.serving.server_process import run_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

MEMORY_CAP_BYTES = 1_000_000_000
LONG_TEXT_COUNT = int(os.environ.get("KBGATE_LONG_TEXT_COUNT", "2000"))
MAX_ROW_BYTES = 2_000


def get_peak_memory_bytes(process):
    """Return the peak RSS, or 0 after exit. Unlike ``ru_maxrss``, it is not inherited from the parent."""
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) * 1024 if match else 0


@pytest.fixture
def run_capped(tmp_path):
    """Return a function that runs a command and returns its output. Exceeding the memory cap kills it and fails."""

    def run_command(*arguments, expected_status=0):
        command, log_path = [sys.executable, "-m", "kbgate", *map(str, arguments)], tmp_path / "command.log"
        with log_path.open("wb") as log, subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log) as process:
            try:
                while process.poll() is None:
                    assert get_peak_memory_bytes(process) < MEMORY_CAP_BYTES
                    time.sleep(0.02)
            finally:
                process.kill()
        output = log_path.read_text("utf-8")
        assert process.returncode == expected_status, output
        assert "Traceback" not in output
        return output

    return run_command


@pytest.fixture(scope="module")
def long_texts_path(tmp_path_factory):
    """A labeled Parquet file with one row group of distinct texts, each of 5,000 characters."""
    path = tmp_path_factory.mktemp("long") / "rows.parquet"
    body = "，".join(example.text for example in tiny.build_examples()) * 10
    texts = [f"{index} {body}"[:5_000] for index in range(LONG_TEXT_COUNT)]
    assert len(texts[0]) == 5_000
    pq.write_table(pa.table({"text": texts, "label": ["music"] * len(texts)}), path)
    return path


@pytest.mark.parametrize("scale", [1, 10])
def test_output_is_bounded_for_records_that_share_alias(kb, model, run_capped, tmp_path, scale):  # noqa: F811
    record_count, row_count = 5_000 * scale, 2_000 * scale
    with kb.change("add records") as change:
        facts = (Fact(f"晨曦{index}号", "song", ("晨曦组曲",), id=str(index)) for index in range(record_count))
        change.replace_source("records", facts, origin="test")
    texts = [f"播放晨曦组曲 {index}" for index in range(row_count)]
    (tmp_path / "log.txt").write_text("\n".join(texts), "utf-8")

    run_capped("annotate", "log.txt", "-o", "out.jsonl", "--kb", kb.path, "--model", model)
    with run_server(tmp_path / "server.log", model, "--kb", kb.path) as server:
        response = server.post("/predict", {"texts": texts[:1_000]})
        assert get_peak_memory_bytes(server.process) < MEMORY_CAP_BYTES
        assert server.post("/predict", {"texts": texts}).status_code == 422

    lines = (tmp_path / "out.jsonl").read_bytes().splitlines()
    assert len(lines) == row_count
    assert max(map(len, lines)) < MAX_ROW_BYTES
    assert len(response.content) < 1_000 * MAX_ROW_BYTES
    for result in orjson.loads(lines[-1]), response.json()["results"][-1]:
        [mention], [entity] = result["mentions"], result["prediction"]["entities"]
        assert (len(mention["entities"]), mention["entity_count"], len(entity["candidates"])) == (20, record_count, 5)


def test_annotate_streams_long_parquet_texts(kb, long_texts_path, run_capped, tmp_path):  # noqa: F811
    run_capped("annotate", long_texts_path, "-o", "out.jsonl", "--kb", kb.path)
    with (tmp_path / "out.jsonl").open("rb") as stream:
        assert sum("纸月亮".encode() in line.partition(b'"mentions"')[2] for line in stream) == LONG_TEXT_COUNT
    (tmp_path / "out.jsonl").unlink()  # pytest keeps temporary directories, and this file is large


def test_evaluate_batches_long_texts(model, long_texts_path, run_capped):  # noqa: F811
    assert re.search(rf'"rows": ?{LONG_TEXT_COUNT}\b', run_capped("evaluate", model, long_texts_path, "--json"))


def test_nested_names_link_below_match_limit_and_are_rejected_above(kb, model, run_capped, tmp_path):  # noqa: F811
    tiny.add_names(kb, *(("哈" * length, "song") for length in range(2, 257)))
    (tmp_path / "below.txt").write_text("哈" * 4_000, "utf-8")  # 987,360 matches
    (tmp_path / "above.txt").write_text("哈" * 100_000, "utf-8")
    options = "--kb", kb.path, "--model", model

    run_capped("annotate", "below.txt", "-o", "below.jsonl", *options)
    assert len(orjson.loads((tmp_path / "below.jsonl").read_bytes())["mentions"]) == 16
    output = run_capped("annotate", "above.txt", "-o", "above.jsonl", *options, expected_status=1)
    assert "more than 1,000,000 overlapping matches" in output
