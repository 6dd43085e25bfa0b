from collections import Counter, defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kbgate import Fact, Linker
from kbgate.text.normalization import normalize_text
from kbgate.training.dataset import (
    NO_FOLD,
    NO_LABEL,
    Dataset,
    assign_folds,
    concatenate_datasets,
    sample_validation_rows,
)
from kbgate.training.hyperparameters import SPLIT


def create_dataset(texts, labels):
    return Dataset(list(texts), np.array(labels), np.zeros(len(texts), np.int64))


corpora = st.lists(
    st.tuples(st.text("aA纸紙b", min_size=1, max_size=2), st.integers(0, 3)), min_size=1, max_size=30
).map(lambda pairs: create_dataset(*zip(*pairs, strict=True)))


def create_distinct_rows(*sizes):
    labels = np.arange(len(sizes)).repeat(sizes)
    return create_dataset([f"text {index}" for index in range(len(labels))], labels)


@given(corpora, st.integers(2, 10), st.integers(0, 5))
def test_folds_group_duplicates_and_keep_every_label_in_training(rows, fold_count, seed):
    folds = assign_folds(rows, fold_count, seed)
    folds_by_text = defaultdict(set)
    for text, fold in zip(rows.texts, folds, strict=True):
        folds_by_text[normalize_text(text)].add(fold)
    assert all(len(text_folds) == 1 for text_folds in folds_by_text.values())
    assert set(folds) <= set(range(NO_FOLD, fold_count))
    for fold in range(fold_count):
        assert set(rows.labels[folds != fold]) == set(rows.labels)


@given(st.lists(st.integers(2, 25), min_size=1, max_size=4), st.integers(2, 10))
def test_folds_are_balanced_overall_and_per_label(sizes, fold_count):
    rows = create_distinct_rows(*sizes)
    folds = assign_folds(rows, fold_count, seed=0)
    for part in (folds, *(folds[rows.labels == label] for label in range(len(sizes)))):
        assert np.ptp(np.bincount(part, minlength=fold_count)) <= 1


def test_seed_determines_folds():
    first, repeated, other = (assign_folds(create_distinct_rows(20, 20), 4, seed).tolist() for seed in (0, 0, 1))
    assert first == repeated != other


def test_validation_split_excludes_single_row_labels_and_includes_out_of_scope_rows():
    rows = concatenate_datasets([create_distinct_rows(1, 20, 20), create_dataset(["呃", "嗯", "啊"], [NO_LABEL] * 3)])
    mask = sample_validation_rows(rows, seed=0)
    train, validation = rows.select(~mask), rows.select(mask)
    assert sorted(train.texts + validation.texts) == sorted(rows.texts)
    assert Counter(validation.labels.tolist()) == {1: 5, 2: 5, NO_LABEL: 3}


def test_validation_split_is_capped_for_large_corpus():
    assert sample_validation_rows(create_distinct_rows(15_000, 15_000), seed=0).sum() == SPLIT.max_validation_rows


@given(st.lists(st.tuples(st.text("纸月亮 ﬁm\u200b", max_size=8), st.booleans()), max_size=8))
def test_select_equals_linking_the_subset(rows):
    linker = Linker(None).with_names([Fact("纸月", "song"), Fact("月亮", "novel"), Fact("fim", "film")])
    dataset = create_dataset([text for text, _ in rows], range(len(rows)))
    mask = np.array([is_selected for _, is_selected in rows], bool)
    actual, expected = dataset.link(linker).select(mask).mentions, dataset.select(mask).link(linker).mentions
    assert linker.build_mentions(actual) == linker.build_mentions(expected)
    assert actual.normalized.decode_joined() == expected.normalized.decode_joined()
    for column in ("normalized_starts", "normalized_ends", "type_set_ids"):
        np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column))
