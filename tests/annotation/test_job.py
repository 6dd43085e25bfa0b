import csv
import gzip
import json

import openpyxl
import pytest

from kbgate import limits
from kbgate.cli.app import app
from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import read_texts
from kbgate.linking import search
from kbgate.model.classifier import Classifier
from kbgate.pipelines.annotation.job import annotate
from tests.files.serializers import TABLE_SERIALIZERS, write_file


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def annotate_file(kb, tmp_path):
    def annotate_file(name, content, output="out.jsonl", **options):
        annotate(write_file(tmp_path / name, content), tmp_path / output, kb=kb, **options)
        return tmp_path / output

    return annotate_file


def test_annotate_preserves_input_fields_and_adds_mentions(annotate_file):
    (row,) = read_jsonl(annotate_file("in.csv", "id,text\n007, 放小满的紙月亮\n"))
    assert all(0 < mention.pop("score") <= 1 for mention in row["mentions"])
    assert row == {
        "id": "007",
        "text": " 放小满的紙月亮",
        "mentions": [
            {"start": 2, "end": 4, "text": "小满", "types": ["singer"], "domains": ["music"], "entities": ["林小满"]},
            {"start": 5, "end": 8, "text": "紙月亮", "types": ["film", "song"], "domains": ["music", "video"]},
        ],
        "domains": ["music", "video"],
    }


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_json_fields_are_copied_verbatim(annotate_file, name):
    input_fields = '{"n": 1.10, "big": 123456789012345678901234567890, "nested": {"a": [null, "}"]}, "text": null'
    content = input_fields + "}" if name == "in.jsonl" else f"[{input_fields}}}]"
    assert annotate_file(name, content).read_text("utf-8") == input_fields + ',"mentions":[],"domains":[]}\n'


@pytest.mark.parametrize("file_name", TABLE_SERIALIZERS)
def test_rows_are_identical_for_every_input_format(annotate_file, file_name):
    header, rows = ("text", "id"), [("放林小满的纸月亮", "007"), ("今天天气怎么样", "1.10"), ("看小说雾港来信", "no")]
    output_rows = read_jsonl(annotate_file(file_name, TABLE_SERIALIZERS[file_name](header, rows)))
    assert [(row["text"], row["id"]) for row in output_rows] == rows
    assert [row["domains"] for row in output_rows] == [["music", "video"], [], ["novel"]]


def test_output_is_independent_of_worker_count(model, write_log, tmp_path):
    rows = write_log(30_000)
    for workers in (1, 3):
        assert annotate(rows, tmp_path / f"{workers}.jsonl", model=model, workers=workers) == (30_000, 0)
    assert (tmp_path / "1.jsonl").read_bytes() == (tmp_path / "3.jsonl").read_bytes()
    assert [row["id"] for row in read_jsonl(tmp_path / "3.jsonl")] == list(range(30_000))


def test_stdin_and_stdout_use_utf8_in_c_locale(kb, kbgate):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = kbgate("annotate", "-", "-o", "-", "--kb", kb, "--spans", env=env, stdin="放纸月亮🎵\n")
    assert process.stdout.startswith('{"text":"放纸月亮🎵",')
    assert json.loads(process.stdout)["spans"] == [{"start": 1, "end": 4, "label": "film"}]


def test_link_and_annotate_match_by_sound_only_with_fuzzy(annotate_file, kb, capsys):
    for flags, expected in (([], []), (["--fuzzy"], [("雾港莱信", "phonetic", ["雾港来信"])])):
        app(["link", "看雾港莱信", "--kb", str(kb), "--json", *flags], standalone_mode=False)
        output = annotate_file("in.txt", "看雾港莱信\n", fuzzy=bool(flags), overwrite=True)
        for row in (json.loads(capsys.readouterr().out), *read_jsonl(output)):
            assert [(mention["text"], mention["match"], mention["entities"]) for mention in row["mentions"]] == expected


def test_empty_input_produces_empty_output(annotate_file):
    assert annotate_file("in.jsonl", "").read_bytes() == b""


def test_spreadsheet_output_escapes_formulas(annotate_file):
    content = '{"text": "=放小满的纸月亮"}\n{"text": "你好", "n": 1.10}\n'
    table = [
        ["text", "n", "mentions", "domains"],
        ["=放小满的纸月亮", "", "小满 (singer); 纸月亮 (film|song)", "music|video"],
        ["你好", "1.10", "", ""],
    ]
    sheet = openpyxl.load_workbook(xlsx := annotate_file("in.jsonl", content, "out.xlsx")).active
    assert [[cell.value or "" for cell in row] for row in sheet] == table
    assert sheet["A2"].data_type == "s"
    table[1][0] = "'=放小满的纸月亮"
    with (path := annotate_file("in.jsonl", content, "out.csv")).open(encoding="utf-8-sig", newline="") as stream:
        assert list(csv.reader(stream)) == table
    assert next(read_texts(path)).text == next(read_texts(xlsx)).text == "=放小满的纸月亮"


