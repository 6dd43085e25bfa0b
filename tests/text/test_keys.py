import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.text.aliases import derive_aliases
from kbgate.text.normalization import FORMAT_1_NORMALIZATION, NormalizationOptions, normalize_names
from kbgate.text.variants import classify_match
from kbgate.text.word_frequency import get_zipf_frequencies

NAMES = st.lists(st.sampled_from([*"山海ab 12.,-'+#!《一十百两é\n", "one", "\u200b"]), max_size=7).map("".join)


@pytest.mark.parametrize(
    "spellings",
    [
        ["Nora's Lantern", "Nora’s Lantern", "noras lantern", "Noraʼs  Lantern", "Nora´s Lantern™"],
        ["艾琳·沃德", "艾琳・沃德", "艾琳•沃德", "艾琳.沃德", "艾琳 沃德", "艾琳沃德"],
        ["Wind-Down", "Wind–Down", "wind — down", "wind_down", "wind~down", "wind〜down"],
        ["Salt & Sky", "Salt&Sky", "salt and sky"],
        ["C++", "c plus plus"],
        ["S.H.E", "S.H.E.", "she"],
        ["Røsłæ Noël", "roslae noel", "Røsłæ Noe\u0308l"],
        ["等你看着", "等妳看著"],
        ["卫兰", "衛蘭", "衞蘭"],
        ["樱花", "櫻花", "桜花"],
        ["Rocky 2", "Rocky II", "Rocky Ⅱ", "rocky two", "Rocky二", "Rocky ②"],
        ["第21街", "第二十一街", "第twenty-one街"],
        ["101次", "一百零一次", "一零一次", "一〇一次"],
        ["1001夜", "一千零一夜"],
        ["2000年", "二千年", "两千年"],
        ["100000个", "100,000个", "10万个", "十万个"],
    ],
)
def test_spellings_of_one_name_share_key(spellings):
    assert len(set(normalize_names(spellings))) == 1


@pytest.mark.parametrize(
    "names",
    [
        ["C", "C+", "C++", "C#"],
        ["110", "1.10", "1:10", "1 10", "11.0", "11", "1100"],
        ["12", "1 2", "10 2", "1.2", "012"],
        ["!!!", "???", "...", "+", "++", "plus", "♡♡", "山", "《山》", "山!"],
        ["now here", "nowhere"],
        ["من ها", "منها"],
        ["パス", "バス", "ハス"],
        ["мой", "мои"],
        ["芸香", "艺香"],
    ],
)
def test_different_names_have_different_keys(names):
    assert len(set(normalize_names(names))) == len(names)


@given(st.lists(NAMES, max_size=6))
def test_key_is_independent_of_batch_and_keeps_name_linkable(names):
    keys = normalize_names(names)
    assert keys == [normalize_names([name])[0] for name in names]
    for key, old_key in zip(keys, normalize_names(names, FORMAT_1_NORMALIZATION), strict=True):
        assert len(key) >= min(len(old_key), 2)


def test_version_1_keys_keep_punctuation_accents_and_digits():
    assert normalize_names(["Café-2  妳"], FORMAT_1_NORMALIZATION) == ["café-2  妳"]


def test_options_without_stored_version_are_version_1():
    assert NormalizationOptions.from_json({"casefold": True, "simplify": True, "min_length": 2}).version == 1
    assert NormalizationOptions.from_json(NormalizationOptions().to_json()).version == 2


def test_english_phrase_with_number_word_keeps_its_frequency():
    assert min(get_zipf_frequencies(normalize_names(["this one", "one", "don't"]))) > 40


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("纸月亮 (Live)", ("纸月亮",)),
        ("纸月亮（现场 (2003)) [Remastered]", ("纸月亮",)),
        ("《雾港来信》【精装】", ("雾港来信",)),
        ("Long Winter, The (2004)", ("Long Winter, The", "The Long Winter", "Long Winter")),
        ("Hiver, L'", ("L'Hiver", "Hiver")),
        ("(Live)", ()),
        ("诗（并序）", ()),
        ("(I Need) Rain", ()),
        ("Rose, Rose", ()),
        (")" * 256, ()),
    ],
)
def test_derive_aliases_drops_decoration(name, expected):
    assert derive_aliases(name) == expected


def test_classify_match_ignores_case_accents_and_script():
    assert classify_match("CAFE 紙", "Café 纸") == "exact"
    assert classify_match("远航二", "远航2") == "variant"
