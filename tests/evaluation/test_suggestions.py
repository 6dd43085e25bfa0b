import json

import pytest

from kbgate import Classifier, Fact, KbgateError, Settings
from kbgate.files.name_lists import read_names
from kbgate.files.writers import write_table
from kbgate.pipelines.feedback import observations
from kbgate.pipelines.feedback.observations import BoundedCounter
from kbgate.pipelines.feedback.suggestions import COLUMNS, Suggestion, _format_row, suggest_names
from kbgate.pipelines.opening import InferenceConfig
from kbgate.pipelines.train import train
from tests import tiny

NAMES = tiny.get_names()
LOG = [
    *(f"{prefix}{name}" for prefix in ("播放", "我要听") for name in NAMES["song"]),
    *(f"教我做{name}" for name in NAMES["dish"]),
    *("播放海风邮局", "我要听海風郵局。", "播放海风邮局", "播放海风邮局"),
    *["播放雾港莱信"] * 3,
    *["教我做椒盐皮皮虾", "明天天气怎么样"] * 2,
    "播放孤灯夜雨",
]
EXPECTED = [
    ("海风邮局", "song", None, None, 4, None),
    ("雾港来信", "song", "雾港莱信", "s1", 3, "phonetic"),
    ("椒盐皮皮虾", "dish", None, None, 2, None),
]


@pytest.fixture(params=["model", "slot_model"])
def any_model(request):
    return request.getfixturevalue(request.param)


def test_suggestions_are_missing_names_and_aliases_by_count(any_model, records_kb):
    config = InferenceConfig(kb=records_kb.path)
    report = suggest_names({"text": LOG}, any_model, config=config)
    assert ([suggestion[:-1] for suggestion in report.suggestions], report.row_count) == (EXPECTED, len(LOG))
    assert suggest_names({"text": LOG}, any_model, 1, config=config).suggestions == report.suggestions[:1]
    assert suggest_names({"text": LOG}, any_model, min_count=3, config=config).suggestions == report.suggestions[:2]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl"])
def test_kb_add_accepts_suggestions(slot_model, records_kb, run_cli, tmp_path, suffix):
    (tmp_path / "log.txt").write_text("\n".join(LOG), "utf-8")
    arguments, commit_id = (
        ("kb", "suggest", "log.txt", "--model", slot_model, "--kb", records_kb.path),
        records_kb.commit_id,
    )
    assert run_cli(*arguments, "-o", f"new{suffix}").startswith("3 suggestions")
    assert records_kb.commit_id == commit_id
    run_cli("kb", "add", "--from", f"new{suffix}", "--kb", records_kb.path)
    new, alias = Classifier.load(slot_model, kb=records_kb).parse_many(["播放海风邮局", "播放雾港莱信"])
    assert [(entity.name, entity.id, entity.match) for entity in (*new.entities, *alias.entities)] == [
        ("海风邮局", None, "exact"),
        ("雾港来信", "s1", "exact"),
    ]
    assert json.loads(run_cli(*arguments, "--json"))["suggestions"] == []


def test_blocked_and_removed_names_are_not_suggested(slot_model, records_kb):
    with records_kb.change("import") as change:
        change.replace_source("menu", [Fact("椒盐皮皮虾", "dish")], origin="menu")
        change.remove(["椒盐皮皮虾"])
        change.block(["海风邮局"])
    report = suggest_names({"text": LOG}, slot_model, config=InferenceConfig(kb=records_kb.path))
    assert [suggestion.name for suggestion in report.suggestions] == ["雾港来信"]


@pytest.mark.parametrize("alias", ["雨、のち晴れ", "a|b", "=1+1", "[1]"])
def test_alias_with_separator_stays_one_alias(tmp_path, alias):
    write_table(tmp_path / "new.csv", COLUMNS, [_format_row(Suggestion("晴れ", "song", alias, "007", 2, "typo", ""))])
    assert [(fact.aliases, fact.id, fact.popularity) for fact in read_names(tmp_path / "new.csv")] == [
        ((alias,), "007", None)
    ]


def test_bounded_counter_keeps_frequent_keys(monkeypatch):
    monkeypatch.setattr(observations, "COUNTER_CAPACITY", 10)
    counter = BoundedCounter()
    for number in range(1_000):
        counter.add("frequent" if number >= 500 and number % 5 == 0 else number, number, 1)
    assert counter.was_pruned
    assert len(list(counter)) <= 20
    assert ("frequent", 500, 100) in counter


def test_suggest_rejects_text_only_model_and_input_as_output(model, rows, tmp_path):
    with pytest.raises(KbgateError, match="replace the input"):
        suggest_names(rows, model, output=rows, overwrite=True)
    with pytest.raises(KbgateError, match="Train it with --kb"):
        suggest_names(rows, train(rows, tmp_path / "text-only", settings=Settings(preset="fast")).model)
