import pytest

from kbgate.kb.facts import Fact
from kbgate.kb.record_reader import RecordQuery
from kbgate.linking.linker import Linker
from tests.kb.helpers import apply_edit, import_facts, make_kb, make_numbered_facts, set_redirects

FACTS = [
    Fact("林小满", "singer"),
    Fact("林小满", "actor"),
    Fact("纸月亮", "song", id="1", related=("林小满",)),
    Fact("纸月亮", "film"),
    Fact("Harbor 2 (Live)", "song", related=("林小满",)),
    *(Fact(name, "film") for name in ("的纸月亮", "小满唱纸月", "纸月亮之城")),
]


def make_redirected_kb(directory, facts):
    kb = make_kb(directory, [*facts, *make_numbered_facts(200)])
    set_redirects(kb, song="music", singer="music", film="video", actor="video")
    return kb


def get_related_types(linker, *texts):
    batch = linker.link_batch(texts)
    mentions = [mention for row in linker.build_mentions(batch) for mention in row]
    types = [batch.type_sets[index].types for index in batch.related_type_set_ids]
    return [(mention.text, *related) for mention, related in zip(mentions, types, strict=True)]


@pytest.fixture(scope="module", params=["compiled", "cached", "edited", "request"])
def linker(request, tmp_path_factory):
    kb = make_redirected_kb(tmp_path_factory.mktemp("kb"), FACTS if request.param in ("compiled", "cached") else [])
    first_linker = Linker(kb)
    if request.param == "edited":
        apply_edit(kb, "add", FACTS)
    if request.param == "request":
        return first_linker.with_names(FACTS)
    return first_linker if request.param == "compiled" else Linker(kb)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["纸月亮，林小满唱"], [("纸月亮", "song"), ("林小满", "singer")]),
        (["林 小满 harbor two"], [("林 小满", "singer"), ("harbor two", "song")]),
        (["林小满", "纸月亮"], [("林小满",), ("纸月亮",)]),
        (["林小满的纸月亮"], [("林小满", "singer"), ("纸月亮", "song")]),
        (["林小满唱纸月亮"], [("林小满", "singer"), ("纸月亮", "song")]),
        (["林小满演纸月亮之城"], [("林小满",), ("纸月亮之城",)]),
        (["看的纸月亮"], [("的纸月亮",)]),
    ],
)
def test_relations_support_types_and_decide_overlaps(linker, texts, expected):
    assert get_related_types(linker, *texts) == expected


def test_find_records_returns_related_record_first(linker):
    [result] = linker.find_records([RecordQuery("纸月亮", related_keys=["林小满"])])
    assert [(record.type, record.id) for record in result.records] == [("song", "1"), ("film", None)]


def test_find_records_merges_request_facts_except_blocked_and_unredirected(tmp_path):
    kb = make_redirected_kb(tmp_path, [Fact("纸月亮", "song")])
    apply_edit(kb, "block", ["山海"])
    linker = Linker(kb).with_names([Fact("纸月亮", "film"), Fact("纸月亮", "idiom"), Fact("山海", "song")])
    merged, blocked = linker.find_records([RecordQuery("纸月亮"), RecordQuery("山海")])
    assert {(record.type, record.source) for record in merged.records} == {("song", "list"), ("film", "request")}
    assert blocked.total_count == 0


def test_removed_relation_no_longer_applies_before_recompilation(tmp_path):
    kb = make_redirected_kb(tmp_path, FACTS)
    linker = Linker(kb)
    import_facts(kb, [*(fact._replace(related=()) for fact in FACTS), *make_numbered_facts(200)])
    assert get_related_types(linker.refreshed(), "林小满，纸月亮") == [("林小满",), ("纸月亮",)]
    assert get_related_types(linker, "林小满，纸月亮") == [("林小满", "singer"), ("纸月亮", "song")]
