import bz2
import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact

TRIPLES = """\
"纸月亮\tBaiduTAG\t歌曲
林小满（歌手（内地））\t中文名\t林小满
林小满（歌手（内地））\t别名\t<a>小满</a>、满满
林小满（歌手（内地））\tBaiduTAG\t歌手
林小满（歌手（内地））\tBaiduTAG\t人物
malformed line
雾港\tBaiduCARD\t一座城
"""


def make_claim(item, rank="normal"):
    return {"rank": rank, "mainsnak": {"snaktype": "value", "datavalue": {"value": {"numeric-id": item}}}}


SINGER_ENTITY = {
    "type": "item",
    "labels": {"zh": {"value": "林小滿"}, "zh-hans": {"value": "林小满"}, "en": {"value": "Lin"}},
    "aliases": {"mul": [{"value": "LXM"}]},
    "claims": {
        "P31": [make_claim(5), make_claim(7366, "deprecated"), {"mainsnak": {"snaktype": "novalue"}}],
        "P106": [make_claim(7)],
    },
}
UNLABELED_ENTITY = {"type": "item", "labels": [], "aliases": [], "claims": {"P106": [make_claim(7)]}}
WIKIDATA_DUMP = f"[\n{json.dumps(SINGER_ENTITY)},\n{json.dumps(UNLABELED_ENTITY)}\n]\n"


def test_cndbpedia_yields_tags_and_aliases_and_counts_malformed_lines(read_file, caplog):
    assert read_file("cndbpedia", TRIPLES) == [
        ('"纸月亮', "歌曲"),
        ("林小满", "歌手", ("小满", "满满")),
        ("林小满", "人物", ("小满", "满满")),
    ]
    assert "malformed lines skipped: 1" in caplog.text


def test_cndbpedia_joins_mentions_and_filters_types(read_file, tmp_path):
    (tmp_path / "m2e.txt").write_text("阿满\t林小满（歌手（内地））\n别人\t林小满（演员）\n", "utf-8")
    facts = read_file("cndbpedia", gzip.compress(TRIPLES.encode()), mentions="m2e.txt", types=["歌手"])
    assert facts == [("林小满", "歌手", ("小满", "满满", "阿满"))]


def test_triple_dump_keeps_entity_key_as_id_and_related_names(read_facts, tmp_path):
    triples = "山海（歌曲）\t歌曲原唱\t<a>林小满</a>、露娜\n山海（歌曲）\tBaiduTAG\t歌曲\n"
    (tmp_path / "triples.txt").write_text(triples, "utf-8")
    assert read_facts("cndbpedia", path="triples.txt") == [
        Fact("山海", "歌曲", id="山海（歌曲）", related=["林小满", "露娜"])
    ]


def test_wikidata_dump_resolves_related_item_that_comes_later(read_facts, tmp_path, caplog):
    song = {
        "type": "item",
        "id": "Q1",
        "labels": {"zh-hant": {"value": "紙月亮 (歌曲)"}},
        "sitelinks": {"zhwiki": {}, "enwiki": {}},
        "claims": {"P31": [make_claim(7366)], "P175": [make_claim(2), make_claim(99)]},
    }
    entities = [song, SINGER_ENTITY | {"id": "Q2"}, song | {"id": "Q3", "labels": []}]
    (tmp_path / "dump.json").write_text("\n".join(map(json.dumps, entities)))
    assert read_facts("wikidata-dump", path="dump.json", types={"Q7366": "song"}) == [
        Fact("紙月亮 (歌曲)", "song", ["紙月亮"], "Q1", 2, ["林小满"])
    ]
    assert "no label in zh: 1" in caplog.text


def test_ownthink_tolerates_unclosed_quote(read_file):
    text = '实体,属性,值\n雾港,描述,"一座城\n雾港,标签,地点\n"你好,月亮[2020年歌曲]",标签,歌曲\n山海,描述,a,b\n'
    assert read_file("ownthink", text) == [("雾港", "地点"), ("你好,月亮", "歌曲")]


def test_isa_filters_by_min_count(read_file):
    text = "小满（节气）\t节气\t90\n小满\t歌手\t1\n山海\t小说\n"
    assert read_file("isa", text, min_count=2) == [("小满", "节气"), ("山海", "小说")]


@pytest.mark.parametrize("content", ["a,b,c\nd,e,f\n山海\t小说\n", "山海\t小说\n".encode("gbk")])
def test_dump_with_wrong_kind_or_encoding_is_rejected(read_file, content):
    with pytest.raises(KbgateError, match="kind and encoding"):
        read_file("isa", content)


def test_wikidata_dump_prefers_simplified_labels_and_skips_deprecated_claims(read_file):
    facts = read_file("wikidata-dump", bz2.compress(WIKIDATA_DUMP.encode()), types={"Q7": "singer", "Q7366": "song"})
    assert facts == [("林小满", "singer", ("林小滿", "LXM"))]


@pytest.mark.parametrize(
    "content", [WIKIDATA_DUMP[:-20], gzip.compress(WIKIDATA_DUMP.encode())[:-20]], ids=["plain", "gzip"]
)
def test_wikidata_dump_truncated_inside_entity_is_rejected(read_file, content):
    with pytest.raises(KbgateError, match="truncated"):
        read_file("wikidata-dump", content)


def assert_valid_facts_or_clear_error(read_file, kind, content):
    try:
        assert all(isinstance(fact[0], str) and fact[1] for fact in read_file(kind, content))
    except KbgateError as error:
        assert "list.txt" in str(error)


FUZZ_SETTINGS = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
TOKENS = ["\t", ",", '"', "\n", "\r", "\0", "（", "）", "[", "]", "<", "山", "9", "²", "BaiduTAG", "标签", "别名", " "]
NOISE = st.lists(st.sampled_from(TOKENS).map(str.encode) | st.binary(max_size=2), max_size=30).map(b"".join)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=2),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(["zh", "value", "P31"]), children)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("kind", "valid_content"),
    [
        ("cndbpedia", TRIPLES),
        ("ownthink", "山海,标签,小说\n" * 3),
        ("isa", "山海\t小说\t3\n" * 3),
        ("wikidata-dump", WIKIDATA_DUMP),
    ],
    ids=["cndbpedia", "ownthink", "isa", "wikidata"],
)
@FUZZ_SETTINGS
@given(noise=NOISE, offset=st.integers(0, 400))
def test_corrupt_dump_yields_facts_or_error_with_file_name(read_file, kind, valid_content, noise, offset):
    data = valid_content.encode()
    assert_valid_facts_or_clear_error(read_file, kind, data[:offset] + noise + data[offset:])


@FUZZ_SETTINGS
@given(st.dictionaries(st.sampled_from(list(SINGER_ENTITY)), JSON_VALUES))
def test_malformed_wikidata_entity_yields_facts_or_error_with_file_name(read_file, overrides):
    assert_valid_facts_or_clear_error(read_file, "wikidata-dump", json.dumps(SINGER_ENTITY | overrides))
