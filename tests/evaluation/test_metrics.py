import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from sklearn import metrics

from kbgate import KbgateError, Prediction
from kbgate.evaluation.metrics import ExampleResult, SubsetMetrics, compute_metrics
from kbgate.files.corpus import Example


def build_result(gold, predicted, score=0.9, has_mention=False):
    return ExampleResult(Example("text", gold), Prediction(predicted, score, score < 0.5), has_mention)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("bcd")), min_size=1, max_size=30))
def test_metrics_match_scikit_learn(pairs):
    evaluation, (gold, predicted) = compute_metrics([build_result(*pair) for pair in pairs]), zip(*pairs, strict=True)
    expected = np.array(metrics.precision_recall_fscore_support(gold, predicted, average=None, zero_division=0))
    assert [entry.label for entry in evaluation.labels] == sorted({*gold, *predicted})
    actual = [(entry.precision, entry.recall, entry.f1, entry.rows) for entry in evaluation.labels]
    np.testing.assert_allclose(actual, expected.T)
    assert (evaluation.accuracy, evaluation.macro_f1) == approx(
        (metrics.accuracy_score(gold, predicted), expected[2].mean())
    )


@pytest.mark.parametrize(("correct_count", "row_count"), [(0, 1), (1, 1), (7, 10), (640, 667), (0, 50), (50, 50)])
def test_accuracy_interval_matches_scipy(correct_count, row_count):
    expected = stats.binomtest(correct_count, row_count).proportion_ci(method="wilson")
    results = [build_result("a", "a" if index < correct_count else "b") for index in range(row_count)]
    assert compute_metrics(results).accuracy_interval == approx(tuple(expected))


def test_macro_f1_interval_matches_scipy_bootstrap():
    rng = np.random.default_rng(0)
    gold = rng.choice(3, 300, p=(0.6, 0.3, 0.1))
    predicted = np.where(rng.random(300) < 0.7, gold, rng.choice(3, 300))

    def compute_macro_f1(gold, predicted):
        masks = [(gold == label, predicted == label) for label in range(3)]
        return np.mean(
            [2 * np.sum(is_gold & is_predicted) / np.sum([is_gold, is_predicted]) for is_gold, is_predicted in masks]
        )

    expected = stats.bootstrap(
        (gold, predicted), compute_macro_f1, paired=True, method="percentile", n_resamples=1000, rng=rng
    )
    evaluation = compute_metrics(list(map(build_result, map(str, gold), map(str, predicted), strict=True)))
    assert evaluation.macro_f1_interval == approx(tuple(expected.confidence_interval), abs=0.015)


def test_accuracy_includes_abstentions_and_excludes_out_of_scope_rows():
    in_scope = [
        build_result("a", "a", 1.0, True),
        build_result("a", "b", 0.92, True),
        build_result("b", "b", 0.3),
        build_result("b", "b", 0.75),
    ]
    evaluation = compute_metrics([*in_scope, build_result("none", "a", 0.1), build_result("none", "a", 0.8)], ["none"])
    assert (evaluation.rows, evaluation.accuracy, evaluation.coverage, evaluation.answered_precision) == (
        4,
        0.75,
        0.75,
        0.5,
    )
    assert (evaluation.with_mentions, evaluation.without_mentions) == (SubsetMetrics(2, 0.5), SubsetMetrics(2, 1.0))
    assert evaluation.calibration_error == approx((abs(1.92 - 1) + abs(0.3 - 1) + abs(0.75 - 1)) / 4)
    assert evaluation.to_json()["out_of_scope"] == {"rows": 2, "abstained": 0.5, "auroc": approx(6 / 8)}


def test_precision_is_none_at_zero_coverage_and_no_in_scope_rows_is_error():
    assert compute_metrics([build_result("a", "a", 0.1)]).answered_precision is None
    with pytest.raises(KbgateError, match="No row has an in-scope label"):
        compute_metrics([build_result("none", "a")], ["none"])


def test_evaluation_json_keeps_released_keys():
    result = compute_metrics([build_result("a", "a")]).to_json()
    assert " ".join(result) == (
        "rows accuracy accuracy_interval macro_f1 macro_f1_interval calibration_error coverage answered_precision "
        "with_mentions without_mentions out_of_scope labels entities"
    )
    assert (result["with_mentions"], result["out_of_scope"]) == ({"rows": 0, "accuracy": None}, None)
    assert result["labels"] == [{"label": "a", "rows": 1, "precision": 1, "recall": 1, "f1": 1}]


@settings(max_examples=20)
@given(*[st.lists(st.sampled_from([0.1, 0.5, 0.9]), min_size=1, max_size=6)] * 2)
def test_auroc_matches_scikit_learn_with_ties(in_scope, out_of_scope):
    labels, scores = ["a"] * len(in_scope) + ["none"] * len(out_of_scope), in_scope + out_of_scope
    evaluation = compute_metrics(
        [build_result(label, "a", score) for label, score in zip(labels, scores, strict=True)], ["none"]
    )
    assert evaluation.out_of_scope.auroc == approx(metrics.roc_auc_score([label == "a" for label in labels], scores))


def test_evaluate_does_not_import_scipy_stats(model, rows):
    script = "import sys; from kbgate.pipelines.evaluate import evaluate; evaluate(*sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, model, rows], text=True).split()
    assert {"scipy.stats", "sklearn", "kbgate.evaluation.metrics"}.intersection(modules) == {
        "kbgate.evaluation.metrics"
    }
