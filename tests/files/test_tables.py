import csv
import datetime
import gzip
import importlib
import inspect
import json
import re

import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files import streams
from kbgate.files.columns import TableOptions
from kbgate.files.formats.registry import FORMATS
from kbgate.files.tables import open_table
from kbgate.files.writers import write_csv, write_xlsx
from tests.files.serializers import TABLE_SERIALIZERS, encode_delimited, encode_workbook, write_file

HEADER = ("text", "label")
ROWS = [
    ("播放纸月亮", "no"),
    ('来一首 "Hello, Luna"', "NA"),
    ("007", "null"),
    ("1.10", "12:30"),
    ("明天会下雨吗", "天气"),
]


def read_rows(path, roles=HEADER, **options):
    with open_table(path, TableOptions(**options), roles) as table:
        columns = [table.require_column(role) for role in roles]
        return [row for batch in table.iter_batches() for row in zip(*map(batch.get_strings, columns), strict=True)]


def read_line_numbers(path):
    with open_table(path, columns=HEADER) as table:
        return [line for batch in table.iter_batches() for line in batch.line_numbers]


@pytest.mark.parametrize("variant", TABLE_SERIALIZERS)
def test_serializations_yield_identical_strings(make_file, variant):
    assert read_rows(make_file(variant, TABLE_SERIALIZERS[variant](HEADER, ROWS))) == ROWS


@pytest.mark.parametrize(
    ("encoding", "header", "rows"),
    [
        ("gbk", ("文本", "意图"), [("来份囍宴拼盘", "菜谱"), ("我想听林小满的歌", "音乐")]),
        ("cp950", ("文本", "意圖"), [("請幫我播放安娜‧林的紙月亮～", "音樂"), ("明天台北會下雨嗎", "天氣")]),
        ("cp932", ("テキスト", "ラベル"), [("親子丼を注文して①", "料理"), ("明日の天気を教えて", "天気")]),
        ("cp1252", ("TEXT", " Label "), [("play Café Noir – it’s great", "music"), ("a crème brûlée", "food")]),
    ],
)
def test_detects_legacy_encoding_and_localized_headers(make_file, caplog, encoding, header, rows):
    caplog.set_level("INFO")
    assert read_rows(make_file("a.csv", encode_delimited(header, rows).encode(encoding))) == rows
    assert "--encoding" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "title"),
    [
        ("gbk", "纸月亮"),
        ("cp950", "晚風郵差"),
        ("cp932", "ガラスの夜"),
        ("cp1252", "Café Noir"),
        ("utf-16-le", "纸月亮"),
    ],
)
@pytest.mark.parametrize("variant", ["csv", "json"])
def test_detects_encoding_from_few_non_ascii_characters(make_file, encoding, title, variant):
    rows = [(f"what is the weather like on day {day}", "weather") for day in range(200)]
    rows.insert(120, (f"play {title} for me", "music"))
    one_line = json.dumps([dict(zip(HEADER, row, strict=True)) for row in rows], ensure_ascii=False)
    assert (
        read_rows(
            make_file(
                f"a.{variant}", (encode_delimited(HEADER, rows) if variant == "csv" else one_line).encode(encoding)
            )
        )
        == rows
    )


@pytest.mark.parametrize("name", ["songs.txt", "export.xls", "songs.json"])
def test_rejects_html_page(make_file, name):
    with pytest.raises(KbgateError, match="is a web page"):
        read_rows(make_file(name, b"<!DOCTYPE html>\n<html><body>Please log in</body></html>\n"), ["name"])
    assert read_rows(make_file("a.txt", "<html>\n"), ["text"], format="lines") == [("<html>",)]
    assert read_rows(make_file("b.txt", "<script>alert(1)</script>\n"), ["text"]) == [("<script>alert(1)</script>",)]


def test_numbered_column_warns_of_possible_header(make_file, caplog):
    path = make_file("a.csv", "编号,歌名\n1,纸月亮\n")
    assert read_rows(path, ["name"], name_column="2", header=True) == [("纸月亮",)]
    assert not caplog.text
    read_rows(path, ["name"], name_column="2")
    assert "'歌名' is read as a name. If it is a header, pass --header" in caplog.text


def test_invalid_bytes_report_line_and_encoding_option_overrides_detection(make_file):
    path = make_file("a.csv", ("text,label\n" + "hello there,a\n" * 20_000 + "纸月亮,b\n").encode("gbk"))
    with pytest.raises(KbgateError, match=r"line 20002: .*--encoding"):
        read_rows(path)
    assert read_rows(path, encoding="gbk")[-1] == ("纸月亮", "b")
    with pytest.raises(KbgateError, match="line 20002"), streams.open_text(path) as text:
        list(text)


