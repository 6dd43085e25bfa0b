import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kbgate import limits
from kbgate.errors import KbgateError
from kbgate.files.cells import join_list, split_list
from kbgate.files.columns import TableOptions
from kbgate.files.name_lists import read_names
from kbgate.files.writers import write_csv, write_xlsx
from kbgate.kb.facts import Fact

HEADERS = ["id", "name", "type", "artists", "album", "plays", "reading", "year", "owner_email"]
ROWS = [
    [18, "纸月亮", "song", "林小满|Luna", "雾港", 1200, "しげつ", 2003, "a@example.com"],
    [None, "林小满", "singer", None, None, None, None, None, None],
]
FACTS = [
    Fact("纸月亮", "song", (), "18", 1200.0, ("林小满", "Luna", "雾港"), {"year": "2003"}, "しげつ"),
    Fact("林小满", "singer"),
]
VALID_ROWS = "".join(f"{index},歌{index},song,{index}\n" for index in range(5000))


@pytest.fixture(autouse=True)
def _capture_info(caplog):
    caplog.set_level(logging.INFO, "kbgate")


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "json", "parquet"])
def test_reads_record_columns_in_every_format(tmp_path, caplog, suffix):
    path, records = tmp_path / f"songs.{suffix}", [dict(zip(HEADERS, row, strict=True)) for row in ROWS]
    if suffix in ("csv", "xlsx"):
        (write_csv if suffix == "csv" else write_xlsx)(
            path, HEADERS, [[str(cell or "") for cell in row] for row in ROWS]
        )
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records).set_column(0, "id", pa.array([18.0, float("nan")])), path)
    else:
        path.write_text(json.dumps(records) if suffix == "json" else "\n".join(map(json.dumps, records)))
    names = read_names(path, options=TableOptions(attribute_columns=["year"]))
    assert list(names) == FACTS
    assert names.unstored_columns == ["owner_email"]
    assert "'owner_email' are not stored" in caplog.text


@pytest.mark.parametrize("header", ["编号,名称,类型,歌手,热度", "ID,名前,タイプ,アーティスト,再生回数"])
def test_detects_chinese_and_japanese_headers(make_file, header):
    facts = list(read_names(make_file("a.csv", f"{header}\n007,纸月亮,song,林小满、Luna,3\n")))
    assert facts == [Fact("纸月亮", "song", id="007", popularity=3, related=("林小满", "Luna"))]


def test_named_columns_replace_detected_ones(make_file):
    path = make_file("a.csv", "id,sku,artist,composer,city,hits\n1,S1,林小满,Luna,雾港,9\n")
    options = TableOptions(name_column="artist", id_column="sku", popularity_column="6", related_columns="composer")
    names = read_names(path, type="singer", options=options)
    assert list(names) == [Fact("林小满", "singer", id="S1", popularity=9, related=("Luna",))]
    assert names.unstored_columns == ["id", "city"]
    with pytest.raises(KbgateError, match=r"no column 'yaer'.*--attribute-column"):
        list(read_names(path, type="singer", options=TableOptions(name_column="artist", attribute_columns=["yaer"])))


def test_value_that_equals_optional_header_is_not_a_header(make_file):
    path = make_file("a.csv", "林小满,singer\n雾港,city\n")
    facts = read_names(path, options=TableOptions(name_column="1", type_column="2"))
    assert list(facts) == [Fact("林小满", "singer"), Fact("雾港", "city")]


def test_disabled_detection_logs_options_and_reads_named_columns(make_file, caplog):
    path = make_file("a.csv", "id,name,type,artists,plays\n1,纸月亮,song,林小满,9\n")
    facts = read_names(path, options=TableOptions(detect_columns=False, popularity_column="plays"))
    assert list(facts) == [Fact("纸月亮", "song", popularity=9)]
    assert "pass --id-column id --related-column artists." in caplog.text


