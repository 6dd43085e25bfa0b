import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from kbgate.cli.app import app
from kbgate.errors import KbgateError
from kbgate.kb.store import KnowledgeBase
from kbgate.model.classifier import Classifier

C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0"}


@pytest.fixture
def run_json(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in-process in ``tmp_path``, and parses its stdout as JSON lines."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        app(list(map(str, arguments)), prog_name="kbgate", standalone_mode=False)
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run_command


def test_version_option_prints_package_version(kbgate):
    assert kbgate("--version").stdout == f"kbgate {version('kbgate')}\n"


def test_chinese_paths_work_in_c_locale(kbgate, tmp_path):
    (tmp_path / "歌单.txt").write_text("纸月亮\n", "utf-8")
    kb = "我的 库/kb%20a?.sqlite"
    kbgate("kb", "import", "歌单.txt", "--type", "歌曲", "--kb", kb, env=C_LOCALE)
    assert (tmp_path / kb).is_file()
    kbgate("annotate", "-", "-o", "结果.jsonl", "--kb", kb, "--workers", 2, env=C_LOCALE, stdin="放纸月亮🎵\n")
    row = json.loads((tmp_path / "结果.jsonl").read_bytes())
    assert (row["text"], row["domains"]) == ("放纸月亮🎵", ["歌曲"])


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms reject non-UTF-8 file names")
def test_commands_handle_non_utf8_file_name(run_json, kb, model, rows, tmp_path):
    name = os.fsdecode("语料.csv".encode("gbk"))
    shutil.copy(rows, name)
    with open(name, "a", encoding="utf-8") as stream:  # noqa: PTH123
        stream.write("播放纸月亮,music\n")
    assert run_json("check", name, "--json")[0]["findings"][0]["path"] == r"\xd3\xef\xc1\xcf.csv"
    import_command = "kb", "import", name, "--name-column", "text", "--type", "song", "--kb", "new.sqlite", "--json"
    assert [run_json(*import_command)[0]["status"] for _ in range(2)] == ["changed", "unchanged"]
    with pytest.raises(KbgateError, match="rename that"):
        run_json("kb", "guard", name, "--model", model, "--kb", kb.path)


@pytest.mark.parametrize(
    ("redirection", "message"), [("<&-", "Error: Standard input is closed."), ("</dev/null >&-", "no rows")]
)
def test_closed_stream_reports_error_without_traceback(tmp_path, redirection, message):
    command = f'"$0" -m kbgate kb import - --source s --type song --kb kb.sqlite {redirection}'
    process = subprocess.run(["sh", "-c", command, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert (process.returncode, message in process.stderr, "Traceback" in process.stderr) == (1, True, False)


@pytest.mark.parametrize("argument", ["rows.csv", "-"])
def test_file_passed_as_text_suggests_annotate(run_json, kb, model, rows, argument):
    for command in (("predict", model), ("link", "--kb", kb.path)):
        with pytest.raises(KbgateError, match=f"kbgate annotate {argument} -o -"):
            run_json(*command, argument)


def test_predict_accepts_text_that_resembles_file_name(run_json, model, tmp_path):
    (tmp_path / "天气").touch()
    texts = ["天气", "missing.csv", "啊" * 300 + ".txt"]
    assert [row["text"] for row in run_json("predict", model, *texts, "--json")] == texts


def test_predict_rejects_invalid_device_for_any_model(run_json, model):
    with pytest.raises(KbgateError, match="no device 'gpu'"):
        run_json("predict", model, "播放纸月亮", "--device", "gpu")


def test_output_cannot_replace_model_or_corpus_file(run_json, model, rows, tmp_path):
    shutil.copytree(model, "model")
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/music.txt").write_text("播放纸月亮\n", "utf-8")
    commands = (
        ("evaluate", "model", "corpus", "--report"),
        ("compare", "corpus", "--model", model, "--new-model", "model", "--report"),
        ("annotate", "corpus", "--model", "model", "-o"),
    )
    for command in commands:
        for output in ("model/kbgate-model.json", "model/linear-0.safetensors", "corpus/music.txt"):
            with pytest.raises(KbgateError, match="would replace the input"):
                run_json(*command, output, "--overwrite")
    assert Classifier.load("model").predict("播放纸月亮").label == "music"


def test_dash_output_does_not_create_file(run_json, kb, model, rows, tmp_path):
    for command in (
        ("kb", "export", "-", "--format", "csv", "--kb", kb.path),
        ("evaluate", model, rows, "--report", "-"),
        ("train", rows, "-o", "-", "--preset", "fast"),
    ):
        with pytest.raises(KbgateError, match="standard output"):
            run_json(*command)
    assert not (tmp_path / "-").exists()


def test_annotate_accepts_corpus_directory(run_json, kb, tmp_path):
    (tmp_path / "bot/data").mkdir(parents=True)
    (tmp_path / "bot/data/nlu.yml").write_text("nlu:\n- intent: play\n  examples: |\n    - 放[纸月亮](song)\n", "utf-8")
    for _ in range(2):
        output = run_json("annotate", "bot", "-o", "bot/out.jsonl", "--kb", kb.path, "--overwrite", "--json")
        assert output == [{"rows": 1, "rejected": 0}]
    row = json.loads((tmp_path / "bot/out.jsonl").read_bytes())
    assert (row["text"], row["label"], row["domains"]) == ("放纸月亮", "play", ["music"])


def test_kb_change_commands_print_json(run_json, tmp_path):
    (tmp_path / "songs.txt").write_text("纸月亮\n雾港来信\n", "utf-8")
    for command, expected in [
        ("add --from songs.txt --type song", {"added": 2, "changed": True, "version": 1}),
        ("add 纸月亮 --type song", {"added": 0, "changed": False, "version": None}),
        ("remove 纸月亮 --dry-run", {"changed": True, "version": None}),
        ("block 今天", {"blocked": 1, "changed": True, "version": 2}),
        ("block --list", ["今天"]),
        ("unblock 今天", {"unblocked": 1, "changed": True, "version": 3}),
        ("configure", {"casefold": True, "simplify": True, "min_length": 2, "version": 2}),
        ("drop-source manual", {"removed": 2, "changed": True, "version": 4}),
        ("rollback", {"restored": 3, "added": 2, "removed": 0, "changed": True, "version": 5}),
        ("export names.csv", {"facts": 2}),
        ("snapshot copy.sqlite", {"version": 5}),
    ]:
        assert run_json("kb", *command.split(), "--kb", "new.sqlite", "--json") == [expected]


def test_moved_redirect_file_replaces_its_previous_rules(run_json, tmp_path):
    for directory, rule in (("old directory", "song,music"), ("new", "song,radio"), ("other", "dish,cookbook")):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "rules.csv").write_text(f"type,domain\n{rule}\n", "utf-8")
    redirect_command = "kb", "redirect", "--kb", "new.sqlite", "--json"
    run_json(*redirect_command, "old directory/rules.csv")
    run_json(*redirect_command, "other/rules.csv")
    with pytest.raises(KbgateError, match=f"pass --source '{tmp_path}/old directory/rules.csv'"):
        run_json(*redirect_command, "new/rules.csv")
    run_json(*redirect_command, "new/rules.csv", "--source", tmp_path / "old directory/rules.csv")
    assert [rule[:2] for rule in KnowledgeBase.open("new.sqlite").get_redirects()] == [
        ("dish", "cookbook"),
        ("song", "radio"),
    ]


def test_moved_manifest_replaces_its_previous_rules(run_json, tmp_path):
    (tmp_path / "songs.txt").write_text("纸月亮\n", "utf-8")
    source = '[[source]]\nname = "songs"\nkind = "table"\npath = "../songs.txt"\ntype = "song"\n'
    for directory, domain in (("old", "music"), ("new", "radio")):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "kb.toml").write_text(f'{source}[redirects]\nsong = "{domain}"\n', "utf-8")
        run_json("kb", "build", f"{directory}/kb.toml", "--kb", "new.sqlite", "--overwrite", "--json")
    assert run_json("link", "纸月亮", "--kb", "new.sqlite", "--json")[0]["domains"] == ["radio"]
    assert list(KnowledgeBase.open("new.sqlite").get_setting("manifests")) == [str(tmp_path / "new/kb.toml")]


@pytest.mark.parametrize(("name", "kind"), [("user.txt", "jieba"), ("a.scel", "scel"), ("a.dict.yaml", "rime")])
def test_import_rejects_word_dictionary(run_json, tmp_path, name, kind):
    (tmp_path / name).write_text("纸月亮 5 n\n林小满 2 nr\n", "utf-8")
    import_command = "kb", "import", name, "--type", "song", "--kb", "new.sqlite", "--json"
    with pytest.raises(KbgateError, match=f'kind = "{kind}"'):
        run_json(*import_command)
    assert not (tmp_path / "new.sqlite").exists()
    assert run_json(*import_command, "--format", "lines")[0]["added"] == 2


def test_snapshot_does_not_replace_file_at_index_path(run_json, kb, tmp_path):
    (tmp_path / "copy.index").write_text("existing", "utf-8")
    with pytest.raises(KbgateError, match=r"copy\.index already exists"):
        run_json("kb", "snapshot", "copy", "--kb", kb.path)
    assert (tmp_path / "copy.index").read_text("utf-8") == "existing"
