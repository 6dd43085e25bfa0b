import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import OSA

from kbgate.kb.facts import Fact
from kbgate.linking.fuzzy.forms import FormIndex
from kbgate.linking.fuzzy.signatures import RollingHash
from kbgate.linking.linker import Linker
from kbgate.linking.mentions import filter_mentions
from kbgate.text.code_points import encode_code_points
from tests.kb.helpers import make_kb, make_song_facts

FACTS = [
    *make_song_facts("雾港来信", "纸月亮 (Live)", "远航2", "旧城的第一场雪", "山海", "港来", "KTV女王"),
    *make_song_facts("Copper Moon", "Nightfall", "Nora's Lantern", "Phoenix", "Clay", "Rocky 2", "Route 66 Blues"),
    *make_song_facts("夜の図書館", "ひまわり", "パス", "ヴァイオリンの森"),
    Fact("林小满", "singer", ("满满老师",)),
    Fact("长乐坊", "place"),
    Fact("重庆", "place"),
    Fact("東京", "station"),
    Fact("月見里", "station", reading="やまなし"),
]
MATCH_CASES = [
    ("播放雾港来心", "雾港来心", "雾港来信", "phonetic"),
    ("播放 物港 莱信", "物港 莱信", "雾港来信", "phonetic"),
    ("播放霧港來心", "霧港來心", "雾港来信", "phonetic"),
    ("我想听宁小满的歌", "宁小满", "林小满", "phonetic"),
    ("我想听蛮满老师的歌", "蛮满老师", "林小满", "phonetic"),
    ("我想听止月亮", "止月亮", "纸月亮 (Live)", "phonetic"),
    ("去常乐坊", "常乐坊", "长乐坊", "phonetic"),
    ("放旧城第一场雪", "旧城第一场雪", "旧城的第一场雪", "phonetic"),
    ("放雾港的来信", "雾港的来信", "雾港来信", "phonetic"),
    ("播放源航2", "源航2", "远航2", "phonetic"),
    ("播放ktv旅王", "ktv旅王", "KTV女王", "phonetic"),
    ("play koper moon now", "koper moon", "Copper Moon", "phonetic"),
    ("play coppermoon", "coppermoon", "Copper Moon", "phonetic"),
    ("play night fall", "night fall", "Nightfall", "phonetic"),
    ("play fenix", "fenix", "Phoenix", "phonetic"),
    ("İ play Nora’s Lamtern!", "Nora’s Lamtern", "Nora's Lantern", "typo"),
    ("play rockey two", "rockey two", "Rocky 2", "phonetic"),
    ("播放copper mono吧", "copper mono", "Copper Moon", "phonetic"),
    ("よるのとしょかんをかけて", "よるのとしょかん", "夜の図書館", "phonetic"),
    ("🎵夜のトショカンをかけて", "夜のトショカン", "夜の図書館", "phonetic"),
    ("よるのどしょかんをかけて", "よるのどしょかん", "夜の図書館", "phonetic"),
    ("よるのとしょらんをかけて", "よるのとしょらん", "夜の図書館", "typo"),
    ("向日葵をかけて", "向日葵", "ひまわり", "phonetic"),
    ("は\u3099いおりんのもりをかけて", "は\u3099いおりんのもり", "ヴァイオリンの森", "phonetic"),
    ("ﾋﾏﾜﾘをかけて", "ﾋﾏﾜﾘ", "ひまわり", "phonetic"),
    ("バイオリンの森をかけて", "バイオリンの森", "ヴァイオリンの森", "phonetic"),
    ("トーキョーまで行きたい", "トーキョー", "東京", "phonetic"),
    ("やまなしまで行きたい", "やまなし", "月見里", "phonetic"),
]


@pytest.fixture(scope="module")
def linker(tmp_path_factory):
    return Linker(make_kb(tmp_path_factory.mktemp("fuzzy"), FACTS))


def link_names(names, text):
    return Linker(None).with_names(make_song_facts(*names)).link(text, fuzzy=True)


def find_keys(linker, span, types=None):
    return [near_key.key for near_key in linker.find_near_keys([span], [types])[0]]


@pytest.mark.parametrize(("text", "span", "name", "match"), MATCH_CASES)
def test_fuzzy_link_finds_stored_and_request_names(linker, text, span, name, match):
    [mention] = linker.link(text, fuzzy=True)
    assert (mention.text, mention.entities, mention.match) == (span, (name,), match)
    assert text[mention.start : mention.end] == span
    assert 0 < mention.score < 1
    [request_mention] = Linker(None).with_names(FACTS).link(text, fuzzy=True)
    assert (request_mention.text, request_mention.entities, request_mention.sources) == (span, (name,), ("request",))
    assert all(mention.match == "exact" for mention in linker.link(text))


@pytest.mark.parametrize(
    "text",
    [
        "今天天气怎么样",
        "播放远航3",
        "播放旧城的第七场雪",
        "我去爬山。海边也行",
        "宁小，满意吗",
        "play some music",
        "play rocky ten",
        "play route 67 blues",
        "copper. mono",
        "バスに乗る",
        "",
        "\0\ud800！",
    ],
)
def test_fuzzy_link_rejects_near_misses(linker, text):
    assert linker.link(text, fuzzy=True) == []


def test_fuzzy_link_does_not_join_a_common_word():
    assert link_names(["now here"], "nowhere to go") == []


