"""The resolver's ranking, on a model-written catalogue."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate import Fact, KbgateError, KnowledgeBase, Linker
from kbgate.kb.facts import Redirect
from kbgate.linking.resolver import Resolver, validate_attributes
from kbgate.linking.resolver_ranking import Span

CATALOGUE = [
    Fact("纸月亮", "song", id="s1", popularity=900, related=("林小满",), attributes={"region": "CN"}),
    Fact("纸月亮", "song", id="s2", popularity=40, related=("周远航",), attributes={"region": "JP"}),
    Fact("纸月亮 (Live)", "song", id="s3", popularity=5000, related=("苏晚晴",), attributes={"region": "CN"}),
    Fact("纸月亮", "film", id="f1", popularity=9000),
    Fact("雾港来信", "song", id="s4", popularity=10, related=("林小满",), attributes={"region": "CN"}),
    Fact("雾港来讯", "song", id="s5", popularity=10, related=("何以安",)),
    Fact("林小满", "song", id="s6", popularity=8000),
    Fact("林小满", "singer", ("小满",), id="a1", popularity=10),
    Fact("王小满", "singer", ("小满",), id="a2", popularity=500),
    *(Fact(name, "singer") for name in ("周远航", "苏晚晴", "何以安")),
    Fact("摇滚", "genre"),
    *(Fact("长夜序曲", "song", id=f"p{index}", popularity=index, related=(f"乐团{index}",)) for index in range(300)),
]
REDIRECTS = {"song": "music", "singer": "music", "genre": "music", "film": "video"}


@pytest.fixture(scope="module")
def linker(tmp_path_factory):
    kb = KnowledgeBase.open(tmp_path_factory.mktemp("resolver") / "kb.sqlite", create=True)
    with kb.change("build") as change:
        change.replace_redirects("test", [Redirect(*rule) for rule in REDIRECTS.items()])
        change.add(CATALOGUE)
    return Linker(kb)


def parse_spans(specification):
    return [Span(text, tuple(types.split("|"))) for text, types in (part.split(":") for part in specification.split())]


def resolve(linker, specification, attributes=None):
    """Resolve one row, written as ``text:type|type text:type``."""
    return Resolver(linker, attributes).resolve_rows([parse_spans(specification)], search_near=True)[0]


@pytest.mark.parametrize(
    ("specification", "expected"),
    [
        ("纸月亮:song", [("s1", "exact")]),
        ("纸月亮:film", [("f1", "exact")]),
        ("纸月亮:singer", [None]),
        ("从未收录:song", [None]),
        ("周远航:singer 纸月亮:song", [(None, "exact"), ("s2", "exact")]),
        ("苏晚晴:singer 纸月亮:song", [(None, "exact"), ("s3", "variant")]),
        ("小满:singer", [("a2", "exact")]),
        ("小满:singer 纸月亮:song", [("a1", "exact"), ("s1", "exact")]),
        ("林小满:singer|song 雾港来信:singer|song", [("a1", "exact"), ("s4", "exact")]),
        ("长夜序曲:song", [("p299", "exact")]),
        ("乐团7:singer 长夜序曲:song", [None, ("p7", "exact")]),
        ("长夜续曲:song", [("p299", "phonetic")]),
        ("雾港莱信:song", [("s4", "phonetic")]),
        ("周远杭:singer 纸月亮:song", [(None, "phonetic"), ("s2", "exact")]),
        ("何以安:singer 雾港来信:song", [(None, "exact"), ("s5", "phonetic")]),
    ],
)
def test_best_record_follows_type_relations_match_and_popularity(linker, specification, expected):
    results = resolve(linker, specification)
    assert [(ranked[0].record.id, ranked[0].match) if ranked else None for ranked in results] == expected


def test_other_singers_record_has_low_probability(linker):
    alone, with_singer, with_genre, with_other_singer = (
        resolve(linker, f"{prefix} 雾港来信:song")[-1][0]
        for prefix in ("", "林小满:singer", "摇滚:genre", "周远航:singer")
    )
    assert {result.record.id for result in (alone, with_singer, with_genre, with_other_singer)} == {"s4"}
    assert (
        with_other_singer.probability
        < 0.4
        < 0.9
        < alone.probability
        == with_genre.probability
        < with_singer.probability
    )


def test_related_record_is_likely_however_many_share_its_name(linker):
    assert resolve(linker, "长夜序曲:song")[0][0].probability < 0.01
    assert resolve(linker, "乐团7:singer 长夜序曲:song")[1][0].probability > 0.95


def test_attribute_restriction_skips_only_contradicting_records(linker):
    singer, song = resolve(linker, "林小满:singer 纸月亮:song", {"region": "JP"})
    assert ([item.record.id for item in singer], [item.record.id for item in song]) == (["a1"], ["s2"])
    assert resolve(linker, "雾港来信:song", {"region": "JP"}) == [[]]  # and not the similar title, which has no region


def test_record_with_id_replaces_equal_name_without_one(linker):
    extended = linker.with_names([Fact("雾港来信", "song", popularity=1), Fact("周远航", "singer", id="a3")])
    assert [[item.record.id for item in resolve(extended, span)[0]] for span in ("雾港来信:song", "周远航:singer")] == [
        ["s4"],
        ["a3"],
    ]


def test_relation_to_near_miss_of_alias_is_independent_of_batch():
    linker = Linker(None).with_names(
        [
            Fact("雾港来信", "album", id="b1", related=("林小满",)),
            Fact("远方来客", "album", ("雾港来讯",), id="b2"),
            Fact("纸月亮", "song", id="s1", related=("远方来客",)),
            Fact("林小满", "song"),
        ]
    )
    row = parse_spans("雾港来信:album 纸月亮:song")
    for rows in ([row], [row, parse_spans("远方来客:album")]):
        assert Resolver(linker).resolve_rows(rows, search_near=True)[0][0][0].record.id == "b2"


SPANS = st.sampled_from(
    parse_spans("纸月亮:song 纸月亮:film|song 小满:singer 苏晚晴:singer 长夜序曲:song 雾港莱信:song 无:song")
)


@given(st.lists(st.lists(SPANS, max_size=4), max_size=4))
def test_probabilities_are_ordered_bounded_and_independent_of_batch(linker, rows):
    results = Resolver(linker).resolve_rows(rows, search_near=True)
    assert results == [Resolver(linker).resolve_rows([row], search_near=True)[0] for row in rows]
    for ranked in (ranked for row in results for ranked in row):
        probabilities = [item.probability for item in ranked]
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) <= 1
        assert len(ranked) <= 100


@pytest.mark.parametrize("attributes", [{"year": 2003}, "region=CN"])
def test_invalid_attributes_are_rejected(attributes):
    with pytest.raises(KbgateError, match="attributes must"):
        validate_attributes(attributes)
