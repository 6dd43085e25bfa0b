import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import Example, SpanLabel, read_corpus
from kbgate.files.spans import SpanError, read_spans
from kbgate.pipelines.checking import check
from kbgate.pipelines.guard import Guard

TEXT = "播放林小满的纸月亮"
SPANS = (SpanLabel(2, 5, "singer"), SpanLabel(6, 9, "song"))
SPAN_OBJECTS = [{"start": 6, "end": 9, "slot": "song"}, {"start": 2, "end": 5, "slot": "singer"}]


def to_json_lines(*rows):
    return "".join(json.dumps({"text": TEXT, "label": "music"} | row) + "\n" for row in rows)


def test_empty_list_means_no_slots_and_missing_key_means_unknown(make_file):
    rows = [{}] * 3000 + [{"entities": SPAN_OBJECTS}, {"entities": []}, {"entities": None}]
    examples = read_corpus(make_file("a.jsonl", to_json_lines(*rows)))
    assert [example.entities for example in examples[-4:]] == [None, SPANS, (), None]


@pytest.mark.parametrize(
    "cell",
    [
        json.dumps(SPAN_OBJECTS),
        repr(SPAN_OBJECTS),
        '[[2, 5, "singer"], [6, 9, "song"], [6, 9, "song"]]',
        "[(2, 5, 'singer'), (6, 9, 'song')]",
        '{"singer": "林小满", "song": ["纸月亮"]}',
        "播放[林小满](singer)的[纸月亮](song)",
        "播放 [singer : 林小满] 的 [song : 纸月亮]",
    ],
)
def test_reads_entities_cell_of_sheet(make_file, cell):
    rows = [("text", "label", "entities"), (TEXT, "music", cell), ("你好", "chat", "[]"), ("再见", "chat", "")]
    csv.writer(content := io.StringIO()).writerows(rows)
    assert [example.entities for example in read_corpus(make_file("a.csv", content.getvalue()))] == [SPANS, (), None]


def test_text_column_is_parsed_as_markup_only_if_selected(make_file):
    path = make_file("a.csv", "text,label\n播放[林小满](singer)的[纸月亮](song),music\n")
    (example,) = read_corpus(path, TableOptions(entities_column="text"))
    assert (example.text, example.entities) == (TEXT, SPANS)
    assert read_corpus(path)[0].text == "播放[林小满](singer)的[纸月亮](song)"


def test_annotated_column_of_flags_is_not_read_as_spans(make_file):
    (example,) = read_corpus(make_file("a.csv", "text,label,annotated\nhello,greet,yes\n"))
    assert (example.entities, example.span_error) == (None, None)


def test_named_entities_column_may_be_sparse_but_must_exist(make_file):
    path = make_file("a.jsonl", to_json_lines(*[{}] * 3000, {"gold_spans": SPAN_OBJECTS}))
    assert read_corpus(path)[-1].entities is None
    assert read_corpus(path, TableOptions(entities_column="gold_spans"))[-1].entities == SPANS
    with pytest.raises(KbgateError, match="no column 'gold'"):
        read_corpus(path, TableOptions(entities_column="gold"))


def test_reads_roles_groups_values_and_gold_ids(make_file):
    singer = {"start": 3, "end": 5, "slot": "singer", "role": "lead", "group": 1, "value": "林小满", "id": 64}
    annotation = {"id": 7, "label": "song", "start_offset": 6, "end_offset": 9}
    path = make_file(
        "a.jsonl", to_json_lines({"entities": [singer, annotation], "gold_ids": [18]}, {"gold_ids": []}, {})
    )
    examples = read_corpus(path)
    assert examples[0].entities == (SpanLabel(3, 5, "singer", "lead", "1", "林小满", "64"), SPANS[1])
    assert [span.learned_slot for span in examples[0].entities] == ["singer:lead", "song"]
    assert [example.gold_ids for example in examples] == [("18",), (), None]


WORDS = st.text("ab纸🎵", min_size=1, max_size=3)
SPACES = st.sampled_from(["", " ", "\u3000 "])


@given(st.lists(st.tuples(SPACES, SPACES, WORDS, st.booleans()), min_size=1, max_size=5))
def test_markup_is_aligned_to_stripped_text_with_other_spaces(parts):
    text = "".join(space + word for space, _, word, _ in parts)
    markup = "".join(space + (f"[s : {word}]" if is_slot else word) for _, space, word, is_slot in parts)
    covered = [text.strip()[span.start : span.end] for span in read_spans(markup, text)]
    assert covered == [word for _, _, word, is_slot in parts if is_slot]


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-1, 5) | st.floats() | st.sampled_from(["", "a", " ", "2", "[a](b)"]),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["start", "end", "slot", "role"]), inner)
        ),
    )
    | st.lists(st.tuples(st.integers(-1, 6), st.integers(-1, 6), st.sampled_from("xy")), max_size=3)
)
def test_accepted_spans_are_ordered_trimmed_and_in_range(cell):
    spans, previous_end = read_spans(cell, " a b "), 0
    if isinstance(spans, SpanError):
        assert spans.kind.startswith("span-")
        return
    for span in spans or ():
        assert previous_end <= span.start < span.end <= 3
        assert "a b"[span.start : span.end] in ("a", "b", "a b")
        previous_end = span.end


