import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kbgate.files.columns import TableOptions
from kbgate.files.corpus import Example
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.pipelines.building import BuildOptions, build, refresh
from kbgate.pipelines.changes import set_guard
from kbgate.pipelines.guard import GUARD_SETTING_KEY, Guard, GuardError
from kbgate.pipelines.importing import import_names, import_redirects
from tests import tiny
from tests.serving.fixtures import HARMFUL_NAMES


@pytest.fixture
def write_songs(tmp_path, kb):
    """Build a KB source from songs.txt, and return a function that rewrites that file."""

    def write_names(*names):
        (tmp_path / "songs.txt").write_text("\n".join(["雾港来信", *names]) + "\n", "utf-8")
        return tmp_path / "songs.txt"

    write_names()
    manifest = '[[source]]\nname = "songs"\nkind = "table"\npath = "songs.txt"\ntype = "song"\n'
    (tmp_path / "sources.toml").write_text(manifest, "utf-8")
    build(tmp_path / "sources.toml", kb)
    return write_names


def test_guard_rejects_harmful_refresh_and_lists_causal_names(kbgate, write_songs, kb, rows, model):
    kbgate("kb", "refresh", "--kb", kb.path, "--guard", rows.name, "--model", model)
    commit_id = kb.commit_id
    write_songs("海风邮局", *HARMFUL_NAMES)
    process = kbgate("kb", "refresh", "--kb", kb.path, "--json", fails=True)
    assert sum(f"'{name}' (added; song from songs) broke 1" in process.stderr for name in HARMFUL_NAMES) >= 5
    assert "海风邮局" not in process.stderr
    assert (kb.commit_id, Linker(kb).link("海风邮局")) == (commit_id, [])

    with kb.change("block") as change:
        change.block(effect["name"] for effect in json.loads(process.stdout)["guard"]["names"])
    assert refresh(kb).version  # the working directory differs from the effect in which the guard was set
    assert Linker(kb).link("海风邮局")


def test_guard_checks_build_import_redirect_and_dry_run(write_songs, kb, rows, model, tmp_path):
    set_guard(kb, Guard(rows, model))
    commit_id, songs = kb.commit_id, write_songs(*HARMFUL_NAMES)
    (tmp_path / "rules.csv").write_text("type,domain\nsong,music\nnovel,music\ndish,cookbook\n", "utf-8")
    for apply_change in (
        lambda: build(tmp_path / "sources.toml", kb),
        lambda: refresh(kb, BuildOptions(dry_run=True)),
        lambda: import_names(songs, kb, source="more", type="song"),
        lambda: import_redirects(tmp_path / "rules.csv", kb, source="tiny"),
    ):
        with pytest.raises(GuardError, match="rejected this change") as raised:
            apply_change()
        assert raised.value.comparison.names[0].broken
    assert kb.commit_id == commit_id


def test_skip_guard_applies_once_and_rollback_keeps_guard(kbgate, write_songs, kb, rows, model):
    set_guard(kb, Guard(rows, model))
    write_songs(*HARMFUL_NAMES)
    kbgate("kb", "refresh", "--kb", kb.path, "--skip-guard")
    assert kb.log()[0].description == "refresh (guard skipped)"
    kbgate("kb", "rollback", 2, "--kb", kb.path)
    with pytest.raises(GuardError):
        refresh(kb, BuildOptions(force=True))
    kbgate("kb", "guard", "--clear", "--kb", kb.path)
    assert refresh(kb, BuildOptions(force=True)).version


def test_new_guard_is_stored_after_rejection_except_in_dry_run(write_songs, kb, rows, model):
    write_songs(*HARMFUL_NAMES)
    for dry_run in (True, False):
        with pytest.raises(GuardError):
            refresh(kb, BuildOptions(dry_run=dry_run, guard=Guard(rows, model, max_drop=1)))
        assert (Guard.from_kb(kb) is None) == dry_run
    assert Guard.from_kb(kb).max_drop == 1
    assert kb.lookup(HARMFUL_NAMES[0]) == []


