import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.kb.facts import Fact
from kbgate.linking.linker import Linker
from kbgate.model.ngrams import ABSENT, UNSEEN, NgramConfig, NgramTable
from kbgate.text.normalization import (
    DEFAULT_NORMALIZATION,
    FORMAT_1_NORMALIZATION,
    NormalizationOptions,
    normalize_batch,
)

UINT32_MASK = 2**32 - 1
TEXTS = st.text("ab1 ,放歌バÉß🎵\u200b\0", max_size=9)
BATCHES = st.lists(TEXTS, min_size=1, max_size=5)
CONFIGS = st.builds(NgramConfig, st.integers(1, 5), st.booleans(), st.just(DEFAULT_NORMALIZATION))


# Saved models depend on these exact hashes, so this reference implementation repeats the constants.
def hash_characters(characters):
    value = (ord(characters[0]) + 1) * 0x9E3779B1 & UINT32_MASK
    for character in characters[1:]:
        value = (value ^ value >> 15 ^ ord(character)) * 0x9E3779B1 & UINT32_MASK
    return value


def hash_word(word):
    mixed = [(ord(letter) + (position << 16)) * 0x85EBCA6B & UINT32_MASK for position, letter in enumerate(word)]
    return sum((value ^ value >> 13) * 0x9E3779B1 for value in mixed) & UINT32_MASK


def compute_reference_hashes(normalized_text, config):
    padded = f"\0{normalized_text}\0"
    word_hashes = {match.start(): hash_word(match[0]) for match in re.finditer(r"[^\W_\u2e80-\U0010ffff]+", padded)}
    next_word_hashes = dict(zip(word_hashes, list(word_hashes.values())[1:], strict=False))
    hashes = []
    for position in range(len(padded) - 1):
        character_hashes = [
            hash_characters(padded[position : position + n]) * (position + n <= len(padded))
            for n in range(1, config.max_order + 1)
        ]
        bigram_hash = (
            (word_hashes[position] * 0x85EBCA6B ^ next_word_hashes[position]) * 0x9E3779B1 & UINT32_MASK
            if position in next_word_hashes
            else 0
        )
        hashes.append(character_hashes + [word_hashes.get(position, 0), bigram_hash] * config.use_words)
    return hashes


@given(BATCHES, CONFIGS)
def test_hashes_match_reference_implementation(batch, config):
    normalized = normalize_batch(batch)
    assert config.compute_hashes(normalized.code_points).tolist() == [
        row for text in normalized.decode_texts() for row in compute_reference_hashes(text, config)
    ]


@given(BATCHES, BATCHES, CONFIGS)
def test_features_are_independent_of_batch_composition(corpus, batch, config):
    table = NgramTable.fit(config, normalize_batch(corpus))

    def extract_features(texts):
        ngrams = table.transform(normalize_batch(texts))
        return np.c_[
            ngrams.to_sparse_matrix(len(table.idf_weights)).toarray(), ngrams.norms, ngrams.compute_ood_scores()
        ]

    batch_features = extract_features(batch)
    np.testing.assert_allclose(batch_features, np.concatenate([extract_features([text]) for text in batch]), rtol=1e-5)
    assert (batch_features[:, -2] > 0).all()  # logits are divided by the norm


def test_idf_weight_decreases_with_document_frequency():
    table = NgramTable.fit(NgramConfig(1, False, DEFAULT_NORMALIZATION), normalize_batch(["aab", "a", "ac"]))
    ngrams = table.transform(normalize_batch(["abz"]))
    expected = (np.log(4 / np.array([4, 2, 1])) + 1) / (np.log(4) + 1)
    np.testing.assert_allclose(ngrams.idf_weights[1:, 0], expected, rtol=1e-6)
    assert (ngrams.columns[3, 0], table.idf_weights[ABSENT]) == (UNSEEN, 0)


@pytest.mark.parametrize("linker_options", [FORMAT_1_NORMALIZATION, NormalizationOptions(casefold=False)])
@pytest.mark.parametrize(
    ("model_options", "expected"),
    [(DEFAULT_NORMALIZATION, "播放远航二noras mix?"), (FORMAT_1_NORMALIZATION, "播放 远航2 nora’s-mix?")],
)
def test_model_hashes_its_own_normalization(model_options, linker_options, expected):
    normalized = normalize_batch(["播放 遠航2 Nora’s-Mix？"], linker_options)
    assert NgramConfig(2, False, model_options).prepare_texts(normalized).decode_texts() == [expected]


def test_locate_mentions_returns_nonempty_spans_in_key_text():
    batch = Linker(None).with_names([Fact("远航二", "film"), Fact("~~", "song")]).link_batch(["~~", "看 远航 2 吧~~"])
    ngrams = NgramTable.fit(NgramConfig(2, False, DEFAULT_NORMALIZATION), batch.normalized).transform(batch.normalized)
    text = ngrams.texts.decode_joined()
    assert [text[start:end] for start, end in zip(*ngrams.locate_mentions(batch), strict=True)] == [
        "\0",
        "远航二",
        "吧",
    ]
