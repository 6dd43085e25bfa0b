"""Kills and full disks at seeded points: the old or the new state is complete, and a rerun leaves no temporary file."""

import gc
import os
import random
import shutil
import signal
import sys
import time

import pytest

from kbgate.atomic_io import write_atomically
from kbgate.files.writers import write_xlsx
from kbgate.kb.store import KnowledgeBase
from kbgate.pipelines.building import BuildOptions, build, refresh
from kbgate.pipelines.changes import migrate
from kbgate.pipelines.exporting import export_names, snapshot
from kbgate.pipelines.importing import import_names
from tests.kb.helpers import copy_format_1_kb, fork_function, link_names, wait_for_status

resource = pytest.importorskip("resource")

TRIAL_COUNT = int(os.environ.get("KBGATE_INTERRUPTION_TRIALS", "3"))
MANIFEST = '[[source]]\nname = "songs"\nkind = "table"\npath = "songs.csv"\n'


def write_songs(directory, count):
    rows = "".join(f"{index},曲{index}号,song,林小满\n" for index in range(count))
    (directory / "songs.csv").write_text(f"id,name,type,artist\n{rows}", "utf-8")


def open_kb(directory):
    return KnowledgeBase.open(directory / "kb.sqlite")


def import_songs(directory):
    import_names(directory / "songs.csv", directory / "kb.sqlite")


def refresh_songs(directory):
    refresh(open_kb(directory), BuildOptions()).raise_for_failures()


def export_songs(directory):
    export_names(open_kb(directory), directory / "export.csv", overwrite=True)


def snapshot_songs(directory):
    snapshot(open_kb(directory), directory / "copy.sqlite", overwrite=True)


OPERATIONS = {
    "first import": import_songs,
    "import": import_songs,
    "refresh": refresh_songs,
    "migration": lambda directory: migrate(open_kb(directory)),
    "export": export_songs,
    "snapshot": snapshot_songs,
}


def prepare_old_state(directory, operation):
    directory.mkdir()
    write_songs(directory, 500)
    if operation == "migration":
        copy_format_1_kb(directory)
    elif operation == "refresh":
        (directory / "manifest.toml").write_text(MANIFEST)
        build(str(directory / "manifest.toml"), directory / "kb.sqlite", BuildOptions()).raise_for_failures()
    elif operation != "first import":
        import_songs(directory)
    write_songs(directory, 1500)
    if operation in ("export", "snapshot"):
        OPERATIONS[operation](directory)
        import_songs(directory)


def read_state(directory):
    state = [path.read_bytes() for path in directory.glob("export.csv")]
    for kb in map(KnowledgeBase.open, sorted(directory.glob("*.sqlite"))):
        kb.verify()
        state.append((kb.format_version, kb.version, kb.stats(), link_names(kb, "纸月亮曲7号曲1400号")))
    return state


def list_files(directory):
    return {path.name for path in directory.iterdir() if not path.name.endswith(".index.lock")}


def call_with_file_size_limit(limit, function, *arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    function(*arguments)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_interrupted_operation_leaves_old_or_new_state(tmp_path, operation):
    directory, template, run_operation = tmp_path / "work", tmp_path / "template", OPERATIONS[operation]
    prepare_old_state(directory, operation)
    old_state = read_state(directory)
    shutil.copytree(directory, template)
    start_time = time.perf_counter()
    run_operation(directory)
    duration, new_state, expected_files = time.perf_counter() - start_time, read_state(directory), list_files(directory)
    assert old_state != new_state
    output_name = {"export": "export.csv", "snapshot": "copy.sqlite"}.get(operation, "kb.sqlite")
    output_size, rng, failure_count = (directory / output_name).stat().st_size, random.Random(0), 0
    for trial in range(2 * TRIAL_COUNT):
        shutil.rmtree(directory)
        shutil.copytree(template, directory)
        fraction = (trial // 2 + rng.random()) / TRIAL_COUNT
        if trial % 2:
            process_id = fork_function(call_with_file_size_limit, int(fraction * output_size), run_operation, directory)
            status = wait_for_status(process_id)
            assert status in (0, 2)
            failure_count += status == 2
        else:
            process_id = fork_function(run_operation, directory)
            time.sleep(fraction * duration * 1.5)
            os.kill(process_id, rng.choice([signal.SIGKILL, signal.SIGTERM]))
            status = wait_for_status(process_id)
        assert read_state(directory) in ([new_state] if status == 0 else [old_state, new_state])
        run_operation(directory)
        assert (list_files(directory), read_state(directory)) == (expected_files, new_state)
    assert failure_count


def test_kb_is_readable_on_full_disk(tmp_path):
    prepare_old_state(directory := tmp_path / "work", "import")

    def look_up_name():
        assert open_kb(directory).lookup("曲7号")[0].id == "7"

    assert wait_for_status(fork_function(call_with_file_size_limit, 0, look_up_name)) == 0
    import_songs(directory)


@pytest.mark.parametrize("row_count", [1, 2000], ids=["archive", "worksheet"])
def test_failed_xlsx_write_raises_one_error_and_finalizes_silently(tmp_path, row_count):
    def write_workbook():
        sys.unraisablehook = lambda _: os._exit(3)
        try:
            with write_atomically(tmp_path / "rows.xlsx") as path:
                write_xlsx(path, ["text"], ([f"row {index}"] for index in range(row_count)))
        except Exception as error:
            failure = type(error)(str(error))  # without the traceback, which keeps the writers alive
        gc.collect()
        raise failure

    assert wait_for_status(fork_function(call_with_file_size_limit, 3000, write_workbook)) == 2
    assert list(tmp_path.iterdir()) == []
