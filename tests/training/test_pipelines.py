import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from kbgate import Classifier, KbgateError, Settings
from kbgate.cli.app import app
from kbgate.files.corpus import Example
from kbgate.pipelines.evaluate import evaluate
from kbgate.pipelines.train import cross_validate, train
from kbgate.training.hyperparameters import GATE
from kbgate.training.trainer import Trainer
from tests import tiny

FAST = Settings(preset="fast")


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run the CLI in this process, and return its stdout."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def forbidden_fit(monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_: pytest.fail("Training started before the input was rejected."))


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_commands_use_kb_recorded_in_model(run_cli, trained, tmp_path, monkeypatch):
    kb = tiny.build_kb(tmp_path / "kb.sqlite")
    (tmp_path / "settings.toml").write_text('preset = "fast"\nseed = 1', "utf-8")
    stdout = run_cli("train", trained.corpus, "-o", "model", "--kb", "kb.sqlite", "--settings", "settings.toml")
    assert f"{len(tiny.build_examples())} rows with 5 labels" in stdout
    assert "coverage" in stdout
    tiny.add_names(kb, ("雾港来信", "novel"))
    test = tiny.write_corpus(tmp_path / "test.csv", [Example("搜索雾港来信", "novel"), Example("明天下雨吗", "music")])
    monkeypatch.chdir(trained.directory)  # where kb.sqlite is another file
    model = tmp_path / "model"

    scores = json.loads(run_cli("evaluate", model, test, "--json"))
    assert (scores["accuracy"], scores["with_mentions"]) == (0.5, {"rows": 1, "accuracy": 1})
    assert "50.00%" in run_cli("evaluate", model, test)
    result = json.loads(run_cli("predict", model, "搜索雾港来信", "--json", "--explain"))
    assert (result["prediction"]["label"], result["domains"]) == ("novel", ["novel"])
    assert result["explanation"]["mentions"][0]["effect"] > 0.3
    assert "雾港来信 (novel)" in run_cli("predict", model, "搜索雾港来信", "--explain")
    assert json.loads(run_cli("predict", model, "搜索雾港来信", "--json", "--kb", trained.kb))["mentions"] == []


def test_training_is_independent_of_hash_seed(kbgate, trained, tmp_path):
    kbgate("train", trained.corpus, "-o", "model", "--kb", trained.kb, "--preset", "fast", env={"PYTHONHASHSEED": "7"})
    texts = ["播放纸月亮", "搜索别的", "今天冷吗"]
    assert Classifier.load(tmp_path / "model").predict_many(texts) == Classifier.load(trained.fast).predict_many(texts)


def test_evaluate_reports_unknown_labels_and_counts_them_as_errors(trained, tmp_path, caplog):
    test = tiny.write_corpus(tmp_path / "test.csv", [Example("播放纸月亮", "music"), Example("播放纸月亮", "Music")])
    assert evaluate(trained.fast, test).accuracy == 0.5
    assert "line 3, 'Music'" in caplog.text


def test_train_reports_line_numbers_of_conflicts_and_leaks(tmp_path, caplog):
    rows = [
        Example("放纸月亮", "music"),
        Example("放紙月亮 ", "film"),
        Example("看电影", "film"),
        Example("听歌", "music"),
    ]
    corpus, dev = tiny.write_corpus(tmp_path / "train.csv", rows), tiny.write_corpus(tmp_path / "dev.csv", rows[3:])
    train(corpus, tmp_path / "model", dev=dev, settings=FAST)
    for locations in (("train.csv, line 2", "train.csv, line 3"), ("dev.csv, line 2", "train.csv, line 5")):
        assert any(all(location in message for location in locations) for message in caplog.messages)


def test_cross_validate_reports_label_with_single_row(run_cli, tmp_path):
    rows = [example for example in tiny.build_examples(per_label=20) if example.label in ("music", "cookbook")]
    corpus = tiny.write_corpus(tmp_path / "train.csv", [*rows, Example("给妈妈打电话", "telephone")])
    stdout = run_cli("cross-validate", corpus, "--preset", "fast")
    assert "over 10 folds" in stdout
    assert "one text, trained on but not scored: telephone" in stdout
    assert list(tmp_path.iterdir()) == [corpus]


def test_cross_validate_never_scores_training_row(tmp_path):
    rows = [Example(chr(0xAC00 + index) * 3, "abcd"[index % 4]) for index in range(24)] * 2
    report = cross_validate(tiny.write_corpus(tmp_path / "train.csv", rows), folds=2, seeds=2, settings=FAST)
    assert (report.fold_count, len(report.accuracies), len(report.macro_f1s)) == (2, 2, 2)
    assert report.accuracy < 0.5


def test_cross_validate_uses_kb(trained):
    with_kb, without_kb = (cross_validate(trained.corpus, folds=2, kb=kb, settings=FAST) for kb in (trained.kb, None))
    assert with_kb.accuracy > max(0.9, without_kb.accuracy)


def test_cross_validate_logs_each_message_once(trained, caplog):
    with caplog.at_level("INFO"):
        cross_validate(trained.corpus, folds=2, settings=FAST)
    assert caplog.text.count("text-only") == 1


@pytest.mark.parametrize(
    ("per_label", "folds", "message"), [(2, 1, "folds must be at least 2"), (1, 2, "none can be held")]
)
def test_cross_validate_rejects_impossible_folds(tmp_path, per_label, folds, message):
    corpus = tiny.write_corpus(tmp_path / "train.csv", tiny.build_examples(per_label=per_label))
    with pytest.raises(KbgateError, match=message):
        cross_validate(corpus, folds=folds, settings=FAST)


