import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from kbgate import KbgateError, atomic_io
from kbgate.atomic_io import check_output_directory, recover_interrupted_writes, write_atomically

FILE_NAMES = ("manifest", "slots/weights")
WRITER_SCRIPT = """
import itertools, os, sys
from pathlib import Path
from kbgate import atomic_io

if sys.argv[2] != "exchange":
    atomic_io._exchange_paths = lambda *_: False
rename = Path.rename
if sys.argv[2] == "exit-between-renames":
    Path.rename = lambda source, target: rename(source, target) and os._exit(1)
for version in itertools.count():
    with atomic_io.write_atomically(Path(sys.argv[1])) as path:
        (path / "slots").mkdir(parents=True)
        for name in ("manifest", "slots/weights"):
            (path / name).write_text(str(version))
    print(flush=True)
"""


def write_directory(path, content):
    with write_atomically(path) as temporary_path:
        (temporary_path / "slots").mkdir(parents=True)
        for name in FILE_NAMES:
            (temporary_path / name).write_text(content)


def read_contents(path):
    return {(path / name).read_text() for name in FILE_NAMES}


def start_writer(path, mode):
    return subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, path, mode], stdout=subprocess.PIPE)


@pytest.mark.parametrize("mode", ["exchange", "two-renames"])
def test_killed_writer_leaves_one_complete_version_and_next_run_cleans_up(tmp_path, mode):
    delays = random.Random(0)
    for _ in range(4):
        with start_writer(tmp_path / "model", mode) as writer:
            assert writer.stdout.readline()
            time.sleep(delays.random() / 50)
            writer.send_signal(signal.SIGKILL)
        with write_atomically(tmp_path / "other") as temporary_path:
            temporary_path.touch()
        assert len(read_contents(tmp_path / "model")) == 1
        assert {path.name for path in tmp_path.iterdir()} == {"model", "other"}


def test_directory_is_restored_after_exit_between_renames(tmp_path):
    write_directory(tmp_path / "model", "old")
    with start_writer(tmp_path / "model", "exit-between-renames") as writer:
        assert writer.wait() == 1
    assert not (tmp_path / "model").exists()
    with pytest.raises(KbgateError, match="already exists"):
        check_output_directory(tmp_path / "model", replaceable_names=FILE_NAMES, overwrite=False)
    assert read_contents(tmp_path / "model") == {"old"}
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]


def test_exchange_replaces_directory_without_moving_it_away(tmp_path, monkeypatch):
    write_directory(tmp_path / "model", "old")
    write_directory(tmp_path / "probe", "old")
    if not atomic_io._exchange_paths(tmp_path / "model", tmp_path / "probe"):
        pytest.skip("the file system has no atomic exchange")
    sources, rename = [], Path.rename
    monkeypatch.setattr(Path, "rename", lambda source, target: sources.append(source) or rename(source, target))
    write_directory(tmp_path / "model", "new")
    assert read_contents(tmp_path / "model") == {"new"}
    assert tmp_path / "model" not in sources


def test_recovery_keeps_staging_directory_of_live_writer(tmp_path):
    script = "import pathlib, kbgate.atomic_io as io; io.recover_interrupted_writes(pathlib.Path())"
    with write_atomically(tmp_path / "out") as temporary_path:
        temporary_path.write_text("new")
        recover_interrupted_writes(tmp_path)
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "out").read_text() == "new"


def test_contents_are_synced_before_rename_and_parent_after(tmp_path, monkeypatch):
    target, synced = tmp_path / "model", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, target.exists())))
    write_directory(target, "new")
    assert set(synced[:-1]) == {(path.stat().st_ino, False) for path in [target, *target.rglob("*")]}
    assert synced[-1] == (tmp_path.stat().st_ino, True)
    target, synced = tmp_path / "file", []
    with write_atomically(target) as temporary_path:
        temporary_path.touch()
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), RuntimeError("file write failed")])
def test_full_disk_gives_one_message_and_keeps_old_file(tmp_path, monkeypatch, error):
    monkeypatch.setattr(shutil, "disk_usage", lambda _path: SimpleNamespace(free=0))
    (tmp_path / "out").write_text("old")
    with pytest.raises(KbgateError, match="out: the disk is full"), write_atomically(tmp_path / "out") as path:
        path.write_text("new")
        raise error
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}


def test_foreign_file_in_subdirectory_is_rejected(tmp_path):
    write_directory(tmp_path / "model", "old")
    check_output_directory(tmp_path / "model", replaceable_names=FILE_NAMES, overwrite=True)
    (tmp_path / "model/slots/notes").touch()
    with pytest.raises(KbgateError, match=r"did not write \(slots/notes\)"):
        check_output_directory(tmp_path / "model", replaceable_names=FILE_NAMES, overwrite=True)
