import json

import pytest
from typer.testing import CliRunner

from kbgate.cli.app import app
from kbgate.cli.output import highlight_spans
from kbgate.errors import KbgateError

NAMES_CSV = "name,type,aliases\n林小满,singer,小满\n紙月亮,song,\n今天,song,\n,song,\n"


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """A function that runs a command in process, on a knowledge base imported from NAMES_CSV."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.csv").write_text(NAMES_CSV, "utf-8")

    def invoke_command(line):
        result = CliRunner().invoke(app, [*line.split(), "--kb", "kb.sqlite"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    assert invoke_command("kb import names.csv") == (
        "names.csv: 4 rows read, 3 kept, 1 skipped (blank name: 1). Names: 4 added, 0 removed. Now at version 1.\n"
    )
    return invoke_command


def test_link_shows_entities_domains_and_sources(run_command, tmp_path):
    (tmp_path / "rules.csv").write_text("type,domain\nsinger,music\n")
    assert "Now at version 2" in run_command("kb redirect rules.csv")
    mention = {"start": 1, "end": 3, "text": "小满", "types": ["singer"], "domains": ["music"], "score": 0.647}
    assert json.loads(run_command("link 搜小满今天 --json")) == {
        "text": "搜小满今天",
        "mentions": [mention | {"entities": ["林小满"], "sources": ["names.csv"]}],
        "domains": ["music"],
    }
    assert run_command("link 搜小满 无").splitlines() == [
        "搜小满",
        "  [1, 3)  小满 = 林小满  singer → music  score 0.65  from names.csv",
        "无",
        "  no mentions",
    ]
    assert "unredirected" in run_command("kb lookup 今天")


def test_dry_run_log_diff_and_rollback_commands(run_command):
    assert "Nothing changed" in run_command("kb import names.csv")
    assert "Dry run" in run_command("kb drop-source names.csv --dry-run")
    run_command("kb add 雾港来信 --type song --alias 雾港")
    run_command("kb remove 纸月亮")
    assert [row["change"] for row in json.loads(run_command("kb log --json"))][:2] == ["remove 纸月亮", "add 雾港来信"]
    assert (
        run_command("kb diff 1 2 --top 1")
        == "+\tname\t雾港来信\tsong\t雾港\tmanual\nNames added: 2. Only the first 1 of each are shown.\n"
    )
    assert [source["names"] for source in json.loads(run_command("kb sources --json"))["sources"]] == [2, 4]
    assert json.loads(run_command("kb stats --json"))["names"] == 5
    assert ["version 2" in run_command("kb rollback"), "version 1" in run_command("kb rollback")] == [True, True]
    assert run_command("kb diff 1") == "No differences.\n"
    assert "singer  2" in run_command("kb stats")


def test_json_output_keys_are_stable(run_command, tmp_path):
    (tmp_path / "rules.csv").write_text("type,domain\nsinger,music\n")
    (tmp_path / "corpus.csv").write_text("text,label\n搜小满,music\n", "utf-8")
    expected_keys = {
        "import names.csv": (
            "source status names added removed facts_read facts_kept skipped unredirected "
            "details_changed columns version"
        ),
        "redirect rules.csv": "owner rules unredirected changed version",
        "stats": "names version facts aliases sources blocked removed types domains unredirected folding",
        "lookup 小满": "name entity type domains source status id popularity related attributes reading derived",
        "log": "version time added removed change",
        "diff": "change kind type domain owner",
        "sources": "sources redirects",
        "audit corpus.csv": "name fires helps misleads score domains example",
        "configure": "casefold simplify min_length version",
        "add 山海 --type singer": "added changed version",
        "remove 山海": "changed version",
        "block 今天": "blocked changed version",
        "unblock 今天": "unblocked changed version",
        "rollback": "restored added removed changed version",
        "export out.jsonl": "facts",
        "snapshot copy.sqlite": "version",
        "verify": "valid version format",
        "migrate": "changed format",
    }
    for command, keys in expected_keys.items():
        output = json.loads(run_command(f"kb {command} --json"))
        assert list(output[0] if isinstance(output, list) else output) == keys.split(), command
    source = json.loads(run_command("kb sources --json"))["sources"][0]
    assert list(source) == ["name", "origin", "names", "counts", "refreshed_at", "max_turnover"]
    assert list(json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0])) == ["name", "type", "aliases"]


def test_block_accepts_audit_output(run_command, tmp_path):
    (tmp_path / "corpus.csv").write_text("text,label\n今天天气,weather\n放纸月亮,song\n", "utf-8")
    (tmp_path / "suspects.tsv").write_text(run_command("kb audit corpus.csv --top 1"), "utf-8")
    with pytest.raises(KbgateError, match=r"--from suspects\.tsv"):
        run_command("kb block suspects.tsv")
    run_command("kb block --from suspects.tsv")
    assert run_command("kb block --list") == "今天\n"
    assert "no mentions" in run_command("link 今天")
    run_command("kb unblock 今天")
    assert "[0, 2)" in run_command("link 今天")


def test_output_path_is_accepted_as_option_or_argument(run_command, tmp_path):
    run_command("kb export -o out.csv")
    assert "林小满,singer,小满" in (tmp_path / "out.csv").read_text("utf-8")
    run_command("kb snapshot copy/kb.sqlite")
    assert sorted(path.name for path in (tmp_path / "copy").iterdir()) == [
        "kb.sqlite",
        "kb.sqlite.fuzzy",
        "kb.sqlite.index",
    ]


def test_link_uses_stored_normalization_without_heavy_imports(run_command, kbgate):
    run_command("kb configure --no-simplify")
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONPROFILEIMPORTTIME": "1"}
    process = kbgate("link", "纸月亮", "紙月亮🎵", "--kb", "kb.sqlite", "--json", env=environment)
    assert [json.loads(line)["domains"] for line in process.stdout.splitlines()] == [[], ["song"]]
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "daachorse" in imported
    assert not imported & {"torch", "jieba", "wordfreq"}


def test_add_ignores_jieba_cache_and_logs_nothing(kbgate, tmp_path):
    (tmp_path / "jieba.cache").write_text("junk")
    process = kbgate("kb", "add", "今天", "--type", "song", "--kb", "kb.sqlite", env={"TMPDIR": str(tmp_path)})
    assert (process.stderr, (tmp_path / "jieba.cache").read_text()) == ("", "junk")


def test_highlight_spans_escapes_control_characters():
    assert highlight_spans("\x1b[2J山海", [(4, 6)]) == "\\x1b[2J山海"
