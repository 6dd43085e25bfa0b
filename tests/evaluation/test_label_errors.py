import json
from dataclasses import replace

from kbgate.files.corpus import Example
from kbgate.pipelines.checking import check
from tests import tiny


def build_examples():
    """Return the rows whose wording alone determines the label."""
    names = [name for group in tiny.get_names().values() for name in group]
    templates = {"music": "播放歌曲{}", "novel": "阅读小说{}", "cookbook": "{}的做法"}
    return [Example(template.format(name), label) for label, template in templates.items() for name in names]


def test_label_errors_reports_only_flipped_label(run_cli, tmp_path):
    examples = build_examples()
    assert check(examples, label_errors=True).findings == ()
    examples[5] = replace(examples[5], label="cookbook")
    file = tiny.write_corpus(tmp_path / "train.csv", examples)
    assert check(file).findings == ()
    [finding] = json.loads(run_cli("check", file, "--label-errors", "--json"))["findings"]
    assert finding.items() >= {"kind": "label-error", "line": 7, "label": "cookbook", "likely_label": "music"}.items()
    assert finding["text"] == examples[5].text


def test_label_errors_uses_kb(kb):
    rows = [(f"搜索{name}", tiny.REDIRECTS[raw_type]) for raw_type, names in tiny.get_names().items() for name in names]
    rows[0] = rows[0][0], "novel"
    assert [finding.line for finding in check(rows, kb=kb.path, label_errors=True).findings] == [1]
    assert check(rows, label_errors=True).findings == ()


def test_label_errors_skips_corpus_with_one_label():
    report = check([(f"播放{number}", "music") for number in range(6)], label_errors=True)
    assert [finding.kind for finding in report.findings] == ["one-label"]
