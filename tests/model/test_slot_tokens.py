import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.model.slot_tokens import tokenize_texts
from kbgate.text.normalization import DEFAULT_NORMALIZATION


def split_tokens(texts):
    tokens = tokenize_texts(texts, DEFAULT_NORMALIZATION)
    indices = np.arange(len(tokens))
    spans = zip(tokens.rows, *tokens.to_original_spans(indices, indices), tokens.hashes, strict=True)
    return [(texts[row][start:end], token_hash) for row, start, end, token_hash in spans]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("播放 Luna 的歌", "播 放 Luna 的 歌"),
        ("wake me at 7:30am", "wake me at 7 : 30 am"),
        ("🎵𠮷ｶﾞﾗｽ\n㍿", "🎵 𠮷 ｶﾞ ﾗ ｽ ㍿"),
        (" \u200b", ""),
    ],
)
def test_tokens_have_offsets_into_original_text(text, expected):
    assert [token for token, _ in split_tokens(["前", text])[1:]] == expected.split()


def test_hash_ignores_case_and_width_but_not_letter_order():
    first, second, third = (token_hash for _, token_hash in split_tokens(["Moon ｍｏｏｎ mono"]))
    assert first == second != third


@given(st.lists(st.text(max_size=8), max_size=4))
def test_tokens_do_not_depend_on_batch(texts):
    assert split_tokens(texts) == [token for text in texts for token in split_tokens([text])]
