import json

import lxml.html
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.evaluation.curves import MAX_MATRIX_LABELS, compute_confusion_matrix, compute_coverage_curve
from kbgate.evaluation.metrics import ExampleResult
from kbgate.files.corpus import Example
from kbgate.highlighting import highlight
from kbgate.linking.mentions import Mention
from kbgate.model.results import Prediction
from kbgate.pipelines.compare import Side, compare
from kbgate.pipelines.evaluate import evaluate
from kbgate.pipelines.reports.pages import ReportFile
from tests import tiny
from tests.serving.fixtures import HARMFUL_NAMES, ROWS

HTML_PAYLOAD = '"></script><script>alert(1)</script>'


def build_result(gold, predicted, score=1.0):
    return ExampleResult(Example("", gold), Prediction(predicted, score, False), False)


def test_evaluation_report_shows_metrics_and_filters_errors(kbgate, model, tmp_path, page):
    mislabeled = [
        Example(f"播放纸月亮吧{HTML_PAYLOAD}", f"<img src=x onerror=alert(2)>{HTML_PAYLOAD}"),
        Example("红烧肉的做法", "weather"),
    ]
    tiny.write_corpus(tmp_path / "test.csv", ROWS + mislabeled)
    metrics = json.loads(kbgate("evaluate", model, "test.csv", "--json", "--report", "report.html").stdout)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".metric b").first.inner_text() == f"{metrics['accuracy']:.1%}"
    assert page.locator("#labels tbody tr").count() == len(metrics["labels"])
    assert sum(map(int, page.locator(".correct, .incorrect").all_inner_texts())) == metrics["rows"]
    assert page.locator("#coverage .operating-point").is_visible()
    assert page.locator("#knowledge td.fixed").count() > 0
    assert page.locator("main script, main img").count() == 0

    errors = page.locator("#errors tbody tr:visible")
    assert errors.count() == round(metrics["rows"] * (1 - metrics["accuracy"]))
    page.locator("#errors input").fill("纸月亮吧 ALERT")
    assert errors.locator(".utterance").all_inner_texts() == [f"播放纸月亮music吧{HTML_PAYLOAD}"]
    assert errors.locator("mark").inner_text() == "纸月亮music"


def test_errors_filter_by_class_and_cause_but_not_by_domain_tag(model, kb, tmp_path, page):
    tiny.add_names(kb, ("雾港来信", "novel"))
    rows = [
        ("红烧肉的做法纸月亮", "weather"),
        ("播放纸月亮", "novel"),
        ("搜索晚风邮差", "music"),
        ("搜索雾港来信", "music"),
    ]
    evaluate(model, rows, kb=kb.path, report=ReportFile(tmp_path / "report.html"))
    page.goto((tmp_path / "report.html").as_uri())
    lines = page.locator("#errors tbody tr:visible [data-heading=Line]")
    assert "music" in page.locator("#errors tr[data-label=weather] small").all_inner_texts()
    page.locator("#errors input").fill("music")
    assert sorted(lines.all_inner_texts()) == ["2", "4"]
    page.locator("#errors select[name=predicted]").select_option("music")
    assert lines.all_inner_texts() == ["2"]
    page.locator("#errors select[name=predicted]").select_option("")
    page.locator("#errors select[name=cause]").select_option("name")
    assert (lines.all_inner_texts(), page.locator("#errors output").inner_text()) == (["4"], "1 of 3 match")
    assert page.locator("#errors tr:visible [data-heading='Without knowledge']").inner_text().startswith("music")


