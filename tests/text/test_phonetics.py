import numpy as np
import pytest
from pypinyin import lazy_pinyin
from rapidfuzz.distance import OSA

from kbgate.text.phonetics import misrecognize
from kbgate.text.phonetics.japanese import is_japanese_charset, normalize_reading, read_name, read_words
from kbgate.text.phonetics.pinyin import build_pinyin_table


def sample_errors(name, count=200):
    random = np.random.default_rng(0)
    return [misrecognize(name, random) for _ in range(count)]


def test_misrecognize_substitutes_one_or_two_chinese_characters():
    assert {OSA.distance(error, "雾港来信2") for error in sample_errors("雾港来信2")} == {1, 2}
    assert {(len(error), error[-1]) for error in sample_errors("雾港来信2")} == {(5, "2")}


def test_misrecognize_mixes_homophones_and_other_sounds():
    ratio = np.mean([lazy_pinyin(error) == ["li", "xin"] for error in sample_errors("黎欣")])
    assert 0.25 < ratio < 0.75


def test_misrecognize_is_deterministic_for_a_seed():
    assert sample_errors("纸月亮") == sample_errors("纸月亮")


def test_misrecognize_changes_the_script_of_a_japanese_name():
    assert set(sample_errors("夜の海")) == {"よるのうみ", "ヨルノウミ"}


def test_misrecognize_misspells_one_latin_word():
    assert {OSA.distance(error, "Copper Moon") for error in sample_errors("Copper Moon")} == {1, 2}


@pytest.mark.parametrize("name", ["", "110", "A-1", "Москва"])
def test_misrecognize_keeps_a_name_with_no_known_sound(name):
    assert sample_errors(name, 1) == [name]


def test_pinyin_table_ranks_sounds_by_confusability():
    table = build_pinyin_table()
    said, *heard = table.syllables[0, list(map(ord, "心新星先马"))]
    assert (np.diff(table.log_ratios[said, heard]) < 0).all()


def test_pinyin_table_lists_heteronyms():
    syllables = build_pinyin_table().syllables
    assert {syllables[0, ord("常")], syllables[0, ord("张")]} <= set(syllables[:, ord("长")])


def test_read_words_keeps_offsets_across_spaces_and_control_characters():
    assert read_words("東京 \0の\ud800空") == [(0, "東京", "トウキョウ"), (4, "の", "の"), (6, "空", "ソラ")]


@pytest.mark.parametrize("spelling", ["東京", "とうきょう", "トーキョー", "ﾄｳｷｮｳ", "とう・きょう"])
def test_normalize_reading_unifies_scripts_and_long_vowels(spelling):
    assert normalize_reading(read_name(spelling)) == "トウキョウ"


def test_normalize_reading_keeps_voicing_marks():
    assert normalize_reading("パス") != normalize_reading("バス")


def test_is_japanese_charset_rejects_simplified_characters():
    assert is_japanese_charset("東京の天気 😀")
    assert not is_japanese_charset("东京的天气")
