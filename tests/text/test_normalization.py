import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.text.normalization import (
    FORMAT_1_NORMALIZATION,
    NormalizationOptions,
    normalize_batch,
    normalize_names,
    normalize_text,
)

VISIBLE_CHARACTERS = "aAeEßİﬁ①Ｑ纸ｶﾞﾟカ…각가㍿\u0301\u0323 🎵"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ＰＡＰＥＲ　Moon", "paper moon"),
        ("紙月亮", "纸月亮"),
        ("ｶﾞﾗｽ", "ガラス"),
        ("cafe\u200b\u0301", "cafe"),
        ("纸\u200b月\ufeff亮\ufe0f", "纸月亮"),
        ("a\0b\nc\ud800", "ab\nc\ufffd"),
        ("\u0301a", "\u0301a"),
        ("", ""),
    ],
)
def test_normalize_text_applies_every_step(text, expected):
    assert normalize_text(text) == expected


def test_options_disable_normalization_steps():
    assert normalize_text("紙Ａ", NormalizationOptions(simplify=False)) == "紙a"
    assert normalize_text("紙Ａ", NormalizationOptions(casefold=False)) == "纸A"


def test_normalize_names_returns_empty_keys_for_blank_names():
    assert normalize_names(["\u3000", "\u200b", " A b "]) == ["", "", "a b"]


@given(st.text(VISIBLE_CHARACTERS), st.sampled_from(["", "\u200b", "\0", "\ufe0f"]))
def test_normalize_text_matches_unicodedata_reference(text, invisible):
    expected = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    assert normalize_text(invisible.join(["", *text, ""]), FORMAT_1_NORMALIZATION) == expected


@given(
    st.lists(st.text(st.characters() | st.sampled_from(VISIBLE_CHARACTERS + "\0\u200b\ud800"), max_size=8), max_size=5)
)
def test_normalize_batch_matches_per_text_normalization(texts):
    normalized = normalize_batch(texts)
    assert normalized.decode_texts() == [normalize_text(text) for text in texts]
    assert normalized.bounds.tolist() == [
        position for position, code_point in enumerate(normalized.code_points) if code_point == 0
    ]


def test_normalize_batch_splits_long_runs_of_combining_marks():
    normalized = normalize_batch(["ж" + "\u0301\u0323" * 500])
    assert len(normalized.decode_texts()[0]) == 1001
    assert max(normalized.offset_map.ends - normalized.offset_map.starts) <= 32
