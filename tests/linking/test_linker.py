import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.limits import MAX_TEXT_LENGTH
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import Mention
from kbgate.text.normalization import NormalizationOptions, normalize_text
from tests.kb.helpers import apply_edit, import_facts, make_kb, make_numbered_facts, make_song_facts, set_redirects

SPAN_CASES = [
    (["纸月亮", "親子丼"], "帮我放纸月亮吧", [(3, 6)]),
    (["纸月亮", "親子丼"], "親子丼を注文して", [(0, 3)]),
    (["纸月亮", "Luna", "caf"], "看纸月亮2", [(1, 4)]),
    (["纸月亮", "Luna", "caf"], "放Luna的歌", [(1, 5)]),
    (["纸月亮", "Luna", "caf"], "lunar eclipse", []),
    (["纸月亮", "Luna", "caf"], "a café", []),
    (["纸月亮", "Luna", "caf"], "a cafe\u0301", []),
    (["café"], "a cafe\u0301!", [(2, 7)]),
    (["林小满", "纸月亮"], "放林小满纸月亮", [(1, 4), (4, 7)]),
    (["红烧肉盖饭", "烧肉"], "来份红烧肉", [(3, 5)]),
    (["山海", "海风来信"], "山海风来信", [(1, 5)]),
    (["海风来信", "山海"], "山海风来信", [(1, 5)]),
    (["paper moon", "ガラスの夜"], "İpek wants paper moon", [(11, 21)]),
    (["paper moon", "ガラスの夜"], "ｶﾞﾗｽの夜をかけて", [(0, 6)]),
    (["纸月亮"], "🎵𠮷放纸月亮", [(3, 6)]),
    (["𠮷野家"], "🎵去𠮷野家", [(2, 5)]),
    (["Paper Moon", "纸月亮"], "放ＰＡＰＥＲ　ＭＯＯＮ吧", [(1, 11)]),
    (["Paper Moon", "纸月亮"], "放紙月亮", [(1, 4)]),
    (["Room 404"], "播放Room 404", [(2, 10)]),
    (["安娜·林"], "播放安娜·林", [(2, 6)]),
    (["夜航(Live)"], "播放夜航(Live)", [(2, 10)]),
    (["纸月亮"], "\0\ud800纸\u200b月亮\u200b", [(2, 6)]),
    (["会社"], "㍿", []),
    (["月"], "月亮", []),
    (["纸月亮"], "", []),
]


def get_spans(mentions):
    return [(mention.start, mention.end) for mention in mentions]


@pytest.mark.parametrize(("names", "text", "expected"), SPAN_CASES)
def test_link_returns_expected_spans_for_stored_and_request_names(tmp_path, names, text, expected):
    for linker in Linker(make_kb(tmp_path, make_song_facts(*names))), Linker(None).with_names(make_song_facts(*names)):
        mentions = linker.link(text)
        assert get_spans(mentions) == expected
        assert [mention.text for mention in mentions] == [text[start:end] for start, end in expected]
        assert linker.link_many(["ﬁ…", text, "\u0301x"]) == [[], mentions, []]


def test_all_matches_keeps_overlapping_mentions(tmp_path):
    linker = Linker(make_kb(tmp_path, make_song_facts("山海", "海风来信")))
    assert get_spans(linker.link("山海风来信", all_matches=True)) == [(0, 2), (1, 5)]


def test_link_merges_types_of_one_name_into_one_mention(tmp_path):
    kb = make_kb(tmp_path, [Fact("纸月亮", "song"), Fact("纸月亮", "film"), Fact("纸月亮", "song")])
    [mention] = Linker(kb).link("纸月亮")
    assert (mention.types, mention.entities, mention.sources) == (("film", "song"), (), ("list",))


def test_alias_mention_lists_all_its_entities(tmp_path):
    facts = [Fact("林小满", "singer", ("小满",)), Fact("小满时节", "film", ("小满",))]
    for linker in Linker(make_kb(tmp_path, facts)), Linker(None).with_names(facts):
        [mention] = linker.link("搜小满")
        assert (mention.types, mention.entities) == (("film", "singer"), ("小满时节", "林小满"))


