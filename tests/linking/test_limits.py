import pytest

from kbgate.errors import KbgateError
from kbgate.kb.facts import Fact
from kbgate.linking import search
from kbgate.linking.linker import MAX_NESTED_OVERLAPS, Linker
from kbgate.linking.mentions import filter_mentions
from tests.kb.helpers import make_kb, make_song_facts


def make_nested_linker(max_length):
    return Linker(None).with_names(make_song_facts(*("哈" * length for length in range(2, max_length + 1))))


def test_text_with_too_many_nested_matches_is_rejected():
    with pytest.raises(KbgateError, match="more than 1,000,000 overlapping matches"):
        make_nested_linker(256).link("哈" * 100_000)


def test_results_are_independent_of_window_and_chunk_size(monkeypatch):
    linker = make_nested_linker(12).with_names(make_song_facts("!!", "远航2"))
    texts = ["哈" * 50 + "，远航二!!" * 9, "", "哈哈", "远航2", "哈 " * 30] * 3
    expected = linker.link_many(texts), linker.link_many(texts, all_matches=True)
    monkeypatch.setattr(search, "_WINDOW_LENGTH", 16)
    monkeypatch.setattr(search, "_CHUNK_MATCH_COUNT", 5)
    assert (linker.link_many(texts), linker.link_many(texts, all_matches=True)) == expected


def test_link_with_overlaps_bounds_nesting_and_marks_selected_mentions():
    linker, texts = make_nested_linker(40), ["哈" * 90, "无", "哈哈哈"]
    matches, selected = linker.link_with_overlaps(texts)
    assert linker.build_mentions(filter_mentions(matches, selected)) == linker.link_many(texts)
    long_row, _, short_row = linker.build_mentions(matches)
    assert short_row == linker.link(texts[2], all_matches=True)
    assert sum(mention.end == 85 for mention in long_row) == MAX_NESTED_OVERLAPS


@pytest.mark.parametrize(("pattern", "aliases"), [("星河{}号店", ("星河",)), ("星河（{}号店）", ())])
def test_shared_name_lists_twenty_most_popular_entities_with_total(tmp_path, pattern, aliases):
    facts = [Fact(pattern.format(index), "shop", aliases, popularity=index) for index in range(300)]
    for linker in Linker(make_kb(tmp_path, facts)), Linker(None).with_names(facts):
        [mention] = linker.link("去星河")
        assert mention.entities == tuple(fact.name for fact in facts[:-21:-1])
        assert mention.entity_count == 300
