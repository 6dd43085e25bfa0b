"""IDs, details and derived aliases, through each kind of change."""

import random

import pytest

from kbgate.errors import KbgateError
from kbgate.kb import schema
from kbgate.kb.facts import Fact
from kbgate.kb.scans import iter_relations, iter_spellings
from kbgate.linking.index_cache import get_index_path
from kbgate.linking.linker import Linker
from kbgate.text.normalization import NormalizationOptions
from tests.kb.helpers import apply_edit, import_facts, link_names, make_kb, make_numbered_facts

STUDIO = Fact("纸月亮", "song", ("月亮歌",), "1", 900.5, ("林小满", "Nora Ward"), {"year": "2003"}, "zhi yue liang")
COVER = Fact("纸月亮", "song", id="2", popularity=3, related=("周远",))
LIVE = Fact("雾港来信 (Live)", "song", id="3")
CATALOG = [STUDIO, COVER, LIVE]


def get_changed_keys(kb):
    with kb.open_view() as view:
        rows = view.connection.execute(schema.changed_keys.select())
        return {row.key for row in rows if row.version == view.version_number}


def test_records_with_one_name_stay_separate_through_rekeying_and_rollback(tmp_path):
    kb = make_kb(tmp_path, CATALOG)
    apply_edit(kb, "set_folding", NormalizationOptions(casefold=False))
    assert (list(kb.iter_facts()), link_names(kb, "雾港来信")) == (CATALOG, ["雾港来信"])
    assert import_facts(kb, CATALOG).status == "unchanged"
    assert apply_edit(kb, "drop_source", "list") == 4
    apply_edit(kb, "roll_back")
    assert [(entry.id, entry.popularity, entry.related) for entry in kb.lookup("纸月亮")] == [
        ("1", 900.5, ("林小满", "Nora Ward")),
        ("2", 3, ("周远",)),
    ]
    assert (kb.stats().names, kb.stats().facts, kb.stats().aliases, kb.sources()[0].names) == (3, 3, 1, 4)
    kb.verify()


def test_only_relation_and_reading_changes_are_changed_keys(tmp_path):
    kb = make_kb(tmp_path, [*CATALOG, Fact("山海", "song")])
    updated = STUDIO._replace(popularity=1, attributes={"year": "2004"})
    report = import_facts(kb, [updated, COVER, LIVE, Fact("山海", "song")])
    assert (report.status, report.added, report.details_changed, get_changed_keys(kb)) == ("changed", 0, 1, set())
    assert [(change, kind, row["popularity"], row["attributes"]) for change, kind, row in kb.diff()] == [
        ("removed", "detail", 900.5, {"year": "2003"}),
        ("added", "detail", 1, {"year": "2004"}),
    ]
    import_facts(kb, [updated._replace(reading=None), COVER, LIVE, Fact("山海", "song", related=["周远"])])
    assert get_changed_keys(kb) == {"纸月亮", "月亮歌", "山海"}
    apply_edit(kb, "roll_back")
    assert get_changed_keys(kb) == {"纸月亮", "月亮歌", "山海"}


def test_popularity_change_of_every_record_does_not_recompile_index(tmp_path):
    facts = [fact._replace(id=fact.name, popularity=1, related=("周远",)) for fact in make_numbered_facts(50)]
    linker = Linker(kb := make_kb(tmp_path, facts))
    index_bytes = get_index_path(kb.path).read_bytes()
    assert import_facts(kb, [fact._replace(popularity=2) for fact in facts]).details_changed == 50
    assert (linker.refreshed().version, Linker(kb).version) == (2, 2)
    assert get_index_path(kb.path).read_bytes() == index_bytes


def test_repeated_facts_of_one_entity_are_merged(tmp_path, caplog):
    facts = [
        Fact("纸月亮", "song", id="1", popularity=9, related=["林小满"], attributes={"year": "2003"}),
        Fact("Paper Moon", "song", ["纸月亮", "PM2"], "1", 10, ["周远"], {"year": "1999", "region": "cn"}),
        Fact("纸月亮", "film", id="1"),
        *(Fact("山海", "song", related=related) for related in ([], ["周远"], ["林小满", "周远"])),
    ]
    assert import_facts(kb := make_kb(tmp_path), facts).skipped == {"duplicate (merged)": 3}
    assert list(kb.iter_facts()) == [
        facts[2],
        Fact("山海", "song", related=["周远", "林小满"]),
        Fact("纸月亮", "song", ["PM2", "Paper Moon"], "1", 10, ["林小满", "周远"], {"year": "2003", "region": "cn"}),
    ]
    assert "the first was kept: 纸月亮" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({"popularity": value}, "popularity of '山海'") for value in (-1, float("nan"), float("inf"), "high")),
        ({"attributes": {"lyrics": "啦" * 1001}}, "'lyrics' of '山海' has 1,001 characters"),
        ({"attributes": dict.fromkeys(map(str, range(51)), "x")}, "'山海' has 51 attributes"),
        ({"id": "1" * 257}, "ID of '山海' has 257 characters"),
    ],
)
def test_invalid_detail_is_rejected_and_writes_nothing(tmp_path, fields, message):
    with pytest.raises(KbgateError, match=message):
        make_kb(tmp_path, [STUDIO, Fact("山海", "song", **fields)])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("field", ["aliases", "related"])
def test_str_in_place_of_name_sequence_is_type_error(field):
    with pytest.raises(TypeError, match=f"{field} must be a sequence of names, got the str '小满'"):
        Fact("林小满", "singer", **{field: "小满"})


