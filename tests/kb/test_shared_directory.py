"""One Unix user modifies a knowledge base while another serves it from the same directory."""

import codecs
import os
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from kbgate.kb.facts import Fact
from kbgate.kb.record_reader import RecordQuery
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.live import Live
from kbgate.pipelines.changes import open_indexed_change
from kbgate.text.normalization import normalize_names
from tests.kb.helpers import fork_function, wait_for_status

pytestmark = pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="requires root")

WRITER_ID, READER_ID = 61_001, 61_002
NAMES = [f"曲{index}号" for index in range(21)]
TIMEOUT_SECONDS = 60


def add_names(path, names):
    for name in names:
        with open_indexed_change(KnowledgeBase.open(path, create=True), "add") as change:
            change.add([Fact(name, "song", id=name)])


def serve_until(path, version):
    live, deadline = Live(Linker(KnowledgeBase.open(path))), time.monotonic() + TIMEOUT_SECONDS
    while True:
        linker = live.current
        assert [mention.text for mention in linker.link("，".join(NAMES))] == NAMES[: linker.version]
        results = linker.find_records([RecordQuery(key) for key in normalize_names(NAMES)])
        assert [record.id for result in results for record in result.records] == NAMES[: linker.version]
        if linker.version == version:
            return
        assert time.monotonic() < deadline, live.error
        time.sleep(0.002)
        live.reload()


def start_as_user(user_id, function, *arguments):
    def call_function():
        os.setgroups([])
        os.setgid(user_id)
        os.setuid(user_id)
        os.umask(0o022)
        function(*arguments)

    return fork_function(call_function)


@pytest.fixture
def kb_path(tmp_path):
    # Other users may be unable to read the interpreter's directory, so the lazy imports must run first.
    codecs.lookup("ascii")
    add_names(tmp_path / "kb.sqlite", NAMES[:2])
    serve_until(tmp_path / "kb.sqlite", 2)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        path = Path(directory) / "kb.sqlite"
        assert wait_for_status(start_as_user(WRITER_ID, add_names, path, NAMES[:1])) == 0
        yield path


@pytest.mark.parametrize(("mode", "max_copied_bytes"), [(0o1777, 0), (0o777, 10**6)], ids=["sticky", "copied"])
def test_two_users_share_kb_through_20_changes(kb_path, mode, max_copied_bytes, monkeypatch):
    monkeypatch.setattr("kbgate.kb.pinned_version.MAX_COPIED_BYTES", max_copied_bytes)
    kb_path.parent.chmod(mode)
    assert wait_for_status(start_as_user(READER_ID, serve_until, kb_path, 1)) == 0
    reader = start_as_user(READER_ID, serve_until, kb_path, len(NAMES))
    writer = start_as_user(WRITER_ID, add_names, kb_path, NAMES[1:])
    if writer_status := wait_for_status(writer):
        os.kill(reader, signal.SIGKILL)
    assert (writer_status, wait_for_status(reader)) == (0, 0)
    assert {path.stat().st_uid for path in kb_path.parent.iterdir()} == {WRITER_ID}
    KnowledgeBase.open(kb_path).verify()


def test_writer_deletes_empty_wal_that_another_users_sqlite_left(kb_path):
    def read_with_sqlite():
        with closing(sqlite3.connect(kb_path)) as connection:
            connection.execute("SELECT * FROM versions").fetchall()

    assert wait_for_status(start_as_user(READER_ID, read_with_sqlite)) == 0
    assert kb_path.with_name("kb.sqlite-wal").stat().st_uid == READER_ID
    assert wait_for_status(start_as_user(WRITER_ID, add_names, kb_path, NAMES[1:2])) == 0
