"""Which sources store IDs, popularity and relations, and the compatibility of stored fingerprints."""

import hashlib

import pytest

from kbgate.kb.facts import Fact
from kbgate.kb.store import KnowledgeBase
from kbgate.kb_sources.manifest import load_manifest
from kbgate.pipelines.building import BuildOptions, build, refresh

SONGS_CSV = "name,id,artist,year\n山海,s1,林小满,2020\n"
TABLE_SOURCE = '[[source]]\nname = "songs"\nkind = "table"\npath = "songs.csv"\ntype = "song"\n'
ISA_SOURCE = '[[source]]\nname = "songs"\nkind = "isa"\npath = "songs.tsv"\n'


@pytest.fixture
def write_manifest(tmp_path):
    (tmp_path / "songs.csv").write_text(SONGS_CSV, "utf-8")
    (tmp_path / "songs.tsv").write_text("山海（歌曲）\tsong\n", "utf-8")

    def write_text(text):
        (tmp_path / "kb.toml").write_text(text, "utf-8")
        return tmp_path / "kb.toml"

    return write_text


def store_as_released(manifest_path, kb_path, fields_json):
    """Store the source as version 0.1.0 did: names only, and a digest of ``fields_json``."""
    manifest = load_manifest(manifest_path)
    data_path = manifest_path.parent / manifest.sources[0].path[0]
    state = {
        "manifest": manifest.identity,
        "definition": hashlib.sha256(f"{manifest.identity!a}{fields_json}".encode()).hexdigest(),
        "checksums": {str(data_path): {"sha256": hashlib.sha256(data_path.read_bytes()).hexdigest()}},
    }
    kb = KnowledgeBase.open(kb_path, create=True)
    with kb.change("build") as change:
        change.replace_source("songs", [Fact("旧歌", "song")], origin="test", state=state)
        entry = {"text": manifest.text, "mirror": None, "contact": None, "pending": []}
        change.set_setting("manifests", {manifest.identity: entry})
    return kb


def test_table_keys_select_record_columns(read_facts, tmp_path):
    (tmp_path / "songs.csv").write_text("name,sku,heat,by,on,year,kana\n山海,s1,9,林小满,雾港,2020,さんかい\n", "utf-8")
    keys = {"id_column": "sku", "popularity_column": 3, "related_columns": ["by", "on"], "attribute_columns": "year"}
    assert read_facts("table", path="songs.csv", type="song", reading_column="kana", shorten="海$", **keys) == [
        Fact("山海", "song", ["山"], "s1", 9, ["林小满", "雾港"], {"year": "2020"}, "さんかい")
    ]


def test_parts_of_split_value_do_not_share_id(read_facts, tmp_path):
    (tmp_path / "songs.csv").write_text("name,id\n山海/雾港,s1\n纸月亮,s2\n", "utf-8")
    assert [fact.id for fact in read_facts("table", path="songs.csv", type="song", split="/")] == [None, None, "s2"]


def test_new_source_stores_detected_columns(write_manifest, tmp_path):
    build(write_manifest(TABLE_SOURCE), tmp_path / "kb.sqlite")
    [fact] = KnowledgeBase.open(tmp_path / "kb.sqlite").iter_facts()
    assert fact == Fact("山海", "song", id="s1", related=["林小满"])


@pytest.mark.parametrize(
    ("source", "fields_json", "expected_id"),
    [
        (TABLE_SOURCE, '{"name":"songs","kind":"table","path":["songs.csv"],"type":"song"}', "s1"),
        (ISA_SOURCE, '{"name":"songs","kind":"isa","path":["songs.tsv"]}', "山海（歌曲）"),
    ],
    ids=["table", "isa"],
)
def test_released_source_keeps_fingerprint_and_gains_ids_only_by_option(
    write_manifest, tmp_path, source, fields_json, expected_id
):
    kb = store_as_released(write_manifest(source), tmp_path / "kb.sqlite", fields_json)

    def refresh_facts(**options):
        refresh(kb, BuildOptions(**options)).raise_for_failures()
        return [(fact.name, fact.id) for fact in kb.iter_facts()]

    assert refresh_facts() == [("旧歌", None)]  # the stored checksum is valid, so the file is not read
    assert refresh_facts(force=True) == [("山海", None)]
    assert refresh_facts(record_fields=True) == [("山海", expected_id)]
    assert refresh_facts(force=True) == [("山海", expected_id)]


def test_named_column_is_stored_without_enabling_detection(write_manifest, tmp_path):
    kb = store_as_released(write_manifest(TABLE_SOURCE), tmp_path / "kb.sqlite", "{}")
    build(write_manifest(TABLE_SOURCE + 'id_column = "id"'), kb)
    assert list(kb.iter_facts()) == [Fact("山海", "song", id="s1")]


def test_max_turnover_accepts_replaced_names_but_not_truncation(write_manifest, tmp_path):
    def build_chart(keys, ranks):
        (tmp_path / "songs.csv").write_text("name\n" + "".join(f"第{rank}首歌\n" for rank in ranks), "utf-8")
        manifest_path = write_manifest(f"{TABLE_SOURCE}{keys}\n" + ISA_SOURCE.replace('"songs"', '"other"'))
        return build(manifest_path, tmp_path / "kb.sqlite").sources[0].status

    assert build_chart("", range(100)) == "changed"
    assert build_chart("", range(100, 200)) == "failed"
    assert build_chart("max_turnover = 1", range(100, 200)) == "changed"
    assert build_chart("max_turnover = 1", range(200, 210)) == "failed"
    assert build_chart("", range(300, 400)) == "failed"
