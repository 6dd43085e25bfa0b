import json

import pytest

from kbgate import Classifier, JointSettings, KbgateError
from kbgate.cli.app import app
from kbgate.pipelines.annotation.job import annotate
from kbgate.pipelines.compare import Side, compare
from kbgate.pipelines.evaluate import evaluate
from kbgate.pipelines.train_joint import train_joint
from tests import tiny

TEXTS = ["明天天气怎么样", "play paper moon", "ガラスの夜をかけて"]


@pytest.fixture(scope="module")
def report(grid_directory, trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("joint")
    kb = tiny.build_kb(directory / "kb.sqlite", ("zh", "en", "ja")).path
    return train_joint(
        grid_directory, directory / "model", kb=kb, settings=JointSettings(backbone=trained.bert, epochs=2)
    )


@pytest.fixture(scope="module")
def classifier(report):
    return Classifier.load(report.model)


def test_train_joint_reports_every_cell_and_adversary(report):
    assert list(report.held_out) == ["en/act", "en/topic", "ja/topic", "zh/act", "zh/topic"]
    adversaries = [(score.target, score.group) for score in report.adversaries]
    assert adversaries == [("language", "act"), ("language", "topic"), ("task", "en"), ("task", "zh")]
    sizes = [report.held_out[f"{language}/topic"].row_count for language in ("en", "ja", "zh")]
    assert report.adversaries[1].majority_rate == max(sizes) / sum(sizes)
    assert (report.model / "network.onnx").exists()
    assert not report.model.with_name("model.checkpoints").exists()


def test_predict_tasks_equals_predict_for_each_task(classifier):
    all_tasks = classifier.predict_tasks(TEXTS)
    assert [row["topic"].label for row in all_tasks] == ["weather", "music", "music"]
    for text, language, row in zip(TEXTS, ("zh", "en", "ja"), all_tasks, strict=True):
        for task in ("topic", "act"):  # ja has no act rows
            single_task = classifier.predict(text, language=language, task=task)
            assert (single_task.label, single_task.score) == (row[task].label, pytest.approx(row[task].score, abs=1e-4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "several tasks.*act, topic"),
        ({"task": "mood"}, "no task 'mood'"),
        ({"task": "act", "language": "fr"}, "en, ja"),
    ],
)
def test_predict_lists_valid_values_for_unknown_task_or_language(classifier, options, message):
    with pytest.raises(KbgateError, match=message):
        classifier.predict("hello", **options)


def test_predict_many_abstains_on_minority_of_rows_with_ambiguous_language(classifier):
    predictions = classifier.predict_many(
        ["播放纸月亮", "음악 틀어줘", "play paper moon", "日本", TEXTS[0]], task="topic"
    )
    assert [prediction.abstain for prediction in predictions] == [False, True, False, True, False]
    with pytest.raises(KbgateError, match="Pass --language"):
        classifier.predict("日本", task="topic")


def test_added_entity_changes_label_without_retraining(report, tmp_path):
    kb = tiny.build_kb(tmp_path / "kb.sqlite", ("zh", "en", "ja"))
    before = Classifier.load(report.model, kb=kb)
    tiny.add_names(kb, ("雾港来信", "novel"))
    labels = [model.predict("搜索雾港来信", task="topic").label for model in (before, before.refreshed())]
    assert labels[0] != labels[1] == "novel"


def test_evaluate_compare_annotate_and_predict_accept_joint_model(report, grid_directory, tmp_path, kbgate):
    topics = grid_directory / "zh" / "topic" / "train.csv"
    assert evaluate(report.model, topics, language="zh").accuracy > 0.9
    assert compare(topics, Side(report.model), Side(report.model), language="zh").passed
    (tmp_path / "in.txt").write_text("\n".join(TEXTS), "utf-8")
    annotate(tmp_path / "in.txt", tmp_path / "out.jsonl", model=report.model, task="topic")
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines())
    assert [row["prediction"]["label"] for row in rows] == ["weather", "music", "music"]
    result = json.loads(kbgate("predict", report.model, TEXTS[1], "--json", "--explain").stdout)
    assert list(result["predictions"]) == list(result["explanations"]) == ["act", "topic"]


def test_train_joint_json_has_stable_keys(grid_directory, tmp_path, capsys):
    (tmp_path / "settings.toml").write_text('preset = "paper"\nword_width = 8\nlstm_width = 8\nepochs = 1', "utf-8")
    arguments = ["train-joint", grid_directory, "-o", tmp_path / "model", "--settings", tmp_path / "settings.toml"]
    app([*map(str, arguments), "--json"], standalone_mode=False)
    output = json.loads(capsys.readouterr().out)
    assert list(output) == ["model", "held_out", "adversaries"]
    assert list(output["held_out"]["en/act"]) == [
        "rows",
        "accuracy",
        "threshold",
        "coverage",
        "precision",
        "network_share",
    ]
    assert list(output["adversaries"][0]) == ["tells", "within", "accuracy", "majority_rate"]