def test_detects_utf8_when_sample_ends_inside_character(make_file):
    for padding in range(3):
        rows = [("a" * padding + "纸月亮" * 30, "歌")] * 1000
        assert read_rows(make_file("a.csv", encode_delimited(HEADER, rows))) == rows


@pytest.mark.parametrize("ascii_length", [199_987, 199_988, 300_000])
def test_detects_utf8_after_long_ascii_run(make_file, ascii_length):
    rows = [("a" * ascii_length + "纸月亮", "歌")]
    assert read_rows(make_file("a.csv", encode_delimited(HEADER, rows))) == rows


def test_corrupt_character_does_not_change_detected_encoding(make_file):
    valid_rows = "播放纸月亮,音乐\n".encode() * 20
    with pytest.raises(KbgateError, match="line 22: the bytes"):
        read_rows(make_file("a.csv", b"text,label\n" + valid_rows + "播放".encode()[:-1] + b",a\n" + valid_rows))


def test_line_numbers_match_source_file(make_file):
    assert read_line_numbers(make_file("a.csv", 'Title\n\ntext,label\n"two\nlines",a\n\nb,c\n')) == [4, 7]
    assert read_line_numbers(make_file("a.json", '[\n{"text": "a",\n"label": "b"},\n\n{"text": "c"}]')) == [2, 5]
    assert read_line_numbers(
        make_file("a.xlsx", encode_workbook({"s": [HEADER, ("a", "b"), (), ("c", "d")]}, origin=(4, 3)))
    ) == [5, 7]


def test_json_numbers_keep_source_text(make_file):
    rows = '{"text": 1.10, "label": 12345678901234567890123}', '{"text": true, "label": null}'
    expected = [("1.10", "12345678901234567890123"), ("true", "")]
    assert read_rows(make_file("a.jsonl", "\n".join(rows))) == expected
    assert read_rows(make_file("a.json", f"[{','.join(rows)}]")) == expected