def test_names_only_ignores_optional_columns(make_file, caplog):
    path = make_file("a.csv", "id,name,type,note\n1,纸月亮,song,x\n")
    assert list(read_names(path, type="any", names_only=True)) == [Fact("纸月亮", "any")]
    assert caplog.text == ""


def test_detected_id_is_dropped_from_all_rows_if_last_row_repeats_it(make_file, caplog):
    path = make_file("a.csv", f"id,name,type,plays\n{VALID_ROWS}3,山海,Song,1\n")
    facts = list(names := read_names(path))
    assert (len(facts), {fact.id for fact in facts}, names.used_columns) == (5001, {None}, {"plays": "popularity"})
    assert "line 5002 repeats the ID '3' of line 5" in caplog.text
    named = [fact.name for fact in read_names(path, options=TableOptions(id_column="id")) if fact.id == "3"]
    assert named == ["歌3", "山海"]


def test_detected_id_may_repeat_with_same_name_or_another_type(make_file):
    path = make_file("a.csv", "id,name,type\n1,纸月亮,song\n1,纸月亮,song\n1,林小满,singer\n,山海,song\n,雾港,song\n")
    assert [fact.id for fact in read_names(path)] == ["1", "1", "1", None, None]


@pytest.mark.parametrize(
    ("row", "header", "option", "message"),
    [
        ("x,山海,song,high", "plays", "popularity_column", "'high', expected a non-negative number"),
        ("x,山海,song,-1", "plays", "popularity_column", "'-1', expected"),
        ("x,山海,song,inf", "plays", "popularity_column", "'inf', expected"),
        ('x,山海,song,"1,2,3"', "plays", "popularity_column", "'1,2,3', expected"),
        ("1.23E+11,山海,song,1", "id", "id_column", "a spreadsheet has rounded"),
        (f"{'9' * 257},山海,song,1", "id", "id_column", "over the limit of 256"),
    ],
    ids=range(6),
)
def test_invalid_cell_drops_detected_column_and_fails_named_one(make_file, caplog, row, header, option, message):
    path = make_file("a.csv", f"id,name,type,plays\n{VALID_ROWS}{row}\n")
    facts = list(names := read_names(path))
    assert (len(facts), list(names.rejected_columns)) == (5001, [header])
    assert {getattr(fact, option.removesuffix("_column")) for fact in facts} == {None}
    assert "line 5002" in caplog.text
    with pytest.raises(KbgateError, match=f"line 5002: .*{message}"):
        next(iter(read_names(path, options=TableOptions(**{option: header}))))


def test_popularity_spellings(make_file):
    cells = {"1,234,567": 1234567, "1.5万": 15000, "2億": 2e8, " 0.25 ": 0.25, "1e3": 1000, "NULL": None, "": None}
    path = make_file("a.tsv", "name\tweight\n" + "".join(f"山海\t{cell}\n" for cell in cells) + "\ttotal\n")
    assert [fact.popularity for fact in read_names(path, type="song")] == list(cells.values())


def test_comma_marks_decimals_unless_column_also_groups_thousands(make_file):
    options, rows = TableOptions(popularity_column="weight"), "name;weight\n山海;0,125\n雾港;12,5\n"
    assert [fact.popularity for fact in read_names(make_file("a.csv", rows), type="song", options=options)] == [
        0.125,
        12.5,
    ]
    with pytest.raises(KbgateError, match=r"line 4: .*'1,250' after '12,5'"):
        list(read_names(make_file("a.csv", rows + "纸月亮;1,250\n"), type="song", options=options))


@pytest.mark.parametrize(("last_id", "expected"), [("7.0", ["18", None, "7"]), ("7.1", ["18.0", None, "7.1"])])
def test_ids_lose_decimal_point_only_if_all_are_whole_floats(make_file, last_id, expected):
    path = make_file("a.csv", f"id,name\n18.0,山海\n,雾港\n{last_id},纸月亮\n")
    assert [fact.id for fact in read_names(path, type="song")] == expected


