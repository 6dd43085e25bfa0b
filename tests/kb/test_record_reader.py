import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kbgate.kb.facts import Fact
from kbgate.kb.record_reader import Record, RecordQuery, RecordReader, find_fact_records, select_records
from kbgate.kb.record_sets import MAX_RECORDS, merge_record_sets
from kbgate.text.normalization import DEFAULT_NORMALIZATION
from tests.kb.helpers import (
    apply_edit,
    copy_format_1_kb,
    find_ids,
    fork_function,
    import_facts,
    make_kb,
    open_reader,
    set_redirects,
    wait_for_status,
)

CATALOG = [
    Fact("晴天", "song", id="1", popularity=100, related=["周远"], attributes={"region": "cn"}),
    Fact("晴天", "song", id="2", popularity=10, related=["Nora Ward"], attributes={"region": "hk"}),
    Fact("晴天 (Live)", "song", ["晴天 (现场)"], id="3", popularity=1000, related=["林小满"]),
    Fact("晴天", "film", id="4"),
]


@pytest.fixture(params=["copied", "reopened"])
def pinning_mode(request, monkeypatch):
    if request.param == "reopened":
        monkeypatch.setattr("kbgate.kb.pinned_version.MAX_COPIED_BYTES", 0)
    return request.param


def test_records_are_ranked_filtered_and_counted(tmp_path):
    reader = open_reader(kb := make_kb(tmp_path, CATALOG))
    assert find_ids(reader, "晴天") == ["4", "1", "2", "3"]
    assert find_ids(reader, "晴天", ["song"], ["林小满", "nora ward"]) == ["2", "3", "1"]
    assert find_ids(reader, "晴天", attributes={"region": "hk"}) == ["4", "2", "3"]
    related, missing = reader.find_records([RecordQuery("晴天", None, ["林小满"]), RecordQuery("雨天")])
    expected = Record(
        "晴天 (Live)", "song", "list", "3", 5 / 6, ("林小满",), {}, "晴天 (Live)", True, 1000, ("林小满",)
    )
    assert (related.records[0], related.total_count, related.related_count) == (
        expected._replace(popularity=pytest.approx(5 / 6)),
        4,
        1,
    )
    assert (list(missing.records), missing.total_count) == ([], 0)
    set_redirects(kb, song="music")
    apply_edit(kb, "remove_ids", ["1"])
    apply_edit(kb, "block", ["晴天 (Live)", "晴天 (现场)"])
    assert find_ids(open_reader(kb), "晴天") == ["2"]


def test_indexed_stored_and_request_records_agree_with_linear_selection(tmp_path):
    rng = random.Random(0)
    singers, regions = [f"歌手{index}" for index in range(90)], [{}, {"region": "cn"}, {"region": "hk"}]
    facts = [
        Fact("晴天", rng.choice("ab"), (), f"{index:03}", index**3, rng.sample(singers, 2), rng.choice(regions))
        for index in range(600)
    ]
    reader = open_reader(make_kb(tmp_path, facts))
    records = find_fact_records(facts, DEFAULT_NORMALIZATION, "list")["晴天"]
    assert [record.popularity for record in records] == pytest.approx([i / 600 for i in range(600, 0, -1)], abs=0.003)
    for _ in range(100):
        types, related_keys = rng.choice([None, ["a"], ["c"]]), rng.sample(singers, rng.randrange(4))
        query = RecordQuery("晴天", types, related_keys, rng.choice(regions))
        halves = select_records(records[::2], query), select_records(records[1::2], query)
        assert reader.find_records([query]) == [select_records(records, query)] == [merge_record_sets(*halves)]
    [result] = reader.find_records([RecordQuery("晴天")])
    assert (len(result.records), result.total_count) == (MAX_RECORDS, 600)


@pytest.mark.parametrize("event", ["changed", "replaced", "deleted"])
def test_reader_keeps_its_version(tmp_path, pinning_mode, event, caplog):
    reader = open_reader(kb := make_kb(tmp_path, CATALOG))
    import_facts(kb, [Fact("晴天", "song", id="new")], allow_shrink=True)
    assert list(tmp_path.iterdir()) == [kb.path]
    if event == "replaced":
        make_kb(tmp_path / "other", [Fact("晴天", "song", id="other")]).path.replace(kb.path)
    elif event == "deleted":
        kb.path.unlink()
    assert (find_ids(reader, "晴天"), "latest version" in caplog.text) == (["4", "1", "2", "3"], False)


def test_file_overwritten_in_place_answers_from_copy_or_latest_version(tmp_path, pinning_mode, caplog):
    reader = open_reader(kb := make_kb(tmp_path, CATALOG[:1]))
    kb.path.write_bytes(make_kb(tmp_path / "other", CATALOG[1:2]).path.read_bytes())
    expected = (["1"], False) if pinning_mode == "copied" else (["2"], True)
    assert (find_ids(reader, "晴天"), "no longer has version 1" in caplog.text) == expected


def test_reader_of_pending_change_sees_uncommitted_records(tmp_path, pinning_mode):
    kb = make_kb(tmp_path, CATALOG[:1])
    with kb.change("add", dry_run=True) as change:
        change.add(CATALOG[1:2])
        assert find_ids(RecordReader(change.get_view(), kb.path, is_pending=True), "晴天") == ["1", "2"]


def test_reader_of_format_1_returns_names_without_details(tmp_path, pinning_mode):
    [result] = open_reader(copy_format_1_kb(tmp_path)).find_records([RecordQuery("小满")])
    assert list(result.records) == [Record("林小满", "singer", "songs.csv", None, 0.5, (), {}, "小满", False)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_threads_and_forked_process_share_reader_of_deleted_file(tmp_path, pinning_mode):
    names = [f"曲{character}" for character in "甲乙丙丁戊己庚辛"]
    reader = open_reader(kb := make_kb(tmp_path, [Fact(name, "song", id=name) for name in names]))
    kb.path.unlink()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: find_ids(reader, name), names[1:])) == [[name] for name in names[1:]]

    def check_first_name():
        assert find_ids(reader, names[0]) == names[:1]

    assert wait_for_status(fork_function(check_first_name)) == 0
