"""Tests of the packs and the file source kinds on unmodified public lists."""

import csv

import pytest

from kbgate.errors import KbgateError
from kbgate.kb.store import KnowledgeBase
from kbgate.kb_sources.manifest import load_manifest

PACK_SAMPLES = {
    "zh": {
        "zh-foods": "土豆",
        "zh-place-words": "中国",
        "zh-provinces": "内蒙古",
        "zh-cities": "石家庄",
        "zh-counties": "海淀区",
        "zh-townships": "景山街道",
        "zh-world-places": "大阪",
        "zh-railway-stations": "北京南",
        "zh-stocks": "宁波联合",
        "zh-languages": "阿拉伯文",
        "zh-spoken-languages": "英语",
        "zh-book-of-songs": "关关雎鸠",
        "zh-ci": "水调歌头",
        "zh-poems": "李白",
    },
    "en": {
        "en-cities": "Andorra la Vella",
        "en-films": "Inception",
        "en-classic-rock": ".38 Special",
        "en-tv-shows": "20/20",
    },
    "ja": {"ja-municipalities": "札幌"},
}


@pytest.fixture(scope="module")
def catalog(shared):
    with (shared / "sources/catalogue.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


@pytest.fixture
def find_list(shared):
    return lambda name: str(next((shared / "sources").rglob(name)))


def test_packs_pin_exactly_the_openly_licensed_lists(catalog):
    sources = [source for name in PACK_SAMPLES for source in load_manifest(name).sources]
    pinned = {(source.github, path, sha256) for source in sources for path, sha256 in source.files.items()}
    open_rows = [row for row in catalog if row["open"] == "yes"]
    assert pinned == {(f"{row['repository']}/{row['commit']}", row["path"], row["sha256"]) for row in open_rows}


@pytest.mark.parametrize("pack", PACK_SAMPLES)
def test_pack_builds_from_mirror(pack, shared, site, kbgate, tmp_path):
    site.directory = shared / "sources"
    kbgate("kb", "build", pack, "--kb", "kb.sqlite", "--no-index", env={"KBGATE_MIRROR": site.url})
    kb = KnowledgeBase.open(tmp_path / "kb.sqlite")
    assert {source.name for source in kb.sources()} == {source.name for source in load_manifest(pack).sources}
    assert {type_ for source in kb.sources() for type_ in source.counts} == {rule.type for rule in kb.get_redirects()}
    for source, name in PACK_SAMPLES[pack].items():
        assert (source, "linked") in {(entry.source, entry.status) for entry in kb.lookup(name)}
    assert kb.lookup("省直辖县级行政区划") == []
    assert "亚洲:" not in {entry.name for entry in kb.lookup("亚洲:")}  # a heading, whose key is that of 亚洲


@pytest.mark.parametrize(
    ("file", "kind", "keys", "fact_count", "first_name"),
    [
        ("China-City-List-latest.csv", "table", {"name_column": "Location_Name_ZH"}, 3578, "北京"),
        ("POI-Scenic-List-latest.csv", "table", {"name_column": "景区名称"}, 2601, "青铜峡旅游区"),
        ("company.json", "json", {"aliases_column": "fullname"}, 4654, "邵阳液压"),
        ("artists-id-list.csv", "table", {"name_column": 2}, 6737, "阿杜"),
        ("music163_songs.csv", "table", {"name_column": 2}, 88329, "天份"),
        ("app_list.txt", "table", {"name_column": 2, "type_column": 1, "type": None}, 27877, "卧龙吟"),
        ("luna_pinyin.movie.dict.yaml", "rime", {}, 9751, "老婆我愛你"),
        ("3电视剧名大全.scel", "scel", {}, 14288, "阿爸的愿望"),
        ("4歌手人名大全*.scel", "scel", {}, 3812, "阿宝"),
        ("108中文流行歌名.scel", "scel", {}, 607, "阿里山的姑娘"),
    ],
)
def test_other_public_lists_load(read_source, find_list, file, kind, keys, fact_count, first_name):
    facts = read_source(kind, path=find_list(file), **{"type": "x", **keys})
    assert (len(facts), facts[0][0]) == (fact_count, first_name)


def test_comma_in_unquoted_last_column_stays_in_name(read_source, find_list):
    facts = read_source("table", path=find_list("artists-id-list.csv"), name_column=2, type="singer")
    assert ("Deo volente, illumine!", "singer") in facts


def test_wikidata_dump_excerpt_loads(read_source, find_list, caplog):
    assert ("丹麦", "Q6256") in {fact[:2] for fact in read_source("wikidata-dump", path=find_list("entities"))}
    assert "no closing bracket" in caplog.text


def test_truncated_scel_error_reports_word_counts(read_source, find_list):
    with pytest.raises(KbgateError, match="truncated: it ends after 65,932 of the 131,026 words"):
        read_source("scel", path=find_list("9流行网络小说词库.scel"), type="novel")


def test_recorded_samples_load(read_source, shared):
    recordings = shared / "services/recorded"
    assert ("!K7", "专辑") in read_source("cndbpedia", path=str(recordings / "cndbpedia/baike_triples_sample.txt"))
    words = [name for name, _ in read_source("jieba", path=str(recordings / "jieba/userdict.txt"))]
    assert (words[0], words[-1], len(words)) == ("云计算", "Edu Trust认证", 10)
