"""Corpora in the layouts of other tools. Every fixture is model-written."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate.errors import KbgateError
from kbgate.files.columns import TableOptions
from kbgate.files.corpus import Example, SpanLabel, list_corpus_files, list_source_paths, read_corpus, read_texts
from kbgate.files.formats.tags import decode_tags
from kbgate.files.markup import parse_mindmeld_markup
from kbgate.files.name_lists import read_names
from kbgate.files.row_batch import BATCH_LENGTH
from kbgate.files.tables import open_table
from kbgate.files.writers import write_csv, write_xlsx
from kbgate.kb.facts import Fact

PLAY = ("play Paper Moon", "music", [("Paper Moon", "song")])
GREET = ("hello there", "greet", [])
SONG_SPAN = {"start": 5, "end": 15, "text": "Paper Moon", "labels": ["song"]}


def summarize(source, **options):
    """Return (text, label, [(span text, slot)]) for each row. The list is None if the spans are unknown."""
    return [
        (
            row.text,
            row.label,
            None
            if row.entities is None
            else [(row.text[span.start : span.end], span.learned_slot) for span in row.entities],
        )
        for row in read_corpus(source, TableOptions(**options))
    ]


@pytest.fixture
def make_json(make_file):
    return lambda name, value: make_file(name, json.dumps(value, indent=1))


def test_reads_parallel_sequence_files(make_file, tmp_path):
    tokens = make_file("data/train/seq.in", "play Paper  Moon \nhello there\nplay it\n\n")
    make_file("data/train/seq.out", "O B-song I-song\nO O\nO\n")
    make_file("data/train/label", "music\ngreet\nmusic")
    assert summarize(tokens.parent) == summarize(tokens) == [PLAY, GREET, ("play it", "music", None)]
    assert "1 tags for 2 tokens" in read_corpus(tokens)[2].span_error.message
    make_file("data/train/label", "music\ngreet\n")
    with pytest.raises(KbgateError, match=r"label has 2 lines, but .*seq\.in has 3"):
        read_corpus(tokens)
    make_file("data/test/seq.in", "hello\n")
    with pytest.raises(KbgateError, match="splits"):
        read_corpus(tmp_path / "data")


@pytest.mark.parametrize(
    "content",
    [
        "play O\nPaper B-song\nMoon I-song\nmusic\n\nhello O\nthere O\ngreet\n",
        "# text = play Paper Moon\n# intent = music\n1\tplay\tmusic\tO\n2\tPaper\tmusic\tB-song\n"
        "3\tMoon\tmusic\tI-song\n\n\n# intent: greet\n1\thello\tgreet\tNoLabel\n2\tthere\tgreet\tO",
    ],
)
def test_reads_conll_with_intents(make_file, content):
    assert summarize(make_file("train.txt", content)) == [PLAY, GREET]


def test_conll_text_comment_restores_spacing(make_file):
    path = make_file("a.conll", "# text = Luna's #1!\n# intent = music\nLuna B-singer\n's O\n# B-rank\n1 I-rank\n! O\n")
    assert summarize(path) == [("Luna's #1!", "music", [("Luna", "singer"), ("#1", "rank")])]


def test_reads_character_conll_with_intent_file(make_file):
    path = make_file("ch.train", "放 O\nl B-singer\nu E-singer\n雨 S-song\n\nq O\nq O\n")
    with pytest.raises(KbgateError, match="no label column"):
        read_corpus(path)
    make_file("ch.train.intent", "music\napp\n")
    assert summarize(path) == [("放lu雨", "music", [("lu", "singer"), ("雨", "song")]), ("qq", "app", [])]


def test_conll_rejects_line_without_tag(make_file):
    with pytest.raises(KbgateError, match="line 2: expected a token and then a tag"):
        read_corpus(make_file("a.conll", "play O\nPaper song\nmusic\n"))


@given(
    st.lists(
        st.tuples(
            st.lists(st.sampled_from(["ab", "纸", "月亮"]), min_size=1, max_size=3), st.sampled_from(["", "x", "y"])
        )
    ),
    st.sampled_from(["BIIB", "BIES", "BILU", "BMES"]),
)
def test_decode_tags_recovers_spans_in_every_scheme(chunks, scheme):
    tokens, tags = [], []
    for words, slot in chunks:
        prefixes = scheme[3] if len(words) == 1 else scheme[0] + scheme[1] * (len(words) - 2) + scheme[2]
        tokens += words
        tags += [f"{prefix}-{slot}" if slot else "O" for prefix in prefixes]
    text, spans = decode_tags(tokens, tags, has_spaces=True)
    assert [(text[span["start"] : span["end"]].replace(" ", ""), span["slot"]) for span in spans] == [
        ("".join(words), slot) for words, slot in chunks if slot
    ]
    assert not any(pair in text for pair in ("纸 ", " 纸", "abab"))


def test_reads_subdirectory_per_intent(make_file, tmp_path):
    make_file("music/1.txt", "play it, now\nmessage\n")
    make_file("music/more.csv", "text\nlouder\n")
    make_file("travel/train.txt", "a ticket\n")
    expected = [("play it, now", "music"), ("message", "music"), ("louder", "music"), ("a ticket", "travel")]
    assert [row[:2] for row in summarize(tmp_path)] == expected


def test_subdirectory_splits_are_not_mixed(make_file, tmp_path):
    for name in ("music/train.txt", "music/test.txt", "greet/train.txt"):
        make_file(name, name)
    assert [row[0] for row in summarize(tmp_path)] == ["greet/train.txt", "music/train.txt"]
    assert [row[0] for row in summarize(tmp_path, split="test")] == ["music/test.txt"]


def test_split_is_rejected_where_it_would_select_nothing(make_file):
    with pytest.raises(KbgateError, match="--split selects files"):
        summarize(make_file("all.csv", "text,label,partition\nhello,greet,train\n"), split="test")


def test_reads_mindmeld_application(make_file, tmp_path):
    make_file("domains/travel/book/train.txt", "fly to {Rome|city|to}\tnote\n-disabled\n")
    make_file("domains/chat/greet/train2.txt", "hello there\n")
    test_file = make_file("domains/travel/book/test.txt", "leave {Oslo|city}\n")
    assert summarize(tmp_path) == [
        ("hello there", "chat.greet", []),
        ("fly to Rome", "travel.book", [("Rome", "city:to")]),
    ]
    assert (
        summarize(tmp_path / "domains", split="test")
        == summarize(test_file)
        == [("leave Oslo", "travel.book", [("Oslo", "city")])]
    )


def test_mindmeld_markup_keeps_groups_and_outer_entities():
    text, spans = parse_mindmeld_markup("[{{2|sys_number} cups|size} of {tea|dish}|dish] a|b")
    assert text == "2 cups of tea a|b"
    assert [(span["start"], span["end"], span["slot"], span["group"]) for span in spans] == [
        (0, 6, "size", 1),
        (10, 13, "dish", 1),
    ]


@pytest.mark.parametrize("query", ["{Rome|city", "Rome|city}", "{Rome}", "[Rome|city}"])
def test_invalid_mindmeld_markup_reports_line(make_file, query):
    with pytest.raises(KbgateError, match="line 2: the markup"):
        read_corpus(make_file("domains/a/b/train.txt", f"hello\n{query}\n"))


def test_reads_snips_dataset_as_corpus_and_names(make_json):
    play = {"data": [{"text": "play "}, {"text": "Paper Moon", "entity": "track", "slot_name": "song"}]}
    entities = {"track": {"data": [{"value": "Paper Moon", "synonyms": ["纸月亮"]}]}, "snips/number": {}}
    intents = {"music": {"utterances": [play]}, "greet": {"utterances": [{"data": [{"text": "hello there"}]}]}}
    path = make_json("dataset.json", {"entities": entities, "intents": intents, "language": "en"})
    assert summarize(path) == [PLAY, GREET]
    assert [row.line for row in read_corpus(path)] == [18, 34]
    assert list(read_names(path)) == [Fact("Paper Moon", "track", ("纸月亮",))]


def test_reads_snips_benchmark_file(make_json):
    utterances = [{"data": [{"text": "play"}, {"text": " Paper Moon ", "entity": "song"}]}]
    assert summarize(make_json("train_music.json", {"music": utterances})) == [PLAY]
    with pytest.raises(KbgateError, match="line 14: expected an utterance"):
        read_corpus(make_json("train_music.json", {"music": [*utterances, {"data": "play"}]}))


def test_reads_dialogflow_agent_in_default_language(make_json, tmp_path):
    song = {"text": "Paper Moon", "meta": "@track", "alias": "song"}
    phrases = [{"data": [{"text": "play", "meta": "@sys.ignore"}, {"text": " "}, song], "isTemplate": False}]
    make_json("agent.json", {"language": "en"})
    make_json("intents/my_music.json", {"name": "music"})
    make_json("intents/my_music_usersays_en.json", [*phrases, {"data": [{"text": "@track:song"}], "isTemplate": True}])
    make_json("intents/greet_usersays_en.json", [{"data": [{"text": "hello there"}]}])
    chinese = make_json("intents/greet_usersays_zh-cn.json", [{"data": [{"text": "你好"}]}])
    make_json(
        "entities/track_entries_en.json",
        [{"value": "Paper Moon", "synonyms": ["Paper Moon", "PM"]}, {"value": "@a:a @b"}],
    )
    make_json("entities/code.json", {"name": "code", "isRegexp": True})
    make_json("entities/code_entries_en.json", [{"value": "[0-9]+"}])
    assert summarize(tmp_path) == [GREET, PLAY]
    assert summarize(chinese) == [("你好", "greet", None)]
    assert list(read_names(tmp_path)) == [Fact("Paper Moon", "track", ("PM",))]


def test_reads_smp_2019_slots(make_json):
    rows = [
        {"text": "从雾港到山海的车", "domain": "bus", "intent": "QUERY", "slots": {"Dest": "山海", "Src": "雾港"}},
        {"text": "讲个笑话", "domain": "joke", "intent": "QUERY", "slots": {}},
    ]
    assert summarize(make_json("train.json", rows), label_column="domain") == [
        ("从雾港到山海的车", "bus", [("雾港", "Src"), ("山海", "Dest")]),
        ("讲个笑话", "joke", []),
    ]


def test_reads_rows_that_are_json_arrays(make_json, make_file):
    path = make_json("data.json", {"train": [["play it", "music"], ["hello", "greet"]], "test": [["bye", "bye"]]})
    examples = read_corpus(path, TableOptions(rows="train", text_column="1", label_column="2"))
    assert [(row.text, row.label, row.line) for row in examples] == [("play it", "music", 3), ("hello", "greet", 7)]
    with pytest.raises(KbgateError, match="--text-column 1"):
        read_corpus(path, TableOptions(rows="train"))
    assert summarize(make_file("a.json", '[["label", "text"], [7, "hello"]]')) == [("hello", "7", None)]


@pytest.mark.parametrize(
    ("row", "spans"),
    [
        ({"label": ["music"]}, None),
        ({"cats": ["music"], "entities": [[5, 15, "song"]]}, PLAY[2]),
        ({"intent": "music", "label": [SONG_SPAN], "annotator": 1}, PLAY[2]),
    ],
    ids=["doccano classification", "doccano slot filling", "Label Studio JSON-MIN"],
)
def test_reads_flat_annotation_export(make_file, row, spans):
    assert summarize(make_file("a.jsonl", json.dumps({"id": 1, "text": PLAY[0]} | row))) == [(*PLAY[:2], spans)]


@pytest.mark.parametrize(
    ("labels", "message"), [(["a", "b"], "line 1: multi-label"), ([], "line 1: the text has no label")]
)
def test_label_list_must_have_one_element(make_file, labels, message):
    with pytest.raises(KbgateError, match=message):
        read_corpus(make_file("a.jsonl", json.dumps({"text": "hello", "label": labels})))


def test_reads_label_studio_csv(tmp_path):
    rows = [["1", "music", json.dumps([SONG_SPAN]), PLAY[0]], ["2", "greet", "", GREET[0]]]
    write_csv(tmp_path / "a.csv", ["id", "intent", "label", "text"], rows)
    assert summarize(tmp_path / "a.csv") == [PLAY, (*GREET[:2], None)]


def test_reads_label_studio_tasks(make_json, caplog):
    def annotate(choice, *spans, **fields):
        choices = {"from_name": "intent", "type": "choices", "value": {"choices": [choice]}}
        return {"result": [*({"type": "labels", "value": span} for span in spans), choices]} | fields

    tasks = [
        {
            "data": {"body": PLAY[0]},
            "annotations": [annotate("music", SONG_SPAN)] * 2 + [annotate("film", was_cancelled=True)],
        },
        {"data": {"body": GREET[0]}, "annotations": [annotate("bye"), annotate("greet", ground_truth=True)]},
        {"data": {"body": "not yet"}, "annotations": []},
    ]
    path = make_json("export.json", tasks)
    assert summarize(path) == summarize(path, text_column="body", label_column="intent") == [PLAY, GREET]
    assert "skipped 1 task(s)" in caplog.text


class Frame:
    """The part of the pandas DataFrame interface that the reader uses."""

    def __init__(self, **columns):
        self._columns = {name: np.array(values, dtype=object) for name, values in columns.items()}
        self.columns = list(columns)

    def __getitem__(self, name):
        return self._columns[name]


COLUMNS = {"query": [PLAY[0], GREET[0]], "intent": ["music", "greet"], "entities": ['[[5, 15, "song"]]', "[]"]}


@pytest.mark.parametrize(
    "source",
    [
        COLUMNS,
        Frame(**COLUMNS),
        pa.table(COLUMNS),
        pa.table(COLUMNS).to_pylist(),
        [(PLAY[0], "music", [SpanLabel(5, 15, "song")]), [GREET[0], np.str_("greet"), []]],
        [Example(PLAY[0], "music", entities=(SpanLabel(5, 15, "song"),)), Example(*GREET[:2], entities=())],
    ],
    ids=range(6),
)
def test_reads_rows_in_memory(source):
    assert summarize(source) == [PLAY, GREET]
    assert list_source_paths(source, None, "a.csv", ["b.csv"]) == ["a.csv", "b.csv"]
    assert list_corpus_files(source) == []


def test_iterator_of_rows_is_not_consumed_by_path_listing():
    rows = zip(["hello"], [np.int64(3)], strict=True)
    assert list_source_paths(rows) == []
    assert read_corpus(rows) == [Example("hello", "3", "rows", 1)]


def test_examples_keep_their_location():
    examples = [Example("hello", "greet", "a.csv", 9, gold_ids=("1",))]
    assert read_corpus(examples) == examples


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Frame(text=["a", "b"], label=["x", float("nan")]), "rows, line 2: the text has no label"),
        (Frame(body=["a"], label=["x"]), "rows has no text column. It has 'body', 'label'"),
        ({"text": "a", "label": "x"}, "expected columns of equal length"),
        ([("a", "x"), 7], "rows, line 2: expected a .text, label. pair"),
        (Frame(text=[], label=[]), "rows has no texts"),
    ],
    ids=range(5),
)
def test_rejects_invalid_rows_in_memory(source, message):
    with pytest.raises(KbgateError, match=message):
        read_corpus(source)


def test_lines_format_recognizes_header_only_in_table_file(make_file):
    options = TableOptions(format="lines")
    assert [row.text for row in read_texts(make_file("a.csv", "text\nplay it, now\n"), options)] == ["play it, now"]
    assert [row.text for row in read_texts(make_file("a.csv", "name\nhello\n"), options)] == ["name", "hello"]
    assert [row.text for row in read_texts(make_file("a.txt", "text\nhello\n"), options)] == ["text", "hello"]


@pytest.mark.parametrize("cell", ["my file:\nnlu:\n- intent: a", "my file:\n## intent:a\n- b"])
def test_rasa_data_inside_quoted_cell_is_text(make_file, cell):
    assert summarize(make_file("a.csv", f'text,label\n"{cell}",help\n')) == [(cell, "help", None)]


@pytest.mark.parametrize("suffix", ["parquet", "json", "xlsx"])
def test_batches_of_long_texts_are_bounded_by_characters(tmp_path, suffix):
    path, texts = tmp_path / f"a.{suffix}", ["a" * 5000] * 100
    if suffix == "parquet":
        pq.write_table(pa.table({"text": texts}), path)
    elif suffix == "xlsx":
        write_xlsx(path, ["text"], [[text] for text in texts])
    else:
        path.write_text(json.dumps([{"text": text} for text in texts]))
    with open_table(path, columns=["text"]) as table:
        lengths = [sum(map(len, batch.get_strings("text"))) for batch in table.iter_batches()]
    assert sum(lengths) == 500_000
    assert BATCH_LENGTH / 2 < max(lengths) <= BATCH_LENGTH
