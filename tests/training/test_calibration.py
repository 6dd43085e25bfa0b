import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import softmax

from kbgate.model.calibration import KNOWLEDGE_LOGITS, LINEAR_LOGITS, NETWORK_LOGITS
from kbgate.training.calibration import CalibrationSet, choose_abstain_threshold, fit_calibration
from kbgate.training.dataset import NO_LABEL
from kbgate.training.settings import Settings


@given(
    st.lists(st.tuples(st.sampled_from([0.125, 0.25, 0.625, 0.75, 0.875, 1.0]), st.booleans()), max_size=12),
    st.sampled_from([0.3, 0.5, 0.7, 0.8, 0.95]),
)
def test_abstain_threshold_maximizes_coverage_at_target_precision(rows, target):
    scores, correct = (
        np.array([score for score, _ in rows], np.float32),
        np.array([is_correct for _, is_correct in rows], bool),
    )
    minimum = min(0.5, target)
    valid_cutoffs = [
        cutoff for cutoff in set(scores) if cutoff >= minimum and correct[scores >= cutoff].mean() >= target - 1e-9
    ]
    threshold = choose_abstain_threshold(scores, correct, np.ones(len(rows)), target, 0.5)
    assert minimum <= threshold <= 1
    if valid_cutoffs:
        assert (scores >= threshold).tolist() == (scores >= min(valid_cutoffs)).tolist()


def test_abstain_threshold_defaults_to_target_when_unreachable():
    assert (
        choose_abstain_threshold(np.array([0.99, 0.6], np.float32), np.array([False, True]), np.ones(2), 0.9, 0.5)
        == 0.9
    )


def test_calibration_rescales_overconfident_logits_and_reports_exact_metrics():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (2000, 4)).astype(np.float32)
    labels = rng.multinomial(1, softmax(logits.astype(float), axis=1)).argmax(1)
    branch_logits = {NETWORK_LOGITS: logits * 2.5}
    calibration, metrics = fit_calibration(
        CalibrationSet(branch_logits, labels, np.ones(2000, np.float32), 2000), Settings()
    )
    assert calibration.ensemble_stage.weights[NETWORK_LOGITS] == approx(1 / 2.5, rel=0.1)
    accepted, correct = (
        calibration.ensemble_stage.compute_probabilities(branch_logits).max(1) >= calibration.abstain_threshold,
        logits.argmax(1) == labels,
    )
    assert (metrics.accuracy, metrics.coverage, metrics.precision) == approx(
        (correct.mean(), accepted.mean(), correct[accepted].mean())
    )
    assert 0.95 <= metrics.precision < 0.955


def test_coverage_counts_only_in_scope_rows():
    logits = np.array([[9, 0, 0]] * 10 + [[0, 0, 0]] * 10, np.float32)
    labels = np.array([0] * 10 + [NO_LABEL] * 10)
    _, metrics = fit_calibration(
        CalibrationSet({NETWORK_LOGITS: logits}, labels, np.ones(20, np.float32), 20), Settings()
    )
    assert (metrics.coverage, metrics.precision) == (1, 1)


def test_knowledge_logits_override_uncertain_but_not_confident_network():
    empty = dict.fromkeys((LINEAR_LOGITS, KNOWLEDGE_LOGITS, NETWORK_LOGITS), np.zeros((0, 3), np.float32))
    calibration, _ = fit_calibration(
        CalibrationSet(empty, np.zeros(0, np.int64), np.zeros(0, np.float32), 0), Settings()
    )
    branch_logits = {
        LINEAR_LOGITS: [[2, 0, -3]] * 2,
        KNOWLEDGE_LOGITS: [[6, 0, 0]] * 2,
        NETWORK_LOGITS: [[0, 2, 0], [0, 6, 0]],
    }
    probabilities = calibration.ensemble_stage.compute_probabilities(
        {name: np.array(rows, np.float32) for name, rows in branch_logits.items()}
    )
    assert probabilities.argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("row_count", "names", "expected"),
    [(100, [KNOWLEDGE_LOGITS], 0.99), (400, [KNOWLEDGE_LOGITS], 0.9), (400, [], 0.98), (2000, [], 0.9)],
)
def test_cascade_threshold_is_higher_for_small_split_or_text_only_model(row_count, names, expected):
    labels = np.arange(row_count) % 3
    branch_logits = dict.fromkeys([LINEAR_LOGITS, NETWORK_LOGITS, *names], np.eye(3, dtype=np.float32)[labels])
    calibration, _ = fit_calibration(
        CalibrationSet(branch_logits, labels, np.ones(row_count, np.float32), row_count), Settings()
    )
    assert calibration.cascade_threshold == expected