def test_gzip_output_matches_uncompressed_output(annotate_file):
    assert (
        gzip.decompress(annotate_file("a.txt", "纸月亮\n", "out.jsonl.gz").read_bytes())
        == annotate_file("a.txt", "纸月亮\n").read_bytes()
    )


MALFORMED_JSONL = b"".join(
    [
        '{"text": "我想听纸月亮"}\n'.encode() * 20,
        b'{"text": \n{"id": 1}\n{"text": ["a"]}\n{"text": "\xe6\x94"}\n',
        b'{"text": "%s"}\n{"text": "last"}\n' % (b"a" * (limits.MAX_TEXT_LENGTH + 1)),
    ]
)


def test_malformed_row_fails_job_and_leaves_no_output(annotate_file, tmp_path):
    with pytest.raises(KbgateError, match=r"in.jsonl, line 21: .*--rejects"):
        annotate_file("in.jsonl", MALFORMED_JSONL)
    assert not list(tmp_path.glob("out*"))


def test_malformed_rows_are_written_to_rejects_file(annotate_file, tmp_path):
    output = annotate_file(
        "in.jsonl", MALFORMED_JSONL, rejects=tmp_path / "rejects.jsonl", options=TableOptions(encoding="utf-8")
    )
    assert [row["text"] for row in read_jsonl(output)] == ["我想听纸月亮"] * 20 + ["last"]
    rejects = read_jsonl(tmp_path / "rejects.jsonl")
    assert [row["line"] for row in rejects] == [21, 22, 23, 24, 25]
    assert rejects[1]["content"] == '{"id": 1}'


def test_text_with_too_many_matches_is_malformed_row(annotate_file, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MAX_MATCHES_PER_TEXT", 100)
    content = f"我想听纸月亮\n{'纸月亮' * 2_000}\nlast\n"
    with pytest.raises(KbgateError, match=r"line 2: .* overlapping matches"):
        annotate_file("in.txt", content, "failed.jsonl")
    output = annotate_file("in.txt", content, rejects=tmp_path / "rejects.jsonl")
    assert [row["text"] for row in read_jsonl(output)] == ["我想听纸月亮", "last"]
    assert [row["line"] for row in read_jsonl(tmp_path / "rejects.jsonl")] == [2]


def test_malformed_csv_row_does_not_consume_following_lines(annotate_file, tmp_path):
    output = annotate_file("in.csv", 'id,text\n1,"open\n2,b\n3,c,d\n4,e\n', rejects=tmp_path / "rejects.jsonl")
    assert [row["id"] for row in read_jsonl(output)] == ["2", "4"]
    assert [row["content"] for row in read_jsonl(tmp_path / "rejects.jsonl")] == ['1,"open', "3,c,d"]


def test_input_field_conflicting_with_added_field_is_rejected(annotate_file):
    with pytest.raises(KbgateError, match="line 2: the row already has a field 'domains'"):
        annotate_file("in.jsonl", '{"text": "a", "spans": 1}\n{"text": "b", "domains": 1}\n')


def test_existing_files_are_not_replaced_without_overwrite(annotate_file, tmp_path):
    output = annotate_file("a.txt", "first\n")
    with pytest.raises(KbgateError, match="--overwrite"):
        annotate_file("a.txt", "second\n")
    with pytest.raises(KbgateError, match="nothing to resume"):
        annotate_file("a.txt", "second\n", resume=True)
    with pytest.raises(KbgateError, match="line 21"):
        annotate_file("in.jsonl", MALFORMED_JSONL, overwrite=True)
    assert read_jsonl(output)[0]["text"] == "first"
    assert read_jsonl(annotate_file("a.txt", "second\n", overwrite=True))[0]["text"] == "second"
    for name in ("a.txt", "kb.sqlite"):
        with pytest.raises(KbgateError, match="would replace the input"):
            annotate_file("a.txt", "second\n", name, overwrite=True)
    user_file = write_file(tmp_path / "new.jsonl.partial" / "notes", "user data")
    with pytest.raises(KbgateError, match="not created by kbgate"):
        annotate_file("a.txt", "second\n", "new.jsonl")
    assert user_file.exists()


@pytest.mark.parametrize("entities", [True, False])
def test_predictions_match_classifier(model, annotate_file, entities):
    texts, classifier = ["播放林小满的纸月亮", "明天天气怎么样", ""], Classifier.load(model)
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    rows = read_jsonl(annotate_file("in.jsonl", content, model=model, entities=entities))
    predictions = classifier.parse_many(texts) if entities else classifier.predict_many(texts)
    assert [row["prediction"] for row in rows] == [prediction.to_json() for prediction in predictions]
    assert [("entities" in row["prediction"]) for row in rows] == [entities] * 3
    assert [(row["prediction"]["label"], row["domains"]) for row in rows[:2]] == [
        ("music", ["music", "video"]),
        ("weather", []),
    ]
    with annotate_file("in.jsonl", content, "out.csv", model=model, entities=entities).open(
        encoding="utf-8-sig"
    ) as stream:
        first, second, _ = csv.DictReader(stream)
    assert (first["prediction.label"], second["prediction.label"]) == ("music", "weather")
    assert first.get("prediction.entities", "").startswith("林小满 (singer) = 林小满") == entities
