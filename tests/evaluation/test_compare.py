import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from kbgate.errors import KbgateError
from kbgate.evaluation.comparison import compare_routers, compute_recall_changes
from kbgate.evaluation.metrics import compute_metrics, predict_examples
from kbgate.evaluation.route_changes import RouteChange, RouteDiff, Router
from kbgate.files.corpus import Example
from kbgate.kb.facts import Fact
from kbgate.linking.batching import MAX_BATCH_CHARACTERS
from kbgate.linking.linker import Linker
from kbgate.model.classifier import Classifier
from kbgate.pipelines.compare import Side, compare
from kbgate.pipelines.evaluate import evaluate
from kbgate.pipelines.reports.pages import ReportFile
from kbgate.pipelines.train import train
from kbgate.training.settings import Settings
from tests import tiny
from tests.serving.fixtures import HARMFUL_NAMES, ROWS, build_joint_classifier


def add_harmful_names(kb):
    tiny.add_names(kb, *((name, "song") for name in HARMFUL_NAMES))


@settings(max_examples=20)
@given(
    st.lists(
        st.builds(Fact, st.sampled_from([*HARMFUL_NAMES, "明天天气", "纸月亮"]), st.sampled_from(["song", "dish"]))
    )
)
def test_comparison_agrees_with_two_evaluations(trained, facts):
    old, examples = Classifier.load(trained / "model"), ROWS
    new = old.with_linker(old.linker.with_names(facts))
    comparison = compare_routers(Router(old, "label"), Router(new, "label"), examples)
    before, after = predict_examples(old, examples), predict_examples(new, examples)
    assert (comparison.old_accuracy, comparison.new_accuracy) == (
        compute_metrics(before).accuracy,
        compute_metrics(after).accuracy,
    )
    assert comparison.broken == sum(
        old_result.is_correct and not new_result.is_correct
        for old_result, new_result in zip(before, after, strict=True)
    )
    assert {effect.name for effect in comparison.names} <= {fact.name for fact in facts}
    if discordant_count := comparison.broken + comparison.fixed:
        assert comparison.p_value == pytest.approx(binomtest(comparison.broken, discordant_count).pvalue)


def test_compare_defaults_to_last_kb_change_and_exits_nonzero(kbgate, model, kb, rows):
    add_harmful_names(kb)
    process = kbgate("compare", rows, "--model", model, "--kb", kb.path, "--json", fails=True)
    result = json.loads(process.stdout)
    assert (result["passed"], result["fixed"]) == (False, 0)
    assert result["broken"] >= 6
    assert all(row["names"] == [{"name": row["text"], "change": "added"}] for row in result["changes"])
    assert "Accuracy decreases by" in process.stderr


def test_label_regression_fails_regardless_of_max_drop(model, kb, rows):
    add_harmful_names(kb)
    [failure] = compare(rows, Side(model, kb.path), max_drop=100).failures
    assert failure.startswith("Recall of 'novel' decreases")


def test_compare_accepts_kb_versions_and_paths(model, kb, rows, trained):
    add_harmful_names(kb)
    tiny.add_names(kb, ("雾港来信", "song"))
    assert compare(rows, Side(model, kb.path)).changes == []
    broken_count = compare(rows, Side(model, kb.path, version=1)).broken
    assert compare(rows, Side(model), Side(kb=kb.path)).broken == broken_count > 0
    reverted = compare(rows, Side(model, kb.path), Side(kb=trained / "kb.sqlite"))
    assert (reverted.passed, reverted.fixed) == (True, broken_count)
    assert {(effect.change, effect.name in HARMFUL_NAMES) for effect in reverted.names} == {("removed", True)}


def test_drop_equal_to_max_drop_passes(model, kb, tmp_path):
    file = tiny.write_corpus(
        tmp_path / "few.csv", [Example("搜索雾港来信", "novel")] + [Example("播放纸月亮", "music")] * 199
    )
    tiny.add_names(kb, ("雾港来信", "novel"))
    tiny.add_names(kb, ("搜索雾港来信", "song"))
    comparison = compare(file, Side(model, kb.path))
    assert (comparison.drop, comparison.passed) == (0.5, True)
    assert not compare(file, Side(model, kb.path), max_drop=0.49).passed
    with pytest.raises(KbgateError, match=r"--max-drop must be .* got nan"):
        compare(file, Side(model, kb.path), max_drop=float("nan"))


