import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.kb.record_reader import RecordQuery
from kbgate.kb.shrinkage import ShrinkError
from kbgate.linking.linker import Linker
from kbgate.pipelines.changes import migrate
from tests.kb.helpers import apply_edit, copy_format_1_kb, import_facts, link_names, make_song_facts, open_reader

# The content of the source songs.csv. A later import added 今天, and was rolled back.
SONGS = [
    *make_song_facts("纸月亮 (Live)", "Wind-Down Mix", "Café Noël", "你好，旧城", "等妳回來", "!!!"),
    *make_song_facts("雾港来信 (伴奏)", "星河 (Remix)"),
    Fact("林小满", "singer", ("小满",)),
]
TEXT = "放纸月亮 wind down mix, cafe noel 你好，旧城 雾港来信 星河 salt plus sky 小满"


def get_history(kb):
    def get_names(number):
        return sorted((change, *row.values()) for change, kind, row in kb.diff(0, number) if kind == "name")

    return [(entry.number, entry.description, entry.undo_to, get_names(entry.number)) for entry in kb.log()]


def test_reads_dry_runs_and_failed_changes_leave_format_1_unmodified(tmp_path):
    kb = copy_format_1_kb(tmp_path)
    content = kb.path.read_bytes()
    assert link_names(kb, TEXT) == ["你好，旧城", "小满"]
    assert (kb.stats().names, kb.lookup("小满")[0].entity, len(list(kb.iter_facts()))) == (9, "林小满", 8)
    kb.verify()
    assert migrate(kb, dry_run=True)
    with pytest.raises(KbgateError, match="Unknown name"):
        apply_edit(kb, "remove", ["missing"])
    assert (kb.format_version, kb.path.read_bytes()) == (1, content)


def test_migration_keeps_history_blocks_and_removals(tmp_path):
    kb = copy_format_1_kb(tmp_path)
    linker, history, kb_id = Linker(kb), get_history(kb), kb.id
    assert (migrate(kb), migrate(kb)) == (True, False)
    assert (kb.format_version, kb.id, get_history(kb)) == (2, kb_id, history)
    kb.verify()
    expected = ["纸月亮", "wind down mix", "cafe noel", "salt plus sky", "小满"]
    assert [mention.text for mention in linker.refreshed().link(TEXT)] == expected
    assert link_names(kb.at(3), "你好旧城 雾港来信 星河") == ["你好旧城", "雾港来信", "星河"]
    assert [link_names(kb.at(number), "你好旧城") for number in range(4, 8)] == [[]] * 4
    assert link_names(kb.at(8), "cafe noel, Cafe Noel") == ["Cafe Noel"]
    assert apply_edit(kb, "unblock", ["你好，旧城"]) == 1
    apply_edit(kb, "roll_back", 1)
    assert (kb.normalization.version, link_names(kb, "纸月亮 星河")) == (2, ["纸月亮"])


def test_unchanged_and_rolled_back_content_is_recognized_after_migration(tmp_path):
    kb = copy_format_1_kb(tmp_path)
    assert import_facts(kb, SONGS, "songs.csv", skip_rolled_back=True).status == "unchanged"
    assert kb.version == 12
    rolled_back = SONGS + make_song_facts("今天")
    assert import_facts(kb, rolled_back, "songs.csv", skip_rolled_back=True).status == "rolled back"
    assert import_facts(kb, rolled_back, "songs.csv").added == 1
    assert import_facts(kb, SONGS, "songs.csv", skip_rolled_back=True).removed == 1
    assert import_facts(kb, rolled_back, "songs.csv", skip_rolled_back=True).added == 1
    assert kb.sources()[1].from_format_1


def test_corrupt_format_1_content_is_not_migrated(tmp_path):
    kb = copy_format_1_kb(tmp_path)
    kb.path.write_bytes(kb.path.read_bytes().replace(b"Wind-Down", b"Wind-Dawn"))
    with pytest.raises(KbgateError, match=r"corrupt.*source 'songs\.csv'"):
        migrate(kb)


def test_change_without_edits_leaves_format_1_unmodified(tmp_path):
    kb = copy_format_1_kb(tmp_path)
    content, origin = kb.path.read_bytes(), kb.sources()[1].origin
    with kb.change("import") as change:
        assert change.replace_source("songs.csv", SONGS, origin=origin).status == "unchanged"
    with kb.change("refresh") as change, pytest.raises(ShrinkError):  # a refresh continues with its other sources
        change.replace_source("songs.csv", SONGS[:1], origin="test")
    assert (kb.format_version, kb.path.read_bytes()) == (1, content)


def test_rollback_does_not_discard_content_that_format_1_already_had(tmp_path):
    kb, updated = copy_format_1_kb(tmp_path), SONGS + make_song_facts("山海")
    with kb.change("refresh") as change:
        change.replace_source("songs.csv", SONGS, origin="test")
        change.replace_source("films", [Fact("山海", "song")], origin="test")
    apply_edit(kb, "roll_back")
    reports = [import_facts(kb, facts, "songs.csv", skip_rolled_back=True) for facts in (SONGS, updated, SONGS)]
    assert [report.status for report in reports] == ["unchanged", "changed", "changed"]


def test_running_reader_of_large_file_finds_its_keys_after_migration(tmp_path, monkeypatch):
    monkeypatch.setattr("kbgate.kb.pinned_version.MAX_COPIED_BYTES", 0)
    reader = open_reader(kb := copy_format_1_kb(tmp_path))
    apply_edit(kb, "add", [Fact("Wind Down Mix", "song", id="1", related=["Café Noël"])])
    [result] = reader.find_records([RecordQuery("wind-down mix", related_keys=["café noël"])])
    assert ([record.name for record in result.records], result.related_count) == (["Wind Down Mix", "Wind-Down Mix"], 1)
