"""Runs the examples in the documentation."""

import importlib
import re
import shutil
from pathlib import Path

import openpyxl
import orjson
import pytest
import yaml

from kbgate import Classifier, KnowledgeBase, Settings
from kbgate.files.corpus import Example
from kbgate.pipelines.guard import Guard
from tests import tiny
from tests.docs.command_lines import COMMANDS, extract_shell_lines
from tests.docs.pages import PAGES, ROOT, get_page_path, parse_blocks

# test_commands skips these slow commands, because other pages run them.
SLOW_COMMANDS = ("demo", "train", "cross-validate", "train-joint", "serve", "annotate")


def get_name_counts():
    return {source.name: source.names for source in KnowledgeBase.open("kb.sqlite").sources()}


def parse_json_blocks(page):
    return [orjson.loads(block.text) for block in parse_blocks(get_page_path(page), "json")]


def assert_row_matches(row, expected):
    """Assert that ``row`` equals ``expected``, except for a model's scores, which the docs only illustrate."""
    for prediction in (row["prediction"], expected["prediction"]):
        for scored in (prediction, *prediction.get("entities", ())):
            scored["score"] = None
    assert row == expected


def test_every_page_with_examples_has_test():
    pages = [page for page in PAGES if page.parent != ROOT and page.stem != "benchmarks"]
    pages_with_examples = [
        page for page in pages if parse_blocks(page, "python") or any(map(extract_shell_lines, parse_blocks(page)))
    ]
    assert [page.name for page in pages_with_examples if f"test_{page.stem.replace('-', '_')}" not in globals()] == []


def test_tutorial(tutorial, tutorial_snapshot):
    before, after = (output.splitlines()[0] for line, output in tutorial.outputs if line.startswith("kbgate predict"))
    assert "→  music" not in before
    assert "→  music" in after
    assert "abstain" not in after
    assert tutorial.get_output("kbgate link").count("→ music") == 2
    assert tutorial.get_output("kbgate compare").endswith("Passed.\n")
    assert tutorial.get_output("classifier.predict") == "music\n"
    assert (tutorial_snapshot / "report.html").is_file()


def test_daily_refresh(runner):
    runner.run_page(get_page_path("daily-refresh"))
    assert runner.get_output("kb refresh").endswith("Nothing changed.\n")
    assert Guard.from_kb(KnowledgeBase.open("kb.sqlite")).file == str(Path("test.csv").absolute())
    assert runner.get_output("kbgate compare").endswith("Passed.\n")


def test_serving(runner):
    runner.run_page(get_page_path("serving"))
    expected, request_with_names = parse_json_blocks("serving")
    response = orjson.loads(runner.get_output("curl"))
    assert response.keys() == expected.keys()
    assert response["kb_version"] == expected["kb_version"]
    assert_row_matches(*response["results"], *expected["results"])
    [result] = runner.server.post("/predict", request_with_names).json()["results"]
    assert [mention["text"] for mention in result["mentions"]] == ["周末慢跑"]
    assert runner.get_output("Live(") == "music 5 None\n"


def test_evaluating(runner):
    runner.run_page(get_page_path("evaluating"))
    accuracy = float(runner.get_output("ReportFile").splitlines()[0])
    assert f"{accuracy:.2%}" in runner.get_output("kbgate evaluate")
    assert runner.get_output("slot_f1") == "1.0\n"


def test_feedback(runner):
    runner.run_page(get_page_path("feedback"))
    assert runner.get_output("kbgate select").startswith("Selected 3 of 10 rows.")
    assert runner.get_output("kb add").startswith("Added 海盐汽水.")
    assert "'我想听海盐汽水' is labeled 'weather'" in runner.get_output("--label-errors")
    assert "Passed." in runner.get_output("--new-model")
    assert runner.get_output("suggest_names") == "3 []\n"


def test_integrations(runner):
    pytest.importorskip("spacy")
    # An editable install registers the entry point only when it is reinstalled.
    importlib.import_module("kbgate.pipelines.spacy_component")
    tiny.write_corpus(Path("train.csv"), tiny.build_examples(per_label=8))
    runner.run_page(get_page_path("integrations"))
    assert runner.get_output("cross_val_score").endswith("['music']\n")
    assert runner.get_output("add_pipe") == "music [('海盐汽水', 'song', '1024')]\n"


def test_files(runner):
    shutil.rmtree("model")
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("March")
    for row in [("用户说法", "去向"), *((example.text, example.label) for example in tiny.build_examples(per_label=6))]:
        sheet.append(row)
    workbook.save("tickets.xlsx")
    runner.run_page(get_page_path("files"))
    assert "30 rows with 5 labels" in runner.get_output("kbgate train")
    assert get_name_counts()["words.txt"] == 2


def test_knowledge_base(runner):
    runner.run_page(get_page_path("knowledge-base"))
    assert "music" in runner.get_output("kb lookup 纸月亮")
    assert "year=2011" in runner.get_output("kb lookup 晴空信箱")
    assert get_name_counts().keys() == {
        "names.csv",
        "titles",
        "manual",
    }  # the rollback to version 3 removed the later sources