@pytest.mark.usefixtures("forbidden_fit")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kb": "absent.sqlite"}, "absent.sqlite"),
        ({"kb": "foreign.sqlite"}, "foreign.sqlite.*not a"),
        ({"kb": "one-label.csv"}, "one-label.csv.*not a"),
        ({"files": "absent.csv"}, "absent.csv"),
        ({"files": "no-column.csv"}, "no-column.csv.*label"),
        ({"files": "malformed.jsonl"}, "malformed.jsonl, line 2"),
        ({"dev": "malformed.jsonl"}, "malformed.jsonl, line 2"),
        ({"files": "one-label.csv"}, "one-label.csv has only the label 'music'"),
        ({"output": "notes", "overwrite": True}, "notes.*did not write"),
        ({"output": "foreign.sqlite", "overwrite": True}, "foreign.sqlite.*did not write"),
        ({"output": "train.csv", "overwrite": True}, "would replace the input"),
        ({"output": "train.csv/model"}, "Cannot write"),
    ],
)
def test_train_rejects_invalid_input_before_fit_without_side_effects(tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    tiny.write_corpus(tmp_path / "train.csv")
    tiny.write_corpus(tmp_path / "one-label.csv", tiny.build_examples()[:5])
    tiny.write_corpus(tmp_path / "notes" / "user.csv")
    (tmp_path / "no-column.csv").write_text("text,when,who\n放歌,1,a\n", "utf-8")
    (tmp_path / "malformed.jsonl").write_text('{"text": "a", "label": "b"}\n{"text": \n{"text": "c", "label": "d"}\n')
    with closing(sqlite3.connect(tmp_path / "foreign.sqlite")) as foreign:
        foreign.execute("CREATE TABLE user_data (x)")
    before = read_tree(tmp_path)
    with pytest.raises(KbgateError, match=message):
        train(**{"files": "train.csv", "output": "model"} | overrides)
    assert read_tree(tmp_path) == before


def test_train_replaces_model_only_with_overwrite_and_on_success(trained, tmp_path):
    model = shutil.copytree(trained.fast, tmp_path / "model")
    before = read_tree(tmp_path)
    with pytest.raises(KbgateError, match="--overwrite"):
        train(trained.corpus, model, settings=FAST)
    with pytest.raises(KbgateError, match="not a Hugging Face model"):
        train(trained.corpus, model, settings=Settings(backbone=str(tmp_path)), overwrite=True)
    assert read_tree(tmp_path) == before
    train(trained.corpus, model, settings=FAST, overwrite=True)
    assert Classifier.load(model).id != Classifier.load(trained.fast).id
    assert list(tmp_path.iterdir()) == [model]


def test_overwrite_preserves_user_file_in_model_directory(trained, tmp_path):
    model = shutil.copytree(trained.fast, tmp_path / "model")
    (model / "notes.txt").write_text("user data", "utf-8")
    with pytest.raises(KbgateError, match=r"notes\.txt"):
        train(trained.corpus, model, settings=FAST, overwrite=True)
    assert (model / "notes.txt").read_text("utf-8") == "user data"


def test_saved_model_records_hyperparameters(trained):
    hyperparameters = Classifier.load(trained.fast).model.settings["hyperparameters"]
    assert list(hyperparameters) == ["split", "linear", "gate", "augmentation", "calibration", "network"]
    assert hyperparameters["gate"]["hidden_width"] == GATE.hidden_width


def test_train_and_cross_validate_json_has_stable_keys(run_cli, trained):
    output = json.loads(run_cli("train", trained.corpus, "-o", "model", "--preset", "fast", "--json"))
    assert list(output) == ["model", "rows", "labels", "held_out"]
    output = json.loads(run_cli("cross-validate", trained.corpus, "--preset", "fast", "--folds", 2, "--json"))
    assert list(output) == ["accuracy", "folds", "accuracies", "macro_f1s", "unscored_labels"]


def test_train_takes_columns_and_iterators(tmp_path):
    examples = tiny.build_examples()
    columns = {"text": [row.text for row in examples[::2]], "label": [row.label for row in examples[::2]]}
    report = train(columns, tmp_path / "model", dev=((row.text, row.label) for row in examples[1::2]), settings=FAST)
    assert (report.row_count, report.held_out.row_count) == (len(examples[::2]), len(examples[1::2]))


def test_cross_validate_writes_predictions_that_match_its_accuracy(tmp_path):
    pairs = [(row.text, row.label) for row in tiny.build_examples()]
    report = cross_validate(pairs, folds=2, settings=FAST, output=tmp_path / "predictions.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_bytes().splitlines()]
    assert [(row["text"], row["label"]) for row in rows] == pairs
    assert sum(row["predicted"] == row["label"] for row in rows) / len(rows) == pytest.approx(report.accuracy)
    with pytest.raises(KbgateError, match="--overwrite"):
        cross_validate(pairs, folds=2, settings=FAST, output=tmp_path / "predictions.jsonl")


def test_frozen_ensemble_members_with_same_backbone_are_saved(trained, tmp_path):
    settings = Settings(
        backbone=trained.bert, epochs=1, fine_tune=False, encoder="textcnn", frozen_twin=True, quantize=False
    )
    model = train(tiny.build_examples(per_label=4), tmp_path / "model", settings=settings).model
    assert Classifier.load(model).predict("播放纸月亮").score > 0
