import json

from kbgate.files.corpus import Example
from kbgate.kb.facts import Fact
from kbgate.linking.linker import Linker
from kbgate.pipelines.checking import LabelCoverage, check, check_examples, log_findings

VALID_ROWS = "".join(f"播放第{index}首,music\n{index}点的天气,weather\n" for index in range(5))


def test_valid_data_has_no_findings(make_file):
    report = check(make_file("a.csv", "text,label\n" + VALID_ROWS))
    assert (report.row_count, report.label_count, report.findings) == (10, 2, ())


def test_findings_are_located_and_sorted_by_severity(make_file, caplog):
    train = make_file(
        "train.csv", f"text,label\n{VALID_ROWS}放纸月亮,music\n放紙月亮 ,film\n放纸月亮,music\n来首歌,Ｍusic\n"
    )
    dev = make_file("dev.csv", "text,label\n新的一句,weather\n播放第０首,music\n打电话,phone\n")
    report = check(train, dev=dev)
    assert [(finding.kind, finding.path, finding.line) for finding in report.findings] == [
        ("conflict", str(train), 13),
        ("label-spelling", str(train), 15),
        ("leak", str(dev), 3),
        ("unseen-label", str(dev), 4),
        ("tiny-class", str(train), 13),
        ("tiny-class", str(train), 15),
        ("duplicate", str(train), 14),
    ]
    assert report.findings[0].message == f"'放紙月亮' is 'film' here, but 'music' at {train}, line 12."
    log_findings(report)
    assert "Found 2 label(s) with fewer than 5 rows" in caplog.text


def test_coverage_counts_rows_not_mentions():
    examples = [Example("纸月亮和纸月亮", "music"), Example("来首歌", "music"), Example("你好", "chat")]
    report = check_examples(examples, linker=Linker(None).with_names([Fact("纸月亮", "song")]))
    assert report.coverage == (LabelCoverage("chat", 1, 0, None), LabelCoverage("music", 2, 1, "song"))


def test_check_command_accepts_table_options_and_fails_with_strict(make_file, kbgate):
    make_file("a.csv", "说法;去向\n你好;chat\n".encode("gbk"))
    options = "--text-column", "说法", "--label-column", "去向", "--encoding", "gbk"
    assert "a.csv, line 2: every row is 'chat'" in kbgate("check", "a.csv", *options).stdout
    report = json.loads(kbgate("check", "a.csv", *options, "--json", "--strict", fails=True).stdout)
    assert [finding["kind"] for finding in report["findings"]] == ["one-label", "tiny-class"]


def test_report_serializes_to_released_json_keys():
    examples = [Example("纸月亮", "music", "a.csv", line) for line in range(2, 7)]
    report = check_examples(examples, linker=Linker(None).with_names([Fact("纸月亮", "song")])).to_dict()
    assert report | {"findings": report["findings"][-1]} == {
        "rows": 5,
        "labels": 1,
        "findings": {"kind": "duplicate", "path": "a.csv", "line": 6, "message": "'纸月亮' repeats a.csv, line 2."},
        "coverage": [{"label": "music", "rows": 5, "covered": 5, "top_domain": "song"}],
    }
