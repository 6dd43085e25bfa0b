import shlex
import socket

import pytest

from kbgate import Classifier, KbgateError, Settings
from kbgate.cli.app import app
from kbgate.files.corpus import read_corpus
from kbgate.pipelines.checking import check_examples
from kbgate.pipelines.demo import COMMON_PHRASES, CORPUS_FILE, NAMES_FILE, NEW_RECORDS, NEW_TITLES, run_demo

FAST_SETTINGS = Settings(preset="fast")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(4))
def test_added_names_route_correctly_without_retraining(tmp_path, seed):
    report = run_demo(tmp_path, FAST_SETTINGS.with_overrides(seed=seed))
    assert [
        result for result in report.new_titles + report.common_phrases if not result.is_correct or result.after.abstain
    ] == []
    assert not all(result.before.label == result.case.expected_label for result in report.new_titles)
    assert [result.is_correct for result in report.records] == [True, True]


def test_demo_prints_predictions_for_unseen_texts_and_runnable_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    app(["demo", "--preset", "fast"], standalone_mode=False)
    stdout, directory = capsys.readouterr().out, tmp_path / "kbgate-demo"
    classifier, examples = Classifier.load(directory / "model"), read_corpus(directory / CORPUS_FILE)
    bundled_text = (directory / NAMES_FILE).read_text("utf-8") + (directory / CORPUS_FILE).read_text("utf-8")
    assert not check_examples(examples).findings
    assert [fact for fact in (*NEW_RECORDS, *(case.fact for case in NEW_TITLES)) if fact.name in bundled_text] == []
    assert stdout.partition("Lin Xiaoman")[2].splitlines()[3].split() == ["song", "海盐汽水", "ID", "2048"]
    for case in NEW_TITLES + COMMON_PHRASES:
        assert case.text not in {example.text for example in examples}
        prediction = classifier.predict(case.text)
        after = stdout.partition(f"{case.text}  ({case.gloss})\n")[2].splitlines()[1]
        assert f"{case.fact.name}  {prediction.label} {prediction.score:.2f}" in after

    for table in directory.glob("*.tsv"):
        (tmp_path / table.name).write_bytes(table.read_bytes())
    for line in stdout.splitlines():
        if line.startswith("  kbgate "):
            app(shlex.split(line)[1:], standalone_mode=False)
    assert capsys.readouterr().out.splitlines()[-2].startswith("播放雾港来信  →  music")


def test_second_run_preserves_first_run_and_user_edits(tmp_path):
    first = run_demo(tmp_path, FAST_SETTINGS)
    (tmp_path / NAMES_FILE).write_text("name\ttype\n我的歌\tsong\n", "utf-8")
    before = read_files(tmp_path)
    second = run_demo(tmp_path, FAST_SETTINGS)
    assert second.directory == tmp_path / "run-2"
    assert second.new_titles == first.new_titles
    assert before.items() < read_files(tmp_path).items()


@pytest.mark.parametrize("relative_path", [".", "names.tsv"])
def test_demo_rejects_path_with_unrelated_content(tmp_path, relative_path):
    (tmp_path / "names.tsv").write_text("existing", "utf-8")
    with pytest.raises(KbgateError, match="new or empty directory"):
        run_demo(tmp_path / relative_path, FAST_SETTINGS)
    assert read_files(tmp_path) == {tmp_path / "names.tsv": b"existing"}


def test_unreachable_hub_suggests_fast_preset_and_leaves_no_files(kbgate, tmp_path):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        hub_environment = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_socket.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        process = kbgate("demo", fails=True, env=hub_environment | {"HF_HUB_CACHE": str(tmp_path / "cache")})
    assert "--preset fast" in process.stderr
    assert not (tmp_path / "kbgate-demo").exists()