def test_compare_excludes_non_causal_mentions(model, kb, tmp_path):
    file = tiny.write_corpus(tmp_path / "single.csv", [Example("搜索雾港来信", "novel")])
    tiny.add_names(kb, ("雾港来信", "novel"))
    with kb.change("retype") as change:
        change.remove(["雾港来信"])
        change.add([Fact("雾港来信", "song"), Fact("搜索", "novel"), Fact("搜索", "song"), Fact("搜索", "dish")])
    assert [(effect.name, effect.change, effect.broken) for effect in compare(file, Side(model, kb.path)).names] == [
        ("雾港来信", "retyped", 1)
    ]


def test_compare_lists_changed_routes_of_unlabeled_corpus(kbgate, model, kb, tmp_path):
    (tmp_path / "traffic.txt").write_text("明天天气怎么样\n搜索雾港来信\n", "utf-8")
    tiny.add_names(kb, ("雾港来信", "novel"))
    stdout = kbgate("compare", "traffic.txt", "--model", model, "--kb", kb.path).stdout
    assert re.search("line 2: 搜索雾港来信  .+ → novel\n", stdout)
    assert stdout.endswith("1 of 2 routes changed.\n")


def test_compare_rejects_corpus_without_model_labels(model, tmp_path):
    with pytest.raises(KbgateError, match="none of the model's labels"):
        compare(tiny.write_corpus(tmp_path / "other.csv", [Example("播放纸月亮", "音乐")]), Side(model))


def test_compare_two_models_reports_no_causal_names(model, rows, tmp_path):
    swapped = [Example(row.text, row.label.replace("weather", "telephone")) for row in tiny.build_examples()]
    train(tiny.write_corpus(tmp_path / "swapped.csv", swapped), tmp_path / "other", settings=Settings(preset="fast"))
    comparison = compare(rows, Side(model), Side(tmp_path / "other"))
    worst = comparison.labels[0]
    assert (worst.label, worst.new_recall, worst.is_regression) == ("weather", 0, True)
    assert not any(change.causes for change in comparison.changes if change.example.label == "weather")
    with pytest.raises(KbgateError, match="is a text-only model"):
        compare(rows, Side(tmp_path / "other"))


def test_bonferroni_correction_counts_only_testable_labels():
    def compute_p_values(**broken_counts):
        changes = [
            RouteChange(Example("", label), "broken", None, None, ()) for label in Counter(broken_counts).elements()
        ]
        diff = RouteDiff(changes, Counter(dict.fromkeys(broken_counts, 20)), Counter(), [])
        return {change.label: change.p_value for change in compute_recall_changes(diff)}

    assert compute_p_values(a=5, b=4, c=1) == pytest.approx({"a": 1 / 32, "b": 1 / 16, "c": 1 / 2})
    assert compute_p_values(a=5, b=7) == pytest.approx({"a": 2 / 32, "b": 2 / 128})


def test_comparison_json_keeps_released_keys(model, kb, rows):
    add_harmful_names(kb)
    result = compare(rows, Side(model, kb.path)).to_json()
    assert " ".join(result) == (
        "passed failures drop old new rows labelled_rows old_accuracy new_accuracy broken fixed p_value max_drop "
        "labels names changes entities"
    )
    assert " ".join(result["labels"][0]) == "label rows old_recall new_recall broken fixed p_value fell"
    assert " ".join(result["names"][0]) == "name change types sources broken fixed changed"
    assert " ".join(result["changes"][0]) == "text label line effect old new names"


def test_row_with_ambiguous_script_does_not_block_comparison(model):
    old = Classifier.load(model)
    joint = build_joint_classifier(old.with_linker(old.linker.with_names([Fact("Луна", "novel")])))
    new = joint.with_linker(old.linker.with_names([Fact("Луна", "song"), Fact("Море", "song")]))
    comparison = compare_routers(Router(joint, "intent"), Router(new, "intent"), [Example("Луна Море", "novel")])
    assert comparison.broken == 1


def test_batches_are_bounded_by_characters(model, kb, monkeypatch, tmp_path):
    sizes, normalize_texts = [], Linker._normalize_texts
    monkeypatch.setattr(
        Linker,
        "_normalize_texts",
        lambda self, texts: sizes.append(sum(map(len, texts))) or normalize_texts(self, texts),
    )
    rows = [("明天天气怎么样" * 700, "music")] * 30
    evaluate(model, rows, report=ReportFile(tmp_path / "report.html"))
    compare(rows, Side(model, kb.path))
    assert MAX_BATCH_CHARACTERS / 2 < max(sizes) <= MAX_BATCH_CHARACTERS < 30 * len(rows[0][0])
