import sqlite3
from contextlib import closing

import pytest

from kbgate.errors import KbgateError
from kbgate.kb import schema
from kbgate.kb.facts import Fact, Redirect
from kbgate.kb.shrinkage import ShrinkError
from kbgate.kb.store import KnowledgeBase
from kbgate.linking.linker import Linker
from kbgate.text.normalization import NormalizationOptions
from tests.kb.helpers import (
    apply_edit,
    import_facts,
    link_names,
    make_kb,
    make_numbered_facts,
    make_song_facts,
    set_redirects,
)


def iter_facts_then_fail():
    yield from make_numbered_facts(6000)
    raise KbgateError("the feed failed")


def test_open_rejects_missing_invalid_or_newer_file_without_writing(tmp_path):
    with pytest.raises(KbgateError, match="no knowledge base at"):
        KnowledgeBase.open(tmp_path / "none")
    (tmp_path / "text").write_text("name,type\n" * 100)
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE things (x)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in *before, tmp_path:
        with pytest.raises(KbgateError, match="not a kbgate knowledge base"):
            KnowledgeBase.open(path, create=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    kb = make_kb(tmp_path, make_song_facts("山海"))
    with closing(sqlite3.connect(kb.path)) as newer:
        newer.execute("PRAGMA user_version = 7")
    with pytest.raises(KbgateError, match=r"format version 7.*version 2"):
        KnowledgeBase.open(kb.path)


def test_truncated_file_is_reported_as_corrupt(tmp_path):
    kb = make_kb(tmp_path, make_numbered_facts(2000))
    kb.path.write_bytes(kb.path.read_bytes()[:20_000])
    with pytest.raises(KbgateError, match="corrupt"):
        Linker(KnowledgeBase.open(kb.path))


def test_path_with_uri_characters_is_used_literally(tmp_path):
    path = tmp_path / "我的 库" / "kb%20a?#.sqlite"
    kb = KnowledgeBase.open(path, create=True)
    kb_id = kb.id
    import_facts(kb, make_song_facts("山海"))
    assert list(path.parent.iterdir()) == [path]
    assert (link_names(KnowledgeBase.open(path), "山海"), kb.id) == (["山海"], kb_id)


def test_failed_first_import_creates_no_file(tmp_path):
    with pytest.raises(KbgateError, match="feed failed"):
        import_facts(make_kb(tmp_path / "new"), iter_facts_then_fail())
    assert list(tmp_path.iterdir()) == []


def test_concurrent_creation_fails_for_later_commit(tmp_path):
    kb = make_kb(tmp_path)
    with pytest.raises(KbgateError, match="Another process created"), kb.change("slow") as change:
        change.add(make_song_facts("山海"))
        make_kb(tmp_path, make_song_facts("纸月亮"))
    assert link_names(kb, "山海纸月亮") == ["纸月亮"]


def test_bulk_edits_stay_within_bind_variable_limit(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def connect_with_limit(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_limit)
    kb = make_kb(tmp_path, make_numbered_facts(40_000))
    Linker(kb)
    apply_edit(kb, "block", [fact.name for fact in make_numbered_facts(1500)])
    apply_edit(kb, "remove", [fact.name for fact in make_numbered_facts(3000)])
    assert (link_names(kb, "曲7号曲2999号曲39999号"), kb.stats().names) == (["曲39999号"], 37_000)


def test_invalid_facts_are_skipped_and_counted(tmp_path):
    facts = [
        *make_song_facts("", "\u3000", "\u200b", "长" * 257, "山海", "山海", "a\x1f\0b\ud800"),
        Fact("纸月亮", " "),
    ]
    report = import_facts(kb := make_kb(tmp_path), facts)
    assert (report.facts_read, report.facts_kept) == (8, 2)
    assert report.skipped == {"blank name": 3, "blank type": 1, "name over 256 characters": 1, "duplicate (merged)": 1}
    assert [fact.name for fact in kb.iter_facts()] == ["ab\ufffd", "山海"]


def test_failed_source_keeps_its_rows_while_others_commit(tmp_path):
    kb = make_kb(tmp_path)
    import_facts(kb, make_song_facts("山海"), "a", state={"etag": "1"})
    with kb.change("refresh") as change:
        with pytest.raises(KbgateError, match="feed failed"):
            change.replace_source("a", iter_facts_then_fail(), origin="test", state={"etag": "2"})
        change.replace_source("b", make_song_facts("纸月亮"), origin="test", state={"etag": "3"})
    assert (change.version, link_names(kb, "山海纸月亮曲1号")) == (2, ["山海", "纸月亮"])
    assert [source.state for source in kb.sources()] == [{"etag": "1"}, {"etag": "3"}]


def test_caught_disk_full_error_still_aborts_change(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("山海"))
    with pytest.raises(KbgateError), kb.change("refresh") as change:
        change.add(make_song_facts("纸月亮"))
        change.get_view().connection.exec_driver_sql("PRAGMA max_page_count = 20")
        with pytest.raises(KbgateError, match="free space"):
            change.replace_source("big", make_numbered_facts(5000), origin="test")
        change.get_view().connection.exec_driver_sql("ROLLBACK")  # simulates SQLite's automatic rollback
    assert (kb.version, link_names(kb, "山海纸月亮曲1号")) == (1, ["山海"])


def test_unchanged_content_and_dry_run_write_nothing(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("山海", "纸月亮"))
    set_redirects(kb, song="music")
    apply_edit(kb, "set_setting", "manifest", {"a": [1]})
    before = kb.path.read_bytes(), kb.path.stat().st_mtime_ns
    assert import_facts(kb, make_song_facts("纸月亮", "山海", "山海"), state={"etag": "new"}).status == "unchanged"
    set_redirects(kb, song="music")
    apply_edit(kb, "set_setting", "manifest", {"a": [1]})
    with kb.change("try", dry_run=True) as change:
        report = change.replace_source("list", make_song_facts("山海", "雾港"), origin="test")
    assert (report.added, report.removed, change.version) == (1, 1, None)
    assert (kb.path.read_bytes(), kb.path.stat().st_mtime_ns) == before
    assert (kb.get_setting("manifest"), kb.get_setting("guard")) == ({"a": [1]}, None)


def test_unredirected_types_are_reported_or_rejected(tmp_path, caplog):
    kb = make_kb(tmp_path, make_numbered_facts(100))
    set_redirects(kb, song="music")
    with pytest.raises(ShrinkError, match=r"100 of 100 names of type song.*`track,DOMAIN`"):
        import_facts(kb, make_numbered_facts(100, type="track"))
    with pytest.raises(KbgateError, match=r"maps to a domain.*`idiom,DOMAIN`"):
        import_facts(kb, make_numbered_facts(3, type="idiom"), "idioms")
    assert import_facts(kb, make_numbered_facts(100) + make_numbered_facts(90, type="idiom")).unredirected == {
        "idiom": 90
    }
    assert "idiom (90)" in caplog.text
    # Unredirected types are exempt from the shrink check.
    assert import_facts(kb, make_numbered_facts(100)).removed == 90


def test_redirects_are_replaced_per_owner_and_user_rules_override_packs(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("山海"))
    assert kb.get_domain_displays() == {"song": "song"}
    apply_edit(kb, "replace_redirects", "mine", [Redirect("song", "radio", "电台"), Redirect("song", "music")])
    set_redirects(kb, "pack", from_pack=True, song="audio", film="video")
    assert kb.get_domain_displays() == {"music": "music", "radio": "电台", "video": "video"}
    set_redirects(kb, "mine", dish="cookbook")
    assert Linker(kb).link("山海")[0].domains == ("audio",)
    apply_edit(kb, "drop_source", "pack")
    assert kb.get_redirects() == [Redirect("dish", "cookbook")]


def test_manual_edits_persist_across_imports(tmp_path):
    facts = [
        *make_song_facts("山海", "山海来信", "今天"),
        Fact("林小满", "singer", ("小满",)),
        Fact("小满时节", "film", ("小满",)),
    ]
    kb = make_kb(tmp_path, facts)
    apply_edit(kb, "add", make_song_facts("纸月亮"))
    apply_edit(kb, "remove", ["山海", "林小满"])
    apply_edit(kb, "block", ["今天"])
    import_facts(kb, [*facts, Fact("山海", "film")])
    assert link_names(kb, "今天放山海来信山海纸月亮") == ["山海来信", "纸月亮"]
    assert [(mention.text, mention.entities) for mention in Linker(kb).link("林小满")] == [("小满", ("小满时节",))]
    apply_edit(kb, "add", [Fact("山海", "novel")])
    statuses = [(entry.type, entry.status) for entry in kb.lookup("山海")]
    assert statuses == [("film", "removed"), ("novel", "linked"), ("song", "removed")]
    with pytest.raises(KbgateError, match="Unknown name '雾港'"):
        apply_edit(kb, "remove", ["雾港"])


def test_set_folding_renormalizes_stored_names(tmp_path):
    kb = make_kb(
        tmp_path, [Fact("紙月亮", "song"), Fact("后来", "song", ("後來",)), *make_song_facts("月", "Luna", "時間")]
    )
    apply_edit(kb, "block", ["時間"])
    assert link_names(kb, "纸月亮 luna 時間") == ["纸月亮", "luna"]
    apply_edit(kb, "set_folding", NormalizationOptions(casefold=False, simplify=False, min_length=1))
    assert link_names(kb, "纸月亮 luna Luna 紙月亮 時間 後來") == ["月", "Luna", "紙月亮", "後來"]
    apply_edit(kb, "roll_back")
    assert link_names(kb, "纸月亮 luna 時間") == ["纸月亮", "luna"]


def test_replace_source_skips_rolled_back_content(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("山海"))
    import_facts(kb, make_song_facts("山海", "今天"), state={"etag": "bad"})
    apply_edit(kb, "roll_back")
    assert import_facts(kb, make_song_facts("今天", "山海"), skip_rolled_back=True).status == "rolled back"
    assert kb.version == 3
    assert import_facts(kb, make_song_facts("山海", "纸月亮"), skip_rolled_back=True).status == "changed"
    assert import_facts(kb, make_song_facts("山海"), skip_rolled_back=True).status == "changed"
    assert import_facts(kb, make_song_facts("山海", "今天")).status == "changed"
    assert import_facts(kb, make_song_facts("山海"), skip_rolled_back=True).status == "changed"
    assert import_facts(kb, make_song_facts("山海", "今天"), skip_rolled_back=True).status == "changed"


def test_history_is_pruned_to_retained_versions(tmp_path):
    kb = make_kb(tmp_path)
    for number in range(schema.RETAINED_VERSIONS + 10):
        import_facts(kb, make_song_facts(f"曲{number}号"))
    assert [version.number for version in kb.log()] == list(range(60, 9, -1))
    with closing(sqlite3.connect(kb.path)) as connection:
        assert connection.execute("SELECT count(*) FROM facts").fetchone() == (51,)
    with pytest.raises(KbgateError, match="no version 9"):
        apply_edit(kb, "roll_back", 9)
    apply_edit(kb, "roll_back", 10)
    assert list(kb.iter_facts()) == make_song_facts("曲9号")


def test_sample_names_depends_only_on_content_and_seed(tmp_path):
    facts = [
        *make_numbered_facts(3000),
        *make_numbered_facts(3, "片", "film"),
        Fact("月", "film"),
        Fact("山海", "idiom"),
    ]
    first, second = make_kb(tmp_path / "a", facts), make_kb(tmp_path / "b", facts[::-1])
    for kb in first, second:
        set_redirects(kb, song="music", film="video")
        apply_edit(kb, "block", ["片0号"])
    sample = first.sample_names(20, seed=1)
    assert sample == second.sample_names(20, seed=1) != first.sample_names(20, seed=2)
    assert (sorted(sample), sorted(sample["film"]), len(set(sample["song"]))) == (
        ["film", "song"],
        ["片1号", "片2号"],
        20,
    )
