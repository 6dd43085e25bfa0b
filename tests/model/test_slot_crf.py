"""The CRF's inference and gradients, against enumeration of every tag sequence."""

import itertools
from collections import Counter

import numpy as np
import pytest

from kbgate.model.slot_crf import MIN_SPAN_PROBABILITY, find_likely_spans, run_forward_backward
from kbgate.training.slot_crf import compute_gradients

TAG_COUNT = 5


def enumerate_paths(emissions, transitions):
    """Return the probability of each valid BIO sequence."""
    scores = {}
    for path in itertools.product(range(TAG_COUNT), repeat=len(emissions)):
        pairs = list(itertools.pairwise((0, *path)))
        if all(tag == 0 or tag % 2 or previous in (tag - 1, tag) for previous, tag in pairs):
            scores[path] = np.exp(sum(transitions[pair] + emissions[step, pair[1]] for step, pair in enumerate(pairs)))
    return {path: score / sum(scores.values()) for path, score in scores.items()}


def extract_spans(path):
    for start, tag in enumerate(path):
        if tag % 2:
            yield start, start + len(list(itertools.takewhile((tag + 1).__eq__, path[start + 1 :]))), tag // 2


def draw_scores(seed, token_count):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 2, (token_count, TAG_COUNT)).astype("f"), rng.normal(0, 1, (TAG_COUNT, TAG_COUNT)).astype("f")


@pytest.mark.parametrize("seed", range(5))
def test_span_probabilities_equal_enumeration(seed):
    lengths = np.random.default_rng(seed).permutation([0, 1, 2, 4, 0, 3])
    bounds = np.append(0, lengths.cumsum())
    emissions, transitions = draw_scores(seed, bounds[-1])
    expected = Counter()
    for first, last in itertools.pairwise(bounds):
        for path, probability in enumerate_paths(emissions[first:last], transitions).items():
            for start, end, slot in extract_spans(path):
                expected[first + start, first + end, slot] += probability
    spans = find_likely_spans(run_forward_backward(emissions, transitions, bounds), np.arange(6).repeat(lengths))
    actual = dict(zip(zip(*spans[:3], strict=True), spans.probabilities, strict=True))
    assert actual == pytest.approx({k: p for k, p in expected.items() if p >= MIN_SPAN_PROBABILITY}, abs=1e-4)


def test_extreme_scores_for_invalid_tags_give_finite_probabilities():
    emissions = np.zeros((3_000, TAG_COUNT), np.float32)
    emissions[::2, 2] = emissions[1::2, 4] = 500
    lattice = run_forward_backward(emissions, np.zeros((TAG_COUNT, TAG_COUNT), "f"), np.array([0, 3_000]))
    np.testing.assert_allclose((lattice.forward * lattice.backward).sum(1), 1, atol=1e-2)


def test_gradients_equal_expected_minus_observed_counts():
    emissions, transitions = draw_scores(0, 5)
    tags, bounds = np.array([1, 2, 0, 3, 4]), np.array([0, 3, 5])
    expected = np.zeros_like(emissions), np.zeros_like(transitions)
    for first, last in itertools.pairwise(bounds):
        for path, weight in [*enumerate_paths(emissions[first:last], transitions).items(), (tags[first:last], -1)]:
            for token, (previous, tag) in enumerate(itertools.pairwise((0, *path)), first):
                expected[0][token, tag] += weight
                expected[1][previous, tag] += weight
    for actual, reference in zip(compute_gradients(emissions, transitions, tags, bounds), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-4)