def test_empty_kb_returns_no_mentions_and_writes_no_files(tmp_path):
    assert Linker(make_kb(tmp_path)).link("放纸月亮") == []
    assert Linker(None).link_many([]) == []
    assert len(Linker(None).link_batch([]).rows) == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("exclusion", ["remove", "block", "redirect"])
def test_excluded_name_is_dropped_before_overlap_resolution(tmp_path, exclusion):
    kb = make_kb(tmp_path, [Fact("山海", "song"), Fact("海风来信", "idiom"), *make_numbered_facts(50)])
    assert get_spans(Linker(kb).link("山海风来信")) == [(1, 5)]
    if exclusion == "redirect":
        set_redirects(kb, song="music")
    else:
        apply_edit(kb, exclusion, ["海风来信"])
    assert get_spans(Linker(kb).link("山海风来信")) == [(0, 2)]


def test_mentions_are_independent_of_redirect_and_import_order(tmp_path):
    facts = [Fact("纸月亮", "song"), Fact("纸月亮", "idiom"), Fact("山海", "idiom")]
    first_kb, second_kb = make_kb(tmp_path / "a", facts), make_kb(tmp_path / "b")
    Linker(first_kb)
    for kb in first_kb, second_kb:
        set_redirects(kb, song="music")
    import_facts(second_kb, facts)
    [mention] = Linker(first_kb).link("山海纸月亮")
    assert Linker(second_kb).link("山海纸月亮") == [mention]
    assert (mention.types, mention.domains) == (("song",), ("music",))


def test_with_names_merges_with_stored_names_without_modifying_original(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("纸月亮"))
    set_redirects(kb, song="music", contact="phone")
    apply_edit(kb, "block", ["妈妈"])
    linker = Linker(kb)
    extended_linker = linker.with_names([Fact("紙月亮", "contact"), Fact("妈妈", "contact"), Fact("山海", "idiom")])
    [mention] = extended_linker.link("妈妈纸月亮山海")
    assert (mention.domains, mention.sources) == (("music", "phone"), ("list", "request"))
    assert linker.link("纸月亮")[0].domains == ("music",)
    apply_edit(kb, "unblock", ["妈妈"])
    assert get_spans(extended_linker.refreshed().link("妈妈纸月亮")) == [(0, 2), (2, 5)]


def test_scores_are_equal_for_imported_added_and_request_names(tmp_path):
    names = ["今天", "play", "thank you", "雾港", "雾港来信", "paper moon", "こと"]
    imported_linker = Linker(make_kb(tmp_path / "a", make_song_facts(*names)))
    kb = make_kb(tmp_path / "b", make_numbered_facts(100))
    Linker(kb)
    apply_edit(kb, "add", make_song_facts(*names))
    scores = [
        {name: linker.link(name)[0].score for name in names}
        for linker in (imported_linker, Linker(kb), Linker(None).with_names(make_song_facts(*names)))
    ]
    assert scores[0] == scores[1] == scores[2]
    score_by_name = scores[0]
    assert all(0 < score_by_name[name] < 0.3 for name in ("今天", "play", "thank you", "こと"))
    assert 0.5 < score_by_name["雾港"] < score_by_name["雾港来信"] <= 1
    assert score_by_name["paper moon"] > 0.7
    assert imported_linker.with_names([Fact("雾港", "film")]).link("雾港")[0].score < score_by_name["雾港"]


def test_link_batch_returns_original_and_normalized_offsets(tmp_path):
    batch = Linker(make_kb(tmp_path, make_song_facts("纸月亮"))).link_batch(["无", "…纸月亮", "紙月亮"])
    assert (batch.rows.tolist(), batch.starts.tolist(), batch.ends.tolist()) == ([1, 2], [1, 0], [4, 3])
    joined = batch.normalized.decode_joined()
    assert [joined[start:end] for start, end in zip(batch.normalized_starts, batch.normalized_ends, strict=True)] == [
        "纸月亮"
    ] * 2
    assert [batch.type_sets[index] for index in batch.type_set_ids] == [(("song",), ("song",))] * 2


