import json
from contextlib import nullcontext
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbgate import Classifier, KbgateError, Settings, progress
from kbgate.evaluation import batches
from kbgate.evaluation.batches import LogBatch
from kbgate.files.corpus import read_corpus
from kbgate.files.spans import read_spans
from kbgate.pipelines.feedback.sampling import Candidate, CandidatePool, choose_diverse
from kbgate.pipelines.feedback.selection import select_rows
from kbgate.pipelines.feedback.sheets import _format_span_cell
from kbgate.pipelines.train import train
from tests import tiny

LOG = ["播放林小满的雾港来信", "=1+1", "[1]", "播放[纸月亮](song)", "红烧肉怎么做", "订一张去北京的机票"]


def get_slots(entities):
    return [(entity.start, entity.end, entity.slot) for entity in entities]


def test_select_prefers_uncertain_rows_and_counts_duplicates_once(model, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_MAX_WINDOW_TEXTS", 7)
    known, novel = [example.text for example in tiny.build_examples()], ["订一张机票", "帮我订一张机票", "设个闹钟"]
    lines = [*novel, *known, "订一张 机票！", "订一张机票", "长" * 1_001, "已经标注"]
    (tmp_path / "log.txt").write_text("\n".join(lines), "utf-8")
    (tmp_path / "done.csv").write_text("text,label\n已经標註,music\n", "utf-8")
    arguments = "select", "log.txt", "--model", model, "--exclude", "done.csv"
    result = json.loads(run_cli(*arguments, "-n", 1_000, "--json"))
    counts = {row["text"]: row["count"] for row in result["selected"]}
    assert (result["rows"], counts.keys(), counts[novel[0]]) == (len(lines), {*known, *novel}, 3)
    assert set(list(counts)[:3]) == set(novel)
    assert f"Selected 2 of {len(lines)} rows." in run_cli(*arguments, "-n", 2)


def test_lone_surrogate_is_written_as_replacement_character(model, tmp_path):
    select_rows([{"text": "播放\ud83c纸月亮"}], model, output=(sheet := tmp_path / "sheet.csv"))
    assert [example.text for example in read_corpus(sheet)] == ["播放\ufffd纸月亮"]


def test_near_duplicates_and_outliers_are_chosen_after_one_text_of_each_cluster():
    texts = [f"{stem}{suffix}" for stem in ("订一张去北京的机票", "定一个明早的闹钟") for suffix in "吧啊呀呢"]
    chosen = choose_diverse([Candidate(text, 1, 1, 1.0, 0) for text in ("魑魅魍魉魃魈魁", "", *texts)], 2)
    assert sorted(candidate.text[0] for candidate in chosen) == ["定", "订"]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=120), st.integers(1, 9))
def test_pool_is_bounded_and_independent_of_order_with_exact_counts(numbers, capacity):
    def sample_counts(values):
        pool = CandidatePool(capacity, ())
        for value in values:
            pool.add_batch(LogBatch([f"text {value}"], [1], [1]), np.array([[0.5, value / 100]]))
            assert len(pool._candidates) <= 2 * capacity
        return {int(item.text[5:]): item.count for item in pool.list_candidates()}

    counts = sample_counts(numbers)
    assert counts == sample_counts(sorted(numbers)) == {value: numbers.count(value) for value in counts}
    assert len(counts) == min(capacity, len(set(numbers)))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".jsonl"])
def test_sheet_reads_back_as_corpus_with_spans(slot_model, tmp_path, suffix):
    classifier, output = Classifier.load(slot_model), tmp_path / f"sheet{suffix}"
    rows = select_rows({"text": LOG}, classifier, output=output).rows
    predictions = classifier.parse_many(row.text for row in rows)
    assert sorted(row.text for row in rows) == sorted(LOG)
    assert [(example.text, example.label, get_slots(example.entities)) for example in read_corpus(output)] == [
        (row.text, prediction.label, get_slots(prediction.entities))
        for row, prediction in zip(rows, predictions, strict=True)
    ]


@given(st.text('a[](){}:"1', min_size=1, max_size=8), st.sampled_from(["city", "city:origin", "a(b)"]), st.data())
def test_span_cell_round_trips(text, slot, data):
    bounds = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=4)))
    expected = [(start, end, slot) for start, end in zip(bounds[::2], bounds[1::2], strict=False)]
    cell = _format_span_cell(text, [dict(zip(("start", "end", "slot"), span, strict=True)) for span in expected])
    assert [(span.start, span.end, span.learned_slot) for span in read_spans(cell, text)] == expected


def test_corrected_sheet_teaches_new_label(model, rows, tmp_path):
    sheet, texts = tmp_path / "sheet.jsonl", [f"订一张去{city}的机票" for city in ("北京", "上海", "广州", "成都")]
    select_rows({"text": texts}, model, output=sheet)
    records = [json.loads(line) for line in sheet.read_bytes().splitlines()]
    assert "entities" not in records[0]
    sheet.write_text("\n".join(json.dumps(record | {"label": "travel"}) for record in records))
    retrained = train([rows, sheet], tmp_path / "model", settings=Settings(preset="fast")).model
    assert Classifier.load(retrained).predict("订去西安的机票").label == "travel"


def test_label_studio_tasks_match_configuration_and_read_back(slot_model, tmp_path):
    [row] = select_rows({"text": LOG[:1]}, slot_model, output=tmp_path / "tasks.json").rows
    [task], view = json.loads((tmp_path / "tasks.json").read_bytes()), ElementTree.parse(tmp_path / "tasks.xml")
    for result in task["predictions"][0]["result"]:
        control = view.find(f"*[@name='{result['from_name']}'][@toName='{result['to_name']}']")
        assert control.tag.lower() == result["type"]
        assert result["value"][result["type"]][0] in [option.get("value") for option in control]
    (tmp_path / "export.json").write_text(json.dumps([{"data": task["data"], "annotations": task["predictions"]}]))
    [example] = read_corpus(tmp_path / "export.json")
    assert (example.text, example.label) == (row.text, "music")
    assert get_slots(example.entities) == [(2, 5, "singer_name"), (6, 10, "song_name")]


def test_select_reports_progress_of_every_row(model):
    steps = []
    with progress.report_to(lambda description, _: nullcontext(steps.append if description == "Scoring" else int)):
        select_rows({"text": LOG * 3}, model)
    assert sum(steps) == 3 * len(LOG)


def test_select_rejects_bad_arguments_and_writes_nothing(model, rows, tmp_path):
    (tmp_path / "tasks.xml").write_text("existing")
    before = sorted(tmp_path.iterdir())
    for arguments, message in [
        ({"output": rows, "overwrite": True}, "replace the input"),
        ({"output": tmp_path / "sheet.doc"}, "suffixes"),
        ({"output": tmp_path / "tasks.json"}, "--overwrite"),
        ({"count": 10_001}, "from 1 to 10,000"),
        ({"output": tmp_path / "sheet.csv", "exclude": rows}, "Nothing to select"),
    ]:
        with pytest.raises(KbgateError, match=message):
            select_rows(rows, model, **arguments)
    assert sorted(tmp_path.iterdir()) == before