@pytest.mark.parametrize(
    "text", ["播放雾港来信吧", "林小满的纸月亮", "play a copper moon", "ひまわりをかけて", "远航二"]
)
def test_fuzzy_link_keeps_exact_and_variant_mentions(linker, text):
    assert linker.link(text, fuzzy=True) == linker.link(text) != []


def test_fuzzy_link_is_independent_of_the_batch(linker):
    texts = [text for text, *_ in MATCH_CASES] + ["", "山海", "雾港", "来心"]
    assert linker.link_many(texts * 20, fuzzy=True) == [linker.link(text, fuzzy=True) for text in texts] * 20


def test_fuzzy_mention_displaces_a_shorter_exact_match(linker):
    batch, selected = linker.link_with_overlaps(["雾港来心"], fuzzy=True)
    assert [mention.text for mention in linker.build_mentions(batch)[0]] == ["雾港来心", "港来"]
    assert linker.build_mentions(filter_mentions(batch, selected))[0] == linker.link("雾港来心", fuzzy=True)
    assert linker.link("雾港来心", all_matches=True, fuzzy=True) == linker.build_mentions(batch)[0]


def test_displacing_a_match_frees_the_matches_that_it_overlapped():
    assert [mention.text for mention in link_names(["雾港来信", "心的山", "山海"], "雾港来心的山海")] == [
        "雾港来心",
        "山海",
    ]


@pytest.mark.parametrize(
    "texts",
    [
        ("雾港来信", "雾港来心", "雾港来星", "雾港来马"),
        ("copper moon", "coppermoon", "kopper moon", "copper moot"),
        ("夜の図書館", "よるのとしょかん", "よるのどしょかん", "よるのとしょらん"),
    ],
)
def test_score_falls_with_distance(linker, texts):
    scores = [mention.score for [mention] in linker.link_many(texts, fuzzy=True)]
    assert (np.diff(scores) < 0).all()


def test_score_falls_with_the_number_of_names_that_sound_alike():
    [single], [shared] = link_names(["林小满"], "琳小满"), link_names(["林小满", "霖小满", "宁小满"], "琳小满")
    assert shared.score < single.score / 1.9
    assert (set(shared.entities[:2]), shared.entities[2]) == ({"林小满", "霖小满"}, "宁小满")


def test_same_sounding_names_and_repetitive_text_give_bounded_mentions():
    names = list(map("".join, itertools.product("京经精惊晶睛鲸茎", repeat=4)))
    text = "".join(random.Random(0).choices("荆菁", k=2_000))
    mentions = link_names(names, text)
    assert len(mentions) > 250
    assert {len(mention.entities) for mention in mentions} == {20}
    assert all(mention.entity_count > 20 and mention.score < 0.1 for mention in mentions)


@pytest.mark.parametrize(
    ("span", "key"),
    [
        ("雾港马信", "雾港来信"),
        ("雾港信", "雾港来信"),
        ("雾港来信吧", "雾港来信"),
        ("雾港，来心", "雾港来信"),
        ("崇庆", "重庆"),
        ("coper moon", "copper moon"),
        ("とうきょう", "东京"),
    ],
)
def test_find_near_keys_finds_substitutions_gaps_and_heteronyms(linker, span, key):
    assert find_keys(linker, span) == [key]


@pytest.mark.parametrize("span", ["雾港来信", "今天天气", "远航3", "远航", "copper mono的歌", "", "？"])
def test_find_near_keys_omits_the_own_key_other_numbers_and_partial_matches(linker, span):
    assert find_keys(linker, span) == []


def test_find_near_keys_filters_by_type_and_ranks_by_sound(linker):
    assert find_keys(linker, "宁小满", ("song",)) == []
    assert find_keys(linker, "宁小满", ("song", "singer")) == ["林小满"]
    [near], none, [far] = linker.find_near_keys(["雾港来心", "", "雾港来马"])
    assert near.log_odds > far.log_odds > 0
    assert none == linker.find_near_keys([]) == []


@settings(max_examples=60)
@given(st.lists(st.text("林小满琳雾港来心远航2二 ，copermn'よるのーャ東京\0\u0301\ud800㍿𠮷", max_size=14), max_size=4))
def test_fuzzy_mentions_are_ordered_disjoint_spans(linker, texts):
    for text, mentions in zip(texts, linker.link_many(texts, fuzzy=True), strict=True):
        offsets = [0, *(offset for mention in mentions for offset in (mention.start, mention.end)), len(text)]
        assert offsets == sorted(offsets)
    assert len(linker.find_near_keys(texts)) == len(texts)


@given(st.text("abc", min_size=4, max_size=16), st.data())
def test_form_index_retrieves_every_form_within_one_edit(form, data):
    index = data.draw(st.integers(0, len(form) - 1))
    head, tail = form[:index], form[index + 1 :]
    edits = head + tail, head + "x" + tail, head + "x" + form[index:], head + tail[:1] + form[index] + tail[1:]
    query = data.draw(st.sampled_from(edits))
    assert OSA.distance(form, query) <= 1
    hasher, forms = RollingHash(encode_code_points(f"__{query}_")), FormIndex.from_forms([(0, "zzzzzz"), (1, form)])
    assert forms.find_pairs(hasher, np.array([2]), np.array([len(query)]), 1, 32)[1].tolist() == [1]
