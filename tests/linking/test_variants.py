import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.kb.facts import Fact
from kbgate.linking.linker import Linker
from kbgate.text.normalization import normalize_names
from tests.kb.helpers import apply_edit, make_kb, make_numbered_facts, make_song_facts

VARIANTS = [
    ("Nora's Lantern", "play Nora’s Lantern", "Nora’s Lantern"),
    ("艾琳·沃德", "播放艾琳・沃德的歌", "艾琳・沃德"),
    ("艾琳·沃德", "艾琳沃德", "艾琳沃德"),
    ("安娜林", "播放安娜·林", "安娜·林"),
    ("Wind-Down Mix", "start wind down mix", "wind down mix"),
    ("你好，旧城", "我要看你好旧城", "你好旧城"),
    ("你好，旧城", "我要看你好、旧城。", "你好、旧城"),
    ("再见 卡门", "再见，卡门", "再见，卡门"),
    ("CCTV1", "换到CCTV-1", "CCTV-1"),
    ("Salt+Sky", "play salt plus sky", "salt plus sky"),
    ("Rain and Tea", "play rain&tea", "rain&tea"),
    ("Dont Wait", "play don't wait", "don't wait"),
    ("雾港来信", "播放 雾港 来信", "雾港 来信"),
    ("Copper  Moon", "play Copper Moon", "Copper Moon"),
    ("Copper  Moon", "play Copper\nMoon", "Copper\nMoon"),
    ("远航2", "我要看远航二", "远航二"),
    ("中央一套", "…换到中央1套", "中央1套"),
    ("Harbor 11", "watch harbor eleven", "harbor eleven"),
    ("夜航(Live)", "播放夜航 (live)吧", "夜航 (live)"),
    ("纸月亮 (Live)", "播放纸月亮", "纸月亮"),
    ("《雾中来信》", "我要读雾中来信", "雾中来信"),
    ("Long Winter, The (2004)", "watch the long winter", "the long winter"),
    ('Say "Yes"', "play say “yes” now", "say “yes”"),
    ("Don't Say 'No'", "play don’t say ‘no’ now", "don’t say ‘no’"),
    ('"Go" Song', "play «go» song", "«go» song"),
    ("夜航(Live)", "播放夜航【live】吧", "夜航【live】"),
    ("夜航(Live)", "(夜航 live)", "夜航 live"),
    ("Nora's Moon!", "play ‘nora’s moon’", "nora’s moon"),
    ("Mr Heron", "play Mr. Heron", "Mr. Heron"),
    ("Ida B Lark", "call Ida B. Lark", "Ida B. Lark"),
    ("Sonata No 5", "play sonata no. 5", "sonata no. 5"),
    ("Sketch 4", "play sketch #4", "sketch #4"),
    ("Room 20", "room twenty, two more times", "room twenty"),
    ("Room 20", "room twenty once", "room twenty"),
    ("Room 21", "room twenty-one", "room twenty-one"),
]
EXACT_MATCHES = [
    ("等你回来", "播放等妳回來", "等妳回來"),
    ("Café Noël", "play cafe noel", "cafe noel"),
    ("《雾中来信》", "读《雾中来信》。", "《雾中来信》"),
    ("雾港来信", "读《雾港来信》", "雾港来信"),
    ("你好，旧城", "看你好,旧城", "你好,旧城"),
    ("CCTV", "换到CCTV-5", "CCTV"),
    ("C++", "学C++吧", "C++"),
    ("C#", "学C#吧", "C#"),
    ("!!!", "play !!! now", "!!!"),
    ("One", "play one now", "one"),
    ("《山》", "读《山》", "《山》"),
    ("张三", "张三十分高兴", "张三"),
    ("Smile :)", "play smile :) now", "smile :)"),
    ("1984", "read 1984. 5 stars", "1984"),
    ("版本1.10", "版本1.10.", "版本1.10"),
]
NEAR_MISSES = [
    ("now here", "nowhere to go"),
    ("nowhere", "now here"),
    ("now here", "not now, here"),
    ("110", "版本1.10"),
    ("山海", "我去爬山。海边也行"),
    ("山海", "我去爬山，海边也行"),
    ("山海", "我去爬山.海边也行"),
    ("山海", "我去爬山\n海边也行"),
    ("山海", "爬山——海边"),
    ("山海!", "爬山，海边"),
    ("你好，旧城", "你，好旧城"),
    ("パス", "バスに乗る"),
    ("C++", "学C#或C"),
    ("二月", "12月"),
    ("远航2", "远航二十"),
    ("2月", "十二月"),
    ("Well", "we'll go"),
    ("And", "salt & sky"),
    ("One", "someone 一个"),
    ("110", "版本1.110"),
    ("110", "110.5"),
    ("10", "10.5"),
    ("24", "12:24"),
    ("五月", "1.5月"),
    ("5 Star", "a 4.5 star hotel"),
    ("CCTV1", "cctv 1.5"),
    ("Room 20", "room twenty one"),
    ("Harbor 13", "harbor thirteen hundred"),
    ("7 Bridges", "seventy-seven bridges"),
    ("7 Bridges", "one hundred seven bridges"),
    ("I Wait", "so do I. Wait"),
    ("Last Call", "at last. call him"),
    ("No Way", "no. way too loud"),
]