def test_huge_attribute_is_rejected_with_line(make_file):
    path = make_file("a.csv", f"name,lyrics\n山海,啦\n纸月亮,{'啦' * (limits.MAX_ATTRIBUTE_LENGTH + 1)}\n")
    assert len(list(read_names(path, type="song"))) == 2
    with pytest.raises(KbgateError, match=r"line 3: .*'lyrics' has a value of 1,001 characters"):
        list(read_names(path, type="song", options=TableOptions(attribute_columns=["lyrics"])))


def test_reads_nested_json_fields_that_first_appear_in_later_batch(make_file):
    row = (
        '{"name": "纸月亮", "id": 1.10, "artists": [{"id": 6, "name": "林小满"}], '
        '"info": {"year": 2003, "tags": ["a"]}}'
    )
    path = make_file("a.jsonl", '{"name": "山海"}\n' * 5000 + row)
    facts = list(read_names(path, type="song", options=TableOptions(attribute_columns=["info"])))
    attributes = {"year": "2003", "tags": '["a"]'}
    assert facts[-1] == Fact("纸月亮", "song", id="1.10", related=("林小满",), attributes=attributes)
    assert facts[0] == Fact("山海", "song")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("小满、满满", ("小满", "满满")),
        ("小满\n满满", ("小满", "满满")),
        ('["小满", "满满"]', ("小满", "满满")),
        ("['小满', '满满']", ("小满", "满满")),
        ("雨、のち晴れ|雨晴", ("雨、のち晴れ", "雨晴")),
        ("Hello, Luna; AC/DC", ("Hello, Luna; AC/DC",)),
        ("[Live]", ("[Live]",)),
        ("[]", ()),
    ],
)
def test_split_list(cell, expected):
    assert split_list(cell) == expected


@given(st.lists(st.text("a1、|｜\n[]{}\"' ", min_size=1).map(str.strip).filter(bool), unique=True, max_size=3))
def test_join_list_round_trips(items):
    assert split_list(join_list(items)) == tuple(items)


def test_types_that_differ_by_case_or_width_are_merged(make_file, caplog):
    path = make_file("a.csv", "name,type\na,Song\nb,Song\nc,ｓｏｎｇ\nd,song\ne,Tv\nf,TV\ng,TV\nh,Film\n")
    assert [fact.type for fact in read_names(path)] == ["song"] * 4 + ["TV"] * 3 + ["Film"]
    assert "'Song' as 'song'" in caplog.text


@pytest.mark.parametrize(
    ("preamble", "kept"),
    [
        ("By@someone\n2020.10.10\n\n", []),
        ("来源：某网站\n2020年10月10日\n", []),
        ("Dish names\n2020-10-10\n\n", []),
        ("By Your Side\n\n", ["By Your Side"]),
        ("海带\n1999.12.31\n", ["海带", "1999.12.31"]),
    ],
)
def test_credit_and_date_above_plain_list_are_skipped(make_file, preamble, kept):
    path = make_file("a.txt", f"{preamble}山药\n土豆\n")
    assert [fact.name for fact in read_names(path, type="dish")] == [*kept, "山药", "土豆"]
    verbatim = read_names(path, type="dish", options=TableOptions(header=False))
    assert next(iter(verbatim)).name == preamble.partition("\n")[0]


def test_word_frequency_lines_are_rejected_with_options_that_read_them(make_file):
    path = make_file("a.txt", "山药\t9120\n土豆\t17\n")
    with pytest.raises(KbgateError, match=r"line 1: .*--name-column 1, with --popularity-column 2"):
        list(read_names(path, type="dish", options=TableOptions(format="lines")))
    facts = read_names(path, type="dish", options=TableOptions(name_column="1", popularity_column="2"))
    assert list(facts) == [Fact("山药", "dish", popularity=9120), Fact("土豆", "dish", popularity=17)]


def test_reads_public_catalogue(shared):
    names = read_names(shared / "data/songs/catalogue.csv.gz")
    assert sum(fact.type == "song" and fact.id is not None for fact in names) == 38_550
    assert names.used_columns == {"id": "id", "popularity": "popularity", "artists": "related"}