def test_missing_guard_file_rejects_changes_until_guard_is_reset(kbgate, write_songs, kb, rows, model):
    set_guard(kb, Guard(rows, model))
    write_songs("海风邮局")
    rows.rename(rows.with_name("moved.csv"))
    with pytest.raises(GuardError, match=r"(?s)cannot check.*rows\.csv.*kbgate kb guard"):
        refresh(kb)
    assert kb.lookup("海风邮局") == []
    kbgate("kb", "guard", "moved.csv", "--model", model, "--kb", kb.path)
    assert json.loads(kbgate("kb", "guard", "--kb", kb.path, "--json").stdout)["file"].endswith("moved.csv")
    assert refresh(kb).version


def test_set_guard_rejects_corpus_without_model_labels(kb, model, tmp_path):
    file = tiny.write_corpus(tmp_path / "other.csv", [Example("播放纸月亮", "音乐")])
    with pytest.raises(GuardError, match="none of the model's labels"):
        set_guard(kb, Guard(file, model))
    assert kb.version == 1


def test_first_import_accepts_new_guard(rows, model, tmp_path):
    (tmp_path / "music.txt").write_text("纸月亮\n晚风邮差\n", "utf-8")
    guard = Guard(rows, model, max_drop=5)
    assert import_names(tmp_path / "music.txt", tmp_path / "new.sqlite", type="music", guard=guard).version == 1


def test_incomplete_guard_options_are_rejected(kbgate, kb, rows):
    assert "needs both" in kbgate("kb", "refresh", "--kb", kb.path, "--guard", rows, fails=True).stderr
    assert "FILE and --model" in kbgate("kb", "guard", "--max-drop", 2, "--kb", kb.path, fails=True).stderr


def test_stored_guard_keeps_released_keys_and_all_table_options(kb, tmp_path):
    roles = "text", "label", "entities", "name", "type", "aliases", "domain", "display"
    keys = "encoding", "sheet", "separator", "rows", "split", *(f"{role}_column" for role in roles)
    options = dict.fromkeys(keys, "1") | {"format": "csv", "header": False}
    file, model = str(tmp_path / "test.csv"), str(tmp_path / "model")
    stored = {"file": file, "model": model, "max_drop": 2, "language": "zh", "task": "topic"}
    stored |= {"cnprobase": "offline:cache", "options": options}
    guard = Guard(file, model, 2, "zh", "topic", "offline:cache", TableOptions(**options))
    assert guard.to_json() == stored
    with kb.change("set the guard") as change:
        change.set_setting(GUARD_SETTING_KEY, stored)
    assert Guard.from_kb(kb) == guard


def test_guard_stored_by_release_checks_change_that_migrates_kb(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "released" / "format-1", tmp_path / "released")
    (file := tmp_path / "guard.csv").write_text("q;to;entities\n播放纸月亮吧;music;播放[纸月亮](song)吧\n", "utf-8")
    # The row that `kbgate kb guard` of release 0.1.0 writes.
    stored = {"file": str(file), "model": str(directory / "accurate"), "max_drop": 2.0, "language": None, "task": None}
    stored |= {"cnprobase": None, "options": {"separator": ";", "text_column": "q", "label_column": "to"}}
    with closing(sqlite3.connect(directory / "kb.sqlite")) as connection, connection:
        connection.execute("INSERT INTO settings VALUES ('guard', ?, 2, NULL)", [json.dumps(stored)])
    kb = KnowledgeBase.open(directory / "kb.sqlite")
    assert (kb.format_version, Guard.from_kb(kb).to_json()) == (1, stored)
    (tmp_path / "names.txt").write_text("纸月亮吧\n", "utf-8")
    with pytest.raises(GuardError, match="--max-drop is 2"):
        import_names(tmp_path / "names.txt", kb, type="song")
    (tmp_path / "names.txt").write_text("海风邮局\n", "utf-8")
    assert import_names(tmp_path / "names.txt", kb, type="song").version
    assert (kb.format_version, Guard.from_kb(kb).to_json()) == (2, stored)