@pytest.mark.parametrize("width", [390, 1280])
def test_routes_and_matrix_labels_stay_in_view(model, kb, tmp_path, page, width):
    rows = [*ROWS, *(Example(f"播放纸月亮{'啊' * index}", f"a_long_label_of_intent_{index}") for index in range(50))]
    tiny.add_names(kb, *((name, "song") for name in HARMFUL_NAMES))
    compare(rows, Side(model, kb.path), report=ReportFile(tmp_path / "comparison.html"))
    evaluate(model, rows, report=ReportFile(tmp_path / "evaluation.html"))
    page.set_viewport_size({"width": width, "height": 800})
    for name in ("comparison", "evaluation"):
        page.goto((tmp_path / f"{name}.html").as_uri())
        overflows = page.locator("html, .scroll:not(.tall)").evaluate_all(
            "all => all.map(e => e.scrollWidth - e.clientWidth)"
        )
        assert set(overflows) == {0}
    matrix = page.locator(".scroll.tall")
    matrix.evaluate("element => element.scrollTo(9999, 9999)")
    assert matrix.evaluate("element => element.scrollLeft && element.scrollTop")
    frame = matrix.bounding_box()
    assert matrix.locator("tbody th").last.bounding_box()["x"] == pytest.approx(frame["x"], abs=2)
    assert matrix.locator("thead th").last.bounding_box()["y"] == pytest.approx(frame["y"], abs=2)


def test_comparison_report_lists_causal_names(model, kb, tmp_path, page):
    html_name = f"<b>{HARMFUL_NAMES[0]}{HTML_PAYLOAD}"
    file = tiny.write_corpus(tmp_path / "test.csv", [*ROWS, Example(html_name, "novel")])
    tiny.add_names(kb, *((name, "song") for name in (*HARMFUL_NAMES, html_name)))
    comparison = compare(file, Side(model, kb.path), report=ReportFile(tmp_path / "report.html"))
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#status h2").inner_text() == "Failed"
    assert html_name in page.locator("#names").inner_text()
    assert page.locator("#changes td.broken").count() == comparison.broken
    page.locator("#changes input").fill("script")
    assert page.locator("#changes tbody tr:visible mark").all_inner_texts() == [f"{html_name}music"]


def test_report_requires_overwrite_and_never_replaces_input(model, kb, rows, tmp_path):
    (report := tmp_path / "report.html").write_text("existing")
    with pytest.raises(KbgateError, match="--overwrite"):
        evaluate(model, rows, report=ReportFile(report))
    for path in (rows, kb.path):
        with pytest.raises(KbgateError, match="replace the input"):
            compare(rows, Side(model, kb.path), report=ReportFile(path, overwrite=True))
    assert report.read_text() == "existing"
    evaluate(model, rows, report=ReportFile(report, overwrite=True))
    assert "Confusion matrix" in report.read_text("utf-8")


@pytest.mark.parametrize("example", [Example("播放纸月亮", "music"), Example("zzkq vv", "unknown")])
def test_report_renders_single_correct_or_abstained_row(model, tmp_path, example):
    evaluate(model, tiny.write_corpus(tmp_path / "single.csv", [example]), report=ReportFile(tmp_path / "single.html"))
    assert lxml.html.parse(tmp_path / "single.html").find(".//polyline").get("points")


def test_coverage_curve_excludes_lowest_scores_first():
    curve = compute_coverage_curve([build_result("a", "a", 0.9), build_result("a", "b", 0.5)])
    assert [curve[50], curve[51], curve[-1]] == [(0.5, 1, 0.5), (0.51, 0.5, 1), (0.9, 0.5, 1)]


def test_large_confusion_matrix_keeps_labels_with_errors():
    matrix = compute_confusion_matrix(
        [build_result(f"a{index}", f"a{index}") for index in range(100)] + [build_result("y", "z")]
    )
    assert (len(matrix.labels), matrix.total_label_count, matrix.labels[-2:]) == (MAX_MATRIX_LABELS, 102, ["y", "z"])


@given(st.text("<>&\"'a月🎵", min_size=1, max_size=12), st.data())
def test_highlight_preserves_text_and_marks_only_mentions(text, data):
    span_strategy = st.lists(st.integers(0, len(text)), min_size=2, max_size=2, unique=True).map(sorted)
    spans = data.draw(st.lists(span_strategy, max_size=3))
    mentions = [Mention(start, end, text[start:end], ('"<i>',), ("<b>",)) for start, end in spans]
    root = lxml.html.fragment_fromstring(highlight(text, mentions)._repr_html_())
    assert [(tag.text, tag.get("title")) for tag in root.iter("small")] == [("<b>", '"<i>')] * len(spans)
    assert "".join(root.xpath("text() | mark/text()")) == text
    covered = (character for index, character in enumerate(text) if any(start <= index < end for start, end in spans))
    assert "".join(root.xpath("mark/text()")) == "".join(covered)