def test_digest_is_independent_of_batch_size_and_order(tmp_path, monkeypatch):
    facts = CATALOG + make_numbered_facts(40)
    kb = make_kb(tmp_path, facts)
    monkeypatch.setattr("kbgate.kb.staging.BATCH_SIZE", 7)
    monkeypatch.setattr("kbgate.kb.bulk.BATCH_SIZE", 3)
    import_facts(kb, random.Random(0).sample(facts, len(facts)), "shuffled")
    assert len({source.digest for source in kb.sources()}) == 1


@pytest.mark.parametrize("name", ["雾港来信 (Live)", "雾港来信"])
@pytest.mark.parametrize("source", ["list", "manual"])
@pytest.mark.parametrize("method", ["block", "remove"])
def test_blocks_and_removals_cover_derived_aliases(tmp_path, method, source, name):
    kb = make_kb(tmp_path, make_numbered_facts(40) + [LIVE] * (source == "list"))
    apply_edit(kb, "add", [LIVE] * (source == "manual"))
    assert link_names(kb, "放雾港来信") == ["雾港来信"]
    apply_edit(kb, method, [name])
    assert link_names(kb, "放雾港来信") == []
    apply_edit(kb, "roll_back")
    assert link_names(kb, "放雾港来信") == ["雾港来信"]


def test_remove_ids_hides_one_record_even_after_it_is_renamed(tmp_path):
    others = make_numbered_facts(40)
    Linker(kb := make_kb(tmp_path, CATALOG + others))
    import_facts(kb, [Fact("山海", "film", id="1")], "films")
    with pytest.raises(KbgateError, match=r"'1' is ambiguous.*--type or --source"):
        apply_edit(kb, "remove_ids", ["1"])
    with pytest.raises(KbgateError, match="Unknown ID '9'"):
        apply_edit(kb, "remove_ids", ["9"])
    assert apply_edit(kb, "remove_ids", ["1"], "song") == ["纸月亮"]
    assert [(entry.id, entry.status) for entry in kb.lookup("纸月亮")] == [("1", "removed"), ("2", "linked")]
    assert link_names(kb, "月亮歌纸月亮山海") == ["纸月亮", "山海"]
    import_facts(kb, [STUDIO._replace(name="新月"), COVER, LIVE, *others])
    assert link_names(kb, "新月") == []


def test_add_updates_and_remove_ids_deletes_manual_record(tmp_path):
    kb = make_kb(tmp_path)
    assert apply_edit(kb, "add", [STUDIO, COVER]) == 3
    assert apply_edit(kb, "add", [Fact("纸月", "song", id="1", popularity=5, related=["周远"])]) == 1
    updated = STUDIO._replace(aliases=("月亮歌", "纸月"), popularity=5, related=(*STUDIO.related, "周远"))
    assert (apply_edit(kb, "add", [COVER]), kb.version, list(kb.iter_facts())) == (0, 2, [updated, COVER])
    apply_edit(kb, "remove_ids", "1")
    assert (list(kb.iter_facts()), kb.sources()[0].names) == ([COVER], 1)
    kb.verify()


def test_scans_yield_relations_and_readings_of_linkable_names(tmp_path):
    kb = make_kb(tmp_path, CATALOG)
    apply_edit(kb, "remove_ids", ["2"])
    with kb.open_view() as view:
        assert list(iter_relations(view, ["纸月亮"])) == [(["纸月亮"] * 2, ["song"] * 2, ["林小满", "nora ward"])]
        assert sorted(row for batch in iter_relations(view) for row in zip(*batch, strict=True)) == [
            (key, "song", related_key) for key in ("月亮歌", "纸月亮") for related_key in ("nora ward", "林小满")
        ]
        assert [(key, *fields) for key, _, _, *fields in iter_spellings(view)] == [
            ("月亮歌", "月亮歌", None, False),
            ("纸月亮", "纸月亮", "zhi yue liang", False),
            ("雾港来信", "雾港来信 (Live)", None, True),
            ("雾港来信live", "雾港来信 (Live)", None, False),
        ]


@pytest.mark.parametrize("batch_size", [1, 4, 5_000])
def test_full_relation_scan_equals_scan_of_every_key(tmp_path, monkeypatch, batch_size):
    monkeypatch.setattr("kbgate.kb.bulk.BATCH_SIZE", batch_size)
    rng, names = random.Random(0), ["山", "山海", "雾港", "雾港 (Live)", "纸月亮", "星河"]
    facts = [
        Fact(rng.choice(names), "song", rng.sample(names, index % 2), str(index), None, rng.sample(names, index % 3))
        for index in range(120)
    ]
    kb = make_kb(tmp_path, facts)
    import_facts(kb, facts[5:])
    apply_edit(kb, "remove_ids", ["7", "8", "50"])
    apply_edit(kb, "block", ["星河"])
    with kb.open_view() as view:
        full_scan, keyed_scan = (
            sorted(row for batch in iter_relations(view, keys) for row in zip(*batch, strict=True))
            for keys in (None, [*names, "雾港live"])
        )
    assert (full_scan, {row[0] for row in full_scan}) == (keyed_scan, {"山海", "雾港", "雾港live", "纸月亮"})


def test_digest_is_stable(tmp_path):
    # Stored digests identify rolled-back content, so they are part of the format.
    assert (
        make_kb(tmp_path, CATALOG).sources()[0].digest
        == "2:3391f2d534f21bbb3163aada4092fb73a16f7155ead5f3637d576d7e7971bff5"
    )