@pytest.mark.parametrize(
    ("entities", "kind", "message"),
    [
        ([[6, 10, "song"]], "span-range", "[6, 10) of the slot 'song' is out of range for a text of 9"),
        ([[-1, 2, "song"]], "span-range", "out of range"),
        ([[6, 6, "song"]], "span-range", "empty"),
        ([{"start": 6, "end": 8, "slot": "song", "text": "纸月亮"}], "span-range", "covers '纸月', expected '纸月亮'"),
        ([[2, 5, "singer"], [3, 9, "song"]], "span-overlap", "'林小满' [2, 5) as 'singer' and '小满的纸月亮'"),
        ([[6, 9, "song"], [6, 9, "film"]], "span-conflict", "two labels"),
        ([{"start": 6, "slot": "song"}], "span-invalid", "is not a span"),
        ([[6.5, 9, "song"]], "span-invalid", "is not a span"),
        ({"song": "山海"}, "span-invalid", "'山海' of the slot 'song' is not in the text"),
        ("播放 [song : 山海]", "span-invalid", "nor the row's text"),
    ],
)
def test_invalid_spans_are_reported_and_never_returned(make_file, caplog, entities, kind, message):
    path = make_file("a.jsonl", to_json_lines({"entities": SPAN_OBJECTS}, {"entities": entities}))
    assert [(example.label, example.entities) for example in read_corpus(path)] == [("music", SPANS), ("music", None)]
    assert f"{path}, line 2" in caplog.text
    (finding,) = [finding for finding in check(path).findings if finding.kind.startswith("span-")]
    assert (finding.kind, finding.line) == (kind, 2)
    assert message in finding.message


def test_value_is_located_outside_longer_values_unless_ambiguous():
    assert read_spans({"from": "北京", "to": "北京西"}, "北京西到北京") == (
        SpanLabel(0, 3, "to"),
        SpanLabel(4, 6, "from"),
    )
    assert "more than once" in read_spans({"song": "山海"}, "山海的山海").message


def test_check_compares_spans_of_equal_texts_and_slot_names():
    train = [
        Example("放纸月亮", "music", entities=(SpanLabel(1, 4, "song"),)),
        Example("放 紙月亮", "music", entities=(SpanLabel(2, 5, "song"),)),
        Example("放纸月亮", "music"),
        Example("放纸月亮", "music", entities=()),
        Example("放纸月亮", "music", entities=(SpanLabel(1, 4, "song", group="1"),)),
        Example("放山海", "music", entities=(SpanLabel(1, 3, "Song"),)),
    ]
    report = check(train, dev=[("去北京", "map", [(1, 3, "city")])])
    findings = [finding for finding in report.findings if finding.kind.startswith("span") or "slot" in finding.kind]
    assert [(finding.kind, finding.path, finding.line) for finding in findings] == [
        ("span-conflict", "rows", 4),
        ("span-conflict", "rows", 5),
        ("slot-spelling", "rows", 6),
        ("unseen-slot", "dev rows", 1),
    ]
    assert findings[0].message == "'放纸月亮' has no spans here, but '纸月亮' [1, 4) as 'song' at rows, line 1."


def test_check_reports_spans_that_split_a_word_or_a_letter():
    rows = [
        ("play Luna", "music", [(5, 9, "song")]),
        ("at 7pm", "alarm", [(3, 4, "hour")]),
        ("play Paper Moon", "music", [(5, 14, "song")]),
        ("play Cafe\u0301", "music", [(5, 9, "song")]),
    ]
    findings = [(finding.kind, finding.line) for finding in check(rows).findings if finding.kind.startswith("span")]
    assert findings == [("span-range", 4), ("span-boundary", 3)]


def test_guard_stores_entities_column():
    stored = Guard("a.jsonl", "model", options=TableOptions(entities_column="gold_spans")).to_json()
    assert stored["options"] == {"entities_column": "gold_spans"}


@pytest.mark.parametrize(
    ("path", "column"),
    [
        ("data/massive/zh/dev.jsonl.gz", None),
        ("data/cais/dev.jsonl", None),
        ("data/smp2017/dev.jsonl", "gold_spans"),
        ("formats/massive-en-head.jsonl", None),
        ("formats/rasa-en.yml", None),
        ("formats/rasa-zh.json", None),
    ],
)
def test_reads_spans_of_third_party_corpus(shared, path, column):
    examples = read_corpus(shared / path, TableOptions(entities_column=column))
    assert [example.span_error for example in examples if example.span_error] == []
    assert sum(bool(example.entities) for example in examples) > len(examples) / 5