def test_linking(runner):
    with Path("names.csv").open("a", encoding="utf-8") as names:
        names.write("今天,song,\n")
    runner.run_line("kbgate kb drop-source names.tsv --kb kb.sqlite")
    runner.run_line("kbgate kb import names.csv --kb kb.sqlite")
    runner.run_page(get_page_path("linking"))
    [console] = parse_blocks(get_page_path("linking"), "console")
    assert runner.get_output("kbgate link") == console.text.partition("\n")[2]


def test_fuzzy_matching(runner):
    runner.run_page(get_page_path("fuzzy-matching"))
    [console] = parse_blocks(get_page_path("fuzzy-matching"), "console")
    assert runner.get_output("kbgate link") == console.text.partition("\n")[2]
    assert runner.get_output("find_near_keys") == "纸月亮 phonetic True\n"


def test_training(runner):
    shutil.rmtree("model")
    tiny.write_corpus(Path("train.csv"), tiny.build_examples(per_label=8))
    runner.run_page(get_page_path("training"))
    assert "→  music" in runner.get_output("kbgate predict")
    assert "over 3 folds" in runner.get_output("cross-validate")
    assert Settings.from_toml("settings.toml").resolve_preset("zh").encoder == "bilstm"


def test_api(runner):
    tiny.write_corpus(Path("train.csv"), tiny.build_examples(per_label=8))
    runner.run_page(get_page_path("api"))
    assert 0 <= float(runner.get_output("held_out.coverage")) <= 1


def test_annotating(runner):
    runner.run_page(get_page_path("annotating"))
    assert_row_matches(orjson.loads(Path("log.jsonl").read_bytes()), *parse_json_blocks("annotating"))
    assert runner.get_output("report.rows") == "1\n"


def test_entities(runner):
    runner.run_page(get_page_path("entities"))
    scores = re.compile(r'"score":[\d.]+')
    prediction = orjson.loads(runner.get_output("播放周远航的青石长街"))["prediction"]
    actual, expected = (
        scores.sub("", orjson.dumps(value).decode()) for value in (prediction, *parse_json_blocks("entities"))
    )
    assert actual == expected
    assert "186017" in runner.get_output("--attribute region")
    assert orjson.loads(runner.get_output("--nbest"))["hypothesis"] == 1
    assert runner.get_output("parse_nbest") == "186017 1 186016\n"


def test_sources(runner):
    runner.run_page(get_page_path("sources"))
    assert get_name_counts().items() >= {"songs": 2, "dishes": 2}.items()
    assert runner.get_output("outcome.status") == "songs unchanged 0 0\ndishes unchanged 0 0\n"


def test_cnprobase(runner):
    runner.run_page(get_page_path("cnprobase"))
    assert KnowledgeBase.open("kb.sqlite").lookup("沙漏")[0].entity == "沙漏恋曲"
    assert "歌手 → music" in runner.get_output("--cnprobase http")
    assert runner.get_output("--cnprobase offline") == runner.get_output("--cnprobase http")


def test_rasa(runner):
    shutil.rmtree("model")
    examples = tiny.build_examples(per_label=8)
    sections = [("lookup", "song", tiny.get_names()["song"])]
    sections += [
        ("intent", label, [example.text for example in examples if example.label == label])
        for label in tiny.TEMPLATES["zh"]
    ]
    nlu = [{kind: name, "examples": "".join(f"- {text}\n" for text in texts)} for kind, name, texts in sections]
    Path("my-bot/data").mkdir(parents=True)
    Path("my-bot/data/nlu.yml").write_text(yaml.safe_dump({"nlu": nlu}, allow_unicode=True), "utf-8")
    runner.run_page(get_page_path("rasa"))
    assert runner.server.post("/model/parse", {"text": "播放雾港来信"}).json()["intent"]["name"] == "music"
    assert "雾港来信" in Path("lookups.yml").read_text("utf-8")


def test_joint(runner):
    for language in ("en", "zh", "ja"):
        examples = tiny.build_examples(language, per_label=6)
        tiny.write_corpus(Path("corpora", language, "topic", "train.csv"), examples)
        if language != "ja":
            acts = [
                Example(f"{example.text} 2", "ask" if example.label == "weather" else "tell") for example in examples
            ]
            tiny.write_corpus(Path("corpora", language, "act", "train.csv"), acts)
    tiny.write_corpus(Path("ja-test.csv"), tiny.build_examples("ja"))
    runner.run_page(get_page_path("joint"))
    assert set(Classifier.load("joint").model.tasks) == {"topic", "act"}
    assert "Accuracy" in runner.get_output("kbgate evaluate")


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in (*SLOW_COMMANDS, "kb build")])
def test_commands(runner, name):
    setup_commands = {
        "compare": ["kb snapshot tomorrow.sqlite"],
        "kb refresh": ["kb build sources.toml"],
        "kb remove": ["kb import catalogue.csv"],
        "kb unblock": ["kb block 今天"],
        "kb drop-source": ["kb import songs.txt --type song"],
    }
    for setup_command in setup_commands.get(name, ()):
        runner.run_line(f"kbgate {setup_command} --kb kb.sqlite")
    example = COMMANDS[name].help.partition("Example: ")[2].strip()
    runner.run_line(example)
    assert runner.get_output(example)