def test_reads_json_scalars_single_rows_and_rows_option(make_file):
    assert read_rows(make_file("a.json", '{"about": "shows", "shows": ["20/20", "007"]}'), ["name"]) == [
        ("20/20",),
        ("007",),
    ]
    assert read_rows(make_file("b.json", '{"locale": "zh", "names": {"zh": "汉语"}}'), ["key", "value"]) == [
        ("zh", "汉语")
    ]
    assert read_rows(make_file("c.json", '{"text": "a", "label": "b", "tags": ["x"]}')) == [("a", "b")]
    two_arrays = make_file("d.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}')
    with pytest.raises(KbgateError, match=r"train or test.*--rows"):
        read_rows(two_arrays, ["text"])
    assert read_rows(two_arrays, ["text"], rows="test") == [("b",)]


def test_json_object_keys_become_key_column(make_file):
    path = make_file("a.json", '{"纸月亮": {"type": "song"}, "林小满": {"type": "singer"}}')
    assert read_rows(path, ["key", "type"]) == [("纸月亮", "song"), ("林小满", "singer")]


def test_typed_excel_cells_are_read_as_displayed(make_file):
    rows = [HEADER, (1984, 0.1 + 0.2), (datetime.time(12, 30), datetime.date(2020, 1, 2)), (True, "a")]
    assert read_rows(make_file("a.xlsx", encode_workbook({"s": rows}))) == [
        ("1984", "0.3"),
        ("12:30", "2020-01-02"),
        ("TRUE", "a"),
    ]


def test_vertically_merged_cell_fills_each_row(make_file):
    content = encode_workbook({"s": [HEADER, ("a", "x"), ("b",), ("c", "y")]}, merged_range="C4:C5", origin=(3, 2))
    assert read_rows(make_file("a.xlsx", content)) == [("a", "x"), ("b", "x"), ("c", "y")]


def test_ambiguous_sheet_requires_sheet_option(make_file):
    path = make_file("a.xlsx", encode_workbook({"Old": [HEADER, ("a", "b")], "New": [HEADER, ("c", "d")]}))
    with pytest.raises(KbgateError, match=r"'Old' or 'New'.*--sheet"):
        read_rows(path)
    assert read_rows(path, sheet="new") == read_rows(path, sheet="2") == [("c", "d")]
    with pytest.raises(KbgateError, match="no sheet 'x'"):
        read_rows(path, sheet="x")


def test_ambiguous_column_requires_column_option(make_file):
    path = make_file("a.csv", "text,Query,label\na,b,c\n")
    with pytest.raises(KbgateError, match=r"'text' or 'Query'.*--text-column"):
        read_rows(path)
    assert read_rows(path, text_column="query") == read_rows(path, text_column="2") == [("b", "c")]


def test_headerless_table_is_read_by_column_number(make_file):
    path = make_file("a.txt", "2\tmusic\t放歌\n1\tchat\t你好\n")
    with pytest.raises(KbgateError, match="--text-column"):
        read_rows(path)
    assert read_rows(path, text_column="3", label_column="2") == [("放歌", "music"), ("你好", "chat")]
    unknown_header = make_file("b.csv", "说法,去向\n放歌,music\n")
    assert read_rows(unknown_header, text_column="1", label_column="2", header=True) == [("放歌", "music")]


def test_single_column_with_unknown_header_warns(make_file, caplog):
    path = make_file("a.csv", "歌名\n纸月亮\n")
    assert read_rows(path, ["name"]) == [("歌名",), ("纸月亮",)]
    assert "pass --header" in caplog.text
    assert read_rows(path, ["name"], header=True) == [("纸月亮",)]


def test_unquoted_comma_after_id_is_part_of_name(make_file):
    path = make_file("a.csv", "1,Luna\n2,Earth, Wind\n3,Sol\n")
    assert read_rows(path, ["name"], name_column="2") == [("Luna",), ("Earth, Wind",), ("Sol",)]


@pytest.mark.parametrize(
    "lines",
    [
        ["hi, there", "name", "text", '"quoted" start', "a; b"],
        ["text, please", "call mum", "message"],
        ["[music] play it", "{oops}"],
        ["你好，世界", "好的，谢谢", "不要，算了"],
    ],
)
def test_plain_lines_are_not_split(make_file, lines):
    assert read_rows(make_file("a.txt", "\n".join(lines)), ["text"]) == [(line,) for line in lines]


def test_invalid_tsv_quotes_are_literal(make_file):
    rows = [('"Weird" Luna', "a"), ('"unclosed', "b"), ("plain", "c"), ('twelve inch 12"', "d")]
    assert (
        read_rows(make_file("a.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows))) == rows
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,b\nc,d,e\n", "line 3: the row has a cell outside"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "words,label\na,b\n", "no text column. It has 'words', 'label'"),
        ("a.csv", "text,text,label\na,b,c\n", "ambiguous: 'text' or 'text \\(2\\)'"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "aliases\na\n", "no text column. It has 'aliases'"),
        ("a.csv", "text,label," + "x," * 100_000, "over 2,000 columns"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n{"text": "c"\n', "line 2: this is not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": "b"}\n[1]\n', "line 2: the row is not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": ["b", "c"]}\n', "line 1: 'label' contains a list"),
        ("a.jsonl", '{"text": "\\ud800", "label": "b"}\n', "line 1: this is not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: .*a second value"),
        ("a.json", '{"data": {"\\ud800": {"text": "a", "label": "b"}}}', "line 1: this is not valid JSON"),
        ("a.gz", gzip.compress(b"text,label\n" + b"a,b\n" * 99)[:-9], "corrupt or truncated"),
        ("a.xlsx", b"PK\x03\x04 not really", "not a readable workbook"),
        ("a.parquet", b"PAR1\x15 not really", "not a readable Parquet"),
        ("a.png", b"\x89PNG\r\n\x1a\n" + bytes(99), "appears to be binary"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_reports_cause(make_file, name, content, message):
    with pytest.raises(KbgateError, match=message):
        read_rows(make_file(name, content))


@pytest.mark.parametrize(
    "options", [{"encoding": "klingon"}, {"encoding": "hex"}, {"format": "x"}, {"separator": "ab"}]
)
def test_rejects_invalid_options(make_file, options):
    with pytest.raises(KbgateError, match=next(iter(options.values()))):
        read_rows(make_file("a.csv", "text,label\n"), **options)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 100_000])
def test_rejects_nesting_over_limit(make_file, name, depth):
    with pytest.raises(KbgateError, match=r"nested|recursion|depth"):
        read_rows(make_file(name, '{"text": "a", "label": "b", "x": ' + "[" * depth + "]" * depth + "}"))


def test_rejects_line_over_limit(make_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_LENGTH", 500_000)
    assert len(read_rows(make_file("a.txt", "a\n" + "b" * 500_000 + "\n"), ["text"])) == 2
    with pytest.raises(KbgateError, match="line 2: the line exceeds the limit"):
        read_rows(make_file("a.txt", "a\n" + "b" * 500_001 + "\n"), ["text"])


def test_rejects_decompression_bomb(make_file):
    member = gzip.compress(b"\n" * 20_000_000)
    with pytest.raises(KbgateError, match="decompresses to over"):
        read_rows(make_file("a.csv.gz", gzip.compress(b"text,label\na,b\n") + member * 500))


def test_rejects_sheet_over_cell_limit(make_file):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "text", "x"
    workbook.save(path := make_file("a.xlsx", ""))
    with pytest.raises(KbgateError, match="extends to cell XFD1048576"):
        read_rows(path)


CELLS = st.text(st.sampled_from("ab纸 ,;|\t\n\"'=-+@1#_x"), max_size=6)
TABLES = st.lists(st.tuples(CELLS, CELLS).filter(lambda row: "".join(row).strip()), max_size=12)


@given(TABLES, st.sampled_from(",;|"), st.integers(12, 40))
def test_csv_round_trips_for_any_block_length(tmp_path_factory, rows, separator, block_length):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_csv(path, HEADER, rows, separator)
    with path.open(encoding="utf-8-sig", newline="") as stream:
        cells = [cell for row in csv.reader(stream, delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@", "\t"))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_LENGTH", block_length)
        assert read_rows(path) == rows


def test_xlsx_writer_stores_only_string_cells(tmp_path):
    rows = [("=1+1", "#N/A"), ("'=2", "a\x01b"), ("_x0041_", " 007 "), ("two\nlines", "@x")]
    write_xlsx(path := tmp_path / "a.xlsx", HEADER, rows)
    assert {cell.data_type for row in openpyxl.load_workbook(path).active for cell in row} == {"s"}
    assert read_rows(path) == rows
    with pytest.raises(KbgateError, match="Row 2 exceeds Excel's limits"):
        write_xlsx(path, HEADER, [("a" * 40_000, "b")])


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\,:]}\n', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k:"', max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES, min_size=1, max_size=4), st.sampled_from([None, 2]))
def test_json_document_rows_match_standard_parser(tmp_path_factory, values, indent):
    rows = [{"text": "a", "other": value} for value in values]
    path = write_file(tmp_path_factory.getbasetemp() / "rows.json", json.dumps({"data": rows}, indent=indent))
    with open_table(path, columns=["text"]) as table:
        assert [json.loads(row) for batch in table.iter_batches() for row in batch.to_json_lines()] == rows


FRAGMENTS = st.sampled_from(
    [*'{}[]",:\t\n\r -\x00纸1', "text", "label", "sep=", "__label__", "nlu:", '"text":', "\ufeff"]
)


@settings(max_examples=400)
@given(st.lists(FRAGMENTS, max_size=16).map("".join), st.sampled_from(["csv", "tsv", "txt", "json", "jsonl", "yml"]))
@example(text='sep="\n"', suffix="csv")
def test_arbitrary_text_is_read_verbatim_as_lines_and_never_crashes_detection(tmp_path_factory, text, suffix):
    path = write_file(tmp_path_factory.getbasetemp() / "fuzz.txt", text)
    lines = [(line,) for line in re.split(r"[\r\n]", text.lstrip("\ufeff")) if line.strip()]
    if lines:
        assert read_rows(path, ["text"], encoding="utf-8", format="lines") == lines
    else:
        with pytest.raises(KbgateError, match="has no rows"):
            read_rows(path, ["text"], encoding="utf-8", format="lines")
    # With format detection the text may be invalid, but the only permitted exception is one that names the file.
    path = write_file(path.with_suffix(f".{suffix}"), text)
    try:
        rows = read_rows(path, ["text"], encoding="utf-8")
    except KbgateError as error:
        assert str(path) in str(error)
    else:
        assert all(isinstance(value, str) for (value,) in rows)


@settings(max_examples=200)
@given(
    st.lists(st.lists(FRAGMENTS, max_size=6).map("".join), min_size=1, max_size=4),
    st.sampled_from(["quoted.csv", "lines.jsonl", "lines.json", "array.json", "array.txt", "wrapped.json"]),
)
def test_arbitrary_cell_text_is_accepted_in_valid_table(tmp_path_factory, texts, name):
    rows = [(text, "a") for text in texts]
    path = write_file(tmp_path_factory.getbasetemp() / name, TABLE_SERIALIZERS[name](HEADER, rows))
    if name.endswith(".csv"):  # newlines are translated inside quoted cells too
        rows = [(re.sub(r"\r\n?", "\n", text), label) for text, label in rows]
    # Detection classifies any file with a line "nlu:" as Rasa data, even if that line is in a quoted cell.
    file_format = "csv" if name.endswith(".csv") and any("nlu:" in text for text in texts) else None
    assert read_rows(path, encoding="utf-8", format=file_format) == rows


@pytest.mark.parametrize("name", FORMATS)
def test_registered_format_defines_read_table(name):
    module = importlib.import_module(f"kbgate.files.formats.{FORMATS[name].module}")
    assert len(inspect.signature(module.read_table).parameters) == 3
