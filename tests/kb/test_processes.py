"""Concurrency and crash safety, tested with reader and writer subprocesses."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from kbgate.kb.engine import BusyError
from kbgate.kb.sidecars import get_sidecar_path
from tests.kb.helpers import apply_edit, link_names, make_kb, make_song_facts

READER_SCRIPT = """
import sys, select
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
kb = KnowledgeBase.open(sys.argv[1])
linker, observations, is_last_read = Linker(kb), set(), False
print("ready", flush=True)
while not is_last_read:
    is_last_read = bool(select.select([sys.stdin], [], [], 0.1)[0])
    linker = linker.refreshed()
    observations.add((linker.version, len(linker.link("old n0 n199999")), len(kb.lookup("n5")) >= linker.version - 1))
print(sorted(observations))
"""

# Writes its names, then keeps the transaction open until stdin is closed.
WRITER_SCRIPT = """
import sys
from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
with KnowledgeBase.open(sys.argv[1], create=True).change("import") as change:
    change.replace_source("list", (Fact(f"n{n}", "song") for n in range(int(sys.argv[2]))), origin="test")
    print("ready", flush=True)
    sys.stdin.read()
"""


@contextmanager
def start_python(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, arguments)], encoding="utf-8", **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_script(script, *arguments):
    """Start ``script`` and wait until it prints "ready"."""
    with start_python("-c", script, *arguments) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        yield process


def test_readers_see_only_committed_versions(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("old"))
    with ExitStack() as stack:
        readers = [stack.enter_context(start_script(READER_SCRIPT, kb.path)) for _ in range(4)]
        with start_script(WRITER_SCRIPT, kb.path, 60_000) as killed:
            assert get_sidecar_path(kb.path, "-wal").stat().st_size > 0
            killed.send_signal(signal.SIGKILL)
            killed.wait()
        assert (kb.version, link_names(kb, "old n0")) == (1, ["old"])
        with start_script(WRITER_SCRIPT, kb.path, 200_000) as writer:
            assert writer.communicate() == ("", "")
        for reader in readers:
            assert reader.communicate() == ("[(1, 1, True), (2, 2, True)]\n", "")


def test_second_writer_waits_for_lock_or_times_out(tmp_path, monkeypatch):
    kb = make_kb(tmp_path, make_song_facts("old"))
    monkeypatch.setattr("kbgate.kb.connection.WRITE_LOCK_TIMEOUT_SECONDS", 0)
    with start_script(WRITER_SCRIPT, kb.path, 1) as first:
        with pytest.raises(BusyError, match="Another process holds the write lock"):
            apply_edit(kb, "add", make_song_facts("lost"))
        with start_python("-m", "kbgate", "kb", "add", "late", "--type", "song", "--kb", kb.path) as second:
            assert second.stderr.readline().startswith("Waiting for another process")
            first.communicate()
            assert second.wait() == 0
    assert (kb.version, link_names(kb, "old n0 late lost")) == (3, ["n0", "late"])


def test_killed_first_import_creates_no_file(tmp_path):
    with start_script(WRITER_SCRIPT, tmp_path / "kb.sqlite", 10) as writer:
        writer.kill()
    assert not (tmp_path / "kb.sqlite").exists()
    assert link_names(make_kb(tmp_path, make_song_facts("new")), "n0 new") == ["new"]


def test_wal_of_deleted_kb_is_not_replayed(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("old"))
    with kb.open_view():  # an open reader prevents the WAL checkpoint
        apply_edit(kb, "add", make_song_facts("stale"))
        wal_bytes = get_sidecar_path(kb.path, "-wal").read_bytes()
    kb.path.unlink()
    get_sidecar_path(kb.path, "-wal").write_bytes(wal_bytes)
    assert link_names(make_kb(tmp_path, make_song_facts("new")), "old stale new") == ["new"]