@pytest.fixture(scope="module")
def stored_linker(tmp_path_factory):
    names = {name for name, *_ in VARIANTS + EXACT_MATCHES}
    return Linker(make_kb(tmp_path_factory.mktemp("kb"), make_song_facts(*sorted(names))))


@pytest.mark.parametrize(("name", "text", "expected"), VARIANTS + EXACT_MATCHES)
def test_spelling_links_with_original_offsets(stored_linker, name, text, expected):
    start, is_variant = text.index(expected), (name, text, expected) in VARIANTS
    for linker in stored_linker, Linker(None).with_names(make_song_facts(name)):
        [mention] = linker.link(text)
        assert (mention.start, mention.end, mention.text) == (start, start + len(expected), expected)
        assert (mention.match, mention.entities) == (("variant", (name,)) if is_variant else ("exact", ()))


@pytest.mark.parametrize(("name", "text"), NEAR_MISSES)
def test_near_miss_does_not_link(name, text):
    assert Linker(None).with_names(make_song_facts(name)).link(text, all_matches=True) == []


def test_long_spans_and_numbers_are_not_retained():
    linker = Linker(None).with_names(make_song_facts("山海"))
    linker.link("山 海 123")
    tracemalloc.start()
    try:
        for length in range(5_000, 5_010):
            assert linker.link(f"山{' ' * length}海 {'7' * length}")[0].end == length + 2
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < 60_000  # caching either the spans or the numbers would retain over 100,000


def test_clause_break_keeps_only_records_with_punctuation():
    linker = Linker(None).with_names([Fact("山，海", "film"), Fact("山海", "song")])
    assert [(mention.types, mention.match) for [mention] in linker.link_many(["山。海", "山海"])] == [
        (("film",), "variant"),
        (("film", "song"), "exact"),
    ]


def test_entities_list_stored_names_before_derived_aliases():
    linker = Linker(None).with_names(make_song_facts("纸月亮 (Live)", "纸月亮!"))
    assert linker.link("纸月亮")[0].entities == ("纸月亮!", "纸月亮 (Live)")


def test_edited_variant_and_symbol_names_replace_compiled_ones(tmp_path):
    kb = make_kb(tmp_path, [*make_song_facts("!!!", "远航2"), *make_numbered_facts(100)])
    assert len(Linker(kb).link("!!!远航二???")) == 2
    apply_edit(kb, "remove", ["!!!", "远航二"])
    apply_edit(kb, "add", make_song_facts("???"))
    assert [mention.text for mention in Linker(kb).link("!!!远航二???")] == ["???"]


PIECES = st.lists(st.sampled_from([*"山海ab 12.,-'+#!(一十两", "one"]), min_size=1, max_size=5).map("".join)


@given(PIECES, st.sampled_from(["", "放", "，", "x 放", "7，"]), st.sampled_from(["", "吧", "。", "吧 x", " x", "！8"]))
def test_name_links_exactly_in_any_sentence(name, prefix, suffix):
    linker, name = Linker(None).with_names(make_song_facts(name)), name.strip()
    spans = [(mention.start, mention.end, mention.match) for mention in linker.link(prefix + name + suffix, True)]
    assert ((len(prefix), len(prefix + name), "exact") in spans) == (len(name) > 1)


@given(st.lists(PIECES, max_size=20), st.lists(st.lists(PIECES, max_size=3).map("".join), max_size=6))
def test_mentions_have_key_of_name_and_are_independent_of_batch(names, texts):
    linker = Linker(None).with_names(make_song_facts(*names))
    rows = linker.link_many(texts)
    assert rows == [linker.link(text) for text in texts]
    assert set(normalize_names([mention.text for row in rows for mention in row])) <= set(normalize_names(names))


@given(
    st.lists(st.text("山海二十", min_size=2, max_size=4), max_size=12),
    st.lists(st.text("山海二十", min_size=1, max_size=3)),
)
def test_spaces_between_chinese_words_change_no_mention(names, words):
    linker = Linker(None).with_names(make_song_facts(*names))
    spaced, joined = (linker.link(separator.join(words)) for separator in (" ", ""))
    assert [(mention.text.replace(" ", ""), mention.score) for mention in spaced] == [
        (mention.text, mention.score) for mention in joined
    ]
