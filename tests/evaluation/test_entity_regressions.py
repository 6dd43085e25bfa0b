"""Slots and IDs in evaluate, compare, the guard and the reports."""

import json

import pytest

from kbgate import Classifier, Fact, KbgateError
from kbgate.pipelines.changes import set_guard
from kbgate.pipelines.compare import Side, compare
from kbgate.pipelines.evaluate import evaluate
from kbgate.pipelines.guard import Guard, GuardError
from kbgate.pipelines.importing import import_names
from kbgate.pipelines.reports.pages import ReportFile
from tests.evaluation.conftest import SONG

ROWS = [
    {"text": "播放雾港来信", "label": "music", "entities": [[2, 6, "song_name"]], "gold_ids": ["s1"]},
    {"text": "播放林小满的雾港来信", "label": "music", "gold_ids": ["s1"]},
    {"text": "红烧肉怎么做", "label": "cookbook", "entities": [[0, 3, "dish_name"]]},
    {"text": "明天天气如何", "label": "weather"},
]
INCORRECT_ROW = {"text": "我要听雾港来信", "label": "music", "entities": [[3, 7, "album"]], "gold_ids": ["s9"]}
COVER = Fact("雾港来信", "song", id="s2", popularity=900, related=("周远航",))


def write_rows(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_evaluate_scores_only_rows_with_entity_labels(slot_model, run_cli, tmp_path, page):
    file = write_rows(tmp_path / "test.jsonl", [*ROWS, INCORRECT_ROW])
    entities = json.loads(run_cli("evaluate", slot_model, file, "--json", "--report", "report.html"))["entities"]
    slots = [list(slot.values()) for slot in entities.pop("slots")]
    assert slots == [["album", 1, 0, 0, 0], ["dish_name", 1, 1, 1, 1], ["song_name", 1, 0.5, 1, 2 / 3]]
    ratios = dict.fromkeys(("slot_f1", "frame_accuracy", "id_accuracy"), 2 / 3)
    assert entities == {"span_rows": 3, "id_rows": 3, "span_f1": 1} | ratios
    assert run_cli("evaluate", slot_model, file).splitlines()[-1].split() == ["ID", "accuracy", "66.67%", "3", "rows"]
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#entity-metrics b").all_inner_texts() == ["66.7%"] * 3
    cells = page.locator("#entity-errors td.wide").all_inner_texts()
    assert cells == ["album=雾港来信, #s9", "song_name=雾港来信 #s1"]


def test_evaluate_accepts_loaded_classifier_and_rows_in_memory(slot_model, records_kb, tmp_path):
    expected, classifier = evaluate(slot_model, write_rows(tmp_path / "test.jsonl")), Classifier.load(slot_model)
    assert evaluate(classifier, iter(ROWS), report=ReportFile(tmp_path / "report.html")) == expected
    frame = pytest.importorskip("pandas").DataFrame(ROWS)
    assert evaluate(classifier, frame) == expected
    with records_kb.change("add a cover") as change:
        change.add([COVER])
    assert evaluate(classifier, ROWS, kb=records_kb.path).entities.id_accuracy == 0.5
    with pytest.raises(KbgateError, match="cannot apply to a loaded Classifier"):
        evaluate(classifier, ROWS, device="cpu")


def test_compare_fails_if_only_id_changes(slot_model, records_kb, run_cli, capsys, tmp_path, page):
    with records_kb.change("add a cover") as change:
        change.add([COVER])
    file, report = write_rows(tmp_path / "test.jsonl"), tmp_path / "report.html"
    with pytest.raises(KbgateError, match=r"regression\. ID accuracy decreases by 50\.00 points"):
        run_cli("compare", file, "--model", slot_model, "--kb", records_kb.path, "--report", report)
    assert "line 1: 播放雾港来信  song_name=雾港来信 #s1 → song_name=雾港来信 #s2" in capsys.readouterr().out
    page.goto(report.as_uri())
    assert page.locator("#entity-changes td.broken").count() == 1

    result = compare(ROWS, Side(slot_model, records_kb.path), max_drop=50).to_json()
    assert (result["passed"], result["changes"], result["entities"]["broken"]) == (True, [], 1)
    assert [(name["name"], name["change"], name["broken"]) for name in result["names"]] == [("雾港来信", "reranked", 1)]
    reverted = compare(ROWS, Side(slot_model, records_kb.path), Side(kb=slot_model.parent / "kb.sqlite"))
    assert (reverted.passed, reverted.entities.fixed) == (True, 1)


def test_compare_scores_ids_without_labels_and_counts_row_once(slot_model, records_kb):
    with records_kb.change("retype") as change:
        change.remove([SONG.name])
        change.add([Fact(SONG.name, "novel")])
    row = {"text": "搜索雾港来信", "gold_ids": ["s1"]}
    assert not compare([row], Side(slot_model, records_kb.path)).passed
    comparison = compare([row | {"label": "music"}], Side(slot_model, records_kb.path))
    assert (comparison.broken, comparison.entities.broken) == (1, 1)
    assert [(effect.change, effect.broken) for effect in comparison.names] == [("retyped", 1)]


def test_guard_rejects_popularity_change_that_breaks_id(slot_model, records_kb, tmp_path):
    def import_songs(popularity):
        (tmp_path / "songs.csv").write_text(f"id,name,popularity\na,海风邮局,50\nb,海风邮局,{popularity}\n", "utf-8")
        return import_names(tmp_path / "songs.csv", records_kb, type="song")

    import_songs(10)
    file = write_rows(tmp_path / "test.jsonl", [{"text": "播放海风邮局", "label": "music", "gold_ids": ["a"]}])
    set_guard(records_kb, Guard(file, slot_model))
    version = import_songs(20).version
    with pytest.raises(GuardError, match=r"(?s)ID accuracy decreases.*reranked; song from songs\.csv.*#a' to .*#b"):
        import_songs(90)
    assert records_kb.version == version


def test_guard_rejects_name_that_breaks_span(model, kb, tmp_path):
    row = {"text": "我要听纸月亮吧", "label": "music", "entities": [[3, 6, "song"]]}
    set_guard(kb, Guard(write_rows(tmp_path / "test.jsonl", [row]), model))
    (tmp_path / "songs.txt").write_text("纸月亮吧\n", "utf-8")
    with pytest.raises(GuardError, match=r"(?s)Slot F1 decreases.*Frame accuracy decreases.*'纸月亮吧' \(added"):
        import_names(tmp_path / "songs.txt", kb, type="song")


def test_compare_names_record_that_matches_only_by_sound(slot_model, records_kb):
    with records_kb.change("add") as change:
        change.add([Fact("海风邮局", "song", id="s3")])
    comparison = compare(
        [{"text": "播放海峰邮局", "label": "music", "gold_ids": []}], Side(slot_model, records_kb.path)
    )
    assert [(effect.name, effect.change, effect.broken) for effect in comparison.names] == [("海风邮局", "added", 1)]
