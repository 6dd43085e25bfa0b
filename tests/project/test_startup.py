"""Commands that must run without torch, which takes seconds to import."""

import json
import subprocess
import sys

# Runs several commands in one process, and fails at the first that imports torch or transformers.
SCRIPT = """
import json, sys
from kbgate.cli.app import app

for arguments in json.loads(sys.argv[1]):
    assert app(arguments, prog_name="kbgate", standalone_mode=False) in (None, 0), arguments
    assert not {"torch", "transformers"} & set(sys.modules), arguments
"""


def run_without_torch(directory, *commands):
    commands_json = json.dumps(
        [command.split() if isinstance(command, str) else command for command in commands], default=str
    )
    result = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", SCRIPT, commands_json],
        cwd=directory,
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_help_kb_and_link_commands_do_not_import_torch(tmp_path):
    (tmp_path / "names.csv").write_text("name,type\n纸月亮,song\n", "utf-8")
    (tmp_path / "rules.csv").write_text("type,domain\nsong,music\n", "utf-8")
    (tmp_path / "kb.toml").write_text('[[source]]\nname = "more"\nkind = "table"\npath = "names.csv"\n', "utf-8")
    changes = ["import names.csv", "redirect rules.csv", "build kb.toml", "refresh", "add 雾港来信 --type song"]
    changes += ["block 今天", "unblock 今天", "remove 雾港来信", "rollback"]
    commands = [f"kb {command}" for command in (*changes, "lookup 纸月亮", "stats", "sources", "log", "diff")]
    helps = [f"{command} --help" for command in ("", "kb", "demo", "train", "evaluate", "predict", "annotate")]
    with_kb = [f"{command} --kb kb.sqlite" for command in (*commands, "link 放纸月亮 --json")]
    assert json.loads(run_without_torch(tmp_path, *helps, *with_kb).splitlines()[-1])["domains"] == ["music"]


def test_predict_with_fast_or_exported_model_does_not_import_torch(trained, tmp_path):
    fast, exported = (["predict", model, "播放纸月亮", "--json"] for model in (trained.fast, trained.accurate))
    output = run_without_torch(tmp_path, fast, [*exported, "--device", "cpu", "--explain"])
    assert [json.loads(line)["prediction"]["label"] for line in output.splitlines()] == ["music", "music"]