class StubProvider:
    name = "service"

    def __init__(self, *mentions):
        self.mentions = list(mentions)

    def link_many(self, texts):
        return [self.mentions for _ in texts]


def test_provider_mentions_are_redirected_blocked_and_merged(tmp_path):
    kb = make_kb(tmp_path, make_song_facts("纸月亮"))
    set_redirects(kb, song="music", 电影="video")
    apply_edit(kb, "block", ["今天"])
    provider = StubProvider(
        Mention(4, 8, "月亮之城", ("城市",), ("place",)),
        Mention(1, 3, "今天", ("电影",), ()),
        Mention(3, 6, "纸月亮", ("电影",), ("cinema",), entities=("纸月亮（电影）",)),
        Mention(6, 8, "之城", ("词语",), ()),
    )
    merged, provider_only = Linker(kb, providers=[provider]).link("…今天纸月亮之城")
    assert (merged.text, merged.domains, merged.sources) == ("纸月亮", ("music", "video"), ("list", "service"))
    assert merged.entities == ("纸月亮（电影）",)
    assert (provider_only.text, provider_only.domains, provider_only.sources) == ("月亮之城", ("place",), ("service",))
    assert provider_only.score == Linker(None).with_names(make_song_facts("月亮之城")).link("月亮之城")[0].score


def test_link_rejects_out_of_range_provider_span():
    with pytest.raises(KbgateError, match=r"service returned the invalid span \[1, 9\)"):
        Linker(None, providers=[StubProvider(Mention(1, 9, "", ("song",), ()))]).link("纸月亮")


def test_link_rejects_text_over_length_limit():
    linker = Linker(None).with_names(make_song_facts("哈哈"))
    assert len(linker.link("哈" * MAX_TEXT_LENGTH)) == MAX_TEXT_LENGTH // 2
    with pytest.raises(KbgateError, match="limit is 100,000"):
        linker.link("哈" * (MAX_TEXT_LENGTH + 1))


def test_linker_is_thread_safe_on_first_use(tmp_path):
    facts = [Fact(f"曲{index}号", f"type{index}") for index in range(400)]
    linker, barrier = Linker(make_kb(tmp_path, facts)), threading.Barrier(8)

    def link_types(_):
        barrier.wait()
        return [linker.link(fact.name)[0].types[0] for fact in facts]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(link_types, range(8))) == [[fact.type for fact in facts]] * 8


def scan_brute_force(names, text):
    """Return the expected spans of ``text`` by testing every span, longest first and then leftmost."""
    keys = {key for name in names if len(key := normalize_text(name).strip()) >= NormalizationOptions().min_length}
    normalized_characters = [normalize_text(character) for character in text]

    def is_inside_word(position):
        left, right = "".join(normalized_characters[:position])[-1:], "".join(normalized_characters[position:])[:1]
        return all(side.isascii() and side.isalnum() for side in (left, right))

    candidates = [
        (-len(key), start, end)
        for start in range(len(text))
        for end in range(start + 1, len(text) + 1)
        if (key := "".join(normalized_characters[start:end])) in keys
        and normalized_characters[start]
        and normalized_characters[end - 1]
        if not is_inside_word(start) and not is_inside_word(end)
    ]
    selected = []
    for _, start, end in sorted(candidates):
        if all(end <= other_start or other_end <= start for other_start, other_end in selected):
            selected.append((start, end))
    return sorted(selected)


CHARACTERS = st.sampled_from("山山山海海海纸紙aA1 ß𠮷\u200b")


@given(st.lists(st.text(CHARACTERS, min_size=1, max_size=4), max_size=30), st.lists(st.text(CHARACTERS, max_size=14)))
@example(["山山", "山海", "海山山"], ["山山山山山海山山海山"])
def test_link_matches_brute_force_scan(names, texts):
    linker = Linker(None).with_names(make_song_facts(*names))
    expected = [scan_brute_force(names, text) for text in texts]
    assert [get_spans(linker.link(text)) for text in texts] == expected
    assert list(map(get_spans, linker.link_many(texts * 30))) == expected * 30
